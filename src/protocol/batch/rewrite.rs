//! Builds new batches from stored ones: with fewer records, with no records, or with another codec.

use super::{BatchError, Compression, Header, Record, RecordIter};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};

/// A batch that was built from another.
pub struct RewrittenBatch {
    pub header: Header,
    /// The bytes that follow the header.
    pub body: Vec<u8>,
}

/// Returns a batch that holds the uncompressed `records` compressed with `codec`. Its other fields come from `header`.
pub fn recompress(header: Header, records: &[u8], codec: Compression) -> Result<RewrittenBatch, BatchError> {
    let mut body = Vec::new();
    codec
        .compress(records, &mut body)
        .map_err(|error| BatchError::Undecodable(codec, error.to_string()))?;
    Ok(RewrittenBatch {
        header: header.with_compression(codec).checksummed(&body),
        body,
    })
}

/// Returns the batch with only the records that `keep` accepts, or `None` if it accepts all of them. The batch's range
/// of offsets and the bytes of each kept record stay as they are.
pub fn retain(
    header: Header,
    records: &[u8],
    mut keep: impl FnMut(&Record<'_>) -> bool,
) -> Result<Option<RewrittenBatch>, BatchError> {
    let mut rewritten = Header {
        record_count: 0,
        max_timestamp_ms: -1,
        ..header
    };
    let mut iter = RecordIter::new(&header, records);
    let mut kept = Vec::with_capacity(records.len());
    let mut start = 0;
    while let Some(record) = iter.next().transpose()? {
        let end = records.len() - iter.remaining_bytes();
        if keep(&record) {
            kept.extend_from_slice(&records[start..end]);
            rewritten.record_count += 1;
            rewritten.max_timestamp_ms = rewritten.max_timestamp_ms.max(record.timestamp_ms);
        }
        start = end;
    }
    if rewritten.record_count == header.record_count {
        return Ok(None);
    }
    if rewritten.record_count == 0 {
        let empty = Header {
            base_timestamp_ms: -1,
            ..rewritten.with_create_time()
        };
        return recompress(empty, &[], Compression::None).map(Some);
    }
    recompress(rewritten, &kept, header.compression()?).map(Some)
}

/// Returns a filler: a batch with no records that covers the offsets from `first` to `last`, so that a log has no gap
/// there. The header is the whole batch.
pub fn filler(first: Offset, last: Offset, leader_epoch: LeaderEpoch) -> Header {
    let header = Header {
        base_offset: first,
        size_bytes: Header::LEN,
        leader_epoch,
        crc: 0,
        attributes: 0,
        last_offset_delta: (last - first) as i32,
        base_timestamp_ms: -1,
        max_timestamp_ms: -1,
        producer_id: ProducerId::NONE,
        producer_epoch: -1,
        base_sequence: -1,
        record_count: 0,
    };
    header.checksummed(&[])
}
