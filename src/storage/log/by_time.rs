//! Finds records by their timestamps, as ListOffsets does, and finds the timestamp at an offset.

use std::ops::Range;

use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::segment::{SegmentSummary, TimeEntry};
use super::{Log, LogError};
use crate::protocol::batch::{MAX_STORED_RECORDS_BYTES, first_record_from};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

impl<D: Disk> Log<D> {
    /// Returns the largest timestamp of the first batch from `offset` on that has records for a consumer.
    pub async fn first_timestamp_from(&self, mut offset: Offset) -> Result<Option<i64>, LogError> {
        loop {
            self.check_online()?;
            offset = offset.max(self.local_start_offset());
            if offset >= self.high_watermark() {
                return Ok(None);
            }
            let (segment, end) = self.segments.within(offset, self.durability.local_ack_position());
            let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
            let (_, header) = scan
                .locate(offset)
                .await
                .map_err(|error| self.read_failure(&segment, error))?;
            if header.record_count > 0 && !header.is_control() {
                return Ok(Some(header.max_timestamp_ms));
            }
            offset = header.next_offset();
            D::yield_if_needed().await;
        }
    }

    /// Returns the offset and the timestamp of the first record whose timestamp is `timestamp_ms` or later, if that
    /// record is below the high watermark.
    pub async fn offset_for_timestamp(&self, timestamp_ms: i64) -> Result<Option<(Offset, i64)>, LogError> {
        self.offset_for_timestamp_from(self.local_start_offset(), timestamp_ms)
            .await
    }

    /// Returns the offset and the timestamp of the first record that has the log's largest timestamp. As in Kafka, that
    /// record may lie below the log start offset.
    pub async fn first_with_max_timestamp(&self) -> Result<Option<(Offset, i64)>, LogError> {
        let largest = self
            .segments
            .all()
            .iter()
            .map(|segment| segment.summary.get().max_timestamp_ms)
            .max();
        match largest {
            Some(timestamp_ms @ 0..) => self.offset_for_timestamp_from(Offset(0), timestamp_ms).await,
            _ => Ok(None),
        }
    }

    /// Like [`Self::offset_for_timestamp`], but searches from `min_offset` on, which may be below the log start offset.
    async fn offset_for_timestamp_from(
        &self,
        mut min_offset: Offset,
        timestamp_ms: i64,
    ) -> Result<Option<(Offset, i64)>, LogError> {
        // The indexes also describe batches that are not stored yet. After this wait, every batch that they described
        // is readable.
        let known = self.writes.accepted();
        self.wait_until_reached(|| self.durability.local_ack_position(), known)
            .await?;
        while min_offset < known.offset {
            let reaches = |summary: &SegmentSummary| {
                summary.max_timestamp_ms >= timestamp_ms && summary.base < known.offset
            };
            let found = self.segments.all()[self.segments.index_of(min_offset)..]
                .iter()
                .map(|segment| segment.summary.get())
                .find(reaches);
            let Some(SegmentSummary { base, .. }) = found else {
                break;
            };
            let (segment, end) = self.segments.within(base, self.durability.local_ack_position());
            let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
            let found = search_segment(&mut scan, min_offset..end.offset, timestamp_ms).await;
            match found.map_err(|error| self.read_failure(&segment, error))? {
                // All of this segment's matching records lie below `min_offset`, so try the next segment.
                None => min_offset = end.offset,
                found => return Ok(found.filter(|(offset, _)| *offset < self.high_watermark())),
            }
        }
        Ok(None)
    }
}

/// Returns the offset and the timestamp of the segment's first record in `offsets` whose timestamp is `timestamp_ms` or
/// later.
async fn search_segment<D: Disk>(
    scan: &mut Scan<'_, D>,
    offsets: Range<Offset>,
    timestamp_ms: i64,
) -> Result<Option<(Offset, i64)>, LogError> {
    let min_offset = offsets.start;
    let mut batch = Vec::new();
    let mut start = search_start_byte(scan, timestamp_ms, offsets.end).await?;
    if min_offset > scan.segment.base {
        start = start.max(scan.locate(min_offset).await?.0);
    }
    while let Some((position, _)) = scan
        .find_verified(start, |header| header.max_timestamp_ms >= timestamp_ms)
        .await?
    {
        let header = scan.batch(position, &mut batch).await?;
        let first = move |header, _: &[u8], records: &[u8]| {
            first_record_from(&header, records, min_offset, timestamp_ms)
        };
        let decoder = scan.storage().buffers.decoder(MAX_STORED_RECORDS_BYTES);
        let found = decoder.with_records(header, &batch, first).await;
        match found.map_err(|error| scan.damage(position, error))? {
            None => start = position + header.size_bytes as u64,
            found => return Ok(found),
        }
    }
    Ok(None)
}

/// Returns a byte of the segment before which no batch reaches `timestamp_ms`. The time index entries that lead there
/// are compared with their batches first.
///
/// Whenever the offset index gains an entry, the time index does too if the largest timestamp has grown. Take the first
/// time entry that reaches `timestamp_ms`. At every offset entry before it, the largest timestamp was still below
/// `timestamp_ms`. So the search can start at the last of those offset entries, even if the previous time entry is much
/// further back.
async fn search_start_byte<D: Disk>(
    scan: &mut Scan<'_, D>,
    timestamp_ms: i64,
    end: Offset,
) -> Result<u64, LogError> {
    let segment = scan.segment;
    if !segment.index_is_trusted() {
        return Ok(0);
    }
    let indexed_ms = segment.summary.get().indexed_timestamp_ms;
    let around = segment
        .times
        .search(scan.storage(), |entry| {
            segment.time_entry(entry).timestamp_ms < timestamp_ms
        })
        .await?;
    let [before, after] = around.map(|entry| entry.map(|entry| segment.time_entry(entry)));
    let mut index_agrees = after.is_some() || indexed_ms < timestamp_ms;
    for TimeEntry {
        timestamp_ms: entry_ms,
        offset,
    } in before.into_iter().chain(after)
    {
        if offset < end {
            let (_, header) = scan.locate(offset).await?;
            index_agrees &= (header.max_timestamp_ms, header.last_offset()) == (entry_ms, offset);
        } else {
            // The lookup began by waiting until every indexed batch was readable. So this entry is either corrupt, or
            // belongs to a batch that was accepted since. That batch cannot be read yet, so the entry is compared with
            // the segment's summary instead.
            let summary = segment.summary.get();
            index_agrees &= entry_ms <= summary.max_timestamp_ms && offset <= summary.max_timestamp_offset;
        }
    }
    if !index_agrees {
        segment.distrust_index();
    }
    let bound = match after {
        Some(entry) if entry.offset < end => entry.offset,
        // An entry beyond the readable end is no guide, since the wanted batch may be any after the previous entry.
        Some(_) => before.map_or(segment.base, |entry| entry.offset.min(end)),
        None => end,
    };
    scan.indexed_start(|last_offset, _| last_offset < bound).await
}
