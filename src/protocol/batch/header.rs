//! Parses and encodes the 61-byte header of a record batch.

use crc_fast::{CrcAlgorithm, Digest};

use super::{BatchError, Compression};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, ProducerIdAndEpoch};

const MAGIC: i8 = 2;
/// The size of the base offset and the length field. The batch's length counts only the bytes after them.
const PREFIX_LEN: usize = 12;
const MAGIC_AT: usize = 16;
const CRC_AT: usize = 17;
/// The position from which the checksum covers the batch. The base offset and the leader epoch come before it, so a
/// broker can set them without computing the checksum again.
const CHECKSUMMED_FROM: usize = 21;

// The bits of the header's attributes.
const CODEC_MASK: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

/// The header of a record batch. The bytes that follow it are called the batch's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub base_offset: Offset,
    /// The size of the whole batch, including this header.
    pub size_bytes: usize,
    pub leader_epoch: LeaderEpoch,
    pub crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

/// Returns the `N` bytes at position `at`, which the caller has checked to be there.
#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

impl Header {
    pub const LEN: usize = 61;

    /// Parses the header at the start of `bytes`. Returns `None` if `bytes` ends before the header does.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, BatchError> {
        let Some(&magic) = bytes.get(MAGIC_AT) else {
            return Ok(None);
        };
        if magic as i8 != MAGIC {
            return Err(BatchError::Magic(magic as i8));
        }
        let length = i32::from_be_bytes(field(bytes, 8));
        if length < (Self::LEN - PREFIX_LEN) as i32 {
            return Err(BatchError::Length(length));
        }
        Ok(bytes.first_chunk::<{ Self::LEN }>().map(|bytes| Self {
            base_offset: Offset(i64::from_be_bytes(field(bytes, 0))),
            size_bytes: length as usize + PREFIX_LEN,
            leader_epoch: LeaderEpoch(i32::from_be_bytes(field(bytes, 12))),
            crc: u32::from_be_bytes(field(bytes, CRC_AT)),
            attributes: i16::from_be_bytes(field(bytes, 21)),
            last_offset_delta: i32::from_be_bytes(field(bytes, 23)),
            base_timestamp_ms: i64::from_be_bytes(field(bytes, 27)),
            max_timestamp_ms: i64::from_be_bytes(field(bytes, 35)),
            producer_id: ProducerId(i64::from_be_bytes(field(bytes, 43))),
            producer_epoch: i16::from_be_bytes(field(bytes, 51)),
            base_sequence: i32::from_be_bytes(field(bytes, 53)),
            record_count: i32::from_be_bytes(field(bytes, 57)),
        }))
    }

    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let mut at = 0;
        let mut put = |field: &[u8]| {
            bytes[at..at + field.len()].copy_from_slice(field);
            at += field.len();
        };
        put(&self.base_offset.0.to_be_bytes());
        put(&((self.size_bytes - PREFIX_LEN) as i32).to_be_bytes());
        put(&self.leader_epoch.0.to_be_bytes());
        put(&MAGIC.to_be_bytes());
        put(&self.crc.to_be_bytes());
        put(&self.attributes.to_be_bytes());
        put(&self.last_offset_delta.to_be_bytes());
        put(&self.base_timestamp_ms.to_be_bytes());
        put(&self.max_timestamp_ms.to_be_bytes());
        put(&self.producer_id.0.to_be_bytes());
        put(&self.producer_epoch.to_be_bytes());
        put(&self.base_sequence.to_be_bytes());
        put(&self.record_count.to_be_bytes());
        bytes
    }

    /// Returns the CRC-32C of the batch that consists of this header and `body`.
    pub fn checksum(&self, body: &[u8]) -> u32 {
        Self::extend_checksum(crc_fast::crc32_iscsi(&self.encode()[CHECKSUMMED_FROM..]), body)
    }

    /// Continues a [`Self::checksum`] over more of the body, for a body that is read in pieces.
    pub fn extend_checksum(so_far: u32, more: &[u8]) -> u32 {
        // A finished CRC-32C is the complement of the state from which it continues.
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!so_far));
        digest.update(more);
        digest.finalize() as u32
    }

    /// Returns whether the content of `batch`, which this header was parsed from, matches the header's checksum.
    pub fn checksum_matches(&self, batch: &[u8]) -> bool {
        batch
            .get(CHECKSUMMED_FROM..self.size_bytes)
            .is_some_and(|bytes| crc_fast::crc32_iscsi(bytes) == self.crc)
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + i64::from(self.last_offset_delta)
    }

    /// Returns the offset that follows this batch.
    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    pub fn compression(&self) -> Result<Compression, BatchError> {
        let codec = self.attributes & CODEC_MASK;
        Compression::ALL
            .get(codec as usize)
            .copied()
            .ok_or(BatchError::UnknownCodec(codec))
    }

    /// Returns whether the batch has a producer id, as those of idempotent and transactional producers do.
    pub fn has_producer(&self) -> bool {
        self.producer_id.0 >= 0
    }

    #[inline]
    pub fn producer(&self) -> ProducerIdAndEpoch {
        ProducerIdAndEpoch::new(self.producer_id, self.producer_epoch)
    }

    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    /// Returns the header with the timestamp type `CreateTime`, under which each record keeps its own timestamp.
    pub fn with_create_time(self) -> Self {
        Self {
            attributes: self.attributes & !LOG_APPEND_TIME,
            ..self
        }
    }

    /// Returns the header with the timestamp type `LogAppendTime`, under which every record has the timestamp `now_ms`.
    pub fn with_append_time(self, now_ms: i64) -> Self {
        Self {
            attributes: self.attributes | LOG_APPEND_TIME,
            max_timestamp_ms: now_ms,
            ..self
        }
    }

    pub fn with_compression(self, codec: Compression) -> Self {
        Self {
            attributes: self.attributes & !CODEC_MASK | codec as i16,
            ..self
        }
    }

    /// Returns the header with the transactional flag set.
    pub fn with_transactional(self) -> Self {
        Self {
            attributes: self.attributes | TRANSACTIONAL,
            ..self
        }
    }

    pub(super) fn with_control(self) -> Self {
        Self {
            attributes: self.attributes | CONTROL,
            ..self
        }
    }

    /// Returns the header with its size and checksum computed for `body`. Call this last, since the checksum covers the
    /// attributes that the other `with_` methods change.
    pub fn checksummed(self, body: &[u8]) -> Self {
        Self {
            size_bytes: Self::LEN + body.len(),
            crc: self.checksum(body),
            ..self
        }
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }
}

/// Iterates over the whole batches in `bytes`, and yields each one's header and all of its bytes. It stops after an
/// error, and at a truncated batch, which the last batch of a fetch response may be.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<(Header, &[u8]), BatchError>> {
    std::iter::from_fn(move || match Header::parse(bytes) {
        Ok(header) => {
            let header = header?;
            Some(Ok((header, bytes.split_off(..header.size_bytes)?)))
        }
        Err(error) => {
            bytes = &[];
            Some(Err(error))
        }
    })
}
