//! Fuzzes a producer's batch through validation, decompression, record parsing and the rewriting that compaction does.

use crate::protocol::batch::ProducerSequence;
use crate::protocol::batch::*;
use crate::protocol::ids::{Offset, ProducerId};

/// The limit on the decompressed size of a batch.
const MAX_DECOMPRESSED_BYTES: usize = 256 << 10;

/// Runs one input, which is a byte of flags followed by a batch. If bit 0 is clear, the batch's length and checksum are
/// corrected first. Bit 1 selects stricter topic rules.
pub fn run(input: &[u8]) -> bool {
    let Some((&choice, batch)) = input.split_first() else {
        return false;
    };
    let mut batch = batch.to_vec();
    if choice & 1 == 0 && batch.len() >= Header::LEN {
        let length = batch.len() as u32 - 12;
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        fix_checksums(&mut batch);
    }
    let rules = match choice & 2 {
        0 => RecordRules::default(),
        _ => RecordRules {
            needs_keys: true,
            earliest_ms: 0,
            latest_ms: 1 << 40,
            append_time_ms: Some(7),
        },
    };
    validate(&batch, &rules).is_ok()
}

/// Validates a batch as a produce does. If it is valid, checks that filtering it as compaction does keeps exactly the
/// selected records.
fn validate(batch: &[u8], rules: &RecordRules) -> Result<(), BatchError> {
    let header = Header::parse(batch)?.ok_or(BatchError::NotOneBatch)?;
    let mut inflater = Decompressor::new(MAX_DECOMPRESSED_BYTES);
    // Followers and recovery also parse batches that no producer may send, such as transaction markers. So the parsers
    // run first, before the validation can reject the batch.
    Marker::parse(&header, &batch[Header::LEN..]);
    let records = inflater.records(&header, batch)?;
    assert!(records.len() <= MAX_DECOMPRESSED_BYTES.max(batch.len()));
    let _ = first_record_from(&header, records, Offset(1), 2);

    let stored = check_records(check_header_and_checksum(batch)?, batch, records, rules)?;
    assert_eq!(stored.crc, stored.checksum(&batch[Header::LEN..]));
    let is_kept = |record: &Record<'_>| record.offset_delta % 2 == 1 || record.headers().count() > 1;
    if let Some(RewrittenBatch { header, body }) =
        retain(stored, records, is_kept).expect("valid records can be filtered")
    {
        let rewritten = [&header.encode()[..], &body].concat();
        let mut inflater = Decompressor::new(MAX_DECOMPRESSED_BYTES);
        let kept = inflater
            .records(&header, &rewritten)
            .expect("a rewritten batch decompresses");
        let expected = RecordIter::new(&stored, records).filter(|record| record.as_ref().is_ok_and(is_kept));
        assert!(header.checksum_matches(&rewritten) && RecordIter::new(&header, kept).eq(expected));
    }
    Ok(())
}

/// Sets the checksum of each complete batch to match its content. The fuzzer would never guess a checksum, and so would
/// never get past that check.
pub(super) fn fix_checksums(mut bytes: &mut [u8]) {
    while let Ok(Some(header)) = Header::parse(bytes)
        && let Some(batch) = bytes.split_off_mut(..header.size_bytes)
    {
        let (head, body) = batch.split_at_mut(Header::LEN);
        head.copy_from_slice(&header.checksummed(body).encode());
    }
}

/// Returns the header and the body of a batch of three records.
pub(super) fn sample(
    codec: Compression,
    producer: Option<ProducerSequence>,
    time_ms: i64,
) -> (Header, Vec<u8>) {
    let mut builder = BatchBuilder::default();
    let mut bytes = Vec::new();
    builder.push(time_ms, Some(b"a"), Some(b"oneoneoneone"), &[]);
    builder.push(time_ms + 2, Some(b"b"), None, &[("h", Some(b"v")), ("n", None)]);
    builder.push(time_ms + 1, Some(b"a"), Some(b""), &[]);
    let header = builder
        .finish(codec, producer, &mut bytes)
        .expect("memory takes any write");
    (header, bytes.split_off(Header::LEN))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut batches = Compression::ALL
        .map(|codec| sample(codec, Some(ProducerSequence::new(ProducerId(1), 0, 0)), 1))
        .to_vec();
    let (header, block) = sample(Compression::Snappy, None, 1);
    let xerial = [
        b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01",
        &(block.len() as u32).to_be_bytes()[..],
        &block,
    ]
    .concat();
    batches.push((header.checksummed(&xerial), xerial));
    let with_choices = |(header, body): &(Header, Vec<u8>)| {
        [0, 1, 2].map(|choice| [&[choice][..], &header.encode(), body].concat())
    };
    batches.iter().flat_map(with_choices).collect()
}
