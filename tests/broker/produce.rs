//! Produce: acknowledgements, what is stored, and the error for each fault of a batch.

use raudal::protocol::batch::{Compression, Header};
use raudal::protocol::ids::{LeaderEpoch, Offset, ProducerId};
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn acks_1_and_all_are_answered_and_acks_0_is_stored_in_silence() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    assert_eq!(partition.produce_in(9, 1, &batch(&["one"])), Ok(0));
    partition.send_produce(9, 0, &batch(&["none"]));
    assert_eq!(partition.produce_in(9, -1, &batch(&["all"])), Ok(2));
    assert_eq!(values(&partition.read_all()), ["one", "none", "all"]);
}

#[test]
fn other_acks_are_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for acks in [2, -2] {
        assert_eq!(
            partition.produce_in(9, acks, &batch(&["x"])),
            Err(ErrorCode::INVALID_REQUIRED_ACKS)
        );
    }
    assert_eq!(partition.end_offset(), 0);
}

#[test]
fn an_error_under_acks_0_closes_the_connection() {
    let node = Node::start(1, &[]);
    let mut partition = node.connect().for_partition(&Topic::unknown(), 0);
    partition.send_produce(9, 0, &batch(&["lost"]));
    partition.connection.assert_closed("an unknown topic");
}

#[test]
fn a_batch_is_stored_as_sent_in_every_codec_and_write_mode() {
    for mode in [
        ["inline", "never"],
        ["ring", "interval"],
        ["auto", "always"],
        ["ring", "always"],
    ] {
        let node = Node::start(1, &["--append-io", mode[0], "--fsync", mode[1]]);
        let mut partition = node.new_partition(&[]);
        let mut expected = Vec::new();
        for compression in Compression::ALL {
            let sent = timed_batch(compression, &[now_ms(); 3]);
            let offset = Offset(partition.append(&sent));
            expected.extend(altered(&sent, |header, _| {
                (header.base_offset, header.leader_epoch) = (offset, LeaderEpoch(0));
            }));
        }
        assert_eq!(partition.read_all(), expected, "{mode:?}");
    }
}

#[test]
fn the_leader_epoch_that_a_producer_fills_in_is_overwritten() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["first"]));
    for compression in [Compression::None, Compression::Gzip] {
        partition.append(&altered(
            &timed_batch(compression, &[now_ms(); 2]),
            |header, _| {
                header.leader_epoch = LeaderEpoch(77);
            },
        ));
    }
    let stored = headers(&partition.read_all());
    let stamps: Vec<_> = stored
        .iter()
        .map(|header| (header.base_offset.0, header.leader_epoch.0))
        .collect();
    assert_eq!(stamps, [(0, 0), (1, 0), (3, 0)]);
}

#[test]
fn a_wrong_largest_timestamp_is_corrected() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let now = now_ms();
    let sent = timed_batch(Compression::None, &[now - 5, now, now - 9]);
    partition.append(&altered(&sent, |header, _| header.max_timestamp_ms = -1));
    assert_eq!(headers(&partition.read_all())[0].max_timestamp_ms, now);
}

#[test]
fn each_fault_of_a_batch_gets_its_error_and_stores_nothing() {
    const CORRUPT: ErrorCode = ErrorCode::CORRUPT_MESSAGE;
    const INVALID: ErrorCode = ErrorCode::INVALID_RECORD;
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let good = batch(&["a", "b"]);
    let header = |change: fn(&mut Header)| altered(&good, |header, _| change(header));
    let body = |change: fn(&mut Vec<u8>)| altered(&good, |_, body| change(body));
    let patched = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let faults = [
        ("a flipped byte", patched(good.len() - 2, b"?"), CORRUPT),
        ("a tiny length", patched(8, &5i32.to_be_bytes()), CORRUPT),
        ("a negative length", patched(8, &(-1i32).to_be_bytes()), CORRUPT),
        ("a huge length", patched(8, &i32::MAX.to_be_bytes()), INVALID),
        ("format 1", patched(16, &[1]), INVALID),
        ("no batch", Vec::new(), INVALID),
        ("a cut batch", good[..good.len() - 1].to_vec(), INVALID),
        ("two batches", good.repeat(2), INVALID),
        (
            "a count above the last delta",
            header(|header| header.record_count = 3),
            INVALID,
        ),
        (
            "no records",
            header(|header| (header.record_count, header.last_offset_delta) = (0, -1)),
            INVALID,
        ),
        (
            "too few records",
            header(|header| (header.record_count, header.last_offset_delta) = (3, 2)),
            INVALID,
        ),
        (
            "too many records",
            header(|header| (header.record_count, header.last_offset_delta) = (1, 0)),
            INVALID,
        ),
        (
            "a base offset",
            header(|header| header.base_offset = Offset(500)),
            INVALID,
        ),
        (
            "a control batch",
            header(|header| header.attributes = 0x20),
            INVALID,
        ),
        (
            "a producer without a sequence",
            header(|header| header.producer_id = ProducerId(1)),
            INVALID,
        ),
        ("a gap in the offset deltas", body(|body| body[11] = 10), INVALID),
        ("a record past the end", body(|body| body[8] = 100), INVALID),
    ];
    let outcomes = faults
        .each_ref()
        .map(|(fault, batch, _)| (*fault, partition.produce(batch)));
    assert_eq!(outcomes, faults.map(|(fault, _, code)| (fault, Err(code))));
    assert_eq!(partition.append(&good), 0);
}

#[test]
fn a_batch_that_its_codec_cannot_read_is_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let outcomes = [1, 2, 3, 4, 5].map(|codec| {
        partition.produce(&altered(&batch(&["plain"]), |header, _| {
            header.attributes = codec
        }))
    });
    assert_eq!(outcomes[..4], [Err(ErrorCode::INVALID_RECORD); 4]);
    assert_eq!(outcomes[4], Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE));
}

#[test]
fn a_transactional_batch_is_refused_outside_a_transaction() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let sent = sequenced_batch(partition.connection.new_producer(), 0, 0);
    assert!(
        partition
            .produce(&altered(&sent, |header, _| header.attributes = 0x10))
            .is_err()
    );
    assert_eq!(partition.end_offset(), 0);
}

#[test]
fn a_batch_may_be_as_large_as_its_topic_allows_and_no_larger() {
    let node = Node::start(1, &[]);
    let largest = bulky_batch(1000);
    let mut partition = node.new_partition(&[("max.message.bytes", &largest.len().to_string())]);
    assert_eq!(
        partition.produce(&bulky_batch(1001)),
        Err(ErrorCode::MESSAGE_TOO_LARGE)
    );
    assert_eq!(partition.produce(&largest), Ok(0));

    let large = bulky_batch(2 * MIB);
    assert_eq!(
        node.new_partition(&[]).produce(&large),
        Err(ErrorCode::MESSAGE_TOO_LARGE)
    );
    assert_eq!(
        node.new_partition(&[("max.message.bytes", "3000000")])
            .produce(&large),
        Ok(0)
    );
    let mut narrow = node.new_partition(&[("max.message.bytes", "3000000"), ("segment.bytes", "1048576")]);
    assert_eq!(narrow.produce(&large), Err(ErrorCode::RECORD_LIST_TOO_LARGE));
}

#[test]
fn frames_that_a_java_consumer_cannot_read_are_refused() {
    let node = Node::start(1, &[]);
    let plain = batch(&["x"]);
    let mut partition = node.new_partition(&[]);
    for (fault, batch) in unreadable_frames(&plain) {
        assert_eq!(
            partition.produce(&batch),
            Err(ErrorCode::INVALID_RECORD),
            "{fault}"
        );
    }
    assert_eq!(
        partition.produce(&timed_batch(Compression::Lz4, &[now_ms()])),
        Ok(0)
    );
}

#[test]
fn a_batch_that_inflates_past_the_cap_is_too_large() {
    let node = Node::start(1, &["--set", "raudal.max.decompressed.bytes=1048576"]);
    let mut partition = node.new_partition(&[]);
    let zeros = vec![0; MIB];
    for &compression in &Compression::ALL[1..] {
        let of = |len| build_batch(compression, [(now_ms(), &zeros[..len])]);
        assert_eq!(
            partition.produce(&of(MIB)),
            Err(ErrorCode::MESSAGE_TOO_LARGE),
            "{compression}"
        );
        partition.append(&of(MIB - 100));
    }
}

#[test]
fn the_default_cap_stops_a_decompression_bomb() {
    let node = Node::start(1, &[]);
    let gibibyte = zstd::bulk::compress(&vec![0; MIB], 1).unwrap().repeat(1024);
    let bomb = altered(&batch(&["x"]), |header, body| {
        (header.attributes, *body) = (Compression::Zstd as i16, gibibyte);
    });
    assert_eq!(
        node.new_partition(&[]).produce(&bomb),
        Err(ErrorCode::MESSAGE_TOO_LARGE)
    );
    assert!(node.process.memory_bytes("VmHWM") < 300 * MIB);
}

#[test]
fn each_partition_of_a_request_has_its_own_outcome() {
    let node = Node::start(1, &[]);
    let topic = node.topic(3, &[]);
    let mut connection = node.connect();
    let good = batch(&["x"]);
    let batches = [
        (0, &good[..]),
        (1, &good[..20]),
        (2, &good),
        (3, &good),
        (-1, &good),
    ];
    connection.send(
        9,
        &topic.produce_request(-1, &batches),
        &batches.map(|(_, batch)| batch),
    );
    let replies = connection
        .receive::<ProduceRequest>()
        .responses
        .remove(0)
        .partition_responses;
    let mut outcomes: Vec<_> = replies
        .iter()
        .map(|reply| (reply.index, reply.error_code.0))
        .collect();
    outcomes.sort_by_key(|(index, _)| *index);
    let stored = ErrorCode::NONE;
    let unknown = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(
        outcomes,
        [
            (-1, unknown),
            (0, stored),
            (1, ErrorCode::INVALID_RECORD),
            (2, stored),
            (3, unknown)
        ]
    );
    assert_eq!(
        [0, 1, 2].map(|index| node.partition(&topic, index).end_offset()),
        [1, 0, 1]
    );
}
