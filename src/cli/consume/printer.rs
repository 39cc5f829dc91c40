//! Checks fetched batches and prints the records that are wanted.

use std::error::Error;
use std::io::Write;
use std::ops::Range;

use bytes::Bytes;

use super::fetched::{AbortFilter, Fetched};
use super::format::Format;
use crate::protocol::batch::{BatchError, Decompressor, MAX_STORED_RECORDS_BYTES, RecordIter, batches};
use crate::protocol::ids::Offset;

/// Prints the records of one topic, up to the limit of `--count`.
pub struct Printer {
    topic: String,
    format: Format,
    /// The key that a record must have, if there is one.
    key: Option<Bytes>,
    records_left: u64,
    inflater: Decompressor,
}

impl Printer {
    pub fn new(topic: String, format: Format, key: Option<Bytes>, max_records: u64) -> Self {
        Self {
            topic,
            format,
            key,
            records_left: max_records,
            inflater: Decompressor::new(MAX_STORED_RECORDS_BYTES),
        }
    }

    /// Returns whether `--count` records have been printed.
    pub fn is_done(&self) -> bool {
        self.records_left == 0
    }

    /// Prints the records of `fetched` whose offsets are in `wanted`, and returns the offset to fetch next.
    /// Control batches and aborted transactions are skipped.
    pub fn print(
        &mut self,
        partition: i32,
        mut wanted: Range<Offset>,
        fetched: &Fetched,
        out: &mut impl Write,
    ) -> Result<Offset, Box<dyn Error>> {
        let topic = &self.topic;
        let mut batches = batches(&fetched.batches).peekable();
        let mut filter = AbortFilter::new(fetched);
        let damaged = |at: Offset, cause| format!("cannot read {topic}-{partition} at offset {at}: {cause}");
        // A broker always sends the first batch whole. If it is incomplete, fetching again would loop
        // forever, so this is an error.
        batches
            .peek()
            .ok_or_else(|| damaged(wanted.start, BatchError::Invalid("the batch is cut short")))?;
        while self.records_left > 0
            && !wanted.is_empty()
            && let Some(batch) = batches.next()
        {
            let damaged = |cause| damaged(wanted.start, cause);
            let (header, batch) = batch.map_err(damaged)?;
            if !header.checksum_matches(batch) {
                return Err(damaged(BatchError::Checksum).into());
            }
            let is_hidden = filter.is_aborted(&header, batch) || header.is_control();
            for record in RecordIter::new(&header, self.inflater.records(&header, batch).map_err(damaged)?) {
                let record = record.map_err(damaged)?;
                let offset = header.base_offset + record.offset_delta.into();
                let has_key = self.key.is_none() || self.key.as_deref() == record.key;
                if wanted.contains(&offset) && has_key && !is_hidden {
                    self.format.write(topic, partition, offset, &record, out)?;
                    self.records_left -= 1;
                    if self.records_left == 0 {
                        return Ok(offset + 1);
                    }
                }
            }
            wanted.start = wanted.start.max(header.next_offset()).min(wanted.end);
        }
        Ok(wanted.start)
    }
}
