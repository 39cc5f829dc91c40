//! Reads a log step by step to find damage, and knows whether the log has any.

use std::cell::Cell;

use super::checking::{CHECK_WINDOW_BYTES, Piece};
use super::scan::Scan;
use super::soundness::DamagedRange;
use super::{Log, LogError};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// A step ends with the batch that takes it past this.
const STEP_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Scrubbed {
    #[default]
    Never,
    /// Something suggests damage, so the scrub comes to this log before the others.
    Due,
    Whole,
}

#[derive(Default)]
pub(super) struct Health {
    /// Spares a log in which nothing was ever found the walk through its segments.
    has_found_damage: Cell<bool>,
    scrubbed: Cell<Scrubbed>,
}

pub struct ScrubStep {
    pub read_bytes: u64,
    /// `None` at the log's end.
    pub next: Option<Offset>,
}

impl<D: Disk> Log<D> {
    pub fn is_damaged(&self) -> bool {
        self.first_damage().is_some() || self.has_damaged_abort_index()
    }

    /// The first damaged range that has records which could still be asked for.
    pub fn first_damage(&self) -> Option<DamagedRange> {
        self.first_damage_from(self.start_offset())
    }

    /// The first damaged range that has records at `start` or later.
    pub fn first_damage_from(&self, start: Offset) -> Option<DamagedRange> {
        if !self.health.has_found_damage.get() {
            return None;
        }
        self.segments.all().iter().find_map(|it| it.soundness.first_damage(|range| range.to.offset > start))
    }

    /// Opening the log again rebuilds such an index from the segments.
    pub fn has_damaged_abort_index(&self) -> bool {
        self.health.has_found_damage.get()
            && self.segments.all().iter().any(|segment| segment.are_aborts_damaged.get())
    }

    /// Where there is some damage there may be more, so the rest of the log is scrubbed next.
    pub(super) fn note_damage(&self) {
        self.health.has_found_damage.set(true);
        self.health.scrubbed.set(Scrubbed::Due);
        self.storage.findings.note_change();
    }

    pub fn request_scrub(&self) {
        if self.health.scrubbed.replace(Scrubbed::Due) != Scrubbed::Due {
            self.storage.findings.note_change();
        }
    }

    pub fn is_scrub_due(&self) -> bool {
        self.health.scrubbed.get() == Scrubbed::Due
    }

    /// Whether all of the log has been read since it was opened, and since the last sign of damage.
    pub fn is_scrubbed(&self) -> bool {
        self.health.scrubbed.get() == Scrubbed::Whole
    }

    /// The steps from the log's start to its end have all been taken.
    pub fn note_scrubbed(&self) {
        if self.health.scrubbed.replace(Scrubbed::Whole) == Scrubbed::Due {
            self.storage.findings.note_change();
        }
    }

    /// Checks the stored batches from about `offset` on, whether or not they have been checked before.
    pub async fn scrub_from(&self, offset: Offset) -> Result<ScrubStep, LogError> {
        self.check_online()?;
        let offset = offset.max(self.start_offset());
        let written = self.writes.written();
        if offset >= written.offset {
            return Ok(ScrubStep { read_bytes: 0, next: None });
        }
        let (segment, end) = self.segments.within(offset, written);
        let mut scan = Scan::new(&self.storage, &segment, end.byte, CHECK_WINDOW_BYTES).in_background();
        let first = scan.indexed_position(|last_offset, _| last_offset <= offset).await?;
        let mut at = first;
        while at.byte < end.byte && (at.offset <= offset || at.byte < first.byte + STEP_BYTES) {
            at = match self.piece(&mut scan, at, end).await? {
                Piece::Batch(next) => next,
                Piece::Damage(range) => range.to,
            };
        }
        if at.byte >= end.byte {
            at.offset = end.offset;
            segment.aborts.doubt();
            self.are_aborts_sound(&segment).await?;
        }
        let read_bytes = at.byte - first.byte;
        self.storage.findings.scrubbed_bytes.update(|bytes| bytes + read_bytes);
        Ok(ScrubStep { read_bytes, next: Some(at.offset).filter(|next| *next < written.offset) })
    }
}
