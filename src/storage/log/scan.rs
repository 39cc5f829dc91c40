//! Reads the batches of one segment through a small window, so that a corrupt length field never decides the size of a
//! buffer.

use super::index::Bisection;
use super::segment::{OFFSET_ENTRY_BYTES, OffsetEntry, Segment};
use super::storage::Storage;
use super::verification::none_if_damaged;
use super::{LogError, Position};
use crate::protocol::batch::{BatchError, Header};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// The window for an offset lookup. It covers the default `index.interval.bytes` of 4096 and a batch header at each
/// end, so that one window holds the headers between two index entries.
pub const LOOKUP_WINDOW_BYTES: usize = 4096 + 2 * Header::LEN;
/// A larger batch is verified before it is copied, because its length may be corrupt. This reads it twice, so the
/// limit is above the default `max.message.bytes`.
const MAX_UNVERIFIED_COPY_BYTES: usize = 4 << 20;

/// A buffered reader of one segment's batches.
pub struct Scan<'a, D: Disk> {
    storage: &'a Storage<D>,
    pub segment: &'a Segment<D>,
    /// The byte at which reading stops.
    pub end: u64,
    window_bytes: usize,
    window: Vec<u8>,
    /// The byte of the segment at which `window` starts.
    window_start: u64,
    /// Whether no client waits for this scan. If so, its reads from the disk do not count in the metric of cold reads.
    is_in_background: bool,
}

impl<'a, D: Disk> Scan<'a, D> {
    pub fn new(storage: &'a Storage<D>, segment: &'a Segment<D>, end: u64, window_bytes: usize) -> Self {
        Self {
            storage,
            segment,
            end,
            window_bytes,
            window: Vec::new(),
            window_start: 0,
            is_in_background: false,
        }
    }

    /// Marks the scan as one that no client waits for.
    pub fn in_background(mut self) -> Self {
        self.is_in_background = true;
        self
    }

    pub fn storage(&self) -> &'a Storage<D> {
        self.storage
    }

    /// Returns the error for damage at byte `position` of this segment.
    pub fn damage(&self, position: u64, reason: impl ToString) -> LogError {
        LogError::Damaged {
            path: self.segment.file.path().to_owned(),
            position,
            reason: reason.to_string(),
        }
    }

    /// Returns at least `len` bytes from `position` on, or fewer if the scan's end comes first.
    async fn bytes(&mut self, position: u64, len: usize) -> Result<&[u8], LogError> {
        let left = self.end.saturating_sub(position) as usize;
        let buffered = self.window_start..=self.window_start + self.window.len() as u64;
        if !buffered.contains(&position) || !buffered.contains(&(position + len.min(left) as u64)) {
            // The first read takes only a header. Among large batches, an index entry leads straight to the one header
            // that is needed.
            let is_first = self.window.capacity() == 0;
            if !is_first {
                D::yield_if_needed().await;
            }
            let len = if is_first { Header::LEN } else { self.window_bytes }.min(left);
            self.window.clear();
            self.window_start = position;
            self.storage.buffers.reserve(&mut self.window, len);
            let read = self
                .segment
                .read(self.storage, position, len, &mut self.window)
                .await;
            let cold_bytes = read.inspect_err(|_| self.window.clear())?;
            self.storage
                .count_cold_read(if self.is_in_background { 0 } else { cold_bytes });
        }
        Ok(&self.window[(position - self.window_start) as usize..])
    }

    /// Returns the header of the batch at `position`. Fails unless the whole batch lies before the scan's end.
    pub async fn header(&mut self, position: u64) -> Result<Header, LogError> {
        match Header::parse(self.bytes(position, Header::LEN).await?) {
            Ok(Some(header)) if position + header.size_bytes as u64 <= self.end => Ok(header),
            Ok(_) => Err(self.damage(position, "the batch is cut short")),
            Err(error) => Err(self.damage(position, error)),
        }
    }

    /// Verifies the checksum of the batch at `position`, and appends the batch to `copy` if one is given.
    pub async fn verify(
        &mut self,
        position: u64,
        header: &Header,
        mut copy: Option<&mut Vec<u8>>,
    ) -> Result<(), LogError> {
        let mut at = position + Header::LEN as u64;
        let end = position + header.size_bytes as u64;
        let mut checksum = header.checksum(&[]);
        copy.iter_mut().for_each(|copy| copy.extend(header.encode()));
        while at < end {
            let bytes = self.bytes(at, 1).await?;
            let bytes = &bytes[..bytes.len().min((end - at) as usize)];
            checksum = Header::extend_checksum(checksum, bytes);
            copy.iter_mut().for_each(|copy| copy.extend_from_slice(bytes));
            at += bytes.len() as u64;
        }
        if checksum != header.crc {
            return Err(self.damage(position, BatchError::Checksum));
        }
        Ok(())
    }

    /// Reads and verifies the batch at `position`, replaces `bytes` by it, and returns its header.
    pub async fn batch(&mut self, position: u64, bytes: &mut Vec<u8>) -> Result<Header, LogError> {
        let header = self.header(position).await?;
        bytes.clear();
        if header.size_bytes > MAX_UNVERIFIED_COPY_BYTES {
            self.verify(position, &header, None).await?;
        }
        self.verify(position, &header, Some(bytes)).await?;
        Ok(header)
    }

    /// Returns the byte and the header of the first batch from `position` on for which `is_wanted` holds. It verifies
    /// no checksums.
    pub async fn find(
        &mut self,
        mut position: u64,
        is_wanted: impl Fn(u64, &Header) -> bool,
    ) -> Result<Option<(u64, Header)>, LogError> {
        let mut expected = (position == 0).then_some(self.segment.base);
        while position < self.end {
            let header = self.header(position).await?;
            self.check_offset(position, &header, expected)?;
            if is_wanted(position, &header) {
                return Ok(Some((position, header)));
            }
            position += header.size_bytes as u64;
            expected = Some(header.next_offset());
        }
        Ok(None)
    }

    /// Like [`Self::find`], but verifies each batch that is not known to be intact. A search needs this if it goes by a
    /// field whose corruption only the checksum would reveal.
    pub async fn find_verified(
        &mut self,
        mut position: u64,
        is_wanted: impl Fn(&Header) -> bool,
    ) -> Result<Option<(u64, Header)>, LogError> {
        let mut expected = (position == 0).then_some(self.segment.base);
        while position < self.end {
            let header = self.header(position).await?;
            self.check_offset(position, &header, expected)?;
            let next = position + header.size_bytes as u64;
            if !self.segment.is_known_intact(position..next) {
                self.verify(position, &header, None).await?;
            }
            if is_wanted(&header) {
                return Ok(Some((position, header)));
            }
            position = next;
            expected = Some(header.next_offset());
        }
        Ok(None)
    }

    /// Checks that a batch starts at the `expected` offset, which is where the previous one ended. No checksum covers
    /// the base offset, so this is the only way to verify it.
    pub fn check_offset(
        &self,
        position: u64,
        header: &Header,
        expected: Option<Offset>,
    ) -> Result<(), LogError> {
        match expected {
            Some(expected) if header.base_offset != expected => Err(self.damage(
                position,
                format!("offset {} stands where {expected} should", header.base_offset),
            )),
            _ if header.next_offset() <= header.base_offset => {
                Err(self.damage(position, "the batch ends before it begins"))
            }
            _ => Ok(()),
        }
    }

    /// Returns where to start scanning: at the batch of the last index entry for which `is_before` holds, given that
    /// entry's last offset and byte. If the entry does not match its batch, an earlier position is returned.
    pub async fn indexed_position(
        &mut self,
        is_before: impl Fn(Offset, u64) -> bool,
    ) -> Result<Position, LogError> {
        let segment = self.segment;
        let storage = self.storage;
        let first = Position {
            offset: segment.base,
            segment: segment.base,
            byte: 0,
        };
        if !segment.index_is_trusted() {
            return Ok(first);
        }
        let probe = |entry| {
            let entry = segment.offset_entry(entry);
            is_before(entry.last_offset, entry.byte)
        };
        let bisected = segment
            .offsets
            .bisect(storage, probe)
            .await
            .map_err(LogError::from);
        let Some(Bisection {
            count_before: count,
            last_before: last,
            ..
        }) = none_if_damaged(bisected)?
        else {
            segment.distrust_index();
            return Ok(first);
        };
        let Some(last) = last else { return Ok(first) };
        if let Some(found) = self.position_of_entry(last).await? {
            return Ok(found);
        }
        // The entry does not match its batch, so either of the two is damaged. If it is the batch, the index is needed
        // to get past it. So the index is distrusted only if the previous entry is wrong too.
        if count == 1 {
            return Ok(first);
        }
        let earlier = segment.offsets.entry(storage, count - 2).await?;
        let found = if probe(earlier) {
            self.position_of_entry(earlier).await?
        } else {
            None
        };
        if found.is_none() {
            segment.distrust_index();
        }
        Ok(found.unwrap_or(first))
    }

    /// Returns the position of the batch that an index entry points to, or `None` if the entry does not match that
    /// batch. For an entry that points into a known damaged range, it returns the start of that range.
    async fn position_of_entry(
        &mut self,
        entry: [u8; OFFSET_ENTRY_BYTES],
    ) -> Result<Option<Position>, LogError> {
        let OffsetEntry { last_offset, byte } = self.segment.offset_entry(entry);
        if let Some(range) = self.segment.integrity.damage_at(byte) {
            return Ok(Some(range.from).filter(|from| from.offset <= last_offset));
        }
        let header = none_if_damaged(self.header(byte).await)?;
        let matching = header.filter(|header| byte > 0 && header.last_offset() == last_offset);
        Ok(matching.map(|header| Position {
            offset: header.base_offset,
            segment: self.segment.base,
            byte,
        }))
    }

    /// Like [`Self::indexed_position`], but returns only the byte.
    pub async fn indexed_start(&mut self, is_before: impl Fn(Offset, u64) -> bool) -> Result<u64, LogError> {
        Ok(self.indexed_position(is_before).await?.byte)
    }

    /// Returns the byte and the header of the batch that holds `offset`, which must lie in this segment before the
    /// scan's end.
    pub async fn locate(&mut self, offset: Offset) -> Result<(u64, Header), LogError> {
        let start = self.indexed_start(|last_offset, _| last_offset <= offset).await?;
        match self
            .find_verified(start, |header| header.last_offset() >= offset)
            .await?
        {
            Some((position, header)) if header.base_offset <= offset => Ok((position, header)),
            _ => Err(self.damage(start, format!("no batch from here on holds offset {offset}"))),
        }
    }
}

impl<D: Disk> Drop for Scan<'_, D> {
    fn drop(&mut self) {
        self.storage.buffers.give_back(std::mem::take(&mut self.window));
    }
}
