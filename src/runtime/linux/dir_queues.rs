//! Keeps the disks of a node with several data directories from holding each other up.
//!
//! An operation on a disk that hangs occupies a kernel worker or a thread for as long as it hangs. So each directory may
//! have only so many operations in flight, and a shard has that many workers for each directory. Once a directory has
//! failed, its operations end with an error, which frees the tasks that wait for them. A node with one directory has no
//! queues.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use super::threads::JobKind;
use crate::runtime::env::{Budget, Signal, race};

static DIRS: OnceLock<Vec<Box<Path>>> = OnceLock::new();

thread_local! {
    static QUEUES: &'static [DirQueue] = Vec::from_iter(dirs().iter().map(|dir| DirQueue::new(dir))).leak();
}

/// Gives each of the node's data directories a queue in every shard. Call it once, before any shard starts.
pub fn separate_directories(dirs: &[&Path]) {
    if dirs.len() > 1 {
        DIRS.get_or_init(|| dirs.iter().map(|&dir| dir.into()).collect());
    }
}

fn dirs() -> &'static [Box<Path>] {
    DIRS.get().map_or(&[], Vec::as_slice)
}

/// Returns how many threads or kernel workers a shard needs for the operations of `kinds` in all its queues.
pub fn workers_for_queues(kinds: &[JobKind]) -> usize {
    dirs().len() * kinds.iter().map(|kind| kind.max_threads()).sum::<usize>()
}

/// One shard's operations on the files of one data directory.
pub struct DirQueue {
    dir: &'static Path,
    /// The permits for operations in flight, for each [`JobKind`].
    permits: [Budget; JobKind::ALL.len()],
    has_failed: Cell<bool>,
    failed: Signal,
}

impl DirQueue {
    fn new(dir: &'static Path) -> Self {
        Self {
            dir,
            permits: JobKind::ALL.map(|kind| Budget::new(kind.max_threads())),
            has_failed: Cell::new(false),
            failed: Signal::default(),
        }
    }

    /// Returns the queue of the innermost data directory that holds `path`.
    pub fn of(path: &Path) -> Option<&'static Self> {
        let queues = QUEUES.with(|queues| *queues).iter();
        queues
            .filter(|queue| path.starts_with(queue.dir))
            .max_by_key(|queue| queue.dir.as_os_str().len())
    }

    /// Makes all present and future operations fail.
    pub fn fail(&self) {
        self.has_failed.set(true);
        self.failed.notify();
    }

    async fn run<T>(&self, kind: JobKind, operation: impl AsyncFnOnce() -> io::Result<T>) -> io::Result<T> {
        let offline = || Err(io::Error::other("its data directory is offline"));
        let in_turn = async {
            let _permit = self.permits[kind as usize].take(1).await;
            match self.has_failed.get() {
                true => offline(),
                false => operation().await,
            }
        };
        race(in_turn, self.failed.until(|| self.has_failed.get()))
            .await
            .unwrap_or_else(offline)
    }
}

/// Runs `operation`, through `queue` if there is one.
#[inline]
pub async fn in_queue<T>(
    queue: Option<&DirQueue>,
    kind: JobKind,
    operation: impl AsyncFnOnce() -> io::Result<T>,
) -> io::Result<T> {
    match queue {
        None => operation().await,
        Some(queue) => Box::pin(queue.run(kind, operation)).await,
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::task::{Context, Poll, Waker};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn operations_that_hang_are_bounded_and_end_when_their_directory_fails() {
        let queue = DirQueue::new(Path::new("/disk"));
        let started = Cell::new(0);
        let hang = async || {
            started.update(|count| count + 1);
            pending::<io::Result<()>>().await
        };
        let mut operations = Vec::from_iter((0..100).map(|_| Box::pin(queue.run(JobKind::Sync, hang))));
        let mut cx = Context::from_waker(Waker::noop());
        assert!(
            operations
                .iter_mut()
                .all(|operation| operation.poll_unpin(&mut cx).is_pending())
        );
        queue.fail();
        for operation in &mut operations {
            assert!(matches!(operation.poll_unpin(&mut cx), Poll::Ready(Err(_))));
        }
        assert_eq!(started.get(), JobKind::Sync.max_threads());
    }
}
