//! Tests building, decompressing and validating batches.

use super::*;
use crate::protocol::ids::Offset;

const MAX_BYTES: usize = 1 << 20;

fn sample(codec: Compression) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    builder.push(
        1000,
        Some(b"k"),
        Some(b"first"),
        &[("h", Some(b"v")), ("null", None)],
    );
    builder.push(3000, None, Some(&[7; 300]), &[]);
    builder.push(2000, Some(b""), None, &[]);
    let mut batch = Vec::new();
    builder.finish(codec, None, &mut batch).unwrap();
    batch
}

fn validate(batch: &[u8]) -> Result<Header, BatchError> {
    let header = check_header_and_checksum(batch)?;
    check_records(
        header,
        batch,
        Decompressor::new(MAX_BYTES).records(&header, batch)?,
        &RecordRules::default(),
    )
}

/// Changes a batch and then corrects its length and checksum, so that only the change itself is wrong.
fn altered(batch: &[u8], change: impl FnOnce(&mut Header, &mut Vec<u8>)) -> Vec<u8> {
    let mut header = Header::parse(batch).unwrap().unwrap();
    let mut body = batch[Header::LEN..].to_vec();
    change(&mut header, &mut body);
    header.size_bytes = Header::LEN + body.len();
    header.crc = header.checksum(&body);
    [&header.encode()[..], &body].concat()
}

#[test]
fn every_codec_gives_back_the_records() {
    for codec in Compression::ALL {
        let batch = sample(codec);
        let header = validate(&batch).unwrap();
        assert_eq!(header.encode(), batch[..Header::LEN]);
        let mut decompressor = Decompressor::new(MAX_BYTES);
        let bytes = decompressor.records(&header, &batch).unwrap();
        let records: Vec<_> = RecordIter::new(&header, bytes).map(Result::unwrap).collect();
        assert_eq!(
            records
                .iter()
                .map(|record| record.timestamp_ms)
                .collect::<Vec<_>>(),
            [1000, 3000, 2000]
        );
        assert_eq!(
            records[0].headers().collect::<Vec<_>>(),
            [(&b"h"[..], Some(&b"v"[..])), (b"null", None)]
        );
        assert_eq!(
            (records[1].key, records[2].key, records[2].value),
            (None, Some(&b""[..]), None)
        );
        assert_eq!(
            first_record_from(&header, bytes, Offset(0), 1001),
            Ok(Some((Offset(1), 3000)))
        );
        assert_eq!(first_record_from(&header, bytes, Offset(0), 3001), Ok(None));
    }
}

#[test]
fn snappy_is_also_read_in_xerial_framing() {
    let batch = altered(&sample(Compression::None), |header, body| {
        header.attributes = Compression::Snappy as i16;
        let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
        for piece in body.chunks(100) {
            let block = snap::raw::Encoder::new().compress_vec(piece).unwrap();
            framed.extend((block.len() as u32).to_be_bytes());
            framed.extend(block);
        }
        *body = framed;
    });
    assert_eq!(validate(&batch).unwrap().record_count, 3);
}

#[test]
fn decompression_stops_exactly_at_the_limit() {
    for codec in &Compression::ALL[1..] {
        let mut builder = BatchBuilder::default();
        builder.push(0, None, Some(&vec![0; 300_000]), &[]);
        let len = builder.size_bytes() - Header::LEN;
        let mut batch = Vec::new();
        let header = builder.finish(*codec, None, &mut batch).unwrap();
        assert_eq!(
            Decompressor::new(len).records(&header, &batch).map(<[u8]>::len),
            Ok(len),
            "{codec}"
        );
        assert_eq!(
            Decompressor::new(len - 1).records(&header, &batch),
            Err(BatchError::DecompressedTooLarge(len - 1))
        );
    }
}

#[test]
fn each_fault_is_named() {
    let good = sample(Compression::None);
    let fault = |change: fn(&mut Header, &mut Vec<u8>)| validate(&altered(&good, change)).unwrap_err();
    assert_eq!(validate(&[]), Err(BatchError::NotOneBatch));
    assert_eq!(validate(&good[..good.len() - 1]), Err(BatchError::NotOneBatch));
    assert_eq!(validate(&good.repeat(2)), Err(BatchError::NotOneBatch));
    assert_eq!(
        fault(|header, _| header.attributes = 5),
        BatchError::UnknownCodec(5)
    );
    assert_eq!(fault(|_, body| body[3] = 2), BatchError::OffsetDelta(0, 1));
    assert_eq!(fault(|_, body| body.push(9)), BatchError::Record(3));
    assert!(matches!(
        fault(|header, _| header.attributes = 1),
        BatchError::Undecodable(Compression::Gzip, _)
    ));
    assert!(
        fault(|header, _| header.attributes = 0x20)
            .to_string()
            .contains("control")
    );
    assert!(
        fault(|header, _| header.last_offset_delta = 7)
            .to_string()
            .contains("last offset delta")
    );
    let miscounted = fault(|header, _| (header.record_count, header.last_offset_delta) = (2, 1));
    assert!(miscounted.to_string().contains("does not match its records"));
}

#[test]
fn a_wrong_max_timestamp_or_timestamp_type_is_corrected() {
    let good = sample(Compression::Lz4);
    let header = validate(&altered(&good, |header, _| header.max_timestamp_ms = -1)).unwrap();
    assert_eq!(header.encode(), good[..Header::LEN]);
    let header = validate(&altered(&good, |header, _| header.attributes |= 0x08)).unwrap();
    assert_eq!(header.encode(), good[..Header::LEN]);
}

#[test]
fn any_flipped_bit_under_the_checksum_is_caught() {
    let good = sample(Compression::None);
    for at in 16..good.len() {
        let mut batch = good.clone();
        batch[at] ^= 1 << (at % 8);
        assert!(
            matches!(validate(&batch), Err(BatchError::Checksum | BatchError::Magic(_))),
            "byte {at}"
        );
    }
}

#[test]
fn a_mangled_body_is_refused_or_still_holds_its_three_records() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for good in Compression::ALL.map(sample) {
        for _ in 0..500 {
            let batch = altered(&good, |_, body| {
                let at = random.usize(..body.len().min(40));
                body[at] = random.u8(..);
            });
            match validate(&batch) {
                Ok(header) => assert_eq!(header.record_count, 3),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 1000, "{refused}");
}
