//! Bounds how many tasks of one kind run on a thread at once.

use std::cell::Cell;
use std::rc::Rc;

use super::{Runtime, Signal};

/// Counts running tasks against the limit `MAX`.
///
/// The owner decides what happens at the limit: it refuses work while [`Self::is_full`], or takes no more until
/// [`Self::until_not_full`] returns.
#[derive(Default)]
pub struct TaskLimit<const MAX: usize>(Rc<Count>);

/// Counts tasks whose number is bounded elsewhere, so that their owner can wait for them to end.
pub type TaskGroup = TaskLimit<{ usize::MAX }>;

#[derive(Default)]
struct Count {
    running: Cell<usize>,
    task_ended: Signal,
}

/// Counts as one running task until it is dropped.
pub struct TaskSlot(Rc<Count>);

impl<const MAX: usize> TaskLimit<MAX> {
    pub fn is_full(&self) -> bool {
        self.0.running.get() >= MAX
    }

    /// Counts work that the caller runs itself. This does not check the limit.
    #[must_use]
    pub fn take_slot(&self) -> TaskSlot {
        self.0.running.update(|running| running + 1);
        TaskSlot(self.0.clone())
    }

    /// Spawns and counts a task. This does not check the limit.
    ///
    /// The task is a closure, because wrapping a future that already exists would store its state twice.
    pub fn spawn<R: Runtime>(&self, task: impl AsyncFnOnce() + 'static) {
        let slot = self.take_slot();
        R::spawn(async move {
            task().await;
            drop(slot);
        });
    }

    pub fn until_not_full(&self) -> impl Future<Output = ()> {
        self.0.task_ended.until(|| !self.is_full())
    }

    pub fn until_all_ended(&self) -> impl Future<Output = ()> {
        self.0.task_ended.until(|| self.0.running.get() == 0)
    }
}

impl Drop for TaskSlot {
    fn drop(&mut self) {
        self.0.running.update(|running| running - 1);
        self.0.task_ended.notify();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_counts_until_it_is_dropped() {
        let limit = TaskLimit::<2>::default();
        let _first = limit.take_slot();
        assert!(!limit.is_full());
        let second = limit.take_slot();
        assert!(limit.is_full());
        drop(second);
        assert!(!limit.is_full());
    }
}
