//! What a producer's batch must pass before it is stored.

use super::{BatchError, Header, Record, RecordIter, check_framing};
use crate::protocol::ids::Offset;

/// What a topic asks of its records.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub needs_keys: bool,
    pub earliest_ms: i64,
    pub latest_ms: i64,
    /// Replaces the producer's timestamps.
    pub append_time_ms: Option<i64>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { needs_keys: false, earliest_ms: i64::MIN, latest_ms: i64::MAX, append_time_ms: None }
    }
}

/// Checks all that needs no decompression: framing, checksum and the header's own consistency.
pub fn check_envelope(batch: &[u8]) -> Result<Header, BatchError> {
    let header = Header::parse(batch)?.ok_or(BatchError::NotOneBatch)?;
    if header.size_bytes != batch.len() {
        return Err(BatchError::NotOneBatch);
    }
    if !header.matches(batch) {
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
/// That is the header as sent, unless its timestamp type or its largest timestamp is wrong. Some
/// clients leave the latter unset, and lookups by time depend on it. Kafka corrects both too.
pub fn check_records(
    sent: Header,
    batch: &[u8],
    records: &[u8],
    rules: &Rules,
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
        return Err(BatchError::Invalid("the batch's record count does not match its records"));
    }
    header.max_timestamp_ms = max_timestamp_ms;
    header = rules.append_time_ms.map_or(header, |now_ms| header.with_append_time(now_ms));
    if header != sent {
        header.crc = header.checksum(&batch[Header::LEN..]);
    }
    Ok(header)
}

#[inline]
fn check_record(record: &Record<'_>, place: i32, rules: &Rules) -> Result<(), BatchError> {
    if record.offset_delta != place {
        Err(BatchError::OffsetDelta(place, record.offset_delta))
    } else if rules.needs_keys && record.key.is_none() {
        Err(BatchError::NoKey(place))
    } else if !(rules.earliest_ms..=rules.latest_ms).contains(&record.timestamp_ms)
        && record.timestamp_ms != -1
    {
        Err(BatchError::Timestamp(place, record.timestamp_ms))
    } else {
        Ok(())
    }
}

/// The place and the fault of each record for which [`check_records`] would refuse its batch.
pub fn faulty_records(
    header: &Header,
    records: &[u8],
    rules: &Rules,
    limit: usize,
) -> Vec<(i32, BatchError)> {
    let header = header.with_create_time();
    let sound = (0..).zip(RecordIter::new(&header, records).map_while(Result::ok));
    sound
        .filter_map(|(place, record)| Some((place, check_record(&record, place, rules).err()?)))
        .take(limit)
        .collect()
}

/// The offset and timestamp of the first of `records` from `floor` on that is stamped `timestamp_ms` or later.
pub fn first_record_from(
    header: &Header,
    records: &[u8],
    floor: Offset,
    timestamp_ms: i64,
) -> Result<Option<(Offset, i64)>, BatchError> {
    for record in RecordIter::new(header, records) {
        let record = record?;
        let offset = header.base_offset + i64::from(record.offset_delta);
        if record.timestamp_ms >= timestamp_ms && offset >= floor {
            return Ok(Some((offset, record.timestamp_ms)));
        }
    }
    Ok(None)
}
