//! How the tasks of one shard wait for each other.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;

/// Tells waiting tasks that some state has changed. It holds one entry for each wait in progress.
#[derive(Default)]
pub struct Signal(Rc<RefCell<Slab<Waker>>>);

/// Keeps a task subscribed to a [`Signal`] until it is dropped.
pub struct Subscription {
    wakers: Rc<RefCell<Slab<Waker>>>,
    key: usize,
}

impl Signal {
    #[inline]
    pub fn notify(&self) {
        self.0.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    pub fn subscribe(&self, waker: &Waker) -> Subscription {
        Subscription { key: self.0.borrow_mut().insert(waker.clone()), wakers: self.0.clone() }
    }

    /// Waits until `condition` holds. Whoever may have made it true must notify.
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

/// Lets one task at a time through a stretch of code that awaits, in the order they came. A task
/// that takes it in a loop therefore cannot starve the others.
#[derive(Default)]
pub struct Lock {
    /// The tickets of the holder and of those who wait.
    line: RefCell<VecDeque<u64>>,
    released: Signal,
}

impl Lock {
    pub fn is_held(&self) -> bool {
        !self.line.borrow().is_empty()
    }

    pub async fn hold(&self) -> impl Drop {
        struct Ticket<'a>(&'a Lock, u64);

        impl Drop for Ticket<'_> {
            fn drop(&mut self) {
                self.0.line.borrow_mut().retain(|&number| number != self.1);
                self.0.released.notify();
            }
        }

        let ticket = Ticket(self, self.line.borrow().back().map_or(0, |last| last + 1));
        self.line.borrow_mut().push_back(ticket.1);
        self.released.until(|| self.line.borrow().front() == Some(&ticket.1)).await;
        ticket
    }
}

/// Runs `work`, or gives `None` if `interruption` finishes first.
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
        let [mut holder, mut leaver, mut waiter, mut newcomer] = [(); 4].map(|()| Box::pin(lock.hold()));
        let held = holder.as_mut().poll(&mut cx);
        assert!(held.is_ready());
        assert!(leaver.as_mut().poll(&mut cx).is_pending() && waiter.as_mut().poll(&mut cx).is_pending());
        drop((leaver, held));
        assert!(newcomer.as_mut().poll(&mut cx).is_pending());
        assert!(waiter.as_mut().poll(&mut cx).is_ready());
    }
}
