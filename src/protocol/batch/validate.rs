//! Validates a producer's batch before it is stored.

use super::record::record_sizes;
use super::{BatchError, Header, Record, RecordIter, check_framing};
use crate::protocol::ids::Offset;

const NO_TIMESTAMP: i64 = -1;

/// The requirements that a topic's settings place on each record.
#[derive(Clone, Copy, Debug)]
pub struct RecordRules {
    /// Whether every record must have a key, as in a compacted topic.
    pub needs_keys: bool,
    /// The earliest timestamp that a record may have. A record with no timestamp (-1) always passes.
    pub earliest_ms: i64,
    /// The latest timestamp that a record may have.
    pub latest_ms: i64,
    /// The broker's time, if the topic uses `LogAppendTime`. It replaces the producer's timestamps.
    pub append_time_ms: Option<i64>,
}

impl Default for RecordRules {
    fn default() -> Self {
        Self {
            needs_keys: false,
            earliest_ms: i64::MIN,
            latest_ms: i64::MAX,
            append_time_ms: None,
        }
    }
}

/// Runs the checks that need no decompression, and returns the batch's header. They cover its length, its checksum, its
/// codec's framing and the consistency of its header.
pub fn check_header_and_checksum(batch: &[u8]) -> Result<Header, BatchError> {
    let header = Header::parse(batch)?.ok_or(BatchError::NotOneBatch)?;
    if header.size_bytes != batch.len() {
        return Err(BatchError::NotOneBatch);
    }
    if !header.checksum_matches(batch) {
        return Err(BatchError::Checksum);
    }
    check_framing(header.compression()?, &batch[Header::LEN..])?;
    let fault = if header.record_count <= 0 {
        "a batch must hold at least one record"
    } else if header.last_offset_delta != header.record_count - 1 {
        "the batch's last offset delta does not match its record count"
    } else if header.base_offset != Offset(0) {
        "a producer's batch must have the base offset 0"
    } else if header.is_control() {
        "a producer must not write control batches"
    } else if header.is_transactional() && !header.has_producer() {
        "a transactional batch needs a producer id"
    } else if header.has_producer() && header.base_sequence < 0 {
        "a batch with a producer id needs a sequence number"
    } else {
        return Ok(header);
    };
    Err(BatchError::Invalid(fault))
}

/// Checks each of `records`, the uncompressed records of `batch`, and returns the header to store.
///
/// The returned header differs from `sent` at most in its timestamp type, its maximum timestamp and its checksum. As in
/// Kafka, the type is the topic's, and the maximum is the broker's time under `LogAppendTime` and that of the records
/// otherwise. Some clients leave the maximum unset, and lookups by time would then miss the batch.
pub fn check_records(
    sent: Header,
    batch: &[u8],
    records: &[u8],
    rules: &RecordRules,
) -> Result<Header, BatchError> {
    let mut header = sent.with_create_time();
    let mut count = 0;
    let mut max_timestamp_ms = i64::MIN;
    for record in RecordIter::new(&header, records) {
        let record = record?;
        check_record(&record, count, rules)?;
        max_timestamp_ms = max_timestamp_ms.max(record.timestamp_ms);
        count += 1;
    }
    if count != header.record_count {
        return Err(BatchError::Invalid(
            "the batch's record count does not match its records",
        ));
    }
    header.max_timestamp_ms = max_timestamp_ms;
    if let Some(now_ms) = rules.append_time_ms {
        header = header.with_append_time(now_ms);
    }
    if header != sent {
        header.crc = header.checksum(&batch[Header::LEN..]);
    }
    Ok(header)
}

/// Fails if one of a batch's decompressed `records` is larger than `max_bytes`. As in Kafka, a record's size does not
/// include the length that precedes it.
pub fn check_record_sizes(records: &[u8], max_bytes: usize) -> Result<(), BatchError> {
    if records.len() <= max_bytes {
        return Ok(());
    }
    match (0..)
        .zip(record_sizes(records))
        .find(|&(_, bytes)| bytes > max_bytes)
    {
        Some((index, bytes)) => Err(BatchError::RecordTooLarge(index, bytes, max_bytes)),
        None => Ok(()),
    }
}

/// Checks the record that has position `index` in its batch.
#[inline]
fn check_record(record: &Record<'_>, index: i32, rules: &RecordRules) -> Result<(), BatchError> {
    if record.offset_delta != index {
        Err(BatchError::OffsetDelta(index, record.offset_delta))
    } else if rules.needs_keys && record.key.is_none() {
        Err(BatchError::NoKey(index))
    } else if !(rules.earliest_ms..=rules.latest_ms).contains(&record.timestamp_ms)
        && record.timestamp_ms != NO_TIMESTAMP
    {
        Err(BatchError::Timestamp(index, record.timestamp_ms))
    } else {
        Ok(())
    }
}

/// Returns the index and the error of up to `limit` records for which [`check_records`] would reject the batch. It
/// stops at the first record that cannot be parsed.
pub fn faulty_records(
    header: &Header,
    records: &[u8],
    rules: &RecordRules,
    limit: usize,
) -> Vec<(i32, BatchError)> {
    let header = header.with_create_time();
    let parsed = (0..).zip(RecordIter::new(&header, records).map_while(Result::ok));
    parsed
        .filter_map(|(index, record)| Some((index, check_record(&record, index, rules).err()?)))
        .take(limit)
        .collect()
}

/// Returns the offset and timestamp of the first record whose offset is at least `min_offset` and whose timestamp is at
/// least `timestamp_ms`.
pub fn first_record_from(
    header: &Header,
    records: &[u8],
    min_offset: Offset,
    timestamp_ms: i64,
) -> Result<Option<(Offset, i64)>, BatchError> {
    for record in RecordIter::new(header, records) {
        let record = record?;
        let offset = header.base_offset + i64::from(record.offset_delta);
        if record.timestamp_ms >= timestamp_ms && offset >= min_offset {
            return Ok(Some((offset, record.timestamp_ms)));
        }
    }
    Ok(None)
}
