//! Finds the range of a segment that answers a fetch.

use std::cell::Cell;

use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::verification::none_if_damaged;
use super::{Log, LogError, Position, Slice};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// How many read positions a log remembers.
const CURSORS: usize = 8;

/// The byte at which the batch that holds `offset` starts.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The id of the segment's offset index. The base offset would not do, because compaction reuses base offsets.
    segment_id: u64,
    offset: Offset,
    byte: u64,
}

/// The positions at which the latest reads began and ended. A consumer's next fetch usually starts at one of them, and
/// then needs no index lookup.
#[derive(Default)]
pub(super) struct Cursors {
    positions: [Cell<Cursor>; CURSORS],
    /// The slot that is overwritten next.
    next: Cell<usize>,
}

impl Cursors {
    fn byte_of(&self, segment_id: u64, offset: Offset) -> Option<u64> {
        let mut cursors = self.positions.iter().map(Cell::get);
        let found = cursors.find(|cursor| cursor.segment_id == segment_id && cursor.offset == offset);
        found.map(|cursor| cursor.byte)
    }

    pub(super) fn remember(&self, segment_id: u64, Position { offset, byte, .. }: Position) {
        if self.byte_of(segment_id, offset).is_none() {
            let slot = self.next.replace((self.next.get() + 1) % CURSORS);
            self.positions[slot].set(Cursor {
                segment_id,
                offset,
                byte,
            });
        }
    }
}

/// The outcome of a read.
pub struct ReadResult<D: Disk> {
    /// The batches, or `None` if there is nothing to read or the first batch is over the size limit.
    pub slice: Option<Slice<D>>,
    /// The number of bytes that count towards a fetch's `min_bytes`.
    pub available_bytes: usize,
}

impl<D: Disk> Log<D> {
    /// Returns whether the record at `offset` is part of the log, but must be read from the object store.
    #[inline]
    pub fn is_remote(&self, offset: Offset) -> bool {
        offset < self.local_start_offset() && offset >= self.start_offset()
    }

    /// Finds the batches for a consumer, starting with the one that holds `offset`. They end at `max_bytes`, the high
    /// watermark or the end of their segment, whichever comes first. With `at_least_one`, the first batch is returned
    /// whatever its size.
    pub async fn read(
        &self,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<ReadResult<D>, LogError> {
        self.read_below(
            self.durability.local_ack_position(),
            self.high_watermark(),
            offset,
            max_bytes,
            at_least_one,
        )
        .await
    }

    /// Like [`Self::read`], but up to the log end offset, so that a follower need not wait for the leader's journal or
    /// sync. While a batch that bypassed the journal is unwritten, it reads only what the segment files have.
    pub async fn read_for_follower(
        &self,
        offset: Offset,
        max_bytes: usize,
    ) -> Result<Option<Slice<D>>, LogError> {
        // The write of a batch that bypasses the journal is requested at once. A read that comes after that write can
        // send the batch by `sendfile`, and need not copy it from the tail.
        let written = self.writes.written();
        let limit = if written < self.durability.bypassed() {
            written
        } else {
            self.writes.accepted()
        };
        Ok(self
            .read_below(limit, limit.offset, offset, max_bytes, true)
            .await?
            .slice)
    }

    /// Like [`Self::read`], but returns no batch from the offset `below` on. `below` is only an offset, so its byte may
    /// have to be looked up. That lookup reads no further than `scan_end`, which must not be before `below`.
    pub(super) async fn read_below(
        &self,
        scan_end: Position,
        below: Offset,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<ReadResult<D>, LogError> {
        self.check_online()?;
        if offset >= below {
            return Ok(ReadResult {
                slice: None,
                available_bytes: 0,
            });
        }
        let (segment, scan_end_in_segment) = self.segments.within(offset, scan_end);
        let mut end = scan_end_in_segment;
        let is_inactive = end.segment != scan_end.segment && end.offset <= below;
        let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
        let lookup = async {
            if below < end.offset {
                end = self.position_of(&mut scan, below).await?;
            }
            self.find_range(&mut scan, offset, end, max_bytes as u64, at_least_one)
                .await
        };
        let unverified = none_if_damaged(lookup.await).map(Option::flatten);
        drop(scan);
        // The range was found from headers alone. Unless it is already verified and in memory, it is found again while
        // each batch is verified.
        let verified = match unverified {
            Ok(Some((start_byte, slice_end)))
                if start_byte <= slice_end.byte
                    && segment.may_serve_without_verifying(start_byte..slice_end.byte) =>
            {
                Ok((start_byte, slice_end))
            }
            Ok(_) => {
                Box::pin(self.verified_range(
                    &segment,
                    scan_end_in_segment,
                    offset,
                    below,
                    max_bytes,
                    at_least_one,
                ))
                .await
            }
            Err(error) => Err(error),
        };
        let (start_byte, slice_end) = verified.map_err(|error| self.read_failure(&segment, error))?;
        if slice_end.byte > start_byte {
            self.cursors.remember(segment.offsets.id, slice_end);
        }
        let len = (slice_end.byte - start_byte) as usize;
        let next_offset = slice_end.offset;
        // A segment that is no longer active will not grow, so the fetch should not wait for `min_bytes`.
        let available_bytes = if is_inactive {
            usize::MAX
        } else {
            len.max(max_bytes.min(end.byte.saturating_sub(start_byte) as usize))
        };
        Ok(ReadResult {
            slice: (len > 0).then(|| {
                Slice::local(
                    self.storage.clone(),
                    segment,
                    start_byte..slice_end.byte,
                    next_offset,
                )
            }),
            available_bytes,
        })
    }

    /// Returns the position of `offset`, whose byte is the start of the batch that holds it.
    #[inline]
    pub(super) async fn position_of(
        &self,
        scan: &mut Scan<'_, D>,
        offset: Offset,
    ) -> Result<Position, LogError> {
        let id = scan.segment.offsets.id;
        let segment = scan.segment.base;
        let byte = match self.cursors.byte_of(id, offset) {
            Some(byte) => byte,
            None if offset == segment => 0,
            None => scan.locate(offset).await?.0,
        };
        let position = Position {
            offset,
            segment,
            byte,
        };
        self.cursors.remember(id, position);
        Ok(position)
    }

    /// Returns the first byte and the end of the batches from `offset` that fit in `max_bytes`. It relies on their
    /// headers, and does not verify all of them. Returns `None` if the first batch has yet to be verified.
    async fn find_range(
        &self,
        scan: &mut Scan<'_, D>,
        offset: Offset,
        end: Position,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Result<Option<(u64, Position)>, LogError> {
        let at = |offset, byte| Position {
            offset,
            segment: end.segment,
            byte,
        };
        let start_byte = self.position_of(scan, offset).await?.byte;
        // A range whose first batch is unverified is probably not in the page cache. Reading a header at its far end
        // first would make the kernel take the reader for a random one, and read ahead in small pieces.
        if !scan.segment.is_known_intact(start_byte..start_byte + 1) {
            return Ok(None);
        }
        let limit_byte = start_byte + max_bytes;
        let mut slice_end = end;
        if limit_byte < end.byte {
            // A partial batch would only be sent again with the next fetch, so the range ends between two batches.
            let from_byte = scan
                .indexed_start(|_, byte| byte <= limit_byte)
                .await?
                .max(start_byte);
            let crosses = |byte, header: &Header| byte + header.size_bytes as u64 > limit_byte;
            slice_end = match scan.find(from_byte, crosses).await? {
                Some((byte, first)) if byte == start_byte && at_least_one => {
                    at(first.next_offset(), byte + first.size_bytes as u64)
                }
                Some((byte, crossing)) => at(crossing.base_offset, byte),
                None => end,
            };
        }
        Ok(Some((start_byte, slice_end)))
    }
}
