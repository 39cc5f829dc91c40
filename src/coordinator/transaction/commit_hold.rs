//! Holds back decisions to commit while a backup finds its cut, so that no transaction is in the backup in part.
//!
//! A hold is not stored, and ends by itself. So a backup does not rely on it, and compares two *commit stamps* instead.

use std::sync::Arc;
use std::time::Instant;

use super::{Coordinator, State};

#[derive(Default)]
pub(super) struct CommitHold {
    until: Option<Instant>,
    /// The value of [`Coordinator::commit_stamp`]. Each decision to commit clears it.
    pub stamp: Option<u64>,
}

impl Coordinator {
    /// Refuses to decide commits before `until`, in place of any earlier hold. `None` ends the hold.
    pub fn hold_commits(&mut self, until: Option<Instant>) {
        self.hold.until = until;
    }

    /// Returns the time at which the hold ends, if there is one at `now`.
    pub fn commits_held_until(&self, now: Instant) -> Option<Instant> {
        self.hold.until.filter(|until| now < *until)
    }

    /// Returns a number that stays the same until a commit is decided, or the coordinator is loaded again. It then
    /// becomes the caller's `random` number.
    pub fn commit_stamp(&mut self, random: u64) -> u64 {
        *self.hold.stamp.get_or_insert(random)
    }

    /// Returns the transactional ids whose commit is decided, but whose markers are still being written.
    pub fn unfinished_commits(&self) -> Vec<Arc<str>> {
        let entries = self.entries.iter();
        let unfinished = entries.filter(|(_, entry)| entry.txn.state == State::PrepareCommit);
        unfinished.map(|(id, _)| id.clone()).collect()
    }
}
