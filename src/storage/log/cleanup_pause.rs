//! Pauses a log's retention, compaction and DeleteRecords while a backup copies the log. It also keeps the first two from
//! records that await a dead letter.
//!
//! During a backup, compaction could otherwise remove a key's value at the backup's cut in favour of a newer value that
//! the backup lacks. A pause exists only in this log's memory, so a backup cannot rely on it. It compares two *compaction
//! stamps* instead.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Log;
use crate::config::AgeAndSize;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::delivery_state::StoredState;

#[derive(Default)]
pub(super) struct CleanupPause {
    until: Cell<Option<Instant>>,
    /// The value of [`Log::compaction_stamp`]. Each compaction pass clears it.
    pub stamp: Cell<Option<u64>>,
}

impl<D: Disk> Log<D> {
    /// Pauses retention and compaction for `duration`, in place of any earlier pause. A running compaction pass ends
    /// early, and [`Self::wait_for_cleanup`] waits for that.
    pub fn pause_cleanup(&self, duration: Duration) {
        let until = (!duration.is_zero()).then(|| D::now() + duration);
        self.pause.until.set(until);
    }

    /// Waits until no task is changing the log's segments.
    pub async fn wait_for_cleanup(&self) {
        drop(self.rewriting.acquire().await);
    }

    /// Returns a random number that stays the same until a compaction pass begins, or the log is opened again.
    pub fn compaction_stamp(&self) -> u64 {
        let stamp = self.pause.stamp.get().unwrap_or_else(D::random);
        self.pause.stamp.set(Some(stamp));
        stamp
    }

    /// Returns whether cleanup is paused. A disk that is running out of space overrides the pause, because a backup must
    /// not make the node refuse producers.
    pub fn is_cleanup_paused(&self) -> bool {
        self.pause.until.get().is_some_and(|until| D::now() < until) && !self.storage.disk_budget.is_low()
    }

    /// Returns the first offset that a share group has yet to copy to its dead-letter topic, or the largest offset if
    /// there is none. Retention and compaction stop there, also on followers, since one of them may have to do the job.
    /// As with a pause, a disk that is running out of space overrides this.
    pub(super) fn kept_for_dead_letters_from(&self) -> Offset {
        let share = self.share.get().filter(|_| !self.storage.disk_budget.is_low());
        let first = share.and_then(|share| {
            let state = share.state.borrow();
            let firsts = state.values().filter_map(|(value, valid_below)| {
                StoredState::first_dead_letter_in(value).filter(|&first| first < valid_below)
            });
            firsts.min()
        });
        first.unwrap_or(Offset(i64::MAX))
    }

    /// Returns the limits of the whole log that apply at this moment.
    pub(super) fn retention(&self) -> AgeAndSize {
        let settings = self.settings();
        let AgeAndSize { ms, bytes } = settings.retention();
        let has_limits = !self.is_cleanup_paused();
        AgeAndSize {
            ms: (ms.filter(|_| has_limits)).map(|ms| settings.time_in_backup.extend(ms, D::wall_ms())),
            bytes: bytes.filter(|_| has_limits),
        }
    }
}
