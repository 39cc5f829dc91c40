//! A deterministic simulation of the `env` traits for tests. It runs on one thread, with a clock that jumps to the next
//! event and with disks and a network that can fail.
//!
//! All randomness comes from one seed, so a failure can be reproduced. The simulator replaces files and sockets, not
//! logs and messages, so torn writes, failed syncs and short reads reach the production code.

#[cfg(test)]
mod cluster;
mod disk;
mod file_system;
mod host;
#[cfg(test)]
mod log_ends;
mod network;
mod object_store;
mod skew;
mod tasks;
mod tcp;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

pub use file_system::{Faults, FileSystem};
pub use host::SimHost;
#[cfg(test)]
pub use log_ends::LogEnds;
pub use object_store::{SimBucket, SimObjectStore};
pub use tasks::run;

#[cfg(test)]
pub use crate::util::fault_point::Bug;

use crate::runtime::env::Runtime;
use network::{Network, SocketId};
use skew::Skew;

/// The simulated environment. Production code takes it as its `Runtime`, `Disk` or `Env` type parameter.
pub struct Sim;

/// An action that is scheduled for a simulated time.
enum Event {
    /// A sleeping task wakes up.
    Wake(Waker),
    /// The bytes that this socket has sent arrive at the other end of its connection.
    Arrival(SocketId),
}

/// The position of an event in the schedule. Events with the same time run in the order in which they were scheduled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EventKey {
    due: Duration,
    sequence_number: u64,
}

/// The true simulated time, and the events that are scheduled for later.
#[derive(Default)]
struct Clock {
    elapsed: Duration,
    events: BTreeMap<EventKey, Event>,
    event_count: u64,
}

impl Clock {
    /// Schedules `event` for `after` from now, and returns the key by which it can be cancelled.
    fn schedule(&mut self, after: Duration, event: Event) -> EventKey {
        self.event_count += 1;
        let key = EventKey {
            due: self.elapsed + after,
            sequence_number: self.event_count,
        };
        self.events.insert(key, event);
        key
    }
}

/// The state of one simulation: its randomness, disks, network and clocks.
pub struct World {
    pub random: fastrand::Rng,
    /// The files of all hosts. Each host uses only its own directory.
    pub files: FileSystem,
    pub faults: Faults,
    pub bucket: SimBucket,
    /// Whether the disk of `faulty_host` is full.
    pub is_disk_full: bool,
    /// Whether synced writes take much longer than a round trip between hosts.
    are_disks_slow: bool,
    /// The only host whose writes and syncs fail, and whose disk can be full.
    faulty_host: SimHost,
    /// The hosts whose files have been damaged, removed or replaced by older ones.
    damaged_hosts: Vec<SimHost>,
    network: Network,
    /// The `Instant` that stands for simulated time zero.
    start: Instant,
    clock: Clock,
    /// Each host's clock error. A host that is not listed has the true time.
    skews: BTreeMap<SimHost, Skew>,
    /// A hash of the time of every event and of all bytes sent. Two runs with the same seed must end with the same
    /// hash.
    trace: u64,
}

impl World {
    /// Returns a random delay, which is usually below 300 µs and occasionally up to 20 ms.
    fn latency(&mut self) -> Duration {
        let most_micros = if self.random.u8(..20) == 0 { 20_000 } else { 300 };
        Duration::from_micros(self.random.u64(..most_micros))
    }

    /// Returns the wall-clock time without any host's error.
    fn true_wall_ms(&self) -> i64 {
        1_700_000_000_000 + self.clock.elapsed.as_millis() as i64
    }

    /// Returns the clock error of the host whose task is running.
    fn skew(&self) -> Skew {
        self.skews.get(&SimHost::current()).copied().unwrap_or_default()
    }

    /// Moves the clock to the next event and runs that event. Panics if there is none, since the tasks are then
    /// deadlocked.
    fn advance(&mut self) {
        let (key, event) = self
            .clock
            .events
            .pop_first()
            .expect("every task waits for another");
        self.clock.elapsed = key.due;
        self.add_to_trace(key.due.as_micros() as u64 ^ key.sequence_number);
        match event {
            Event::Wake(waker) => waker.wake(),
            Event::Arrival(sender) => self.deliver(sender),
        }
    }

    fn add_to_trace(&mut self, value: u64) {
        self.trace = (self.trace.rotate_left(5) ^ value).wrapping_mul(0x517c_c1b7_2722_0a95);
    }
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// Calls `with` on the state of this thread's simulation. Calls must not be nested.
pub fn world<T>(with: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| with(world.as_mut().expect("sim::reset comes first")))
}

/// Starts a new simulation on this thread, with an empty disk and no disk or network faults.
pub fn reset(seed: u64) {
    WORLD.set(Some(World {
        random: fastrand::Rng::with_seed(seed),
        files: FileSystem::default(),
        faults: Faults::default(),
        bucket: SimBucket::default(),
        is_disk_full: false,
        are_disks_slow: false,
        faulty_host: SimHost::TEST,
        damaged_hosts: Vec::new(),
        network: Network::default(),
        start: Instant::now(),
        clock: Clock::default(),
        skews: BTreeMap::new(),
        trace: 0,
    }));
}

/// Sleeps for the random latency of one I/O operation.
async fn delay() {
    Sim::sleep(world(World::latency)).await;
}

/// A scheduled wake-up that is cancelled when it is dropped. A leftover wake-up could hide a bug in which the
/// production code fails to wake a task.
struct Timer(EventKey);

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
        world(|world| world.true_wall_ms() + world.skew().wall_ms)
    }

    fn random() -> u64 {
        world(|world| world.random.u64(..))
    }

    fn spawn(task: impl Future<Output = ()> + 'static) {
        SimHost::current().spawn(task);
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

    async fn await_other_thread<F: Future>(future: F) -> F::Output {
        future.await
    }
}
