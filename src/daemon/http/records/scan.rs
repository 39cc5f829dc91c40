//! Finds the wanted records of one partition, forward or backward. It says what to ask the leader for and searches the
//! replies, and does no I/O itself.
//!
//! A log can only be read forward. So a backward scan asks for a *window* of offsets that ends where it has got to, and
//! sizes the next window by the bytes that this one took.

use std::collections::VecDeque;
use std::ops::Range;

use super::record_query::{Direction, Start, Wanted, invalid};
use super::row::Row;
use crate::broker::browsing::MAX_BATCH_BYTES;
use crate::broker::rpc::{CommittedBatches, ReadBatchesRequest};
use crate::client::{Fetched, FetchedBatch};
use crate::daemon::http::access::HttpError;
use crate::protocol::batch::{BatchError, Decompressor, Header, RecordIter};
use crate::protocol::ids::{Offset, PartitionIndex, Uuid};

/// The size of a read that looks for a key, and of one in which every record is wanted.
const SEARCH_READ_BYTES: u32 = 1 << 20;
const PLAIN_READ_BYTES: u32 = 64 << 10;
const MAX_DECOMPRESSED_BYTES: usize = 64 << 20;
/// The share of a read that a window is meant to fill. The rest allows for records that are larger than those before.
const WINDOW_FILL: f64 = 0.75;

#[derive(Default)]
pub struct PartitionScan {
    pub index: PartitionIndex,
    start: Start,
    /// The offsets that have yet to be searched. It is `None` until the leader has said where they start and end.
    unsearched: Option<Range<Offset>>,
    /// The number of offsets that the next backward read covers.
    window: i64,
    /// The records that have been found and are not on the page yet, in the order of the scan.
    pub found: VecDeque<Row>,
    pub read_count: usize,
    /// The reason that the partition cannot be read for this page.
    pub failure: Option<String>,
    /// The offset of an open transaction, from which on nothing is shown.
    pub open_transaction: Option<Offset>,
}

fn read_bytes(wanted: &Wanted) -> u32 {
    if wanted.key.is_some() {
        SEARCH_READ_BYTES
    } else {
        PLAIN_READ_BYTES
    }
}

impl PartitionScan {
    pub fn new((index, start): (PartitionIndex, Start)) -> Self {
        Self {
            index,
            start,
            // A window of one offset always fits into a reply, so the first read of every page makes progress.
            window: 1,
            ..Self::default()
        }
    }

    pub fn is_located(&self) -> bool {
        self.unsearched.is_some()
    }

    fn is_exhausted(&self) -> bool {
        self.unsearched.as_ref().is_some_and(Range::is_empty)
    }

    fn can_read(&self) -> bool {
        self.failure.is_none() && !self.is_exhausted()
    }

    /// Returns whether the partition must be read before it is known which record comes next on the page.
    pub fn lacks_next_row(&self) -> bool {
        self.found.is_empty() && self.can_read()
    }

    /// Returns whether the partition is to be read in the next round. A key is usually in only one of the partitions,
    /// which must not wait while the others are searched in vain.
    pub fn needs_read(&self, wanted: &Wanted) -> bool {
        self.lacks_next_row() || (wanted.key.is_some() && self.found.len() < wanted.limit && self.can_read())
    }

    pub fn has_more(&self) -> bool {
        !self.found.is_empty() || !self.is_exhausted()
    }

    /// Returns the number of offsets that have yet to be searched, if that is known.
    pub fn offsets_left(&self) -> Option<i64> {
        self.unsearched
            .as_ref()
            .map(|offsets| (offsets.end - offsets.start).max(0))
    }

    /// Returns the partition's entry in the cursor of the next page.
    pub fn resumption(&self, wanted: &Wanted) -> (PartitionIndex, Option<Offset>) {
        let offset = match (self.found.front(), &self.unsearched, wanted.direction, self.start) {
            (Some(row), _, Direction::Forward, _) => Some(row.offset),
            (Some(row), _, Direction::Backward, _) => Some(row.offset + 1),
            (None, Some(offsets), Direction::Forward, _) => Some(offsets.start),
            (None, Some(offsets), Direction::Backward, _) => Some(offsets.end),
            (None, None, _, Start::Cursor(offset)) => Some(offset),
            (None, None, ..) => None,
        };
        (self.index, offset)
    }

    pub fn fail(&mut self, reason: impl Into<String>) {
        self.failure = Some(reason.into());
    }

    /// Returns the next request to the leader. The first one asks for no batches, and only locates the scan.
    pub fn request(&self, topic_id: Uuid, wanted: &Wanted) -> ReadBatchesRequest {
        let mut request = ReadBatchesRequest {
            topic_id,
            index: self.index,
            ..Default::default()
        };
        match (&self.unsearched, self.start) {
            (None, Start::Time(time_ms)) => request.timestamp_ms = time_ms,
            (None, _) => {}
            (Some(offsets), _) => {
                request.offset = match wanted.direction {
                    Direction::Forward => offsets.start,
                    Direction::Backward => offsets.start.max(offsets.end + -self.window),
                };
                request.end = offsets.end;
                request.max_bytes = read_bytes(wanted);
            }
        }
        request
    }

    /// Takes the offsets to search from the reply to the first request. Fails if the viewer's offset is not in the log.
    pub fn locate(&mut self, log: &CommittedBatches, wanted: &Wanted) -> Result<(), HttpError> {
        let CommittedBatches {
            log_start,
            stable_end,
            high_watermark,
            ..
        } = *log;
        self.unsearched = Some(match (wanted.direction, self.start) {
            (_, Start::Offset(offset)) if !(log_start..=high_watermark).contains(&offset) => {
                return Err(invalid(format!(
                    "offset {offset} is outside partition {}, which starts at {log_start} and ends at {high_watermark}",
                    self.index
                )));
            }
            (Direction::Forward, Start::Offset(offset) | Start::Cursor(offset)) => {
                offset.max(log_start)..stable_end
            }
            (Direction::Forward, Start::Edge | Start::Time(_)) => log.offset..stable_end,
            (Direction::Backward, Start::Cursor(offset)) => log_start..offset.min(stable_end),
            (Direction::Backward, _) => log_start..stable_end,
        });
        self.open_transaction = (stable_end < high_watermark).then_some(stable_end);
        Ok(())
    }

    /// Searches the batches of a reply, and returns how many bytes it has received, decompressed and kept. After its
    /// first batch, it starts no other once that reaches `max_work_bytes`.
    pub fn search(&mut self, read: CommittedBatches, wanted: &Wanted, max_work_bytes: usize) -> usize {
        let Some(offsets) = self.unsearched.take() else {
            return 0;
        };
        // Retention or an unclean election may have removed records since the scan was located.
        let mut offsets = offsets.start.max(read.log_start)..offsets.end.min(read.stable_end);
        let fetched = Fetched {
            batches: read.bytes.into(),
            aborted: read.aborted,
            last_stable_offset: read.stable_end,
        };
        let mut search = Search {
            index: self.index,
            wanted,
            found: &mut self.found,
            inflater: Decompressor::new(MAX_DECOMPRESSED_BYTES),
            work_bytes: fetched.batches.len(),
            max_work_bytes,
        };
        match (batches_of(&fetched), wanted.direction) {
            _ if read.offset >= offsets.end => {}
            (Err(error), _) => self.failure = Some(format!("at offset {}, {error}", read.offset)),
            (Ok(batches), Direction::Forward) => search.forward(&batches, &mut offsets),
            (Ok(batches), Direction::Backward) => {
                let reached = batches
                    .last()
                    .map_or(read.offset, |batch| batch.header.next_offset());
                let offsets_per_byte = (reached - read.offset) as f64 / fetched.batches.len() as f64;
                let mut window = (offsets_per_byte * f64::from(read_bytes(wanted)) * WINDOW_FILL) as i64;
                if reached >= offsets.end {
                    search.backward(&batches, read.offset, &mut offsets);
                } else {
                    // The end of the window did not fit into the reply, so a smaller one is asked for.
                    window = window.min(offsets.end - reached);
                }
                self.window = window.max(1);
            }
        }
        self.unsearched = Some(offsets);
        self.read_count += 1;
        search.work_bytes
    }
}

/// Returns the batches of a reply, which are at least one. A batch that was too large to send has only its header.
fn batches_of(fetched: &Fetched) -> Result<Vec<FetchedBatch<'_>>, BatchError> {
    let batches = fetched.checked_batches().collect::<Result<Vec<_>, _>>()?;
    if !batches.is_empty() {
        return Ok(batches);
    }
    Ok(vec![FetchedBatch {
        header: Header::parse(&fetched.batches)?
            .ok_or(BatchError::Invalid("the leader has sent no batch"))?,
        bytes: &fetched.batches,
        is_hidden: false,
    }])
}

/// The search of one reply.
struct Search<'a> {
    index: PartitionIndex,
    wanted: &'a Wanted,
    found: &'a mut VecDeque<Row>,
    inflater: Decompressor,
    work_bytes: usize,
    max_work_bytes: usize,
}

impl Search<'_> {
    /// Searches `batches` from the first on, and raises the start of `offsets` past what it has searched.
    fn forward(&mut self, batches: &[FetchedBatch<'_>], offsets: &mut Range<Offset>) {
        for batch in batches {
            if let Some(last) = self.search_batch(batch, offsets) {
                offsets.start = last + 1;
                return;
            }
            offsets.start = offsets.start.max(batch.header.next_offset()).min(offsets.end);
            if offsets.is_empty() || self.work_bytes >= self.max_work_bytes {
                return;
            }
        }
    }

    /// Searches `batches`, which cover every offset from `from` on, from the last on. It lowers the end of `offsets` to
    /// what it has searched.
    fn backward(&mut self, batches: &[FetchedBatch<'_>], from: Offset, offsets: &mut Range<Offset>) {
        let end = offsets.end;
        for batch in batches
            .iter()
            .rev()
            .filter(|batch| batch.header.base_offset < end)
        {
            if let Some(last) = self.search_batch(batch, offsets) {
                offsets.end = last;
                return;
            }
            offsets.end = batch.header.base_offset;
            if self.work_bytes >= self.max_work_bytes {
                return;
            }
        }
        offsets.end = offsets.end.min(from);
    }

    /// Adds the rows of a batch. If the partition then has enough for a page, it returns the offset of the last one.
    fn search_batch(&mut self, batch: &FetchedBatch<'_>, offsets: &Range<Offset>) -> Option<Offset> {
        if batch.is_hidden {
            return None;
        }
        let rows = if batch.bytes.len() < batch.header.size_bytes {
            Err(format!("the batch has more than {MAX_BATCH_BYTES} bytes"))
        } else {
            self.rows_of(batch, offsets).map_err(|error| error.to_string())
        };
        match rows {
            Ok(rows) => {
                self.work_bytes += rows.iter().map(Row::size_bytes).sum::<usize>();
                self.found.extend(rows);
                let last = self
                    .found
                    .back()
                    .filter(|_| self.found.len() >= self.wanted.limit);
                last.map(|row| row.offset)
            }
            Err(reason) => {
                // A failed decompression may have gone as far as its limit, so this ends the page's reading.
                self.work_bytes += MAX_DECOMPRESSED_BYTES;
                self.found
                    .push_back(Row::of_unreadable_batch(self.index, &batch.header, &reason));
                None
            }
        }
    }

    /// Returns the rows of a batch's wanted records in the order of the scan, as many as a page has room for.
    fn rows_of(&mut self, batch: &FetchedBatch<'_>, offsets: &Range<Offset>) -> Result<Vec<Row>, BatchError> {
        let FetchedBatch { header, bytes, .. } = batch;
        let Wanted {
            direction,
            key,
            limit,
        } = self.wanted;
        let room = limit - self.found.len();
        let records = self.inflater.records(header, bytes)?;
        self.work_bytes += (Header::LEN + records.len()).saturating_sub(bytes.len());
        let mut kept = VecDeque::new();
        for record in RecordIter::new(header, records) {
            let record = record?;
            let offset = header.base_offset + record.offset_delta.into();
            if !offsets.contains(&offset) || (key.is_some() && key.as_deref() != record.key) {
                continue;
            }
            match direction {
                Direction::Forward => kept.push_back((offset, record)),
                Direction::Backward => kept.push_front((offset, record)),
            }
            kept.truncate(room);
        }
        let row = |(offset, record)| Row::of_record(self.index, offset, &record, *limit);
        Ok(kept.into_iter().map(row).collect())
    }
}
