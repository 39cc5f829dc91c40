//! Frees a journal's oldest file, by having its entries written and synced in their segments.

use std::cell::Cell;
use std::rc::Rc;

use futures_util::{StreamExt, stream};

use super::files::UsedFile;
use super::{Journal, State};
use crate::runtime::env::Disk;
use crate::storage::log::Log;

/// The oldest file is freed before the journal is half full if the journal holds this many bytes for each log that has
/// entries in that file. That keeps the journal, and so a replay, short when few partitions are busy.
const BYTES_WORTH_A_SYNC: u64 = 2 << 20;
/// The counterpart of [`BYTES_WORTH_A_SYNC`] for a journal without syncs, where the logs only have to write the batches
/// that they hold in memory.
const BYTES_WORTH_A_WRITE: u64 = 128 << 10;
/// The number of concurrent syncs is chosen so that they cover about this many bytes together, because the journal's
/// own writes queue behind those syncs.
const BYTES_SYNCED_AT_ONCE: u64 = 4 << 20;
const MAX_SYNCS_AT_ONCE: u64 = 16;

/// The progress of a *round*, which flushes the logs that depend on the oldest file.
#[derive(Clone, Copy)]
struct FlushRound {
    logs: u64,
    finished_logs: u64,
    used_bytes_at_start: u64,
}

/// The state of the task that frees files.
#[derive(Default)]
pub(super) struct FreeingState {
    /// The round that is in progress.
    round: Cell<Option<FlushRound>>,
    /// Whether the last round ended without freeing the file.
    has_failed: Cell<bool>,
}

impl FreeingState {
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    /// Returns whether groups are filling the journal faster than the current [`FlushRound`] frees it, and so must
    /// wait. With thousands of partitions a round takes seconds. A quarter of the space that was free at the round's
    /// start may be used at once, and the rest in proportion to the logs that the round has finished, so that producers
    /// slow down evenly and do not stop.
    pub fn is_outpaced(&self, used_bytes: u64, capacity_bytes: u64) -> bool {
        self.round.get().is_some_and(
            |FlushRound {
                 logs,
                 finished_logs,
                 used_bytes_at_start,
             }| {
                let free_bytes = capacity_bytes.saturating_sub(used_bytes_at_start);
                let given_at_once = free_bytes / 4;
                used_bytes
                    > used_bytes_at_start
                        + given_at_once
                        + (free_bytes - given_at_once) / logs * finished_logs
            },
        )
    }
}

impl<D: Disk> UsedFile<D> {
    /// Returns the online logs whose own files do not yet safely hold all of the file's entries. An offline log holds
    /// back files through [`Journal::keep_entries_of`] instead.
    fn dependent_logs(&self) -> impl Iterator<Item = Rc<Log<D>>> {
        self.entry_ends.iter().filter_map(|entry| {
            let log = entry.log.upgrade().filter(|log| log.is_online())?;
            let is_dependent =
                log.safe_in_segments() < entry.end || log.share_version_in_file() < entry.share_version;
            is_dependent.then_some(log)
        })
    }
}

impl<D: Disk> Journal<D> {
    /// Returns whether the logs of the oldest file should be flushed now, and not left to their own checkpoints.
    pub(super) fn should_free_oldest_file(&self) -> bool {
        let files = self.files.borrow();
        let Some(oldest) = files.oldest_finished(self.progress.finished_below()) else {
            return false;
        };
        let worth_bytes = if self.is_synced {
            BYTES_WORTH_A_SYNC
        } else {
            BYTES_WORTH_A_WRITE
        };
        self.state.get() == State::Failed
            || self.preparing.is_at_limit()
            || files.used_bytes()
                >= (files.capacity_bytes() / 2).min(oldest.entry_ends.len() as u64 * worth_bytes)
    }

    /// Frees the oldest file if it is completely written, no online log depends on it, and no offline log has called
    /// [`Self::keep_entries_of`]. Returns whether the file was freed.
    fn try_free_oldest_file(&self) -> bool {
        let mut files = self.files.borrow_mut();
        let oldest = files.oldest_finished(self.progress.finished_below());
        let is_free = self.failed_logs.borrow().is_empty()
            && oldest.is_some_and(|file| file.dependent_logs().next().is_none());
        if is_free {
            files.free_oldest();
            self.freeing.has_failed.set(false);
            self.changed.notify();
        }
        is_free
    }

    /// Runs one round: flushes the logs that depend on the oldest file, a few at a time.
    async fn flush_dependent_logs(&self) {
        let logs: Vec<_> = {
            let files = self.files.borrow();
            let oldest = files.oldest_finished(self.progress.finished_below());
            oldest.into_iter().flat_map(UsedFile::dependent_logs).collect()
        };
        let used_bytes = self.files.borrow().used_bytes();
        let round = &self.freeing.round;
        let log_count = logs.len().max(1) as u64;
        // Each log has about `used_bytes / log_count` bytes to sync. Two syncs may overlap however large they are.
        let at_once = (BYTES_SYNCED_AT_ONCE * log_count / used_bytes.max(1)).clamp(2, MAX_SYNCS_AT_ONCE);
        round.set(Some(FlushRound {
            logs: log_count,
            finished_logs: 0,
            used_bytes_at_start: used_bytes,
        }));
        let syncing = stream::iter(logs).for_each_concurrent(at_once as usize, async |log| {
            if !self.is_closed() {
                log.flush_to_segments().await;
            }
            round.update(|round| {
                round.map(|round| FlushRound {
                    finished_logs: round.finished_logs + 1,
                    ..round
                })
            });
            self.writable.notify();
        });
        syncing.await;
        round.set(None);
        self.writable.notify();
    }

    /// Runs the task that frees files, until the journal closes.
    pub(super) async fn run_file_freer(&self) {
        loop {
            let is_due = || {
                while self.try_free_oldest_file() {}
                self.should_free_oldest_file()
            };
            self.changed.until(|| self.is_closed() || is_due()).await;
            if self.is_closed() {
                return;
            }
            self.flush_dependent_logs().await;
            if !self.try_free_oldest_file() {
                self.freeing.has_failed.set(true);
                self.writable.notify();
                self.pause().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_free_space_is_given_out_in_step_with_the_syncs() {
        let freeing = FreeingState::default();
        assert!(!freeing.is_outpaced(1000, 1000));
        for (finished_logs, allowed_bytes) in [(0, 700), (5, 850), (10, 1000)] {
            freeing.round.set(Some(FlushRound {
                logs: 10,
                finished_logs,
                used_bytes_at_start: 600,
            }));
            assert!(
                !freeing.is_outpaced(allowed_bytes, 1000) && freeing.is_outpaced(allowed_bytes + 1, 1000)
            );
        }
    }
}
