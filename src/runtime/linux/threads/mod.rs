//! The back end for hosts without io_uring. Threads on the shard's core make blocking calls, and the shard collects
//! their outcomes once in each iteration of its event loop.

mod file;
mod job;
mod pool;
pub mod run_queue;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

pub use file::ThreadFile;
use job::{Completion, Completions, Job, Outcome};
use pool::Pool;

use super::dir_queues::workers_for_queues;
use super::operations::Operations;

/// With two helper threads, one slow unlink or decompression does not hold up every rename.
const HELPER_THREADS: usize = 2;

/// The kinds of job. Each kind has threads of its own, so a job never waits for a thread behind one of another kind.
#[derive(Clone, Copy)]
pub enum JobKind {
    /// The journal's synced writes.
    SyncedWrite,
    /// Writes to the page cache, preallocation and truncation.
    Write,
    /// Opens and cold reads.
    Read,
    /// Syncs, and the renames of a shard that closes many logs.
    Sync,
    /// The work of `Runtime::offload`.
    Helper,
}

impl JobKind {
    /// All kinds, in the order of their declaration.
    pub const ALL: [Self; 5] = [
        Self::SyncedWrite,
        Self::Write,
        Self::Read,
        Self::Sync,
        Self::Helper,
    ];

    /// Returns the most threads that a shard has for this kind, including those for each data directory's queue.
    pub fn pool_size(self) -> usize {
        self.max_threads() + workers_for_queues(&[self])
    }

    /// Returns the most jobs of this kind that run at once for one data directory.
    pub const fn max_threads(self) -> usize {
        match self {
            // A journal has at most eight writes in flight, and meanwhile fills one new file with zeros.
            Self::SyncedWrite => 9,
            // A shard writes at most 16 segments at once, and an unsynced journal adds its eight writes.
            Self::Write => 24,
            Self::Read => 16,
            // A shard that stops syncs 32 logs at once.
            Self::Sync => 32,
            Self::Helper => HELPER_THREADS,
        }
    }
}

/// One shard's threads, and the jobs that they have in flight.
pub struct IoThreads {
    /// One pool for each [`JobKind`].
    pools: [Arc<Pool>; JobKind::ALL.len()],
    operations: Operations<Outcome>,
    completions: Arc<Completions>,
    /// The completions that are being handed to their tasks. The vector is kept for its capacity.
    collected: RefCell<Vec<Completion>>,
}

impl IoThreads {
    pub fn new() -> io::Result<Self> {
        let completions = Arc::new(Completions::new()?);
        Ok(Self {
            pools: JobKind::ALL.map(|kind| Pool::new(kind.pool_size(), &completions)),
            operations: Operations::default(),
            completions,
            collected: RefCell::default(),
        })
    }

    /// Returns a descriptor that has an epoll event when there are completions to collect.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.completions.fd()
    }

    pub fn operations_in_flight(&self) -> usize {
        self.operations.count()
    }

    /// Wakes the tasks whose jobs have finished.
    pub fn collect_completions(&self) {
        let mut collected = self.collected.borrow_mut();
        self.completions.move_to(&mut collected);
        for Completion { key, outcome } in collected.drain(..) {
            self.operations.complete(key, outcome);
        }
    }

    /// Runs `work` on a thread. A panic in `work` becomes a panic of the calling task.
    pub async fn call<T: Send + 'static>(
        &self,
        kind: JobKind,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let job = Job::Call(Box::new(move || Box::new(catch_unwind(AssertUnwindSafe(work)))));
        let returned = self
            .run(kind, job)
            .await
            .expect("only a write has an error of its own");
        let returned: Box<std::thread::Result<T>> = returned.downcast().expect("the job returns this type");
        returned.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs a job on a thread. Like an operation on a ring, the job goes on if the future is dropped.
    async fn run(&self, kind: JobKind, job: Job) -> Outcome {
        let started = self.operations.start(());
        self.pools[kind as usize].submit(started.key, job);
        started.await
    }
}
