//! Tracks which of a segment's stored bytes have been verified, and which are damaged.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::Position;

/// The most verified ranges that are remembered. Beyond this the smallest is forgotten, and verified again when it is
/// next read.
const MAX_VERIFIED_RANGES: usize = 32;
/// The most damaged ranges that are remembered. Beyond this a new range is merged with its neighbour, and the intact
/// batches between them count as damaged.
const MAX_DAMAGED_RANGES: usize = 256;
const PAGE_BYTES: u64 = 4096;

/// A run of batches that cannot be read. An intact batch starts at `to`, unless the segment ended there when the damage
/// was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    pub from: Position,
    pub to: Position,
    pub reason: String,
}

/// The verified and the damaged ranges of one segment.
pub(super) struct Integrity {
    /// The bytes from this one on were verified when they were appended or recovered.
    appended_from: Cell<u64>,
    /// The ranges before `appended_from` that have been verified since they last came from the disk. No two of them
    /// touch.
    verified: RefCell<Vec<Range<u64>>>,
    /// The damaged ranges, in order.
    damaged: RefCell<Vec<DamagedRange>>,
}

impl Integrity {
    /// Creates the state of a segment whose first `unverified_bytes` have not been verified in this run.
    pub fn new(unverified_bytes: u64) -> Self {
        Self {
            appended_from: unverified_bytes.into(),
            verified: RefCell::default(),
            damaged: RefCell::default(),
        }
    }

    /// Returns whether all of these bytes have been verified.
    #[inline]
    pub fn is_verified(&self, bytes: Range<u64>) -> bool {
        let older_end = bytes.end.min(self.appended_from.get());
        bytes.start >= older_end
            || self
                .verified
                .borrow()
                .iter()
                .any(|known| known.start <= bytes.start && older_end <= known.end)
    }

    /// Records that these bytes have been verified, and merges them with the ranges that they touch.
    pub fn mark_verified(&self, mut bytes: Range<u64>) {
        let mut verified = self.verified.borrow_mut();
        verified.retain(|known| {
            let touches = known.start <= bytes.end && bytes.start <= known.end;
            if touches {
                bytes = known.start.min(bytes.start)..known.end.max(bytes.end);
            }
            !touches
        });
        if verified.len() >= MAX_VERIFIED_RANGES {
            verified.sort_by_key(|known| known.end - known.start);
            verified.swap_remove(0);
        }
        verified.push(bytes);
    }

    /// Marks everything from the page of `byte` to the segment's end as unverified, after a read from the disk. The
    /// kernel reads ahead without telling, so later pages may also have come from the disk although they look cached.
    pub fn mark_unverified_from(&self, byte: u64, size_bytes: u64) {
        let byte = byte - byte % PAGE_BYTES;
        let appended_from = self.appended_from.get();
        if appended_from < byte {
            self.mark_verified(appended_from..byte);
        }
        self.appended_from.set(appended_from.max(size_bytes));
        self.verified.borrow_mut().retain_mut(|known| {
            known.end = known.end.min(byte);
            known.start < known.end
        });
    }

    /// Returns the damaged range that contains `byte`.
    pub fn damage_at(&self, byte: u64) -> Option<DamagedRange> {
        self.damaged
            .borrow()
            .iter()
            .find(|range| (range.from.byte..range.to.byte).contains(&byte))
            .cloned()
    }

    pub fn first_damage(&self, is_wanted: impl Fn(&DamagedRange) -> bool) -> Option<DamagedRange> {
        self.damaged
            .borrow()
            .iter()
            .find(|range| is_wanted(range))
            .cloned()
    }

    /// Returns whether any of these bytes is known to be damaged.
    #[inline]
    pub fn has_damage_in(&self, bytes: Range<u64>) -> bool {
        self.damaged
            .borrow()
            .iter()
            .any(|range| range.from.byte < bytes.end && bytes.start < range.to.byte)
    }

    /// Records a damaged range, and merges it with those that it overlaps.
    pub fn note_damage(&self, mut new: DamagedRange) {
        let mut damaged = self.damaged.borrow_mut();
        if damaged.len() >= MAX_DAMAGED_RANGES {
            let neighbour = &damaged[damaged
                .partition_point(|known| known.from < new.from)
                .saturating_sub(1)];
            new.from = new.from.min(neighbour.from);
            new.to = new.to.max(neighbour.to);
        }
        damaged.retain(|known| {
            let overlaps = known.from.byte < new.to.byte && new.from.byte < known.to.byte;
            if overlaps {
                new.from = new.from.min(known.from);
                new.to = new.to.max(known.to);
            }
            !overlaps
        });
        let index = damaged.partition_point(|known| known.from < new.from);
        damaged.insert(index, new);
    }

    /// Records that the damaged range that starts at `from` has been overwritten with intact batches up to `to`.
    pub fn note_repaired(&self, from: Position, to: Position) {
        self.damaged.borrow_mut().retain_mut(|range| {
            if range.from == from {
                range.from = to;
            }
            range.from.byte < range.to.byte
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_from_the_disk_makes_all_from_its_page_on_unverified() {
        let integrity = Integrity::new(20_000);
        assert!(integrity.is_verified(20_000..30_000) && !integrity.is_verified(19_999..30_000));
        integrity.mark_verified(0..9000);
        integrity.mark_verified(9000..20_000);
        assert!(integrity.is_verified(0..30_000));

        integrity.mark_unverified_from(9000, 30_000);
        let found =
            [0..8192, 0..8193, 25_000..26_000, 30_000..31_000].map(|bytes| integrity.is_verified(bytes));
        assert_eq!(found, [true, false, false, true]);
    }
}
