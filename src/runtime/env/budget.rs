//! A semaphore for an amount that the tasks of one shard share, such as bytes of memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// A waiter's position in the queue. Smaller amounts come first, and equal amounts are in order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    amount: usize,
    arrival: u64,
}

/// Hands out shares of a fixed capacity, and makes a task wait until its share fits.
///
/// The waiter that wants the least goes first, so many large requests cannot hold up a small one. An amount above the
/// capacity is granted when nothing else is in use, since it would otherwise wait for ever.
pub struct Budget {
    capacity: usize,
    used: Cell<usize>,
    /// One entry for each wait in progress.
    waiters: RefCell<BTreeMap<QueuePosition, Waker>>,
    arrivals: Cell<u64>,
}

/// An amount taken from a [`Budget`]. Dropping the share returns the amount.
pub struct Share<'a> {
    budget: &'a Budget,
    pub amount: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            used: Cell::new(0),
            waiters: RefCell::default(),
            arrivals: Cell::new(0),
        }
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.borrow().is_empty()
    }

    /// Takes `amount` without waiting. Returns `None` if it does not fit, or if a waiter is ahead of it.
    pub fn try_take(&self, amount: usize) -> Option<Share<'_>> {
        let is_next = self
            .waiters
            .borrow()
            .first_key_value()
            .is_none_or(|(first, _)| amount < first.amount);
        (self.fits(amount) && is_next).then(|| self.grant(amount))
    }

    fn fits(&self, amount: usize) -> bool {
        self.used.get() == 0 || self.used.get() + amount <= self.capacity
    }

    fn grant(&self, amount: usize) -> Share<'_> {
        self.used.update(|used| used + amount);
        Share { budget: self, amount }
    }

    /// Waits until `amount` fits and no other waiter is ahead, and then takes it.
    pub async fn take(&self, amount: usize) -> Share<'_> {
        /// Leaves the queue when the wait ends or is cancelled, and lets the next waiter try.
        struct Waiting<'a> {
            budget: &'a Budget,
            position: QueuePosition,
        }

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.budget.waiters.borrow_mut().remove(&self.position);
                self.budget.wake_next();
            }
        }

        if let Some(share) = self.try_take(amount) {
            return share;
        }
        let arrival = self.arrivals.replace(self.arrivals.get() + 1);
        let waiting = Waiting {
            budget: self,
            position: QueuePosition { amount, arrival },
        };
        poll_fn(|cx| {
            let mut waiters = self.waiters.borrow_mut();
            waiters.insert(waiting.position, cx.waker().clone());
            let is_next = waiters
                .first_key_value()
                .is_some_and(|(first, _)| *first == waiting.position);
            if is_next && self.fits(amount) {
                Poll::Ready(self.grant(amount))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    /// Releases an amount that [`Share::into_amount`] has left in use.
    pub fn release(&self, amount: usize) {
        self.used.update(|used| used - amount);
        self.wake_next();
    }

    fn wake_next(&self) {
        if let Some((_, waker)) = self.waiters.borrow().first_key_value() {
            waker.wake_by_ref();
        }
    }
}

impl Share<'_> {
    /// Ends the share but leaves its amount in use, for a holder that cannot keep a borrow of the budget. The holder
    /// must later pass the amount to [`Budget::release`].
    pub fn into_amount(self) -> usize {
        std::mem::ManuallyDrop::new(self).amount
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.budget.release(self.amount);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Context;

    use super::*;

    #[test]
    fn the_smallest_waiter_goes_first_and_an_oversized_one_goes_alone() {
        let budget = Budget::new(10);
        let mut cx = Context::from_waker(Waker::noop());
        let held = budget.try_take(8).unwrap();
        let mut huge = Box::pin(budget.take(50));
        let mut first = Box::pin(budget.take(6));
        let mut second = Box::pin(budget.take(6));
        assert!(
            [&mut huge, &mut first, &mut second]
                .iter_mut()
                .all(|waiter| waiter.as_mut().poll(&mut cx).is_pending())
        );
        assert!(budget.try_take(2).is_some() && budget.try_take(3).is_none());
        drop(held);
        assert!(budget.try_take(6).is_none());
        assert!(huge.as_mut().poll(&mut cx).is_pending() && second.as_mut().poll(&mut cx).is_pending());
        let taken = first.as_mut().poll(&mut cx);
        assert!(taken.is_ready() && second.as_mut().poll(&mut cx).is_pending());
        drop((second, taken));
        assert!(huge.as_mut().poll(&mut cx).is_ready());
        assert_eq!((budget.used(), budget.has_waiters()), (0, false));
    }
}
