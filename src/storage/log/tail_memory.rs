//! Accounts for the memory of all of a shard's tails, and decides when each is written.
//!
//! A tail whose batches are in the journal may wait in memory, so that it grows into one large write. The tail that has
//! waited longest is written when memory gets short, and every tail within about a second.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::{Log, Storage};
use crate::runtime::env::Disk;

/// The longest that a tail waits before it is written.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The timer task sleeps this much beyond a deadline, so that one wake-up serves the tails whose deadlines are close
/// together.
const TIMER_STEP: Duration = Duration::from_millis(10);

struct WaitingTail<D: Disk> {
    log: Weak<Log<D>>,
    since: Instant,
}

pub(in crate::storage) struct TailMemory<D: Disk> {
    budget_bytes: usize,
    /// The memory of all tails.
    held_bytes: Cell<usize>,
    /// The part of `held_bytes` that no writer task has been asked to write yet.
    waiting_bytes: Cell<usize>,
    /// The waiting tails, oldest first, with at most one entry for each log.
    waiting: RefCell<VecDeque<WaitingTail<D>>>,
    /// Whether the timer task is running.
    has_timer: Cell<bool>,
}

impl<D: Disk> TailMemory<D> {
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            budget_bytes,
            held_bytes: Cell::new(0),
            waiting_bytes: Cell::new(0),
            waiting: RefCell::default(),
            has_timer: Cell::new(false),
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.get()
    }

    /// Returns the memory of the batches that the writer tasks have been asked to write, and have not written yet.
    pub fn writing_bytes(&self) -> usize {
        self.held_bytes.get().saturating_sub(self.waiting_bytes.get())
    }

    pub fn is_over_budget(&self) -> bool {
        self.held_bytes.get() > self.budget_bytes
    }

    /// Counts memory that a tail has taken. It counts as waiting until [`Self::end_wait`].
    #[inline]
    pub fn hold(&self, bytes: usize) {
        self.held_bytes.update(|held| held + bytes);
        self.waiting_bytes.update(|waiting| waiting + bytes);
    }

    /// Records that a writer task has been asked to write this much of the waiting memory.
    pub fn end_wait(&self, bytes: usize) {
        self.waiting_bytes.update(|waiting| waiting - bytes);
    }

    /// Records that a tail has freed this much memory.
    pub fn release(&self, bytes: usize) {
        self.held_bytes.update(|held| held - bytes);
    }

    /// Arranges for [`Log::end_tail_wait`] to be called when the log's tail has waited long enough.
    pub fn begin_wait(&self, log: &Rc<Log<D>>) {
        self.waiting.borrow_mut().push_back(WaitingTail {
            log: Rc::downgrade(log),
            since: D::now(),
        });
        if !self.has_timer.replace(true) {
            D::spawn(Self::run_timer(log.storage.clone()));
        }
    }

    /// Has the oldest tails written while more than three quarters of the budget is waiting. The last quarter holds the
    /// batches that arrive during those writes.
    #[inline]
    pub fn write_oldest_if_short(&self) {
        while self.waiting_bytes.get() > self.budget_bytes / 4 * 3 && self.end_oldest_wait() {}
    }

    /// Has the tail that has waited longest written. Returns `false` if none is waiting.
    fn end_oldest_wait(&self) -> bool {
        let oldest = self.waiting.borrow_mut().pop_front();
        let Some(oldest) = oldest else { return false };
        if let Some(log) = oldest.log.upgrade() {
            log.end_tail_wait();
        }
        true
    }

    /// The timer task. It has each tail written once its wait is over, and ends when no tail is waiting.
    async fn run_timer(storage: Rc<Storage<D>>) {
        let tails = &storage.tails;
        let next_due = || {
            tails
                .waiting
                .borrow()
                .front()
                .map(|oldest| oldest.since + LONGEST_WAIT)
        };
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
