//! Builds valid and altered record batches to send, and decodes the batches that a fetch returns.

use std::io::Write;
use std::time::SystemTime;

use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
use raudal::protocol::batch::{BatchBuilder, Compression, Decompressor, Header, RecordIter, batches};
use raudal::protocol::ids::ProducerId;

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// Returns a batch with one record for each pair of a timestamp and a value.
pub fn build_batch<'a>(
    compression: Compression,
    records: impl IntoIterator<Item = (i64, &'a [u8])>,
) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    let mut out = Vec::new();
    for (timestamp_ms, value) in records {
        builder.push(timestamp_ms, None, Some(value), &[]);
    }
    builder.finish(compression, None, &mut out).unwrap();
    out
}

/// Returns an uncompressed batch with these values and the current time.
pub fn batch(values: &[&str]) -> Vec<u8> {
    let now_ms = now_ms();
    build_batch(
        Compression::None,
        values.iter().map(|value| (now_ms, value.as_bytes())),
    )
}

/// Returns a batch with one record for each timestamp.
pub fn timed_batch(compression: Compression, timestamps_ms: &[i64]) -> Vec<u8> {
    build_batch(
        compression,
        timestamps_ms
            .iter()
            .map(|&timestamp_ms| (timestamp_ms, &b"timed"[..])),
    )
}

/// Returns a batch with one record of `len` random bytes.
pub fn bulky_batch(len: usize) -> Vec<u8> {
    let mut value = vec![0; len];
    fastrand::fill(&mut value);
    build_batch(Compression::None, [(now_ms(), &value[..])])
}

/// Returns a batch of two records from an idempotent producer.
pub fn sequenced_batch(producer_id: ProducerId, producer_epoch: i16, base_sequence: i32) -> Vec<u8> {
    altered(&batch(&["a", "b"]), |header, _| {
        *header = Header {
            producer_id,
            producer_epoch,
            base_sequence,
            ..*header
        };
    })
}

/// Returns a copy of `batch` after `change` has edited its header or body, with the length and checksum corrected.
pub fn altered(batch: &[u8], change: impl FnOnce(&mut Header, &mut Vec<u8>)) -> Vec<u8> {
    let mut header = Header::parse(batch).unwrap().unwrap();
    let mut body = batch[Header::LEN..].to_vec();
    change(&mut header, &mut body);
    header.size_bytes = Header::LEN + body.len();
    header.crc = header.checksum(&body);
    [&header.encode()[..], &body].concat()
}

/// Compresses the records of an uncompressed batch in four ways that some decoders accept and Java's do not. Returns
/// each resulting batch with a description.
pub fn unreadable_frames(plain: &[u8]) -> [(&'static str, Vec<u8>); 4] {
    let records = &plain[Header::LEN..];
    let lz4 = |mode| {
        let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_mode(mode), Vec::new());
        encoder.write_all(records).unwrap();
        encoder.finish().unwrap()
    };
    let sound = lz4(BlockMode::Independent);
    let block = lz4_flex::block::compress(records);
    let legacy = [
        &[0x02, 0x21, 0x4c, 0x18],
        &(block.len() as u32).to_le_bytes()[..],
        &block,
    ]
    .concat();
    let mut wide = zstd::stream::encode_all(records, 1).unwrap();
    // This byte is the zstd frame's window descriptor. The new value asks for a window of 256 MiB.
    wide[5] = 18 << 3;
    let framed = |codec: Compression, frame: &[u8]| {
        altered(plain, |header, body| {
            header.attributes = codec as i16;
            *body = frame.to_vec();
        })
    };
    [
        ("linked blocks", framed(Compression::Lz4, &lz4(BlockMode::Linked))),
        ("the legacy magic", framed(Compression::Lz4, &legacy)),
        ("no end mark", framed(Compression::Lz4, &sound[..sound.len() - 4])),
        ("a wide window", framed(Compression::Zstd, &wide)),
    ]
}

/// Returns the headers of fetched batches. Panics unless every batch is complete and matches its checksum.
pub fn headers(bytes: &[u8]) -> Vec<Header> {
    let checked =
        |(header, batch): (Header, &[u8])| header.checksum_matches(batch).then_some(header).expect("the CRC");
    let headers: Vec<_> = batches(bytes).map(|batch| checked(batch.unwrap())).collect();
    assert_eq!(
        headers.iter().map(|header| header.size_bytes).sum::<usize>(),
        bytes.len(),
        "a cut batch"
    );
    headers
}

pub fn base_offsets(bytes: &[u8]) -> Vec<i64> {
    headers(bytes).iter().map(|header| header.base_offset.0).collect()
}

/// Returns the values of all records in fetched batches, as text that an assertion can show.
pub fn values(bytes: &[u8]) -> Vec<String> {
    let mut inflater = Decompressor::new(16 * super::MIB);
    let mut values = Vec::new();
    for (header, batch) in batches(bytes).map(Result::unwrap) {
        let records = RecordIter::new(&header, inflater.records(&header, batch).unwrap());
        values.extend(records.map(|record| String::from_utf8_lossy(record.unwrap().value.unwrap()).into()));
    }
    values
}
