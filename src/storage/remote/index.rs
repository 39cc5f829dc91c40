//! The index of a remote segment, which finds offsets and times in it and lets each part of it be checked.

use std::ops::Range;

use super::{Extent, ObjectId, RemoteSegment, damaged, decode_object};
use crate::protocol::batch::{BatchError, Header, batches};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::structs;
use crate::runtime::env::StoreError;
use crate::storage::AbortedTxn;
use crate::storage::stored::{Magic, encode_checksummed};

const INDEX_MAGIC: Magic = *b"RAUDALRI";
/// The usual limit on the size of a [`Chunk`].
pub const CHUNK_BYTES: u64 = 1 << 20;

structs! {
    /// The content of a remote segment's `.index` object.
    SegmentIndex {
        /// The id in the segment's name, so that an index that has been swapped for another is noticed.
        id: ObjectId,
        /// The chunks, which cover the `.log` object in order and without a gap. There is at least one.
        chunks: Vec<Chunk>,
        /// The leader epochs of the segment's batches.
        epochs: Vec<EpochStart>,
        /// Every aborted transaction that overlaps the segment, even if its marker lies in a later one, in the order of
        /// the markers.
        aborted: Vec<AbortedTxn>,
    }
    /// A run of whole batches, which is downloaded and checked as a unit.
    #[derive(Copy)]
    Chunk {
        /// The byte of the `.log` object at which the chunk starts.
        byte: u64,
        extent: Extent,
        /// The CRC-32 of the chunk's bytes. Unlike the batches' own checksums, it covers their offsets and epochs.
        checksum: u32,
    }
    /// The offset of a leader epoch's first batch within one remote segment.
    #[derive(Copy)]
    EpochStart { epoch: LeaderEpoch, start: Offset }
}

impl Chunk {
    /// Returns the chunk's bytes within the `.log` object.
    pub fn bytes(&self) -> Range<u64> {
        self.byte..self.byte.saturating_add(self.extent.size_bytes)
    }

    /// Returns whether `bytes` are those that were uploaded for this chunk.
    pub fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.extent.size_bytes && crc32fast::hash(bytes) == self.checksum
    }
}

impl SegmentIndex {
    pub fn encode(&self) -> Vec<u8> {
        encode_checksummed(INDEX_MAGIC, self)
    }

    /// Decodes the object `name`, and checks that it is the index of `segment`.
    pub fn decode(name: &str, bytes: &[u8], segment: &RemoteSegment) -> Result<Self, StoreError> {
        let index: Self = decode_object(name, INDEX_MAGIC, bytes)?;
        let mut next_byte = 0;
        let has_no_gap = (index.chunks.iter())
            .all(|chunk| chunk.byte == std::mem::replace(&mut next_byte, chunk.bytes().end));
        let extent = Extent::of_all(index.chunks.iter().map(|chunk| chunk.extent));
        if index.id == segment.id && has_no_gap && extent == Some(segment.extent) {
            Ok(index)
        } else {
            Err(damaged(name, "it is not the index of its segment"))
        }
    }

    /// Returns the position in `chunks` of the first chunk that ends after `offset`, or the number of chunks.
    pub fn chunk_at(&self, offset: Offset) -> usize {
        self.chunks.partition_point(|chunk| chunk.extent.end <= offset)
    }

    /// Returns the aborted transactions that overlap `offsets`.
    pub fn aborted_in(&self, offsets: Range<Offset>) -> impl Iterator<Item = AbortedTxn> {
        let first = (self.aborted).partition_point(|txn| txn.marker_offset < offsets.start);
        let later = self.aborted[first..].iter().copied();
        later.filter(move |txn| txn.first_offset < offsets.end)
    }
}

/// The reason why a batch may not go into a remote segment.
#[derive(Debug, thiserror::Error)]
pub enum InvalidBatch {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("the last batch is incomplete")]
    Incomplete,
    #[error("the batch at offset {0} does not follow the one before it")]
    OutOfOrder(Offset),
}

/// Checks the batches of a new remote segment, and builds its index.
pub struct IndexBuilder {
    index: SegmentIndex,
    chunk_bytes: u64,
}

impl IndexBuilder {
    /// Starts the index of the segment `id`. A chunk exceeds `chunk_bytes` only if it is a single batch.
    pub fn new(id: ObjectId, chunk_bytes: u64) -> Self {
        let index = SegmentIndex {
            id,
            ..SegmentIndex::default()
        };
        Self { index, chunk_bytes }
    }

    /// Adds the segment's next batches, which must be whole. Their offsets must rise, but may have gaps.
    pub fn add(&mut self, bytes: &[u8]) -> Result<(), InvalidBatch> {
        let mut added_bytes = 0;
        for batch in batches(bytes) {
            let (header, batch) = batch?;
            self.add_batch(&header, batch)?;
            added_bytes += batch.len();
        }
        (added_bytes == bytes.len())
            .then_some(())
            .ok_or(InvalidBatch::Incomplete)
    }

    fn add_batch(&mut self, header: &Header, batch: &[u8]) -> Result<(), InvalidBatch> {
        if !header.checksum_matches(batch) {
            return Err(BatchError::Checksum.into());
        }
        let SegmentIndex { chunks, epochs, .. } = &mut self.index;
        let extent = Extent {
            base: header.base_offset,
            end: header.next_offset(),
            size_bytes: batch.len() as u64,
            max_timestamp_ms: header.max_timestamp_ms,
        };
        let previous_end = chunks.last().map_or(Offset(0), |chunk| chunk.extent.end);
        if extent.base < previous_end || extent.end <= extent.base {
            return Err(InvalidBatch::OutOfOrder(extent.base));
        }
        match chunks.last_mut() {
            Some(chunk) if chunk.extent.size_bytes + extent.size_bytes <= self.chunk_bytes => {
                let mut hasher = crc32fast::Hasher::new_with_initial(chunk.checksum);
                hasher.update(batch);
                chunk.checksum = hasher.finalize();
                chunk.extent = chunk.extent.followed_by(extent);
            }
            last => {
                let byte = last.map_or(0, |chunk| chunk.bytes().end);
                let checksum = crc32fast::hash(batch);
                chunks.push(Chunk {
                    byte,
                    extent,
                    checksum,
                });
            }
        }
        if epochs.last().is_none_or(|last| last.epoch != header.leader_epoch) {
            epochs.push(EpochStart {
                epoch: header.leader_epoch,
                start: extent.base,
            });
        }
        Ok(())
    }

    /// Returns the segment's entry for a manifest, and its index, or `None` if no batch was added. `now_ms` stands in
    /// for the timestamps of batches that have none.
    pub fn finish(self, aborted: Vec<AbortedTxn>, now_ms: i64) -> Option<(RemoteSegment, SegmentIndex)> {
        let extent = Extent::of_all(self.index.chunks.iter().map(|chunk| chunk.extent))?;
        let segment = RemoteSegment {
            id: self.index.id,
            extent,
            last_epoch: self.index.epochs.last()?.epoch,
            uploaded_ms: now_ms,
            unused: false,
        };
        Some((
            segment,
            SegmentIndex {
                aborted,
                ..self.index
            },
        ))
    }
}
