//! Checks fetched batches and prints their records, as text or as JSON lines.

use std::error::Error;
use std::io::{self, Write};
use std::ops::Range;

use serde::Serialize;

use super::fetched::{AbortFilter, Fetched};
use crate::cli::record_json::RecordJson;
use crate::cli::text::write_json;
use crate::protocol::batch::{
    BatchError, Decompressor, MAX_STORED_RECORDS_BYTES, Record, RecordIter, batches,
};
use crate::protocol::ids::Offset;

/// How a record is printed.
pub enum Format {
    /// The value on a line. With a separator, the key and the separator come before it.
    Text {
        key_separator: Option<String>,
    },
    Json,
}

/// Prints the records of one topic, up to the limit of `--count`.
pub struct Printer {
    topic: String,
    format: Format,
    records_left: u64,
    inflater: Decompressor,
}

impl Printer {
    pub fn new(topic: String, format: Format, max_records: u64) -> Self {
        Self {
            topic,
            format,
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
                if wanted.contains(&offset) && !is_hidden {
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

#[derive(Serialize)]
struct JsonRecord<'a> {
    topic: &'a str,
    partition: i32,
    #[serde(flatten)]
    record: RecordJson<'a>,
}

impl Format {
    fn write(
        &self,
        topic: &str,
        partition: i32,
        offset: Offset,
        record: &Record<'_>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        match self {
            Self::Text { key_separator } => {
                if let Some(separator) = key_separator {
                    out.write_all(record.key.unwrap_or_default())?;
                    out.write_all(separator.as_bytes())?;
                }
                out.write_all(record.value.unwrap_or_default())?;
                out.write_all(b"\n")
            }
            Self::Json => {
                let json = JsonRecord {
                    topic,
                    partition,
                    record: RecordJson::new(offset, record),
                };
                write_json(&json, out)
            }
        }
    }
}
