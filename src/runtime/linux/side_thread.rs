//! Runs the node's slow computations, such as hashing passwords, on one shared thread. Unlike a shard's helper threads,
//! this thread may run on any CPU, and has a lower priority than the shards.

use std::sync::OnceLock;

use rustix::process::{getpid, nice};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// The most jobs that may be queued. Further senders wait.
const MAX_QUEUED_JOBS: usize = 16;
const NICENESS: i32 = 10;

pub type Job = Box<dyn FnOnce() + Send>;

/// Lets the calling thread run on any of the process's CPUs. A thread that a shard starts is at first pinned to that
/// shard's core. If the kernel refuses the change, the thread just goes on sharing that core.
pub fn unpin_current_thread() {
    let _ = sched_getaffinity(Some(getpid())).and_then(|cpus| sched_setaffinity(None, &cpus));
}

/// Returns the thread's job queue. The first call starts the thread.
pub fn jobs() -> &'static flume::Sender<Job> {
    static JOBS: OnceLock<flume::Sender<Job>> = OnceLock::new();
    JOBS.get_or_init(|| {
        let (jobs, queue) = flume::bounded::<Job>(MAX_QUEUED_JOBS);
        let work = move || {
            unpin_current_thread();
            let _ = nice(NICENESS);
            queue.into_iter().for_each(|job| job());
        };
        if let Err(error) = std::thread::Builder::new()
            .name("passwords".to_owned())
            .spawn(work)
        {
            tracing::error!("cannot start the thread that checks passwords: {error}");
        }
        jobs
    })
}
