//! Scrubs a log, which means reading it step by step to find damage, and reports whether the log has any.

use std::cell::Cell;

use super::integrity::DamagedRange;
use super::scan::Scan;
use super::verification::{VERIFY_WINDOW_BYTES, VerifyOutcome};
use super::{Log, LogError};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// A scrub step ends with the batch that takes it past this many bytes.
const STEP_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ScrubStatus {
    /// The log has not been read through since it was opened.
    #[default]
    Never,
    /// There is a sign of damage, so the shard's `Scrubber` reads this log before the others.
    Due,
    /// The log has been read through since the last sign of damage.
    Complete,
}

#[derive(Default)]
pub(super) struct ScrubState {
    /// Whether any damage has been found since the log was opened. If not, the segments need not be asked for their
    /// damaged ranges.
    has_found_damage: Cell<bool>,
    status: Cell<ScrubStatus>,
}

/// The outcome of one step of a scrub.
pub struct ScrubStep {
    pub read_bytes: u64,
    /// The offset at which the next step starts, or `None` at the log's end.
    pub next: Option<Offset>,
}

impl<D: Disk> Log<D> {
    /// Returns whether the log has damaged records that may still be read, or a damaged `.txnindex`.
    pub fn is_damaged(&self) -> bool {
        self.first_damage().is_some() || self.has_damaged_abort_index()
    }

    /// Returns the first damaged range that may still be read. Consumers read from the log start offset on, but a
    /// follower that lags also copies the batches before it, for as long as their segment is stored.
    pub fn first_damage(&self) -> Option<DamagedRange> {
        self.first_damage_from(if self.has_other_replicas() {
            self.first_stored_offset()
        } else {
            self.local_start_offset()
        })
    }

    /// Returns the first damaged range that has records at `start` or later.
    pub fn first_damage_from(&self, start: Offset) -> Option<DamagedRange> {
        if !self.scrub.has_found_damage.get() {
            return None;
        }
        self.segments
            .all()
            .iter()
            .find_map(|segment| segment.integrity.first_damage(|range| range.to.offset > start))
    }

    /// Returns whether a `.txnindex` is damaged. Opening the log again rebuilds it from the segments.
    pub fn has_damaged_abort_index(&self) -> bool {
        self.scrub.has_found_damage.get()
            && self
                .segments
                .all()
                .iter()
                .any(|segment| segment.is_abort_index_damaged.get())
    }

    /// Records that damage was found. Where there is some there may be more, so the rest of the log is scrubbed next.
    pub(super) fn note_damage(&self) {
        self.scrub.has_found_damage.set(true);
        self.scrub.status.set(ScrubStatus::Due);
        self.storage.damage_stats.note_change();
    }

    /// Has the shard's `Scrubber` read this log before the others.
    pub fn request_scrub(&self) {
        if self.scrub.status.replace(ScrubStatus::Due) != ScrubStatus::Due {
            self.storage.damage_stats.note_change();
        }
    }

    pub fn is_scrub_due(&self) -> bool {
        self.scrub.status.get() == ScrubStatus::Due
    }

    /// Returns whether all of the log has been read since it was opened, and since the last sign of damage.
    pub fn is_scrubbed(&self) -> bool {
        self.scrub.status.get() == ScrubStatus::Complete
    }

    /// Records that the scrub has taken every step from the log's start to its end.
    pub fn note_scrubbed(&self) {
        if self.scrub.status.replace(ScrubStatus::Complete) == ScrubStatus::Due {
            self.storage.damage_stats.note_change();
        }
    }

    /// Runs one scrub step. It verifies the stored batches from about `offset` on, even if they were verified before.
    pub async fn scrub_from(&self, offset: Offset) -> Result<ScrubStep, LogError> {
        self.check_online()?;
        let offset = offset.max(self.local_start_offset());
        let written = self.writes.written();
        if offset >= written.offset {
            return Ok(ScrubStep {
                read_bytes: 0,
                next: None,
            });
        }
        let (segment, end) = self.segments.within(offset, written);
        let mut scan = Scan::new(&self.storage, &segment, end.byte, VERIFY_WINDOW_BYTES).in_background();
        let first = scan
            .indexed_position(|last_offset, _| last_offset <= offset)
            .await?;
        let mut at = first;
        while at.byte < end.byte && (at.offset <= offset || at.byte < first.byte + STEP_BYTES) {
            at = match self.verify_batch(&mut scan, at, end).await? {
                VerifyOutcome::Batch(next) => next,
                VerifyOutcome::Damage(range) => range.to,
            };
        }
        if at.byte >= end.byte {
            at.offset = end.offset;
            segment.aborts.request_check();
            self.verify_abort_index(&segment).await?;
        }
        let read_bytes = at.byte - first.byte;
        self.storage
            .damage_stats
            .scrubbed_bytes
            .update(|bytes| bytes + read_bytes);
        Ok(ScrubStep {
            read_bytes,
            next: Some(at.offset).filter(|next| *next < written.offset),
        })
    }
}
