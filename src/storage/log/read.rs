//! Turns an offset into a range of a segment file, and gets that range ready to leave.

use std::cell::Cell;
use std::rc::Rc;

use super::checking::{CHECK_WINDOW_BYTES, unless_damaged};
use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::segment::Segment;
use super::{Log, LogError, Position, Storage};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, File};

const CURSORS: usize = 8;

/// Where the latest reads began and ended. A consumer's next fetch starts there and needs no lookup.
#[derive(Default)]
pub(super) struct Cursors {
    /// A segment by the id of its index, since compaction reuses base offsets; an offset; and its byte.
    positions: [Cell<(u64, Offset, u64)>; CURSORS],
    next: Cell<usize>,
}

impl Cursors {
    fn byte_of(&self, segment: u64, offset: Offset) -> Option<u64> {
        let mut known = self.positions.iter().map(Cell::get);
        known.find(|known| (known.0, known.1) == (segment, offset)).map(|known| known.2)
    }

    fn remember(&self, segment: u64, Position { offset, byte, .. }: Position) {
        if self.byte_of(segment, offset).is_none() {
            self.positions[self.next.replace((self.next.get() + 1) % CURSORS)].set((segment, offset, byte));
        }
    }
}

/// Whole batches in one segment file.
pub struct Slice<D: Disk> {
    storage: Rc<Storage<D>>,
    segment: Rc<Segment<D>>,
    pub start: u64,
    pub len: usize,
    /// The offset after its last batch.
    pub next_offset: Offset,
}

pub struct Found<D: Disk> {
    /// `None` if there is nothing to read, or the first batch is over the limit.
    pub slice: Option<Slice<D>>,
    /// What counts towards a fetch's `min_bytes`.
    pub available_bytes: usize,
}

impl<D: Disk> Log<D> {
    /// Finds the batches from the one that holds `offset`, up to `max_bytes`, the high watermark and
    /// the end of their segment. With `at_least_one`, the first is taken whatever its size.
    pub async fn read(
        &self,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Found<D>, LogError> {
        self.read_below(self.durability.secured(), self.high_watermark(), offset, max_bytes, at_least_one)
            .await
    }

    /// Like [`Self::read`], up to what is accepted. A follower need not wait for the leader's journal or sync.
    pub async fn read_for_follower(
        &self,
        offset: Offset,
        max_bytes: usize,
    ) -> Result<Option<Slice<D>>, LogError> {
        // A batch that bypasses the journal is being written at once, and can then leave by `sendfile`.
        let written = self.writes.written();
        let limit = if written < self.durability.bypassed() { written } else { self.writes.accepted() };
        Ok(self.read_below(limit, limit.offset, offset, max_bytes, true).await?.slice)
    }

    /// Reads nothing from `below` on, which is at most `limit`.
    pub(super) async fn read_below(
        &self,
        limit: Position,
        below: Offset,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Found<D>, LogError> {
        self.check_online()?;
        if offset >= below {
            return Ok(Found { slice: None, available_bytes: 0 });
        }
        let (segment, readable) = self.segments.within(offset, limit);
        let mut end = readable;
        let is_sealed = end.segment != limit.segment && end.offset <= below;
        let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
        let range = async {
            if below < end.offset {
                end = self.position_of(&mut scan, below).await?;
            }
            self.range(&mut scan, offset, end, max_bytes as u64, at_least_one).await
        };
        let unchecked = unless_damaged(range.await);
        drop(scan);
        let range = match unchecked {
            Ok(Some((start, stop))) if start <= stop.byte && segment.may_serve_unread(start..stop.byte) => {
                Ok((start, stop))
            }
            Ok(_) => {
                let within = (&segment, readable);
                Box::pin(self.checked_range(within, offset, below, max_bytes, at_least_one)).await
            }
            Err(error) => Err(error),
        };
        let (start, stop) = range.map_err(|error| self.read_failure(&segment, error))?;
        if stop.byte > start {
            self.cursors.remember(segment.offsets.id, stop);
        }
        let len = (stop.byte - start) as usize;
        let next_offset = stop.offset;
        // Waiting cannot add to a sealed segment.
        let available_bytes = if is_sealed {
            usize::MAX
        } else {
            len.max(max_bytes.min(end.byte.saturating_sub(start) as usize))
        };
        Ok(Found {
            slice: (len > 0).then(|| Slice {
                storage: self.storage.clone(),
                segment,
                start,
                len,
                next_offset,
            }),
            available_bytes,
        })
    }

    /// Where the batch that holds `offset` starts.
    #[inline]
    async fn position_of(&self, scan: &mut Scan<'_, D>, offset: Offset) -> Result<Position, LogError> {
        let id = scan.segment.offsets.id;
        let segment = scan.segment.base;
        let byte = match self.cursors.byte_of(id, offset) {
            Some(byte) => byte,
            None if offset == segment => 0,
            None => scan.locate(offset).await?.0,
        };
        let position = Position { offset, segment, byte };
        self.cursors.remember(id, position);
        Ok(position)
    }

    async fn range(
        &self,
        scan: &mut Scan<'_, D>,
        offset: Offset,
        end: Position,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Result<(u64, Position), LogError> {
        let at = |offset, byte| Position { offset, segment: end.segment, byte };
        let start = self.position_of(scan, offset).await?.byte;
        let limit = start + max_bytes;
        let mut stop = end;
        if limit < end.byte {
            // A batch that is cut short would only be sent again, so the range ends between batches.
            let from = scan.indexed_start(|_, position| position <= limit).await?.max(start);
            let crosses = |position, header: &Header| position + header.size_bytes as u64 > limit;
            stop = match scan.find(from, crosses).await? {
                Some((position, first)) if position == start && at_least_one => {
                    at(first.next_offset(), position + first.size_bytes as u64)
                }
                Some((position, crossing)) => at(crossing.base_offset, position),
                None => end,
            };
        }
        Ok((start, stop))
    }
}

impl<D: Disk> Slice<D> {
    /// Appends a copy of the slice to `out`.
    pub async fn copy_to(&self, out: &mut Vec<u8>) -> Result<(), LogError> {
        self.copy_part_to(self.start, self.len, out).await
    }

    pub async fn copy_part_to(&self, position: u64, len: usize, out: &mut Vec<u8>) -> Result<(), LogError> {
        let read = match self.segment.read(&self.storage, position, len, out).await {
            Ok(0) => Ok(()),
            Ok(cold_bytes) => {
                self.storage.count_cold_read(cold_bytes);
                Box::pin(self.check_again()).await
            }
            Err(error) => Err(error),
        };
        self.segment.check_uncut()?;
        read.inspect_err(|error| self.segment.report(error))
    }

    /// The slice was checked when it was found, but the page cache has since dropped some of it and read it anew.
    async fn check_again(&self) -> Result<(), LogError> {
        let end = self.start + self.len as u64;
        let mut scan = Scan::new(&self.storage, &self.segment, end, CHECK_WINDOW_BYTES);
        let is_last = |header: &Header| header.next_offset() >= self.next_offset;
        match scan.find_checked(self.start, is_last).await? {
            Some((byte, last))
                if (byte + last.size_bytes as u64, last.next_offset()) == (end, self.next_offset) =>
            {
                Ok(())
            }
            _ => {
                Err(scan.damage(self.start, "the batches from here on have changed since they were checked"))
            }
        }
    }

    /// How much of the slice's start is in the segment's file. The rest is in memory, and can only be copied.
    pub fn len_in_file(&self) -> usize {
        self.segment.tail.len_in_file(self.start, self.len)
    }

    /// The file, once `len` of its bytes from `position` on are in the page cache.
    pub async fn warm(&self, position: u64, len: usize) -> Result<Rc<D::File>, LogError> {
        let file = self.storage.files.get(&self.segment.file).await;
        self.segment.check_uncut()?;
        let file = file?;
        if !file.is_cached(position, len) {
            let buffers = &self.storage.buffers;
            let mut discarded = buffers.take(len);
            self.copy_part_to(position, len, &mut discarded).await?;
            buffers.give(discarded);
        }
        Ok(file)
    }
}
