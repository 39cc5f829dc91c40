//! Builds batches of keyed records, and decodes every field of the records that a fetch returns.

use raudal::protocol::batch::{BatchBuilder, Compression, Decompressor, RecordIter, batches};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRecord {
    pub offset: i64,
    pub timestamp_ms: i64,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(String, Option<String>)>,
}

/// Returns a batch with one record for each of the space-separated `words`. A word is `key=value`, or a bare key for a
/// tombstone. Each record is a millisecond newer than the one before, and has its word in a header.
pub fn keyed_batch(compression: Compression, timestamp_ms: i64, words: &str) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    let mut out = Vec::new();
    for (timestamp_ms, word) in (timestamp_ms..).zip(words.split(' ')) {
        let (key, value) = word
            .split_once('=')
            .map_or((word, None), |(key, value)| (key, Some(value)));
        let headers = [("word", Some(word.as_bytes())), ("null", None)];
        builder.push(
            timestamp_ms,
            Some(key.as_bytes()),
            value.map(str::as_bytes),
            &headers,
        );
    }
    builder.finish(compression, None, &mut out).unwrap();
    out
}

/// Decodes the records of fetched batches.
pub fn stored(bytes: &[u8]) -> Vec<StoredRecord> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut inflater = Decompressor::new(16 * super::MIB);
    let mut all = Vec::new();
    for (header, batch) in batches(bytes).map(Result::unwrap) {
        let before = all.len();
        for record in RecordIter::new(&header, inflater.records(&header, batch).unwrap()).map(Result::unwrap)
        {
            all.push(StoredRecord {
                offset: header.base_offset.0 + i64::from(record.offset_delta),
                timestamp_ms: record.timestamp_ms,
                key: record.key.map(text),
                value: record.value.map(text),
                headers: record
                    .headers()
                    .map(|(name, value)| (text(name), value.map(text)))
                    .collect(),
            });
        }
        assert_eq!(all.len() - before, header.record_count as usize);
    }
    all
}
