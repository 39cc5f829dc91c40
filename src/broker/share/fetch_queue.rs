//! Lets the fetches of one group take a partition's records in the order of their arrival.
//!
//! Only the first fetch in the queue may acquire records, and only it is woken when there are more. When it leaves, the
//! next one is woken. So one new record does not wake hundreds of idle consumers, and a quick consumer cannot starve
//! them. No two fetches read the same batches either.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::task::Waker;

use super::partition::SharePartition;
use super::partitions::ShareSettings;
use crate::protocol::ids::Offset;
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
}

impl<E: Env> Place<E> {
    /// Joins the end of the queue. `waker` is woken when [`Self::offsets_to_read`] may have changed.
    pub fn take(partition: Rc<SharePartition<E>>, waker: &Waker) -> Self {
        let ticket = partition.fetches.join(waker, partition.leader.log.changed());
        Self { partition, ticket }
    }

    /// Returns whether the fetch may acquire records now.
    pub fn has_turn(&self) -> bool {
        self.partition.fetches.is_first(self.ticket) && self.partition.may_acquire()
    }

    /// Returns the offsets that hold the next `max_records` records, if it is the fetch's turn and there are any.
    pub fn offsets_to_read(&self, max_records: i64, settings: &ShareSettings) -> Option<Range<Offset>> {
        if !self.has_turn() {
            return None;
        }
        let log = &self.partition.leader.log;
        let readable_end = match settings.reads_committed {
            true => log.last_stable_offset(),
            false => log.high_watermark(),
        };
        (self.partition.deliveries.borrow()).offsets_to_read(max_records, readable_end, &settings.rules)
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
