//! Compares the sizes of a segment's files with the sizes that a checkpoint expects, so that recovery can tell which
//! indexes it must rebuild or truncate.

use super::segment::*;
use crate::storage::transactions::AbortedTxn;

/// The sizes of one segment's files. A file that is missing has `None`.
#[derive(Clone, Copy, Default)]
pub(super) struct FileSizes {
    pub log: Option<u64>,
    pub offsets: Option<u64>,
    pub times: Option<u64>,
    pub aborts: Option<u64>,
}

/// The size of an index file, beside the size that a segment's summary expects of it.
pub(super) struct IndexSize {
    pub extension: &'static str,
    pub actual: Option<u64>,
    pub expected: u64,
}

impl FileSizes {
    /// Returns the actual size of each index, beside the size that `summary` expects.
    pub fn compare_indexes(self, summary: &SegmentSummary) -> [IndexSize; 3] {
        let index = |extension, actual, entries: u32, entry_bytes: usize| IndexSize {
            extension,
            actual,
            expected: u64::from(entries) * entry_bytes as u64,
        };
        [
            index(
                OFFSET_INDEX,
                self.offsets,
                summary.offset_entries,
                OFFSET_ENTRY_BYTES,
            ),
            index(TIME_INDEX, self.times, summary.time_entries, TIME_ENTRY_BYTES),
            // A segment without aborted transactions has no such file.
            index(
                ABORT_INDEX,
                self.aborts.or(Some(0)),
                summary.abort_entries,
                AbortedTxn::LEN,
            ),
        ]
    }

    /// Returns whether the index files have every entry that `summary` counts, and are not known to be damaged.
    pub fn has_indexes_of(self, summary: &SegmentSummary) -> bool {
        !summary.index_damaged
            && self
                .compare_indexes(summary)
                .iter()
                .all(|index| index.actual >= Some(index.expected))
    }
}
