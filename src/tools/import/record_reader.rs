//! Reads the records inside Kafka's batches, for the logs whose contents the import must understand.

use std::path::Path;

use super::{ImportError, Result};
use crate::protocol::batch::{Decompressor, Header, MAX_STORED_RECORDS_BYTES, Record, RecordIter};
use crate::protocol::ids::Offset;

/// Decompresses batches and reads their records. It is used for Kafka's internal logs and its metadata.
pub struct RecordReader<'a> {
    path: &'a Path,
    inflater: Decompressor,
}

impl<'a> RecordReader<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self {
            path,
            inflater: Decompressor::new(MAX_STORED_RECORDS_BYTES),
        }
    }

    /// Calls `visit` with each record and its offset. The records of a control batch are skipped.
    pub fn for_each_record<E: std::fmt::Display>(
        &mut self,
        header: &Header,
        batch: &[u8],
        mut visit: impl FnMut(Offset, Record<'_>) -> std::result::Result<(), E>,
    ) -> Result<()> {
        let path = self.path;
        let unreadable = |offset: Offset, reason: &dyn std::fmt::Display| {
            ImportError::Refused(format!(
                "cannot read the record at offset {offset} of {}: {reason}",
                path.display()
            ))
        };
        let records = self
            .inflater
            .records(header, batch)
            .map_err(|error| unreadable(header.base_offset, &error))?;
        for record in RecordIter::new(header, records).take_while(|_| !header.is_control()) {
            let record = record.map_err(|error| unreadable(header.base_offset, &error))?;
            let offset = header.base_offset + record.offset_delta.into();
            visit(offset, record).map_err(|error| unreadable(offset, &error))?;
        }
        Ok(())
    }
}
