//! What is known about a segment's stored bytes: which have been checked, and which are damaged.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::Position;

/// Beyond this the smallest range is forgotten, and checked again when it is next read.
const MAX_CHECKED_RANGES: usize = 32;
/// Beyond this a new range is joined with its neighbour, and the sound batches between them count as damaged.
const MAX_DAMAGED_RANGES: usize = 256;
const PAGE_BYTES: u64 = 4096;

/// Batches that cannot be read. A sound batch starts at `to`, unless the segment ends there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    pub from: Position,
    pub to: Position,
    pub reason: String,
}

pub(super) struct Soundness {
    /// The bytes from here on were checked as they were appended or recovered.
    appended_from: Cell<u64>,
    /// Earlier bytes that were checked after the page cache had last got them from the disk. No two ranges touch.
    checked: RefCell<Vec<Range<u64>>>,
    /// In order.
    damaged: RefCell<Vec<DamagedRange>>,
}

impl Soundness {
    pub fn new(unchecked_bytes: u64) -> Self {
        Self {
            appended_from: unchecked_bytes.into(),
            checked: RefCell::default(),
            damaged: RefCell::default(),
        }
    }

    #[inline]
    pub fn is_checked(&self, bytes: Range<u64>) -> bool {
        let older_end = bytes.end.min(self.appended_from.get());
        bytes.start >= older_end
            || self.checked.borrow().iter().any(|known| known.start <= bytes.start && older_end <= known.end)
    }

    pub fn note_checked(&self, mut bytes: Range<u64>) {
        let mut checked = self.checked.borrow_mut();
        checked.retain(|known| {
            let touches = known.start <= bytes.end && bytes.start <= known.end;
            if touches {
                bytes = known.start.min(bytes.start)..known.end.max(bytes.end);
            }
            !touches
        });
        if checked.len() >= MAX_CHECKED_RANGES {
            checked.sort_by_key(|known| known.end - known.start);
            checked.swap_remove(0);
        }
        checked.push(bytes);
    }

    /// Forgets the checks from the page of `byte` to the segment's end. That is needed after a read from the disk,
    /// because the kernel goes on reading ahead of the reader, and those pages then look as if they had never left.
    pub fn forget_checks_from(&self, byte: u64, size_bytes: u64) {
        let byte = byte - byte % PAGE_BYTES;
        let appended_from = self.appended_from.get();
        if appended_from < byte {
            self.note_checked(appended_from..byte);
        }
        self.appended_from.set(appended_from.max(size_bytes));
        self.checked.borrow_mut().retain_mut(|known| {
            known.end = known.end.min(byte);
            known.start < known.end
        });
    }

    pub fn damage_at(&self, byte: u64) -> Option<DamagedRange> {
        self.damaged.borrow().iter().find(|range| (range.from.byte..range.to.byte).contains(&byte)).cloned()
    }

    pub fn first_damage(&self, is_wanted: impl Fn(&DamagedRange) -> bool) -> Option<DamagedRange> {
        self.damaged.borrow().iter().find(|range| is_wanted(range)).cloned()
    }

    /// Whether any of these bytes is known to be damaged.
    #[inline]
    pub fn has_damage_in(&self, bytes: Range<u64>) -> bool {
        self.damaged.borrow().iter().any(|range| range.from.byte < bytes.end && bytes.start < range.to.byte)
    }

    pub fn note_damage(&self, mut new: DamagedRange) {
        let mut damaged = self.damaged.borrow_mut();
        if damaged.len() >= MAX_DAMAGED_RANGES {
            let neighbour =
                &damaged[damaged.partition_point(|known| known.from < new.from).saturating_sub(1)];
            (new.from, new.to) = (new.from.min(neighbour.from), new.to.max(neighbour.to));
        }
        damaged.retain(|known| {
            let overlaps = known.from.byte < new.to.byte && new.from.byte < known.to.byte;
            if overlaps {
                (new.from, new.to) = (new.from.min(known.from), new.to.max(known.to));
            }
            !overlaps
        });
        let place = damaged.partition_point(|known| known.from < new.from);
        damaged.insert(place, new);
    }

    /// The damaged range that starts at `from` has been overwritten with sound batches up to `to`.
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
    fn a_read_from_the_disk_voids_the_checks_from_its_page_on() {
        let soundness = Soundness::new(20_000);
        assert!(soundness.is_checked(20_000..30_000) && !soundness.is_checked(19_999..30_000));
        soundness.note_checked(0..9000);
        soundness.note_checked(9000..20_000);
        assert!(soundness.is_checked(0..30_000));

        soundness.forget_checks_from(9000, 30_000);
        let found = [0..8192, 0..8193, 25_000..26_000, 30_000..31_000].map(|it| soundness.is_checked(it));
        assert_eq!(found, [true, false, false, true]);
    }
}
