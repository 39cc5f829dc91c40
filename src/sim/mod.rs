//! A simulated `env` for tests: one thread, a clock that jumps, and a disk that misbehaves.
//!
//! Everything follows from a seed, so a failure repeats. It fakes files, not logs: torn writes and
//! failed syncs hit the production code.

mod disk;
mod file_system;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

pub use file_system::{Faults, FileSystem};

use crate::env::Runtime;

pub struct Sim;

pub struct World {
    pub random: fastrand::Rng,
    pub files: FileSystem,
    pub faults: Faults,
    pub is_disk_full: bool,
    start: Instant,
    elapsed: Duration,
    sleepers: BTreeMap<(Instant, u64), Waker>,
    sleeper_count: u64,
    spawned: Vec<LocalBoxFuture<'static, ()>>,
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub fn world<T>(with: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| with(world.as_mut().expect("sim::reset comes first")))
}

/// Starts over with an empty, faultless disk.
pub fn reset(seed: u64) {
    WORLD.set(Some(World {
        random: fastrand::Rng::with_seed(seed),
        files: FileSystem::default(),
        faults: Faults::default(),
        is_disk_full: false,
        start: Instant::now(),
        elapsed: Duration::ZERO,
        sleepers: BTreeMap::new(),
        sleeper_count: 0,
        spawned: Vec::new(),
    }));
}

/// Runs one life of a process. When `main` ends, every other task dies where it stands, as under
/// `kill -9`.
pub fn run<T>(main: impl Future<Output = T>) -> T {
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let woken = Arc::new(Woken(false.into()));
    let waker = woken.clone().into();
    let (mut main, mut tasks, mut cx) = (pin!(main), FuturesUnordered::new(), Context::from_waker(&waker));
    let output = loop {
        if let Poll::Ready(output) = main.as_mut().poll(&mut cx) {
            break output;
        }
        tasks.extend(world(|world| std::mem::take(&mut world.spawned)));
        while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut cx) {}
        if !woken.0.swap(false, Ordering::Relaxed) && world(|world| world.spawned.is_empty()) {
            let next = world(|world| {
                let ((deadline, _), waker) =
                    world.sleepers.pop_first().expect("every task waits for another");
                world.elapsed = world.elapsed.max(deadline - world.start);
                waker
            });
            next.wake();
        }
    };
    drop(tasks);
    drop(world(|world| (std::mem::take(&mut world.spawned), std::mem::take(&mut world.sleepers))));
    output
}

/// Lets a random, usually short, time pass.
async fn delay() {
    let micros =
        world(
            |world| {
                if world.random.u8(..20) == 0 { world.random.u64(..20_000) } else { world.random.u64(..300) }
            },
        );
    Sim::sleep(Duration::from_micros(micros)).await;
}

impl Runtime for Sim {
    fn now() -> Instant {
        world(|world| world.start + world.elapsed)
    }

    fn wall_ms() -> i64 {
        world(|world| 1_700_000_000_000 + world.elapsed.as_millis() as i64)
    }

    fn random() -> u64 {
        world(|world| world.random.u64(..))
    }

    fn spawn(task: impl Future<Output = ()> + 'static) {
        world(|world| world.spawned.push(task.boxed_local()));
    }

    async fn sleep_until(deadline: Instant) {
        let mut is_registered = false;
        poll_fn(|cx| {
            if Self::now() >= deadline {
                return Poll::Ready(());
            }
            if !std::mem::replace(&mut is_registered, true) {
                world(|world| {
                    world.sleeper_count += 1;
                    world.sleepers.insert((deadline, world.sleeper_count), cx.waker().clone());
                });
            }
            Poll::Pending
        })
        .await;
    }

    async fn yield_if_needed() {
        if world(|world| world.random.u8(..8) == 0) {
            delay().await;
        }
    }

    async fn yield_now() {
        delay().await;
    }

    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        delay().await;
        work()
    }

    async fn across_shards<F: Future>(future: F) -> F::Output {
        future.await
    }
}
