//! Parses the records of a batch, once it is decompressed.

use super::{BatchError, Header};

/// One record, which borrows its key, value and headers from the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset_delta: i32,
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The encoded record headers, which have already been checked to be well formed.
    header_bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// Returns the name and value of each record header.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.header_bytes;
        std::iter::from_fn(move || record_header(&mut rest))
    }
}

/// Iterates over a batch's records. It stops after the first error.
pub struct RecordIter<'a> {
    rest: &'a [u8],
    index: i32,
    base_timestamp_ms: i64,
    /// The timestamp that replaces every record's own, if the batch's timestamp type is `LogAppendTime`.
    log_append_time_ms: Option<i64>,
}

impl<'a> RecordIter<'a> {
    /// Returns an iterator over `records`, which is what [`super::Decompressor::records`] returns for the batch.
    pub fn new(header: &Header, records: &'a [u8]) -> Self {
        let log_append_time_ms = header.has_log_append_time().then_some(header.max_timestamp_ms);
        Self {
            rest: records,
            index: 0,
            base_timestamp_ms: header.base_timestamp_ms,
            log_append_time_ms,
        }
    }

    pub fn remaining_bytes(&self) -> usize {
        self.rest.len()
    }

    /// Parses the next record, or returns `None` if it is malformed.
    #[inline(always)]
    fn parse(&mut self) -> Option<Record<'a>> {
        let mut body = length_prefixed(&mut self.rest)??;
        let _attributes = body.split_off_first()?;
        let timestamp_ms = self.base_timestamp_ms.wrapping_add(varint::<10>(&mut body)?);
        let offset_delta = i32::try_from(varint::<5>(&mut body)?).ok()?;
        let key = length_prefixed(&mut body)?;
        let value = length_prefixed(&mut body)?;
        let header_count = u32::try_from(varint::<5>(&mut body)?).ok()?;
        let header_bytes = body;
        for _ in 0..header_count {
            record_header(&mut body)?;
        }
        let timestamp_ms = self.log_append_time_ms.unwrap_or(timestamp_ms);
        body.is_empty().then_some(Record {
            offset_delta,
            timestamp_ms,
            key,
            value,
            header_bytes,
        })
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = Result<Record<'a>, BatchError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let Some(record) = self.parse() else {
            self.rest = &[];
            return Some(Err(BatchError::Record(self.index)));
        };
        self.index += 1;
        Some(Ok(record))
    }
}

/// Returns the size of each of `records`, without the length that precedes it. It stops at a malformed length.
pub(super) fn record_sizes(mut records: &[u8]) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || Some(length_prefixed(&mut records)??.len()))
}

/// Reads one record header's name and value, or returns `None` if it is malformed.
#[inline(always)]
fn record_header<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((length_prefixed(rest)??, length_prefixed(rest)?))
}

/// Reads bytes that are preceded by their length. Returns `Some(None)` for null, and `None` if they are malformed.
#[inline(always)]
fn length_prefixed<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match i32::try_from(varint::<5>(rest)?).ok()? {
        ..0 => Some(None),
        len => rest.split_off(..len as usize).map(Some),
    }
}

/// Reads a zigzag varint of at most `MAX_BYTES`.
#[inline(always)]
fn varint<const MAX_BYTES: u32>(rest: &mut &[u8]) -> Option<i64> {
    let mut value = 0u64;
    for index in 0..MAX_BYTES {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((value >> 1) as i64 ^ -((value & 1) as i64));
        }
    }
    None
}
