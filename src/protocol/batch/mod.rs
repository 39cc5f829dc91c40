//! Kafka's record batch, format 2: its header, its records, its compression codecs, and its validation.

mod builder;
mod compression;
mod framing;
mod header;
mod marker;
mod record;
mod rewrite;
mod validate;

pub use builder::{BatchBuilder, ProducerSequence};
pub use compression::{Compression, Decompressor, MAX_STORED_RECORDS_BYTES};
pub use framing::check_framing;
pub use header::{Header, batches};
pub use marker::{MAX_MARKER_BYTES, Marker};
pub use record::{Record, RecordIter};
pub use rewrite::{RewrittenBatch, filler, recompress, retain};
pub use validate::{
    RecordRules, check_header_and_checksum, check_record_sizes, check_records, faulty_records,
    first_record_from,
};

use crate::protocol::wire::{ApiError, ErrorCode};

/// The reason why a batch is invalid. In a variant about one record, the first number is the record's index in the
/// batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("a produce request must hold exactly one record batch per partition")]
    NotOneBatch,
    #[error("the batch's length of {0} bytes is too small for a batch")]
    Length(i32),
    #[error("the batch has record format {0}, and only format 2 is supported")]
    Magic(i8),
    #[error("the batch's CRC-32C does not match its content")]
    Checksum,
    #[error("the batch names the unknown compression codec {0}")]
    UnknownCodec(i16),
    #[error("the batch is not valid {0} data: {1}")]
    Undecodable(Compression, String),
    #[error("consumers could not read the batch's {0} data, since {1}")]
    Framing(Compression, &'static str),
    #[error("the batch decompresses to more than {0} bytes")]
    DecompressedTooLarge(usize),
    #[error(
        "record {0} of the batch decompresses to {1} bytes, and the topic's max.decompressed.message.bytes is {2}"
    )]
    RecordTooLarge(i32, usize, usize),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("record {0} of the batch is malformed")]
    Record(i32),
    #[error("record {0} of the batch has the offset delta {1}")]
    OffsetDelta(i32, i32),
    #[error("record {0} of the batch has no key, which a compacted topic needs")]
    NoKey(i32),
    #[error(
        "record {0} of the batch has the timestamp {1}, further from the broker's clock than the topic's message.timestamp.before.max.ms or message.timestamp.after.max.ms allows"
    )]
    Timestamp(i32, i64),
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Length(_) | BatchError::Magic(..0 | 3..) | BatchError::Checksum => {
                ErrorCode::CORRUPT_MESSAGE
            }
            BatchError::UnknownCodec(_) => ErrorCode::UNSUPPORTED_COMPRESSION_TYPE,
            BatchError::DecompressedTooLarge(_) => ErrorCode::MESSAGE_TOO_LARGE,
            BatchError::Timestamp(..) => ErrorCode::INVALID_TIMESTAMP,
            _ => ErrorCode::INVALID_RECORD,
        };
        code.because(error.to_string())
    }
}

#[cfg(test)]
mod tests;
