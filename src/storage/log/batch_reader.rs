//! Reads a segment's batches one after another for compaction, and verifies the checksum and the offsets of each.

use super::LogError;
use super::scan::Scan;
use super::segment::Segment;
use super::storage::Storage;
use crate::protocol::batch::{BatchError, Header, MAX_STORED_RECORDS_BYTES};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// How much is read at a time. It is small because a read from the page cache occupies the shard.
const READ_BYTES: usize = 128 << 10;

pub(super) struct BatchReader<'a, D: Disk> {
    scan: Scan<'a, D>,
    /// The batch that was read last, including its header.
    batch: Vec<u8>,
    /// The byte at which the next batch starts.
    next_byte: u64,
    /// The offset at which the next batch must start.
    next_offset: Offset,
}

impl<'a, D: Disk> BatchReader<'a, D> {
    /// Creates a reader of the batches from the segment's start to byte `end`.
    pub fn new(storage: &'a Storage<D>, segment: &'a Segment<D>, end: u64) -> Self {
        Self {
            scan: Scan::new(storage, segment, end, READ_BYTES),
            batch: Vec::new(),
            next_byte: 0,
            next_offset: segment.base,
        }
    }

    /// Makes the batch that holds `offset` the next one.
    pub async fn seek(&mut self, offset: Offset) -> Result<(), LogError> {
        let (byte, header) = self.scan.locate(offset).await?;
        self.next_byte = byte;
        self.next_offset = header.base_offset;
        Ok(())
    }

    /// Reads the next batch and returns its header, or `None` at the end.
    pub async fn read_next(&mut self) -> Result<Option<Header>, LogError> {
        if self.next_byte >= self.scan.end {
            return Ok(None);
        }
        let header = self.scan.batch(self.next_byte, &mut self.batch).await?;
        self.scan
            .check_offset(self.next_byte, &header, Some(self.next_offset))?;
        self.next_byte += header.size_bytes as u64;
        self.next_offset = header.next_offset();
        Ok(Some(header))
    }

    /// Returns the batch that was read last, including its header.
    pub fn batch(&self) -> &[u8] {
        &self.batch
    }

    /// Returns the byte at which the batch that was read last starts.
    pub fn batch_start(&self) -> u64 {
        self.next_byte - self.batch.len() as u64
    }

    /// Calls `work` with the header and the uncompressed records of the batch that was read last, on a helper thread if
    /// the batch is large. An error counts as damage to the batch.
    pub async fn with_records<T: Send + 'static>(
        &self,
        header: Header,
        work: impl Fn(Header, &[u8]) -> Result<T, BatchError> + Send + 'static,
    ) -> Result<T, LogError> {
        let decoder = self.scan.storage().buffers.decoder(MAX_STORED_RECORDS_BYTES);
        decoder
            .with_records_heavy(header, &self.batch, move |header, _, records| {
                work(header, records)
            })
            .await
            .map_err(|error| self.scan.damage(self.batch_start(), error))
    }
}
