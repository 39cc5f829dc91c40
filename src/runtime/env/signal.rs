//! Lets the tasks of one shard wait for each other. Nothing here works across threads.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;

/// Wakes waiting tasks when some state has changed, like a condition variable. It holds one waker for each wait in
/// progress.
#[derive(Default)]
pub struct Signal(Rc<RefCell<Slab<Waker>>>);

/// Keeps a task subscribed to a [`Signal`] until it is dropped.
pub struct Subscription {
    wakers: Rc<RefCell<Slab<Waker>>>,
    key: usize,
}

impl Signal {
    /// Wakes every current subscriber. The signal does not remember the call for a task that subscribes later.
    #[inline]
    pub fn notify(&self) {
        self.0.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    /// Has every [`Signal::notify`] wake `waker`, until the subscription is dropped.
    pub fn subscribe(&self, waker: &Waker) -> Subscription {
        Subscription {
            key: self.0.borrow_mut().insert(waker.clone()),
            wakers: self.0.clone(),
        }
    }

    /// Waits until `condition` holds. The condition is checked only when the task is polled, so any code that may have
    /// made it true must call [`Signal::notify`].
    pub fn until(&self, mut condition: impl FnMut() -> bool) -> impl Future<Output = ()> {
        let mut subscription = None;
        poll_fn(move |cx| {
            if condition() {
                subscription = None;
                return Poll::Ready(());
            }
            subscription.get_or_insert_with(|| self.subscribe(cx.waker()));
            Poll::Pending
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut wakers = self.wakers.borrow_mut();
        wakers.remove(self.key);
        if wakers.is_empty() {
            // Otherwise one burst of waiters would leave vacant slots for every notify to step over.
            wakers.clear();
        }
    }
}

/// An async mutex that guards a stretch of code and holds no data. Tasks get it in order of arrival, so a task that
/// takes it in a loop cannot starve the others.
#[derive(Default)]
pub struct Lock {
    /// The ticket numbers of the holder, which is first, and of the waiters.
    queue: RefCell<VecDeque<u64>>,
    released: Signal,
}

impl Lock {
    pub fn is_held(&self) -> bool {
        !self.queue.borrow().is_empty()
    }

    /// Waits for the lock, and returns a guard that releases it when dropped.
    pub async fn acquire(&self) -> impl Drop {
        /// Leaves the queue when dropped, whether its task holds the lock or has given up waiting.
        struct Ticket<'a> {
            lock: &'a Lock,
            number: u64,
        }

        impl Drop for Ticket<'_> {
            fn drop(&mut self) {
                self.lock
                    .queue
                    .borrow_mut()
                    .retain(|&number| number != self.number);
                self.lock.released.notify();
            }
        }

        let number = self.queue.borrow().back().map_or(0, |last| last + 1);
        let ticket = Ticket { lock: self, number };
        self.queue.borrow_mut().push_back(ticket.number);
        self.released
            .until(|| self.queue.borrow().front() == Some(&ticket.number))
            .await;
        ticket
    }
}

/// Runs `work` until it finishes or `interruption` does.
///
/// Returns `Some` with the output of `work` if `work` finished, and `None` if `interruption` finished while `work` was
/// still pending. `work` is polled first, so it wins if both are ready. The output of `interruption` is discarded, and
/// the unfinished future is dropped, which cancels it.
///
/// For example, `race(reply, E::sleep(timeout)).await` is `None` on a timeout.
pub async fn race<T>(work: impl Future<Output = T>, interruption: impl Future) -> Option<T> {
    let mut work = pin!(work);
    let mut interruption = pin!(interruption);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => interruption.as_mut().poll(cx).map(|_| None),
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::task::Context;

    use super::*;

    #[test]
    fn a_lock_goes_to_the_longest_waiter_that_still_wants_it() {
        let lock = Lock::default();
        let mut cx = Context::from_waker(Waker::noop());
        let mut holder = Box::pin(lock.acquire());
        let mut leaver = Box::pin(lock.acquire());
        let mut waiter = Box::pin(lock.acquire());
        let mut newcomer = Box::pin(lock.acquire());
        let held = holder.as_mut().poll(&mut cx);
        assert!(held.is_ready());
        assert!(leaver.as_mut().poll(&mut cx).is_pending() && waiter.as_mut().poll(&mut cx).is_pending());
        drop((leaver, held));
        assert!(newcomer.as_mut().poll(&mut cx).is_pending());
        assert!(waiter.as_mut().poll(&mut cx).is_ready());
    }
}
