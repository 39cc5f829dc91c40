//! Builds batches, as a producer does.

use std::io;

use super::{Compression, Header};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};

#[derive(Default)]
pub struct BatchBuilder {
    records: Vec<u8>,
    count: i32,
    base_timestamp_ms: i64,
    max_timestamp_ms: i64,
}

impl BatchBuilder {
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&str, Option<&[u8]>)],
    ) {
        if self.count == 0 {
            (self.base_timestamp_ms, self.max_timestamp_ms) = (timestamp_ms, timestamp_ms);
        }
        self.max_timestamp_ms = self.max_timestamp_ms.max(timestamp_ms);
        let timestamp_delta = timestamp_ms.wrapping_sub(self.base_timestamp_ms);
        let offset_delta = self.count;
        let fields = |put: &mut dyn FnMut(&[u8])| {
            put(&[0]);
            varint(timestamp_delta, put);
            varint(offset_delta.into(), put);
            sized(key, put);
            sized(value, put);
            varint(headers.len() as i64, put);
            for (name, value) in headers {
                sized(Some(name.as_bytes()), put);
                sized(*value, put);
            }
        };
        let mut len = 0;
        fields(&mut |bytes| len += bytes.len());
        let mut put = |bytes: &[u8]| self.records.extend_from_slice(bytes);
        varint(len as i64, &mut put);
        fields(&mut put);
        self.count += 1;
    }

    pub fn record_count(&self) -> i32 {
        self.count
    }

    /// The batch's size so far, before compression.
    pub fn size_bytes(&self) -> usize {
        Header::LEN + self.records.len()
    }

    /// Appends the batch to `out` and empties the builder. An idempotent producer gives its id, its
    /// epoch and the sequence number of the first record.
    pub fn finish(
        &mut self,
        compression: Compression,
        producer: Option<(ProducerId, i16, i32)>,
        out: &mut Vec<u8>,
    ) -> io::Result<Header> {
        let start = out.len();
        out.extend_from_slice(&[0; Header::LEN]);
        compression.compress(&self.records, out)?;
        let (producer_id, producer_epoch, base_sequence) = producer.unwrap_or((ProducerId::NONE, -1, -1));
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

#[inline]
fn sized(bytes: Option<&[u8]>, put: &mut dyn FnMut(&[u8])) {
    varint(bytes.map_or(-1, |bytes| bytes.len() as i64), put);
    put(bytes.unwrap_or_default());
}

#[inline]
fn varint(value: i64, put: &mut dyn FnMut(&[u8])) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        put(&[zigzag as u8 | 0x80]);
        zigzag >>= 7;
    }
    put(&[zigzag as u8]);
}
