//! Sums a run of fetched batches up, in bounded memory, and keeps none of their values.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use crate::protocol::batch::{Header, Inflater, RecordIter, batches};
use crate::protocol::ids::{Offset, ProducerId};
use crate::tools::doctor::observed::Sample;

/// Past either of these, only headers are read.
const MAX_DECODED_BYTES: usize = 16 << 20;
const MAX_DECODED_RECORDS: i64 = 50_000;
const SHOWN_KEY_BYTES: usize = 48;

pub struct Tally {
    sample: Sample,
    next: Offset,
    producers: HashSet<ProducerId>,
    /// Each key's count, by its hash.
    keys: HashMap<u64, i64>,
    inflater: Inflater,
    decoded_bytes: usize,
}

impl Tally {
    pub fn new(from: Offset) -> Self {
        Self {
            sample: Sample { oldest_ms: i64::MAX, newest_ms: i64::MIN, ..Default::default() },
            next: from,
            producers: HashSet::new(),
            keys: HashMap::new(),
            inflater: Inflater::new(MAX_DECODED_BYTES),
            decoded_bytes: 0,
        }
    }

    pub fn next(&self) -> Offset {
        self.next
    }

    /// Counts the whole batches in `bytes`, and returns their size.
    pub fn add(&mut self, bytes: &[u8]) -> usize {
        let mut whole_bytes = 0;
        for (header, batch) in batches(bytes).flatten() {
            let sample = &mut self.sample;
            let records = i64::from(header.record_count.max(0));
            let offsets = header.next_offset() - self.next.min(header.base_offset);
            sample.removed = sample.removed.saturating_add(offsets.saturating_sub(records).max(0));
            (self.next, whole_bytes) = (header.next_offset(), whole_bytes + batch.len());
            if header.is_control() || records == 0 {
                continue;
            }
            sample.batches += 1;
            sample.records += records;
            sample.bytes += batch.len() as i64;
            sample.oldest_ms = sample.oldest_ms.min(header.max_timestamp_ms);
            sample.newest_ms = sample.newest_ms.max(header.max_timestamp_ms);
            sample.is_transactional |= header.is_transactional();
            sample.largest_record_bytes = sample.largest_record_bytes.max(batch.len() as i64 / records);
            self.producers.insert(header.producer_id);
            if self.decoded_bytes < MAX_DECODED_BYTES && sample.decoded < MAX_DECODED_RECORDS {
                self.decode(&header, batch);
            }
        }
        whole_bytes
    }

    fn decode(&mut self, header: &Header, batch: &[u8]) {
        let Ok(records) = self.inflater.records(header, batch) else {
            self.decoded_bytes = MAX_DECODED_BYTES;
            return;
        };
        self.decoded_bytes += records.len();
        let sample = &mut self.sample;
        for record in
            RecordIter::new(header, records).flatten().take((MAX_DECODED_RECORDS - sample.decoded) as usize)
        {
            sample.decoded += 1;
            sample.tombstones += i64::from(record.value.is_none());
            let Some(key) = record.key else { continue };
            sample.keyed += 1;
            let hash = self.keys.hasher().hash_one(key);
            let count = *self.keys.entry(hash).and_modify(|count| *count += 1).or_insert(1);
            if sample.top_key.as_ref().is_none_or(|(_, most)| count > *most) {
                let (shown, rest) = key.split_at(key.len().min(SHOWN_KEY_BYTES));
                let more = if rest.is_empty() { "" } else { "..." };
                sample.top_key = Some((format!("\"{}\"{more}", shown.escape_ascii()), count));
            }
        }
    }

    pub fn finish(self) -> Sample {
        Sample { producers: self.producers.len(), ..self.sample }
    }
}
