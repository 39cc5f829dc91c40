//! Summarizes consecutive fetched batches in bounded memory, without keeping any record's value.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use crate::protocol::batch::{Decompressor, Header, RecordIter, batches};
use crate::protocol::ids::{Offset, ProducerId};
use crate::tools::doctor::snapshot::{BatchSummary, TopKey};

/// Once this many bytes or [`MAX_DECODED_RECORDS`] records have been decoded, only the batch headers are read.
const MAX_DECODED_BYTES: usize = 16 << 20;
const MAX_DECODED_RECORDS: i64 = 50_000;
/// How much of the most frequent key a finding shows.
const SHOWN_KEY_BYTES: usize = 48;

/// Builds a [`BatchSummary`] from the responses to consecutive fetches.
pub struct BatchSummarizer {
    summary: BatchSummary,
    next: Offset,
    producers: HashSet<ProducerId>,
    /// How often each key occurred. Keys are stored as hashes, so that long ones take no more memory.
    key_counts: HashMap<u64, i64>,
    inflater: Decompressor,
    decoded_bytes: usize,
}

impl BatchSummarizer {
    pub fn new(from: Offset) -> Self {
        Self {
            summary: BatchSummary {
                oldest_ms: i64::MAX,
                newest_ms: i64::MIN,
                ..Default::default()
            },
            next: from,
            producers: HashSet::new(),
            key_counts: HashMap::new(),
            inflater: Decompressor::new(MAX_DECODED_BYTES),
            decoded_bytes: 0,
        }
    }

    /// Returns the offset at which the next fetch should start.
    pub fn next_offset(&self) -> Offset {
        self.next
    }

    /// Adds the whole batches in `bytes` to the summary, and returns their total size.
    pub fn add(&mut self, bytes: &[u8]) -> usize {
        let mut whole_bytes = 0;
        for (header, batch) in batches(bytes).flatten() {
            let summary = &mut self.summary;
            let records = i64::from(header.record_count.max(0));
            let offsets = header.next_offset() - self.next.min(header.base_offset);
            summary.removed = summary
                .removed
                .saturating_add(offsets.saturating_sub(records).max(0));
            self.next = header.next_offset();
            whole_bytes += batch.len();
            if header.is_control() || records == 0 {
                continue;
            }
            summary.batches += 1;
            summary.records += records;
            summary.bytes += batch.len() as i64;
            summary.oldest_ms = summary.oldest_ms.min(header.max_timestamp_ms);
            summary.newest_ms = summary.newest_ms.max(header.max_timestamp_ms);
            summary.is_transactional |= header.is_transactional();
            summary.largest_record_bytes = summary.largest_record_bytes.max(batch.len() as i64 / records);
            self.producers.insert(header.producer_id);
            if self.decoded_bytes < MAX_DECODED_BYTES && summary.decoded < MAX_DECODED_RECORDS {
                self.decode(&header, batch);
            }
        }
        whole_bytes
    }

    /// Counts the keys and tombstones of one batch. A batch that cannot be decompressed ends all decoding.
    fn decode(&mut self, header: &Header, batch: &[u8]) {
        let Ok(records) = self.inflater.records(header, batch) else {
            self.decoded_bytes = MAX_DECODED_BYTES;
            return;
        };
        self.decoded_bytes += records.len();
        let summary = &mut self.summary;
        for record in RecordIter::new(header, records)
            .flatten()
            .take((MAX_DECODED_RECORDS - summary.decoded) as usize)
        {
            summary.decoded += 1;
            summary.tombstones += i64::from(record.value.is_none());
            let Some(key) = record.key else { continue };
            summary.keyed += 1;
            let hash = self.key_counts.hasher().hash_one(key);
            let count = *self
                .key_counts
                .entry(hash)
                .and_modify(|count| *count += 1)
                .or_insert(1);
            if summary
                .top_key
                .as_ref()
                .is_none_or(|top_key| count > top_key.records)
            {
                let (shown, rest) = key.split_at(key.len().min(SHOWN_KEY_BYTES));
                let more = if rest.is_empty() { "" } else { "..." };
                let printable = format!("\"{}\"{more}", shown.escape_ascii());
                summary.top_key = Some(TopKey {
                    printable,
                    records: count,
                });
            }
        }
    }

    pub fn finish(self) -> BatchSummary {
        BatchSummary {
            producers: self.producers.len(),
            ..self.summary
        }
    }
}
