//! Decides which records one compaction pass keeps. It does no I/O.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::protocol::batch::{BatchError, Header, RecordIter, RewrittenBatch, retain};
use crate::protocol::ids::Offset;
use crate::storage::key_map::{KeyDigest, KeyMap};

/// How many records get their digests before the first of them is looked up, so that their cache misses overlap.
const DIGESTS_AT_ONCE: usize = 64;

/// What a pass needs to know about a record.
struct DigestedRecord {
    offset: Offset,
    key: Option<KeyDigest>,
    is_tombstone: bool,
}

/// The state of one pass. It is shared behind a mutex, because a helper thread handles large batches.
pub(super) struct CompactionPass {
    keys: KeyMap,
    /// The tombstones below this offset have been kept for long enough, and are removed.
    tombstones_expire_below: Offset,
    /// The offsets whose keys are in `keys`, once all of their batches have been through [`Self::map_keys`].
    pub mapped: Range<Offset>,
    /// Whether the pass has kept a tombstone or a marker in `mapped`, whose `delete.retention.ms` starts with this
    /// pass.
    pub kept_new_tombstone: bool,
    /// An empty buffer that is reused for each batch.
    digested: Vec<DigestedRecord>,
}

impl CompactionPass {
    /// Starts a pass over as many of the `dirty` offsets as a key map of `budget_bytes` can take.
    pub fn new(budget_bytes: usize, dirty: Range<Offset>, tombstones_expire_below: Offset) -> Self {
        let keys = KeyMap::new(budget_bytes, dirty);
        Self {
            mapped: keys.offsets(),
            keys,
            tombstones_expire_below,
            kept_new_tombstone: false,
            digested: Vec::with_capacity(DIGESTS_AT_ONCE),
        }
    }

    /// Adds the keys of a batch's uncompressed `records` to the map. If a key does not fit, `mapped` ends at its
    /// record.
    pub fn map_keys(&mut self, header: &Header, records: &[u8]) -> Result<(), BatchError> {
        self.for_each_record(header, records, |pass, DigestedRecord { offset, key, .. }| {
            if pass.mapped.contains(&offset) && key.is_some_and(|key| !pass.keys.insert(key, offset)) {
                pass.mapped.end = offset;
            }
        })
    }

    /// Returns the batch with only the records that survive the pass, or `None` if all of them do.
    pub fn filter(&mut self, header: Header, records: &[u8]) -> Result<Option<RewrittenBatch>, BatchError> {
        let mut are_kept = Vec::new();
        self.for_each_record(&header, records, |pass, record| {
            are_kept.push(pass.keeps(&record))
        })?;
        if !are_kept.contains(&false) {
            return Ok(None);
        }
        let mut are_kept = are_kept.into_iter();
        retain(header, records, |_| are_kept.next() == Some(true))
    }

    /// Returns whether the marker at `offset` is too young to remove. A marker is kept for the same time as a
    /// tombstone, so that a consumer or replica that has read the transaction's records also learns how the transaction
    /// ended.
    pub fn keeps_marker(&mut self, offset: Offset) -> bool {
        self.kept_new_tombstone |= self.mapped.contains(&offset);
        offset >= self.tombstones_expire_below
    }

    fn keeps(&mut self, record: &DigestedRecord) -> bool {
        let DigestedRecord {
            offset,
            key,
            is_tombstone,
        } = *record;
        if offset >= self.mapped.end {
            return true;
        }
        // A record without a key dates from before compaction was turned on for the topic. It is dropped, as in Kafka.
        let is_latest = key.is_some_and(|key| self.keys.latest(key).is_none_or(|latest| latest <= offset));
        self.kept_new_tombstone |= is_latest && is_tombstone && offset >= self.mapped.start;
        is_latest && !(is_tombstone && offset < self.tombstones_expire_below)
    }

    /// Calls `visit` for each of a batch's uncompressed `records`, in order.
    fn for_each_record(
        &mut self,
        header: &Header,
        records: &[u8],
        mut visit: impl FnMut(&mut Self, DigestedRecord),
    ) -> Result<(), BatchError> {
        let mut records = RecordIter::new(header, records);
        let mut digested = std::mem::take(&mut self.digested);
        while records.remaining_bytes() > 0 {
            for record in records.by_ref().take(DIGESTS_AT_ONCE) {
                let record = record?;
                digested.push(DigestedRecord {
                    offset: header.base_offset + i64::from(record.offset_delta),
                    key: record.key.map(|key| self.keys.digest(key)),
                    is_tombstone: record.value.is_none(),
                });
            }
            digested.drain(..).for_each(|record| visit(self, record));
        }
        self.digested = digested;
        Ok(())
    }
}

/// Locks the pass's state. Poisoning is ignored, because a panic ends the process anyway.
pub(super) fn lock(pass: &Mutex<CompactionPass>) -> MutexGuard<'_, CompactionPass> {
    pass.lock().unwrap_or_else(PoisonError::into_inner)
}
