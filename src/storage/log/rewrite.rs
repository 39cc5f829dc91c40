//! Copies the records that survive a compaction pass from a group of segments to a draft, and swaps the draft in.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::batch_reader::BatchReader;
use super::cleaned_transactions::CleanedTransactions;
use super::compaction::Throttler;
use super::compaction_pass::{CompactionPass, lock};
use super::draft_writer::DraftWriter;
use super::replace::remove_if_present;
use super::segment::{EXTENSIONS, Segment, SegmentSummary, draft_path};
use super::{Log, LogError};
use crate::protocol::batch::{Header, RewrittenBatch, filler, retain};
use crate::runtime::env::Disk;

/// Rewrites the segments of one pass, which must be given to it in offset order.
pub(super) struct Rewriter<'a, D: Disk> {
    log: &'a Log<D>,
    pass: &'a Arc<Mutex<CompactionPass>>,
    throttler: Throttler<'a, D>,
    transactions: CleanedTransactions,
}

impl<'a, D: Disk> Rewriter<'a, D> {
    pub fn new(log: &'a Log<D>, pass: &'a Arc<Mutex<CompactionPass>>, throttler: Throttler<'a, D>) -> Self {
        Self {
            log,
            pass,
            throttler,
            transactions: CleanedTransactions::default(),
        }
    }

    /// Compacts the consecutive segments in `group` into one, and replaces them by it. A single segment that loses no
    /// record is left as it is.
    pub async fn rewrite(&mut self, group: Vec<Rc<Segment<D>>>) -> Result<(), LogError> {
        let log = self.log;
        let SegmentSummary { base, generation, .. } = group[0].summary.get();
        let planned = SegmentSummary {
            base,
            generation: generation.wrapping_add(1),
            ..SegmentSummary::default()
        };
        let outcome = match self.write_draft(&group, planned).await {
            Ok(None) => return Ok(()),
            Ok(Some(summary)) => match log.replace_segments(group, Some(summary)).await {
                // `replace_segments` may have stored a checkpoint that lists the draft before the log failed. Recovery
                // then needs the draft's files, so they are not removed.
                Err(error) if !log.is_online() => return Err(error),
                outcome => outcome,
            },
            Err(error) => Err(error),
        };
        for extension in EXTENSIONS {
            remove_if_present::<D>(&draft_path(&log.dir, &planned, extension)).await?;
        }
        outcome
    }

    /// Writes and syncs the compacted form of `group`, and returns its summary. For a single segment that loses no
    /// record, it writes nothing and returns `None`.
    async fn write_draft(
        &mut self,
        group: &[Rc<Segment<D>>],
        planned: SegmentSummary,
    ) -> Result<Option<SegmentSummary>, LogError> {
        let log = self.log;
        let mut draft = DraftWriter::new(log, planned);
        let mut is_draft_needed = group.len() > 1;
        for source in group {
            let mut reader = BatchReader::new(&log.storage, source, source.size_bytes());
            while let Some(header) = reader.read_next().await? {
                let shrunk = self.filter(header, &reader).await?;
                self.throttler.throttle(header.size_bytes).await?;
                if shrunk.is_some() && !is_draft_needed {
                    is_draft_needed = true;
                    self.copy_unchanged(source, reader.batch_start(), &mut draft)
                        .await?;
                }
                if is_draft_needed {
                    let (header, body) = match &shrunk {
                        Some(shrunk) => (&shrunk.header, &shrunk.body[..]),
                        None => (&header, &reader.batch()[Header::LEN..]),
                    };
                    draft.add_batch(header, body, &mut self.throttler).await?;
                }
            }
        }
        if !is_draft_needed {
            return Ok(None);
        }
        let newest_ms = group.iter().map(|source| source.newest_ms()).max();
        draft.finish(newest_ms.unwrap_or_default()).await.map(Some)
    }

    /// Adds the batches of `source` before byte `end` to the draft. They have been filtered, and have lost no record.
    async fn copy_unchanged(
        &mut self,
        source: &Segment<D>,
        end: u64,
        draft: &mut DraftWriter<'_, D>,
    ) -> Result<(), LogError> {
        let mut reader = BatchReader::new(&self.log.storage, source, end);
        while let Some(header) = reader.read_next().await? {
            self.throttler.throttle(header.size_bytes).await?;
            draft
                .add_batch(&header, &reader.batch()[Header::LEN..], &mut self.throttler)
                .await?;
        }
        Ok(())
    }

    /// Returns what the pass leaves of the batch that `reader` has just read, or `None` if it leaves the whole batch.
    async fn filter(
        &mut self,
        header: Header,
        reader: &BatchReader<'_, D>,
    ) -> Result<Option<RewrittenBatch>, LogError> {
        if header.is_control() {
            // Both calls update their state, so neither may be skipped.
            let is_needed = self.transactions.needs_marker(self.log, &header);
            let is_kept = lock(self.pass).keeps_marker(header.base_offset) || is_needed;
            return Ok((!is_kept).then(|| RewrittenBatch {
                header: filler(header.base_offset, header.last_offset(), header.leader_epoch),
                body: Vec::new(),
            }));
        }
        let pass = self.pass.clone();
        let is_aborted = self.transactions.is_aborted(self.log, &header).await?;
        let filter = move |header: Header, records: &[u8]| {
            if is_aborted {
                retain(header, records, |_| false)
            } else {
                lock(&pass).filter(header, records)
            }
        };
        let shrunk = reader.with_records(header, filter).await?;
        self.transactions
            .note_kept(shrunk.as_ref().map_or(&header, |shrunk| &shrunk.header));
        Ok(shrunk)
    }
}
