//! Writes the draft of one compacted segment.
//!
//! A run of batches that lose all their records is replaced by empty batches over the same offsets, usually by a single
//! *filler* batch. A log therefore never has a gap between batches. A consumer at a removed offset moves on by itself,
//! and recovery can treat any gap as damage.

use super::compaction::Throttler;
use super::segment::{Segment, SegmentSummary};
use super::{Log, LogError};
use crate::protocol::batch::{Header, filler};
use crate::runtime::env::{Disk, File, sync_dir};

/// How much is written at a time. Whole, aligned pieces of this size let the page cache use large pages.
const WRITE_BYTES: usize = 256 << 10;
/// Write-back is started each time the draft has grown by this much, so that the disk works while the pass goes on.
const WRITEBACK_BYTES: u64 = 1 << 20;
/// The draft is synced each time it has grown by this much. That slows a pass down to the speed of the disk, and bounds
/// how much of the draft a producer's synced write can find ahead of it in the disk's queue.
pub(super) const SYNC_BYTES: u64 = 8 << 20;

pub(super) struct DraftWriter<'a, D: Disk> {
    log: &'a Log<D>,
    segment: Segment<D>,
    /// The bytes that have been appended but not yet written to the draft's file.
    unwritten: Vec<u8>,
    /// A filler batch for the offsets removed since the last batch that was kept. It grows until it is appended.
    gap: Option<Header>,
}

impl<'a, D: Disk> DraftWriter<'a, D> {
    /// Starts the draft of the segment that `planned` names. Its files are created by the first write.
    pub fn new(log: &'a Log<D>, planned: SegmentSummary) -> Self {
        Self {
            log,
            segment: Segment::draft(&log.storage, &log.dir, planned),
            unwritten: Vec::new(),
            gap: None,
        }
    }

    /// Adds a batch after its records were filtered. An empty batch becomes part of the filler, unless its
    /// producer may still retry it.
    pub async fn add_batch(
        &mut self,
        header: &Header,
        body: &[u8],
        throttler: &mut Throttler<'_, D>,
    ) -> Result<(), LogError> {
        // A replica that copies this log learns the producers' sequence numbers only from its batches. Without the empty
        // batch, it would refuse a retry as out of order, and the producer would then send the records again as new.
        if header.record_count > 0 || self.log.producers.borrow().may_be_retried(header) {
            self.close_gap();
            self.append(header, body);
        } else {
            self.extend_gap(header);
        }
        if self.unwritten.len() >= WRITE_BYTES {
            self.write_whole_pieces(throttler).await?;
        }
        Ok(())
    }

    /// Writes and syncs the rest of the draft, and returns its summary. `newest_ms` is the latest of its sources'
    /// [`Segment::newest_ms`].
    pub async fn finish(mut self, newest_ms: i64) -> Result<SegmentSummary, LogError> {
        self.close_gap();
        // If no record is left, retention goes by `first_timestamp_ms`, which is then the time of this pass. Lower it,
        // so that the new segment expires when its sources would have.
        self.segment.summary.update(|summary| SegmentSummary {
            first_timestamp_ms: summary.first_timestamp_ms.min(newest_ms),
            ..summary
        });
        self.segment.on_become_inactive();
        let storage = &*self.log.storage;
        storage
            .write(&self.segment.file, self.written_bytes(), &self.unwritten)
            .await?;
        storage.files.sync(&self.segment.file).await?;
        self.segment.sync_indexes(storage).await?;
        storage
            .files
            .with_descriptor(sync_dir::<D>(&self.log.dir))
            .await?;
        Ok(self.segment.summary.get())
    }

    /// Indexes a batch and queues its bytes.
    fn append(&mut self, header: &Header, body: &[u8]) {
        self.segment
            .index_batch(header, &self.log.settings(), D::wall_ms());
        self.unwritten.extend(header.encode());
        self.unwritten.extend_from_slice(body);
    }

    /// Makes the pending filler batch cover the offsets of `header` too.
    fn extend_gap(&mut self, header: &Header) {
        // A filler never spans two leader epochs, so that the epochs can be recovered from the log too.
        if self
            .gap
            .is_some_and(|gap| gap.leader_epoch != header.leader_epoch)
        {
            self.close_gap();
        }
        let first = self.gap.unwrap_or(*header).base_offset;
        self.gap = Some(filler(first, header.last_offset(), header.leader_epoch));
    }

    /// Appends the pending filler batch, if there is one.
    fn close_gap(&mut self) {
        if let Some(gap) = self.gap.take() {
            self.append(&gap, &[]);
        }
    }

    fn written_bytes(&self) -> u64 {
        self.segment.size_bytes() - self.unwritten.len() as u64
    }

    /// Writes the queued bytes as far as they fill pieces of [`WRITE_BYTES`], and any full page of index entries.
    async fn write_whole_pieces(&mut self, throttler: &mut Throttler<'_, D>) -> Result<(), LogError> {
        let storage = &*self.log.storage;
        let start = self.written_bytes();
        let mut end = start;
        for piece in self.unwritten.chunks_exact(WRITE_BYTES) {
            storage.write(&self.segment.file, end, piece).await?;
            end += piece.len() as u64;
            self.write_back_if_due(end).await?;
            throttler.throttle(piece.len()).await?;
        }
        self.unwritten.drain(..(end - start) as usize);
        if self.segment.has_index_page_to_write() {
            self.segment.write_indexes(storage).await?;
        }
        Ok(())
    }

    /// Syncs the draft or starts its write-back, if either is due now that it has been written up to byte `end`.
    async fn write_back_if_due(&self, end: u64) -> Result<(), LogError> {
        let files = &self.log.storage.files;
        if end.is_multiple_of(SYNC_BYTES) {
            files.sync(&self.segment.file).await?;
        } else if end.is_multiple_of(WRITEBACK_BYTES) {
            let file = files.get(&self.segment.file).await?;
            // A failure is ignored, because the next sync writes the range or reports the error.
            let _ = file.start_writeback(end - WRITEBACK_BYTES, WRITEBACK_BYTES).await;
        }
        Ok(())
    }
}
