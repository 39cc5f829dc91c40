//! Builds record batches, as a producer does.

use std::io;

use super::{Compression, Header};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};

/// Collects records for one batch. It can be reused after [`BatchBuilder::finish`].
#[derive(Default)]
pub struct BatchBuilder {
    records: Vec<u8>,
    count: i32,
    base_timestamp_ms: i64,
    max_timestamp_ms: i64,
}

/// The fields of a batch's header that let a broker detect duplicates and gaps.
#[derive(Clone, Copy)]
pub struct ProducerSequence {
    producer_id: ProducerId,
    producer_epoch: i16,
    /// The sequence number of the batch's first record.
    base_sequence: i32,
}

impl ProducerSequence {
    const NONE: Self = Self::new(ProducerId::NONE, -1, -1);

    pub const fn new(producer_id: ProducerId, producer_epoch: i16, base_sequence: i32) -> Self {
        Self {
            producer_id,
            producer_epoch,
            base_sequence,
        }
    }
}

impl BatchBuilder {
    /// Adds a record to the batch.
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&str, Option<&[u8]>)],
    ) {
        self.push_with_byte_headers(timestamp_ms, key, value, headers);
    }

    /// Works like [`Self::push`], for headers whose names need not be UTF-8.
    pub fn push_with_byte_headers(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(impl AsRef<[u8]>, Option<impl AsRef<[u8]>>)],
    ) {
        if self.count == 0 {
            self.base_timestamp_ms = timestamp_ms;
            self.max_timestamp_ms = timestamp_ms;
        }
        self.max_timestamp_ms = self.max_timestamp_ms.max(timestamp_ms);
        let timestamp_delta = timestamp_ms.wrapping_sub(self.base_timestamp_ms);
        let offset_delta = self.count;
        // A record starts with its length. So its fields are encoded twice: once to measure them, and once to store
        // them.
        let put_fields = |put: &mut dyn FnMut(&[u8])| {
            // The record's attributes are unused.
            put(&[0]);
            put_varint(timestamp_delta, put);
            put_varint(offset_delta.into(), put);
            put_length_prefixed(key, put);
            put_length_prefixed(value, put);
            put_varint(headers.len() as i64, put);
            for (name, value) in headers {
                put_length_prefixed(Some(name.as_ref()), put);
                put_length_prefixed(value.as_ref().map(AsRef::as_ref), put);
            }
        };
        let mut len = 0;
        put_fields(&mut |bytes| len += bytes.len());
        let mut put = |bytes: &[u8]| self.records.extend_from_slice(bytes);
        put_varint(len as i64, &mut put);
        put_fields(&mut put);
        self.count += 1;
    }

    pub fn record_count(&self) -> i32 {
        self.count
    }

    /// Returns the batch's size so far, before compression.
    pub fn size_bytes(&self) -> usize {
        Header::LEN + self.records.len()
    }

    /// Appends the batch to `out`, empties the builder, and returns the batch's header. `producer` is `None` for a
    /// batch without a producer id.
    pub fn finish(
        &mut self,
        compression: Compression,
        producer: Option<ProducerSequence>,
        out: &mut Vec<u8>,
    ) -> io::Result<Header> {
        let start = out.len();
        out.extend_from_slice(&[0; Header::LEN]);
        compression.compress(&self.records, out)?;
        let ProducerSequence {
            producer_id,
            producer_epoch,
            base_sequence,
        } = producer.unwrap_or(ProducerSequence::NONE);
        let mut header = Header {
            base_offset: Offset(0),
            size_bytes: out.len() - start,
            leader_epoch: LeaderEpoch::NONE,
            crc: 0,
            attributes: compression as i16,
            last_offset_delta: self.count - 1,
            base_timestamp_ms: self.base_timestamp_ms,
            max_timestamp_ms: self.max_timestamp_ms,
            producer_id,
            producer_epoch,
            base_sequence,
            record_count: self.count,
        };
        let (head, body) = out[start..].split_at_mut(Header::LEN);
        header.crc = header.checksum(body);
        head.copy_from_slice(&header.encode());
        self.records.clear();
        self.count = 0;
        Ok(header)
    }
}

/// Writes bytes preceded by their length, which is -1 for null.
#[inline]
fn put_length_prefixed(bytes: Option<&[u8]>, put: &mut dyn FnMut(&[u8])) {
    put_varint(bytes.map_or(-1, |bytes| bytes.len() as i64), put);
    put(bytes.unwrap_or_default());
}

/// Writes a zigzag varint.
#[inline]
fn put_varint(value: i64, put: &mut dyn FnMut(&[u8])) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        put(&[zigzag as u8 | 0x80]);
        zigzag >>= 7;
    }
    put(&[zigzag as u8]);
}
