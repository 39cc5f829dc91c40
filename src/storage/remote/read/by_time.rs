//! Finds records by their timestamps in a whole tiered log, and finds the timestamp at a remote offset.

use std::ops::Range;
use std::rc::Rc;

use super::cache::Need;
use super::part::Part;
use super::{Miss, RemoteReader};
use crate::protocol::batch::{Header, MAX_STORED_RECORDS_BYTES, first_record_from};
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Disk, StoreError};
use crate::storage::log::{Log, LogError};

/// How many bytes of a part are read at a time to find a batch by its header.
const SCAN_BYTES: u64 = 64 << 10;
/// The most answers of [`RemoteReader::first_timestamp_from`] that a shard remembers.
const MAX_KNOWN_TIMESTAMPS: usize = 32_768;
/// The most parts that a shard searches at once. Each search holds one batch in memory.
pub(super) const PART_SEARCHES_AT_ONCE: usize = 4;

/// The offset and the timestamp of a record.
type Found = Option<(Offset, i64)>;

/// What [`RemoteReader::first_timestamp_from`] knows.
pub enum FirstTimestamp {
    Known(i64),
    /// Only transaction markers lie before this local offset.
    AtLocal(Offset),
    /// Ask again when the miss has finished.
    Missing(Rc<Miss>),
}

impl<D: Disk> RemoteReader<D> {
    /// Does what [`Log::offset_for_timestamp`] does, for the remote and the local segments together.
    pub async fn offset_for_timestamp(
        self: &Rc<Self>,
        log: &Rc<Log<D>>,
        timestamp_ms: i64,
    ) -> Result<Found, ErrorCode> {
        let mut from = log.start_offset();
        loop {
            let local_start = log.local_start_offset();
            if let Some(found) = self.search(log, from..local_start, timestamp_ms).await? {
                // Retention may have passed the record during the search.
                if found.0 >= log.start_offset() {
                    return Ok(Some(found));
                }
                from = log.start_offset();
                continue;
            }
            let found = log.offset_for_timestamp(timestamp_ms).await;
            if log.local_start_offset() == local_start {
                return found.map_err(|error| error.code());
            }
            // Local segments were deleted meanwhile, and neither search has seen their records.
            from = local_start.max(log.start_offset());
        }
    }

    /// Does what [`Log::first_with_max_timestamp`] does, for the remote and the local segments together.
    pub async fn first_with_max_timestamp(self: &Rc<Self>, log: &Rc<Log<D>>) -> Result<Found, ErrorCode> {
        loop {
            let local_start = log.local_start_offset();
            let local = log.first_with_max_timestamp().await;
            if log.local_start_offset() != local_start {
                continue;
            }
            let local = local.map_err(|error| error.code())?;
            let local_ms = local.map_or(0, |(_, timestamp_ms)| timestamp_ms);
            let extent = log.tiered().map(|tiered| tiered.extent);
            let Some(extent) = extent.filter(|extent| extent.max_timestamp_ms >= local_ms) else {
                return Ok(local);
            };
            let remote = self.search(log, extent.base..local_start, extent.max_timestamp_ms);
            return Ok(remote.await?.or(local));
        }
    }

    /// Returns the first record in the remote `offsets` whose timestamp is `timestamp_ms` or later.
    async fn search(
        self: &Rc<Self>,
        log: &Rc<Log<D>>,
        mut offsets: Range<Offset>,
        timestamp_ms: i64,
    ) -> Result<Found, ErrorCode> {
        while !offsets.is_empty() {
            let candidate = self.first_chunk_at_time(log, &offsets, timestamp_ms).await;
            // A failure is expected if retention has removed the segments meanwhile.
            if let Err(error) = &candidate
                && log.is_remote(offsets.start)
            {
                self.note_failure(log, error);
            }
            let Some(from) = candidate.map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)? else {
                break;
            };
            let part = loop {
                match self.find(log, from) {
                    Ok(part) => break part,
                    Err(miss) => miss.wait().await.map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)?,
                }
            };
            let found = self.search_part(log, &part, from, timestamp_ms).await;
            match found.map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)? {
                None => offsets.start = part.end().offset,
                found => return Ok(found.filter(|(offset, _)| *offset < offsets.end)),
            }
        }
        Ok(None)
    }

    /// Returns the first of `offsets` that lies in a chunk with a timestamp of at least `timestamp_ms`.
    async fn first_chunk_at_time(
        &self,
        log: &Rc<Log<D>>,
        offsets: &Range<Offset>,
        timestamp_ms: i64,
    ) -> Result<Option<Offset>, StoreError> {
        let mut from = offsets.start;
        while let Some(segment) = self.segments.segment_at_time(log, from, timestamp_ms).await?
            && segment.extent.base < offsets.end
        {
            let index = self.segments.index(log, segment).wait().await?;
            let mut extents = index.chunks[index.chunk_at(from)..]
                .iter()
                .map(|chunk| chunk.extent);
            if let Some(extent) = extents.find(|extent| extent.max_timestamp_ms >= timestamp_ms) {
                return Ok(Some(extent.base.max(from)).filter(|first| *first < offsets.end));
            }
            from = segment.extent.end;
        }
        Ok(None)
    }

    async fn search_part(
        &self,
        log: &Log<D>,
        part: &Part<D>,
        from: Offset,
        timestamp_ms: i64,
    ) -> Result<Found, LogError> {
        let _permit = self.part_searches.take(1).await;
        let mut next = from;
        let reaches = |header: &Header| header.max_timestamp_ms >= timestamp_ms;
        while let Some((byte, header)) = self.first_header(log, part, next, reaches).await? {
            let mut batch = Vec::new();
            part.read(&self.storage, byte, header.size_bytes, &mut batch)
                .await?;
            let first = move |header, _: &[u8], records: &[u8]| {
                first_record_from(&header, records, from, timestamp_ms)
            };
            let decoder = self.storage.buffers.decoder(MAX_STORED_RECORDS_BYTES);
            let found = decoder.with_records(header, &batch, first).await;
            let found = found.map_err(|error| LogError::Damaged {
                path: part.path.clone(),
                position: byte,
                reason: error.to_string(),
            })?;
            if found.is_some() {
                return Ok(found);
            }
            next = header.next_offset();
        }
        Ok(None)
    }

    /// Returns the byte and the header of a part's first batch from the offset `from` on that `is_wanted` accepts.
    async fn first_header(
        &self,
        log: &Log<D>,
        part: &Part<D>,
        from: Offset,
        is_wanted: impl Fn(&Header) -> bool,
    ) -> Result<Option<(u64, Header)>, LogError> {
        // A lookup does not come back for the rest of the part, so the cache need not keep it from other readers.
        self.downloads.note(log.id(), part, Need::Read);
        let first = part.first_batch(&self.storage, |end| end.offset > from).await?;
        let mut byte = first.map_or(part.end().byte, |batch| batch.start.byte);
        let mut window = Vec::new();
        let mut window_byte = byte;
        while byte < part.end().byte {
            let rest = window.get((byte - window_byte) as usize..).unwrap_or_default();
            match Header::parse(rest) {
                Ok(Some(header)) if byte + header.size_bytes as u64 > part.end().byte => break,
                Ok(Some(header)) if is_wanted(&header) => return Ok(Some((byte, header))),
                Ok(Some(header)) => byte += header.size_bytes as u64,
                Ok(None) if window.is_empty() || window_byte < byte => {
                    window.clear();
                    window_byte = byte;
                    let len = SCAN_BYTES.min(part.end().byte - byte) as usize;
                    part.read(&self.storage, byte, len, &mut window).await?;
                    D::yield_if_needed().await;
                }
                _ => break,
            }
        }
        match byte == part.end().byte {
            true => Ok(None),
            false => Err(part.give_up_as_changed(byte)),
        }
    }

    /// Does what [`Log::first_timestamp_from`] does for a remote offset, but does not wait for the store. The answers
    /// are remembered, so that the lag of a group that has stopped costs one download and not one for each scrape.
    pub async fn first_timestamp_from(
        self: &Rc<Self>,
        log: &Rc<Log<D>>,
        offset: Offset,
    ) -> Result<FirstTimestamp, LogError> {
        let key = (log.id(), offset);
        if let Some(&timestamp_ms) = self.known_timestamps.borrow().get(&key) {
            return Ok(FirstTimestamp::Known(timestamp_ms));
        }
        let mut from = offset;
        while log.is_remote(from) {
            let part = match self.find(log, from) {
                Ok(part) => part,
                Err(miss) => return Ok(FirstTimestamp::Missing(miss)),
            };
            let has_records = |header: &Header| header.record_count > 0 && !header.is_control();
            if let Some((_, header)) = self.first_header(log, &part, from, has_records).await? {
                let mut known = self.known_timestamps.borrow_mut();
                if known.len() >= MAX_KNOWN_TIMESTAMPS {
                    known.clear();
                }
                known.insert(key, header.max_timestamp_ms);
                return Ok(FirstTimestamp::Known(header.max_timestamp_ms));
            }
            from = part.end().offset;
        }
        Ok(FirstTimestamp::AtLocal(from))
    }
}
