//! A simulated `env` for tests: one thread, a clock that jumps, and disks and a network that misbehave.
//!
//! Everything follows from a seed, so a failure repeats. It fakes files and sockets, not logs and
//! messages: torn writes, failed syncs and short reads hit the production code.

#[cfg(test)]
mod cluster;
mod disk;
mod file_system;
mod host;
#[cfg(test)]
mod log_ends;
mod network;
mod planted;
mod skew;
mod tasks;
mod tcp;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

pub use file_system::{Faults, FileSystem};
pub use host::Host;
#[cfg(test)]
pub use log_ends::LogEnds;
pub use planted::Bug;
pub use tasks::run;

use crate::runtime::env::Runtime;
use network::{Network, SocketId};
use skew::Skew;

pub struct Sim;

enum Event {
    Wake(Waker),
    /// What this socket has sent reaches its peer.
    Arrival(SocketId),
}

/// When an event is due, and its place among those that are due then.
type Due = (Duration, u64);

#[derive(Default)]
struct Clock {
    elapsed: Duration,
    events: BTreeMap<Due, Event>,
    event_count: u64,
}

impl Clock {
    fn schedule(&mut self, after: Duration, event: Event) -> Due {
        self.event_count += 1;
        let due = (self.elapsed + after, self.event_count);
        self.events.insert(due, event);
        due
    }
}

pub struct World {
    pub random: fastrand::Rng,
    /// Every host's files. Each keeps to a directory of its own.
    pub files: FileSystem,
    pub faults: Faults,
    pub is_disk_full: bool,
    /// Synced writes take much longer than a round trip between hosts.
    are_disks_slow: bool,
    /// The only host whose writes and syncs fail, and whose disk can be full.
    faulty_host: Host,
    /// The hosts whose files have been damaged, removed or replaced by older ones.
    harmed_hosts: Vec<Host>,
    network: Network,
    start: Instant,
    clock: Clock,
    /// A host that is not listed has the true time.
    skews: BTreeMap<Host, Skew>,
    /// A digest of all that has happened, and when.
    trace: u64,
}

impl World {
    /// A random, usually short, time.
    fn latency(&mut self) -> Duration {
        let most_micros = if self.random.u8(..20) == 0 { 20_000 } else { 300 };
        Duration::from_micros(self.random.u64(..most_micros))
    }

    /// That of the host whose task is running.
    fn skew(&self) -> Skew {
        self.skews.get(&Host::current()).copied().unwrap_or_default()
    }

    /// Moves the clock to the next event, and lets that happen.
    fn advance(&mut self) {
        let ((due, number), event) = self.clock.events.pop_first().expect("every task waits for another");
        self.clock.elapsed = due;
        self.record(due.as_micros() as u64 ^ number);
        match event {
            Event::Wake(waker) => waker.wake(),
            Event::Arrival(sender) => self.deliver(sender),
        }
    }

    fn record(&mut self, value: u64) {
        self.trace = (self.trace.rotate_left(5) ^ value).wrapping_mul(0x517c_c1b7_2722_0a95);
    }
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub fn world<T>(with: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| with(world.as_mut().expect("sim::reset comes first")))
}

/// Starts over with an empty, faultless disk and a whole network.
pub fn reset(seed: u64) {
    WORLD.set(Some(World {
        random: fastrand::Rng::with_seed(seed),
        files: FileSystem::default(),
        faults: Faults::default(),
        is_disk_full: false,
        are_disks_slow: false,
        faulty_host: Host::TEST,
        harmed_hosts: Vec::new(),
        network: Network::default(),
        start: Instant::now(),
        clock: Clock::default(),
        skews: BTreeMap::new(),
        trace: 0,
    }));
}

async fn delay() {
    Sim::sleep(world(World::latency)).await;
}

/// Cancels its event when it is dropped, since a needless wake-up could hide a missing one.
struct Timer(Due);

impl Drop for Timer {
    fn drop(&mut self) {
        world(|world| world.clock.events.remove(&self.0));
    }
}

impl Runtime for Sim {
    fn now() -> Instant {
        world(|world| world.start + world.skew().shown_after(world.clock.elapsed))
    }

    fn wall_ms() -> i64 {
        world(|world| 1_700_000_000_000 + world.clock.elapsed.as_millis() as i64 + world.skew().wall_ms)
    }

    fn random() -> u64 {
        world(|world| world.random.u64(..))
    }

    fn spawn(task: impl Future<Output = ()> + 'static) {
        Host::current().spawn(task);
    }

    async fn sleep_until(deadline: Instant) {
        let due = world(|world| world.skew().elapsed_at(deadline - world.start));
        let mut timer = None;
        poll_fn(|cx| {
            world(|World { clock, .. }| {
                if clock.elapsed >= due {
                    return Poll::Ready(());
                }
                timer.get_or_insert_with(|| {
                    Timer(clock.schedule(due - clock.elapsed, Event::Wake(cx.waker().clone())))
                });
                Poll::Pending
            })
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
