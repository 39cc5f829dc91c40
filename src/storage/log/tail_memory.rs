//! The memory for the tails of all a shard's logs. A tail whose batches are in the journal may wait there to make
//! one large write. The one that has waited longest is written when memory gets short, and each within a second.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::{Log, Storage};
use crate::runtime::env::Disk;

const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The task that ends those waits wakes no more often than this.
const TIMER_STEP: Duration = Duration::from_millis(10);

struct WaitingTail<D: Disk> {
    log: Weak<Log<D>>,
    since: Instant,
}

pub(in crate::storage) struct TailMemory<D: Disk> {
    budget_bytes: usize,
    held_bytes: Cell<usize>,
    /// The part of that which no writer has been told to write yet.
    waiting_bytes: Cell<usize>,
    /// Oldest first, with at most one entry for each log.
    waiting: RefCell<VecDeque<WaitingTail<D>>>,
    has_timer: Cell<bool>,
}

impl<D: Disk> TailMemory<D> {
    pub fn new(budget_bytes: usize) -> Self {
        let (held_bytes, waiting_bytes, waiting, has_timer) = Default::default();
        Self { budget_bytes, held_bytes, waiting_bytes, waiting, has_timer }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.get()
    }

    /// The memory that will be freed as soon as the disk has taken it.
    pub fn writing_bytes(&self) -> usize {
        self.held_bytes.get().saturating_sub(self.waiting_bytes.get())
    }

    pub fn is_over_budget(&self) -> bool {
        self.held_bytes.get() > self.budget_bytes
    }

    /// Counts memory that a tail has taken, as waiting.
    #[inline]
    pub fn hold(&self, bytes: usize) {
        self.held_bytes.update(|held| held + bytes);
        self.waiting_bytes.update(|waiting| waiting + bytes);
    }

    pub fn end_wait(&self, bytes: usize) {
        self.waiting_bytes.update(|waiting| waiting - bytes);
    }

    pub fn release(&self, bytes: usize) {
        self.held_bytes.update(|held| held - bytes);
    }

    /// Has [`Log::end_tail_wait`] called when the log's tail has waited long enough.
    pub fn begin_wait(&self, log: &Rc<Log<D>>) {
        self.waiting.borrow_mut().push_back(WaitingTail { log: Rc::downgrade(log), since: D::now() });
        if !self.has_timer.replace(true) {
            D::spawn(Self::end_long_waits(log.storage.clone()));
        }
    }

    /// Starts writing early enough that the rest of the budget holds what arrives meanwhile.
    #[inline]
    pub fn write_oldest_if_short(&self) {
        while self.waiting_bytes.get() > self.budget_bytes / 4 * 3 && self.end_oldest_wait() {}
    }

    fn end_oldest_wait(&self) -> bool {
        let oldest = self.waiting.borrow_mut().pop_front();
        oldest.map(|oldest| oldest.log.upgrade().inspect(|log| log.end_tail_wait())).is_some()
    }

    async fn end_long_waits(storage: Rc<Storage<D>>) {
        let tails = &storage.tails;
        let next_due = || tails.waiting.borrow().front().map(|oldest| oldest.since + LONGEST_WAIT);
        while let Some(due) = next_due() {
            D::sleep_until(due + TIMER_STEP).await;
            let now = D::now();
            while next_due().is_some_and(|due| due <= now) {
                tails.end_oldest_wait();
            }
        }
        tails.has_timer.set(false);
    }
}
