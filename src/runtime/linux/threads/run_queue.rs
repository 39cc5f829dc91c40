//! Runs a shard's tasks without glommio, in the same order as glommio would: first woken, first run.
//!
//! The `async-task` crate provides the tasks and their wakers, so all that is left here is a queue that does not allocate
//! once it has grown.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use async_task::Runnable;

thread_local! {
    /// The runnable tasks, each at most once. The queue is never dropped, because dropping a task may queue another.
    static QUEUE: RefCell<ManuallyDrop<VecDeque<Runnable>>> =
        const { RefCell::new(ManuallyDrop::new(VecDeque::new())) };
}

/// Queues a new task on the calling thread.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    let enqueue = |runnable: Runnable| QUEUE.with_borrow_mut(|queue| queue.push_back(runnable));
    let (runnable, handle) = async_task::spawn_local(task, enqueue);
    handle.detach();
    runnable.schedule();
}

/// Runs `event_loop` to its end. Each time that it is pending, the tasks that are runnable at that moment run once.
/// This never sleeps, so `event_loop` must block when there is nothing to do.
pub fn run_beside<T>(event_loop: impl Future<Output = T>) -> T {
    let mut event_loop = pin!(event_loop);
    loop {
        if let Poll::Ready(output) = event_loop.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
        let runnable_count = QUEUE.with_borrow(|queue| queue.len());
        let next = || QUEUE.with_borrow_mut(|queue| queue.pop_front());
        for runnable in std::iter::from_fn(next).take(runnable_count) {
            runnable.run();
        }
    }
}
