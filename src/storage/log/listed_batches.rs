//! Finds the batches that hold a range of offsets, together with their headers. A share fetch needs this, because it
//! counts records and not bytes, and must know which offsets it hands out.

use std::cell::RefCell;
use std::ops::Range;

use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::verification::none_if_damaged;
use super::{Log, LogError, Position, Slice};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::AbortedTxn;

/// A slice, and what is known of its batches without reading their records.
pub struct ListedBatches<D: Disk> {
    pub slice: Slice<D>,
    /// One header for each batch of the slice. There is at least one.
    pub headers: Vec<Header>,
    /// The aborted transactions that overlap the slice, if they were asked for.
    pub aborted: Vec<AbortedTxn>,
}

/// The limits of a read of [`ListedBatches`].
#[derive(Clone, Copy)]
pub struct ListingOptions {
    pub max_bytes: usize,
    /// Whether the first batch is returned whatever its size.
    pub at_least_one: bool,
    pub lists_aborted: bool,
}

impl<D: Disk> ListedBatches<D> {
    /// Returns the part of the slice whose batches overlap `offsets`.
    pub fn into_slice_of(self, offsets: Range<Offset>) -> Slice<D> {
        let mut slice = self.slice;
        for header in &self.headers {
            if header.next_offset() <= offsets.start {
                slice.start += header.size_bytes as u64;
                slice.len -= header.size_bytes;
            } else if header.base_offset >= offsets.end {
                slice.next_offset = slice.next_offset.min(header.base_offset);
                slice.len -= header.size_bytes;
            }
        }
        slice
    }
}

impl<D: Disk> Log<D> {
    /// Finds the batches that overlap `offsets`, as far as they lie in one segment and fit in the size limit. `offsets`
    /// must not be empty, and must lie between the local start offset and the high watermark.
    pub async fn list_batches(
        &self,
        offsets: Range<Offset>,
        options: ListingOptions,
    ) -> Result<Option<ListedBatches<D>>, LogError> {
        self.check_online()?;
        // As in `read_committed`, the indexes are taken in the same step as the segment.
        let indexed = match options.lists_aborted {
            true => self.segments_with_aborts(offsets.start),
            false => Vec::new(),
        };
        let (segment, end) = (self.segments).within(offsets.start, self.durability.local_ack_position());
        let verified_range = |below, max_bytes| {
            Box::pin(self.verified_range(&segment, end, offsets.start, below, max_bytes, true))
        };
        let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
        let listing = async {
            let start_byte = match none_if_damaged(self.position_of(&mut scan, offsets.start).await)? {
                Some(position) => position.byte,
                None => verified_range(end.offset, 0).await?.0,
            };
            let mut headers = read_headers(&mut scan, start_byte, offsets.end, options).await?;
            let len = total_bytes(&headers);
            if let Some(last) = headers.last()
                && !segment.may_serve_without_verifying(start_byte..start_byte + len as u64)
            {
                let (_, intact_end) = verified_range(end.offset.min(last.next_offset()), len).await?;
                let mut byte = start_byte;
                headers.retain(|header| {
                    byte += header.size_bytes as u64;
                    byte <= intact_end.byte
                });
            }
            Ok((start_byte, headers))
        };
        let listed = listing.await;
        drop(scan);
        let (start_byte, headers) = listed.map_err(|error| self.read_failure(&segment, error))?;
        let Some(last) = headers.last() else {
            return Ok(None);
        };
        let next_offset = last.next_offset();
        let end_byte = start_byte + total_bytes(&headers) as u64;
        // The next fetch starts after the last batch, or within it if this one takes only some of its records.
        let remember = |offset, byte| {
            let position = Position {
                offset,
                segment: segment.base,
                byte,
            };
            self.cursors.remember(segment.offsets.id, position);
        };
        remember(next_offset, end_byte);
        if offsets.end < next_offset {
            remember(offsets.end, end_byte - last.size_bytes as u64);
        }
        let aborted = match indexed.is_empty() {
            true => Vec::new(),
            false => Box::pin(self.aborted_in(&indexed, offsets.start..next_offset)).await?,
        };
        Ok(Some(ListedBatches {
            slice: Slice::local(self.storage.clone(), segment, start_byte..end_byte, next_offset),
            headers,
            aborted,
        }))
    }
}

/// Reads the headers from `start_byte` on, until one reaches the offset `end` or the size limit. Damage to the first
/// header is an error, while later damage only ends the list.
async fn read_headers<D: Disk>(
    scan: &mut Scan<'_, D>,
    start_byte: u64,
    end: Offset,
    options: ListingOptions,
) -> Result<Vec<Header>, LogError> {
    let headers = RefCell::new(Vec::new());
    let is_last = |byte, header: &Header| {
        let fits = (byte - start_byte) as usize + header.size_bytes <= options.max_bytes
            || (byte == start_byte && options.at_least_one);
        if fits {
            headers.borrow_mut().push(*header);
        }
        !fits || header.next_offset() >= end
    };
    match scan.find(start_byte, is_last).await {
        Err(error) if !error.is_damage() || headers.borrow().is_empty() => Err(error),
        _ => Ok(headers.take()),
    }
}

fn total_bytes(headers: &[Header]) -> usize {
    headers.iter().map(|header| header.size_bytes).sum()
}
