//! The limits on what a record and a batch may decompress to, and the reading of batches that were stored under them.

use raudal::protocol::batch::{BatchBuilder, Compression};
use raudal::protocol::wire::*;

use crate::support::*;

const MAX_RECORD: &str = "max.decompressed.message.bytes";

fn zeros(compression: Compression, value_sizes: &[usize]) -> Vec<u8> {
    let values = Vec::from_iter(value_sizes.iter().map(|&bytes| vec![0; bytes]));
    let timestamp_ms = now_ms();
    build_batch(compression, values.iter().map(|value| (timestamp_ms, &value[..])))
}

#[test]
fn each_record_of_a_compressed_batch_is_limited_by_its_topic_or_else_by_the_broker() {
    // Besides its value, such a record has one byte each for its attributes, timestamp, offset, key and header count,
    // and two for the value's length.
    const LARGEST_VALUE_BYTES: usize = 1000 - 7;
    let node = Node::start(1, &["--set", "max.decompressed.message.bytes=1000"]);
    let mut partition = node.new_partition(&[]);
    let mut lenient = node.new_partition(&[(MAX_RECORD, "2147483639")]);
    for &codec in &Compression::ALL[1..] {
        partition.append(&zeros(codec, &[LARGEST_VALUE_BYTES; 3]));
        let too_large = zeros(codec, &[1, LARGEST_VALUE_BYTES + 1]);
        partition.send_produce(12, 1, &too_large);
        let refused = partition.receive_produce();
        assert_eq!(refused.error_code.0, ErrorCode::INVALID_RECORD, "{codec}");
        assert!(refused.error_message.unwrap().contains(MAX_RECORD));
        lenient.append(&too_large);
    }
    partition.set("compression.type", "zstd");
    partition.append(&zeros(Compression::None, &[2000]));
    partition.set(MAX_RECORD, "3000");
    partition.append(&zeros(Compression::Zstd, &[2000]));
}

#[test]
fn a_topic_that_allows_large_records_takes_them_compressed_and_keeps_them_readable_under_lower_limits() {
    let mut node = Node::start(1, &["--set", "max.decompressed.message.bytes=2147483639"]);
    let timestamp_ms = now_ms() - HOUR_MS;
    let mut builder = BatchBuilder::default();
    builder.push(timestamp_ms, Some(b"a"), Some(&vec![0; 70 * MIB]), &[]);
    builder.push(timestamp_ms + 1, Some(b"b"), Some(b"1"), &[]);
    let mut large = Vec::new();
    builder.finish(Compression::Zstd, None, &mut large).unwrap();

    let mut partition = node.new_partition(&[]);
    assert_eq!(partition.produce(&large), Err(ErrorCode::MESSAGE_TOO_LARGE));
    partition.set("max.message.bytes", "104857600");
    assert_eq!(partition.produce(&large), Ok(0));

    partition.set(MAX_RECORD, "1000");
    partition.set("segment.ms", "1");
    partition.append(&keyed_batch(Compression::None, timestamp_ms + 1000, "a=2"));
    partition.append(&keyed_batch(Compression::None, now_ms(), "c=1"));
    node.stop(Stop::Terminate);
    Process::spawn(raudal().args(["log", "verify"]).arg(node.dir())).assert_succeeds();
    let lower_limit = ["--set", "raudal.max.decompressed.bytes=1024"];
    node.start_again(1, &[FREQUENT_CLEANUP, &lower_limit].concat());
    let mut partition = node.partition(&partition.topic, 0);
    assert_eq!(partition.list(timestamp_ms + 1).offset.0, 1);
    partition.set("cleanup.policy", "compact");
    wait_for("compaction to remove the large record", || {
        (headers(&partition.read_all())[0].record_count == 1).then_some(())
    });
    partition.wait_for_offsets(&[1, 2, 3]);
}
