//! Tracks the operations that a shard has handed to the kernel or to another thread, and wakes the tasks that wait for
//! them.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

enum Progress<T> {
    /// The operation has not finished. The waker is that of the task that waits for the result.
    Running(Option<Waker>),
    /// The result, until the task takes it.
    Completed(Option<T>),
    /// The operation's future was dropped, so nobody will take the result.
    Abandoned,
}

struct Operation<T, Kept> {
    progress: Progress<T>,
    _kept: Kept,
}

/// The operations in flight, each with a result of type `T`. An operation holds a value of type `Kept` until it has
/// completed, even if its future is dropped earlier.
pub struct Operations<T, Kept = ()>(RefCell<Slab<Operation<T, Kept>>>);

/// The future of one operation's result. Dropping it does not cancel the operation.
pub struct Started<'a, T, Kept> {
    operations: &'a Operations<T, Kept>,
    /// The number to pass to [`Operations::complete`].
    pub key: usize,
}

impl<T, Kept> Default for Operations<T, Kept> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T, Kept> Operations<T, Kept> {
    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn start(&self, kept: Kept) -> Started<'_, T, Kept> {
        let key = self.0.borrow_mut().insert(Operation {
            progress: Progress::Running(None),
            _kept: kept,
        });
        Started {
            operations: self,
            key,
        }
    }

    /// Stores an operation's result, and wakes the task that waits for it.
    pub fn complete(&self, key: usize, result: T) {
        let mut operations = self.0.borrow_mut();
        match std::mem::replace(&mut operations[key].progress, Progress::Completed(Some(result))) {
            Progress::Running(waker) => waker.into_iter().for_each(Waker::wake),
            Progress::Completed(_) | Progress::Abandoned => drop(operations.remove(key)),
        }
    }
}

impl<T, Kept> Future for Started<'_, T, Kept> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match &mut self.operations.0.borrow_mut()[self.key].progress {
            Progress::Completed(result) => Poll::Ready(result.take().expect("a result is taken only once")),
            progress => {
                *progress = Progress::Running(Some(cx.waker().clone()));
                Poll::Pending
            }
        }
    }
}

impl<T, Kept> Drop for Started<'_, T, Kept> {
    fn drop(&mut self) {
        let mut operations = self.operations.0.borrow_mut();
        match operations[self.key].progress {
            Progress::Completed(_) => drop(operations.remove(self.key)),
            _ => operations[self.key].progress = Progress::Abandoned,
        }
    }
}
