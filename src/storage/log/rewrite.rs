//! Writes the compacted form of a group of segments to a draft, and swaps the draft in.
//!
//! A run of batches that lose all their records is replaced by empty batches over the same offsets, usually by a single
//! *filler* batch. A log therefore never has a gap between batches. A consumer at a removed offset moves on by itself,
//! and recovery can treat any gap as damage.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::cleaned_transactions::CleanedTransactions;
use super::compaction::{CompactionPass, STEP_BYTES, Throttler, lock};
use super::replace::remove_if_present;
use super::scan::Scan;
use super::segment::{EXTENSIONS, Segment, SegmentSummary, draft_path};
use super::{Log, LogError};
use crate::protocol::batch::{Header, RewrittenBatch, filler, retain};
use crate::runtime::env::{Disk, sync_dir};

/// Builds the draft of one compacted segment.
struct DraftWriter<'a, D: Disk> {
    log: &'a Log<D>,
    segment: Segment<D>,
    /// The bytes that have been appended but not yet written to the draft's file.
    unwritten: Vec<u8>,
    /// A filler batch for the offsets removed since the last batch that was kept. It grows until it is appended.
    gap: Option<Header>,
}

impl<D: Disk> DraftWriter<'_, D> {
    /// Indexes a batch and queues its bytes.
    fn append(&mut self, header: &Header, body: &[u8]) {
        self.segment
            .index_batch(header, &self.log.settings(), D::wall_ms());
        self.unwritten.extend(header.encode());
        self.unwritten.extend_from_slice(body);
    }

    /// Appends the pending filler batch, if there is one.
    fn close_gap(&mut self) {
        if let Some(gap) = self.gap.take() {
            self.append(&gap, &[]);
        }
    }

    /// Adds a batch after its records were filtered. An empty batch becomes part of the filler, unless it is its
    /// producer's last.
    fn add_batch(&mut self, header: &Header, body: &[u8]) {
        // A producer's last batch stays even when it is empty, so that its sequence number can be recovered from the
        // log.
        if header.record_count > 0 || self.log.producers.borrow().is_latest(header) {
            self.close_gap();
            return self.append(header, body);
        }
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

    /// Writes the queued bytes, and any full page of index entries.
    async fn write(&mut self) -> Result<(), LogError> {
        let storage = &self.log.storage;
        let position = self.segment.size_bytes() - self.unwritten.len() as u64;
        storage
            .write(&self.segment.file, position, &self.unwritten)
            .await?;
        self.unwritten.clear();
        if self.segment.has_index_page_to_write() {
            self.segment.write_indexes(storage).await?;
        }
        Ok(())
    }

    /// Adds the records of `source` that survive the pass. Returns whether any record was removed.
    async fn copy_segment(
        &mut self,
        source: &Segment<D>,
        pass: &Arc<Mutex<CompactionPass>>,
        transactions: &mut CleanedTransactions,
        throttler: &mut Throttler<'_, D>,
    ) -> Result<bool, LogError> {
        let storage = &*self.log.storage;
        let mut scan = Scan::new(storage, source, source.size_bytes(), STEP_BYTES);
        let mut position = 0;
        let mut expected = source.base;
        let mut batch = Vec::new();
        let mut has_shrunk = false;
        while position < scan.end {
            let header = scan.batch(position, &mut batch).await?;
            scan.check_offset(position, &header, Some(expected))?;
            let shrunk = if header.is_control() {
                // Both calls update their state, so neither may be skipped.
                let is_needed = transactions.needs_marker(self.log, &header);
                let is_kept = lock(pass).keeps_marker(header.base_offset) || is_needed;
                (!is_kept).then(|| {
                    let header = filler(header.base_offset, header.last_offset(), header.leader_epoch);
                    RewrittenBatch {
                        header,
                        body: Vec::new(),
                    }
                })
            } else {
                let pass = pass.clone();
                let is_aborted = transactions.is_aborted(self.log, &header).await?;
                let filter = move |header: Header, _: &[u8], records: &[u8]| {
                    let mut pass = lock(&pass);
                    retain(header, records, |record| {
                        !is_aborted && pass.keeps(header.base_offset, record)
                    })
                };
                let shrunk = storage
                    .buffers
                    .with_records_heavy(header, &batch, filter)
                    .await
                    .map_err(|error| scan.damage(position, error))?;
                transactions.note_kept(shrunk.as_ref().map_or(&header, |shrunk| &shrunk.header));
                shrunk
            };
            has_shrunk |= shrunk.is_some();
            match shrunk {
                Some(RewrittenBatch { header, body }) => self.add_batch(&header, &body),
                None => self.add_batch(&header, &batch[Header::LEN..]),
            }
            position += header.size_bytes as u64;
            expected = header.next_offset();
            throttler.throttle(header.size_bytes).await?;
            if self.unwritten.len() >= STEP_BYTES {
                let len = self.unwritten.len();
                self.write().await?;
                throttler.throttle(len).await?;
            }
        }
        Ok(has_shrunk)
    }

    /// Writes and syncs the rest of the draft, and returns its summary.
    async fn finish(mut self) -> Result<SegmentSummary, LogError> {
        self.segment.on_become_inactive();
        self.write().await?;
        let storage = &*self.log.storage;
        storage.files.sync(&self.segment.file).await?;
        self.segment.sync_indexes(storage).await?;
        storage
            .files
            .with_descriptor(sync_dir::<D>(&self.log.dir))
            .await?;
        Ok(self.segment.summary.get())
    }
}

impl<D: Disk> Log<D> {
    /// Compacts the consecutive segments in `group` into one, and replaces them by it. A single segment that loses no
    /// record is left as it is.
    pub(super) async fn rewrite(
        &self,
        group: Vec<Rc<Segment<D>>>,
        pass: &Arc<Mutex<CompactionPass>>,
        transactions: &mut CleanedTransactions,
        throttler: &mut Throttler<'_, D>,
    ) -> Result<(), LogError> {
        let SegmentSummary { base, generation, .. } = group[0].summary.get();
        let planned = SegmentSummary {
            base,
            generation: generation.wrapping_add(1),
            ..SegmentSummary::default()
        };
        let segment = Segment::draft(&self.storage, &self.dir, planned);
        let drafted = async {
            let mut draft = DraftWriter {
                log: self,
                segment,
                unwritten: Vec::new(),
                gap: None,
            };
            let mut is_changed = group.len() > 1;
            for source in &group {
                is_changed |= draft.copy_segment(source, pass, transactions, throttler).await?;
            }
            // If no record is left, retention goes by `first_timestamp_ms`, which is then the time of this pass. Lower
            // it, so that the new segment expires when its sources would have.
            let newest_ms = group
                .iter()
                .map(|source| source.newest_ms())
                .max()
                .unwrap_or_default();
            draft.close_gap();
            draft.segment.summary.update(|summary| SegmentSummary {
                first_timestamp_ms: summary.first_timestamp_ms.min(newest_ms),
                ..summary
            });
            if is_changed {
                draft.finish().await.map(Some)
            } else {
                Ok(None)
            }
        };
        let outcome = match drafted.await {
            Ok(Some(summary)) => match self.replace_segments(group, Some(summary)).await {
                // The checkpoint may have committed the draft before the log failed. Recovery then needs its files, so
                // they stay.
                Err(error) if !self.is_online() => return Err(error),
                outcome => outcome,
            },
            other => other.map(drop),
        };
        for extension in EXTENSIONS {
            remove_if_present::<D>(&draft_path(&self.dir, &planned, extension)).await?;
        }
        outcome
    }
}
