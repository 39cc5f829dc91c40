//! Checks fetched batches and prints the records that are wanted.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::Write;
use std::ops::Range;

use bytes::Bytes;

use super::format::Format;
use crate::client::share::{Acknowledgement, Acquired};
use crate::client::{Fetched, FetchedBatch};
use crate::protocol::batch::{BatchError, Decompressor, MAX_STORED_RECORDS_BYTES, RecordIter};
use crate::protocol::ids::Offset;
use crate::protocol::wire::SharePartitionAcknowledgements;

/// What a record must have to be printed.
pub struct Filter {
    pub key: Option<Bytes>,
    /// The timestamps that `--until` allows. Producers choose timestamps, so such records may follow later ones.
    pub times_ms: Option<Range<i64>>,
}

/// Prints the records of one topic, up to the limit of `--count`.
pub struct Printer {
    topic: String,
    format: Format,
    filter: Filter,
    /// The offset of the first record that was left out for its timestamp, by partition.
    first_left_out: BTreeMap<i32, Offset>,
    records_left: u64,
    inflater: Decompressor,
}

impl Printer {
    pub fn new(topic: String, format: Format, filter: Filter, max_records: u64) -> Self {
        Self {
            topic,
            format,
            filter,
            first_left_out: BTreeMap::new(),
            records_left: max_records,
            inflater: Decompressor::new(MAX_STORED_RECORDS_BYTES),
        }
    }

    /// Returns whether `--count` records have been printed.
    pub fn is_done(&self) -> bool {
        self.records_left == 0
    }

    /// Returns the offset that a group may commit once it has read a partition up to `position`. It is never past a
    /// record that was left out for its timestamp, which the group would otherwise not get at all.
    pub fn committable(&self, partition: i32, position: Offset) -> Offset {
        self.first_left_out.get(&partition).copied().unwrap_or(position)
    }

    /// Forgets what was left out of a partition, because its reading starts again.
    pub fn restart(&mut self, partition: i32) {
        self.first_left_out.remove(&partition);
    }

    pub fn records_left(&self) -> u64 {
        self.records_left
    }

    /// Prints the records that a share fetch has acquired, and returns their acknowledgements. Those beyond `--count`
    /// are released.
    pub fn print_acquired(
        &mut self,
        acquired: &Acquired,
        acknowledgement: Acknowledgement,
        out: &mut impl Write,
    ) -> Result<SharePartitionAcknowledgements, Box<dyn Error>> {
        let (topic, partition) = (&self.topic, acquired.partition);
        let printed = acquired.handle_each::<Box<dyn Error>>(&mut self.inflater, |delivery| {
            if self.records_left == 0 {
                return Ok(Acknowledgement::Release);
            }
            let count = Some(delivery.count);
            self.format
                .write(topic, partition, delivery.offset, &delivery.record, count, out)?;
            self.records_left -= 1;
            Ok(acknowledgement)
        });
        printed.map_err(|error| match error.downcast::<BatchError>() {
            Ok(cause) => format!("cannot read {topic}-{partition}: {cause}").into(),
            Err(error) => error,
        })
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
        let mut batches = fetched.checked_batches().peekable();
        let Filter { key, times_ms } = &self.filter;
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
            let FetchedBatch {
                header,
                bytes,
                is_hidden,
            } = batch.map_err(damaged)?;
            for record in RecordIter::new(&header, self.inflater.records(&header, bytes).map_err(damaged)?) {
                let record = record.map_err(damaged)?;
                let offset = header.base_offset + record.offset_delta.into();
                let has_key = key.is_none() || key.as_deref() == record.key;
                if !wanted.contains(&offset) || !has_key || is_hidden {
                    continue;
                }
                if times_ms
                    .as_ref()
                    .is_some_and(|times_ms| !times_ms.contains(&record.timestamp_ms))
                {
                    self.first_left_out.entry(partition).or_insert(offset);
                    continue;
                }
                self.format.write(topic, partition, offset, &record, None, out)?;
                self.records_left -= 1;
                if self.records_left == 0 {
                    return Ok(offset + 1);
                }
            }
            wanted.start = wanted.start.max(header.next_offset()).min(wanted.end);
        }
        Ok(wanted.start)
    }
}
