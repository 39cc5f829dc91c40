//! ListOffsets, of each kind.

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::special_timestamp::*;
use raudal::protocol::wire::*;

use crate::support::*;

/// Returns the offset and the timestamp that ListOffsets finds.
#[track_caller]
fn find(partition: &mut Partition, timestamp: i64) -> (i64, i64) {
    let listed = partition.list(timestamp);
    assert_eq!(listed.error_code, ErrorCode::NONE, "looking up {timestamp}");
    (listed.offset.0, listed.timestamp)
}

#[test]
fn each_special_timestamp_has_its_answer_in_an_empty_and_in_a_filled_log() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let now = now_ms();
    let kinds = [
        EARLIEST,
        EARLIEST_LOCAL,
        LATEST,
        MAX_TIMESTAMP,
        LATEST_TIERED,
        EARLIEST_PENDING_UPLOAD,
        0,
    ];
    let none = (-1, -1);
    assert_eq!(
        kinds.map(|kind| find(&mut partition, kind)),
        [(0, -1), (0, -1), (0, -1), none, none, none, none]
    );
    partition.append(&timed_batch(Compression::None, &[now - 1, now]));
    let found = kinds.map(|kind| find(&mut partition, kind));
    assert_eq!(
        found,
        [(0, -1), (0, -1), (2, -1), (1, now), none, none, (0, now - 1)]
    );
}

#[test]
fn a_lookup_by_time_finds_the_first_record_at_or_after_it_even_inside_a_compressed_batch() {
    let node = Node::start(1, &[]);
    let start = now_ms() - 1000;
    let times = [10, 20, 20, 15, 40, 30, 35, 35, 35, 50, 70, 60].map(|delta| start + delta);
    for compression in Compression::ALL {
        let mut partition = node.new_partition(&[("index.interval.bytes", "1")]);
        for chunk in times.chunks(3) {
            partition.append(&timed_batch(compression, chunk));
        }
        for target in start + 9..=start + 71 {
            let expected = (0..)
                .zip(times)
                .find(|&(_, time)| time >= target)
                .unwrap_or((-1, -1));
            assert_eq!(
                find(&mut partition, target),
                expected,
                "{compression} at {}",
                target - start
            );
        }
    }
}

#[test]
fn the_largest_timestamp_is_that_of_the_first_record_to_have_it() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let now = now_ms();
    for times in [
        [now - 9, now - 8, now - 7],
        [now - 5, now, now],
        [now, now - 1, now - 2],
    ] {
        partition.append(&timed_batch(Compression::Lz4, &times));
    }
    assert_eq!(find(&mut partition, MAX_TIMESTAMP), (4, now));
}

#[test]
fn a_special_timestamp_is_refused_in_versions_that_predate_it() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for (timestamp, version) in [
        (MAX_TIMESTAMP, 6),
        (EARLIEST_LOCAL, 7),
        (LATEST_TIERED, 8),
        (EARLIEST_PENDING_UPLOAD, 10),
        (-99, 11),
    ] {
        let request = partition.list_request(timestamp);
        let listed = &partition.connection.call_in(version, &request).topics[0].partitions[0];
        assert_eq!(
            listed.error_code,
            ErrorCode::UNSUPPORTED_VERSION,
            "{timestamp} in v{version}"
        );
    }
}

#[test]
fn a_partition_that_is_named_twice_is_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut request = partition.list_request(LATEST);
    request.topics[0].partitions.extend_from_within(..);
    let listed = &partition.connection.call(&request).topics[0].partitions[0];
    assert_eq!(listed.error_code, ErrorCode::INVALID_REQUEST);
}

#[test]
fn a_partition_that_does_not_exist_is_unknown_to_every_read() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    for index in [1, -1, i32::MAX] {
        assert_eq!(
            node.connect().for_partition(&topic, index).read_errors(),
            [ErrorCode::UNKNOWN_TOPIC_OR_PARTITION; 3]
        );
    }
}
