//! An amount of something that a shard's tasks share, such as bytes of memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// An amount, and a number that keeps equal ones in order of arrival.
type Place = (usize, u64);

/// The smallest waiter goes first, so many large ones cannot hold up a small one. An amount above the
/// capacity is given when nothing else is out. It holds one entry for each wait in progress.
pub struct Budget {
    capacity: usize,
    used: Cell<usize>,
    line: RefCell<BTreeMap<Place, Waker>>,
    arrivals: Cell<u64>,
}

/// Goes back to its budget when it is dropped.
pub struct Share<'a> {
    budget: &'a Budget,
    pub amount: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: Cell::new(0), line: RefCell::default(), arrivals: Cell::new(0) }
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn has_waiters(&self) -> bool {
        !self.line.borrow().is_empty()
    }

    pub fn try_take(&self, amount: usize) -> Option<Share<'_>> {
        let fits = self.used.get() == 0 || self.used.get() + amount <= self.capacity;
        let is_next = self.line.borrow().first_key_value().is_none_or(|((least, _), _)| amount < *least);
        (fits && is_next).then(|| self.give(amount))
    }

    fn give(&self, amount: usize) -> Share<'_> {
        self.used.update(|used| used + amount);
        Share { budget: self, amount }
    }

    pub async fn take(&self, amount: usize) -> Share<'_> {
        struct Waiting<'a>(&'a Budget, Place);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.line.borrow_mut().remove(&self.1);
                self.0.wake_next();
            }
        }

        if let Some(share) = self.try_take(amount) {
            return share;
        }
        let waiting = Waiting(self, (amount, self.arrivals.replace(self.arrivals.get() + 1)));
        poll_fn(|cx| {
            let mut line = self.line.borrow_mut();
            line.insert(waiting.1, cx.waker().clone());
            let is_next = line.first_key_value().is_some_and(|(first, _)| *first == waiting.1);
            let fits = self.used.get() == 0 || self.used.get() + amount <= self.capacity;
            if is_next && fits { Poll::Ready(self.give(amount)) } else { Poll::Pending }
        })
        .await
    }

    /// Returns an amount that [`Share::keep`] has kept.
    pub fn give_back(&self, amount: usize) {
        self.used.update(|used| used - amount);
        self.wake_next();
    }

    fn wake_next(&self) {
        if let Some((_, waker)) = self.line.borrow().first_key_value() {
            waker.wake_by_ref();
        }
    }
}

impl Share<'_> {
    /// Gives the amount, for a holder that cannot borrow the budget. It must call [`Budget::give_back`].
    pub fn keep(self) -> usize {
        std::mem::ManuallyDrop::new(self).amount
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.budget.give_back(self.amount);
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
        let [mut huge, mut first, mut second] = [50, 6, 6].map(|amount| Box::pin(budget.take(amount)));
        assert!(
            [&mut huge, &mut first, &mut second].iter_mut().all(|it| it.as_mut().poll(&mut cx).is_pending())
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
