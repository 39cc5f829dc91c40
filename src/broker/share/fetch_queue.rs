//! Lets the fetches of one group take a partition's records in the order of their arrival.
//!
//! Only the first fetch in the queue may acquire records, and only it is woken when there are more. When it leaves, the
//! next one is woken. So one new record does not wake hundreds of idle consumers, and a quick consumer cannot starve
//! them. No two fetches read the same batches either. A fetch that waits for more bytes than there are *steps aside*: it
//! leaves the queue, and joins it again when the log changes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Waker;

use super::partition::SharePartition;
use crate::runtime::env::{Env, Signal, Subscription};

/// It has at most one entry for each connection.
#[derive(Default)]
pub(super) struct FetchQueue {
    wakers_by_ticket: RefCell<BTreeMap<u64, Waker>>,
    next_ticket: Cell<u64>,
    /// Wakes the first fetch when the log changes.
    log_subscription: Cell<Option<Subscription>>,
}

impl FetchQueue {
    fn join(&self, waker: &Waker, log_changed: &Signal) -> u64 {
        let ticket = self.next_ticket.replace(self.next_ticket.get() + 1);
        self.wakers_by_ticket.borrow_mut().insert(ticket, waker.clone());
        if self.is_first(ticket) {
            self.log_subscription.set(Some(log_changed.subscribe(waker)));
        }
        ticket
    }

    fn leave(&self, ticket: u64, log_changed: &Signal) {
        let was_first = self.is_first(ticket);
        let mut wakers = self.wakers_by_ticket.borrow_mut();
        wakers.remove(&ticket);
        if was_first {
            let next = wakers.values().next().inspect(|waker| waker.wake_by_ref());
            self.log_subscription
                .set(next.map(|waker| log_changed.subscribe(waker)));
        }
    }

    fn is_first(&self, ticket: u64) -> bool {
        self.wakers_by_ticket.borrow().keys().next() == Some(&ticket)
    }

    pub fn wake_first(&self) {
        (self.wakers_by_ticket.borrow().values().next()).inspect(|waker| waker.wake_by_ref());
    }
}

/// A fetch's place in the queue of one partition. Dropping it leaves the queue.
pub struct Place<E: Env> {
    pub partition: Rc<SharePartition<E>>,
    ticket: u64,
    /// Wakes a fetch that has stepped aside, whose ticket is no longer in the queue.
    log_subscription: Option<Subscription>,
}

impl<E: Env> Place<E> {
    /// Joins the end of the queue. `waker` is woken when the fetch may have records to acquire.
    pub fn take(partition: Rc<SharePartition<E>>, waker: &Waker) -> Self {
        let ticket = partition.fetches.join(waker, partition.leader.log.changed());
        Self {
            partition,
            ticket,
            log_subscription: None,
        }
    }

    /// Returns whether the fetch may acquire records now.
    pub fn has_turn(&self) -> bool {
        self.partition.fetches.is_first(self.ticket) && self.partition.may_acquire()
    }

    pub fn is_behind_others(&self) -> bool {
        !self.has_stepped_aside() && !self.partition.fetches.is_first(self.ticket)
    }

    /// Leaves the queue. `waker` is then woken at each change of the log or of its share state.
    pub fn step_aside(&mut self, waker: &Waker) {
        let log_changed = self.partition.leader.log.changed();
        self.partition.fetches.leave(self.ticket, log_changed);
        self.log_subscription = Some(log_changed.subscribe(waker));
    }

    pub fn has_stepped_aside(&self) -> bool {
        self.log_subscription.is_some()
    }
}

impl<E: Env> Drop for Place<E> {
    fn drop(&mut self) {
        let partition = &self.partition;
        partition
            .fetches
            .leave(self.ticket, partition.leader.log.changed());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct WakeCount(AtomicUsize);

    impl Wake for WakeCount {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn only_the_longest_waiting_fetch_is_woken() {
        let (queue, log_changed) = (FetchQueue::default(), Signal::default());
        let fetches = [(); 3].map(|()| Arc::<WakeCount>::default());
        let take_wakes = || fetches.each_ref().map(|count| count.0.swap(0, Relaxed));
        let [first, second, third] = (fetches.clone()).map(|count| queue.join(&count.into(), &log_changed));
        log_changed.notify();
        queue.wake_first();
        assert_eq!(take_wakes(), [2, 0, 0]);

        queue.leave(second, &log_changed);
        assert_eq!(take_wakes(), [0, 0, 0]);
        queue.leave(first, &log_changed);
        log_changed.notify();
        assert_eq!(take_wakes(), [0, 0, 2]);

        queue.leave(third, &log_changed);
        log_changed.notify();
        assert_eq!(take_wakes(), [0, 0, 0]);
    }
}
