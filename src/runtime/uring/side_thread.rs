//! One thread for the node's slow computing, such as hashing passwords. Unlike a shard's helper threads,
//! it may run on any CPU, and gives way to the shards.

use std::sync::OnceLock;

use rustix::process::{getpid, nice};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// Further senders wait for room.
const WAITING_JOBS: usize = 16;
const NICENESS: i32 = 10;

pub type Job = Box<dyn FnOnce() + Send>;

/// A thread that a shard starts inherits that shard's core. Where this is refused, it merely shares that.
pub fn leave_the_shards_core() {
    let _ = sched_getaffinity(Some(getpid())).and_then(|cpus| sched_setaffinity(None, &cpus));
}

/// The thread starts with the first job.
pub fn jobs() -> &'static flume::Sender<Job> {
    static JOBS: OnceLock<flume::Sender<Job>> = OnceLock::new();
    JOBS.get_or_init(|| {
        let (jobs, queue) = flume::bounded::<Job>(WAITING_JOBS);
        let work = move || {
            leave_the_shards_core();
            let _ = nice(NICENESS);
            queue.into_iter().for_each(|job| job());
        };
        if let Err(error) = std::thread::Builder::new().name("passwords".to_owned()).spawn(work) {
            tracing::error!("cannot start the thread that checks passwords: {error}");
        }
        jobs
    })
}
