//! Fetch without a session: ranges, size limits and long polls.

use std::time::{Duration, Instant};

use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;

use crate::support::*;

/// Sends a fetch that only reaching `min_bytes` can end, and waits until the shard has read it.
fn start_long_poll(node: &Node, partition: &mut Partition, offset: i64, min_bytes: usize) {
    let request = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: min_bytes as i32,
        ..partition.fetch_request(offset)
    };
    partition.connection.send(newest::<FetchRequest>(), &request, &[]);
    node.connect().assert_serves();
}

#[test]
fn a_fetch_starts_with_the_batch_that_holds_its_offset() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[("index.interval.bytes", "200")]);
    for _ in 0..20 {
        partition.append(&batch(&["a", "b", "c"]));
    }
    for offset in 0..=60 {
        let expected: Vec<_> = (offset / 3 * 3..60).step_by(3).collect();
        assert_eq!(base_offsets(&partition.fetch(offset).unwrap()), expected);
    }
}

#[test]
fn an_offset_outside_the_log_is_out_of_range_at_once() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["only"]));
    for offset in [2, -1, i64::MAX, i64::MIN] {
        start_long_poll(&node, &mut partition, offset, 1);
        assert_eq!(
            partition.receive_fetch().0.error_code,
            ErrorCode::OFFSET_OUT_OF_RANGE,
            "{offset}"
        );
    }
}

#[test]
fn either_limit_ends_a_fetch_on_a_batch_boundary_but_the_first_batch_comes_whole() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let sent = bulky_batch(1000);
    for _ in 0..4 {
        partition.append(&sent);
    }
    let size = sent.len() as i32;
    for (limit, batches) in [
        (0, 1),
        (1, 1),
        (size, 1),
        (3 * size - 1, 2),
        (3 * size, 3),
        (i32::MAX, 4),
    ] {
        let mut by_partition = partition.fetch_request(0);
        by_partition.topics[0].partitions[0].partition_max_bytes = limit;
        for request in [
            by_partition,
            FetchRequest {
                max_bytes: limit,
                ..partition.fetch_request(0)
            },
        ] {
            assert_eq!(
                headers(&partition.fetch_with(&request).1).len(),
                batches,
                "{request:?}"
            );
        }
    }
}

#[test]
fn only_the_first_partition_with_data_may_pass_the_limit() {
    let node = Node::start(1, &[]);
    let topic = node.topic(3, &[]);
    let mut connection = node.connect();
    let sent = bulky_batch(1000);
    for index in [1, 2] {
        node.partition(&topic, index).append(&sent);
    }
    let request = FetchRequest {
        max_bytes: 10,
        ..topic.fetch_request([(0, 0), (2, 0), (1, 0)])
    };
    let response = connection.call(&request);
    let found = connection.fetched(&response).into_iter();
    let sizes: Vec<_> = found
        .map(|(of, bytes)| (of.partition_index, of.high_watermark.0, bytes.len()))
        .collect();
    assert_eq!(sizes, [(0, 0, 0), (2, 1, sent.len()), (1, 1, 0)]);
}

#[test]
fn small_and_large_record_sets_keep_their_places_in_one_reply() {
    let node = Node::start(1, &[]);
    let topic = node.topic(5, &[]);
    let mut connection = node.connect();
    let sent = [10, 900_000, 50, 300_000, 20_000].map(bulky_batch);
    for (index, batch) in (0..).zip(&sent) {
        node.partition(&topic, index).append(batch);
    }
    // The unread responses exceed the socket's buffers, so the broker has to resume a send that it has begun.
    for _ in 0..12 {
        connection.send(12, &topic.fetch_request((0..5).map(|index| (index, 0))), &[]);
    }
    node.connect().assert_serves();
    for _ in 0..12 {
        let response = connection.receive::<FetchRequest>();
        let crcs: Vec<_> = connection
            .fetched(&response)
            .iter()
            .map(|(_, bytes)| headers(bytes)[0].crc)
            .collect();
        assert_eq!(crcs, sent.each_ref().map(|batch| headers(batch)[0].crc));
    }
}

#[test]
fn an_idle_fetch_waits_out_its_time_and_returns_empty() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let request = FetchRequest {
        max_wait_ms: 200,
        min_bytes: 1,
        ..partition.fetch_request(0)
    };
    let start = Instant::now();
    let (found, bytes) = partition.fetch_with(&request);
    assert!(
        start.elapsed() >= Duration::from_millis(190),
        "an idle consumer would spin"
    );
    assert_eq!((found.error_code, bytes.len()), (ErrorCode::NONE, 0));
}

#[test]
fn a_fetch_for_no_bytes_does_not_wait() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    start_long_poll(&node, &mut partition, 0, 0);
    assert_eq!(partition.receive_fetch().1, b"");
}

#[test]
fn an_append_wakes_every_long_poll() {
    for append_io in ["inline", "ring"] {
        let node = Node::start(1, &["--append-io", append_io]);
        let mut writer = node.new_partition(&[]);
        let mut readers = [(); 3].map(|()| node.partition(&writer.topic, 0));
        for reader in &mut readers {
            start_long_poll(&node, reader, 0, 1);
            reader.connection.assert_no_reply_yet();
        }
        writer.append(&batch(&["news"]));
        for reader in &mut readers {
            assert_eq!(values(&reader.receive_fetch().1), ["news"]);
        }
    }
}

#[test]
fn a_long_poll_holds_out_for_its_minimum_of_bytes() {
    let node = Node::start(1, &[]);
    let mut writer = node.new_partition(&[]);
    let sent = bulky_batch(1000);
    let mut reader = node.partition(&writer.topic, 0);
    writer.append(&sent);
    start_long_poll(&node, &mut reader, 0, 3 * sent.len());
    writer.append(&sent);
    writer.connection.assert_serves();
    reader.connection.assert_no_reply_yet();
    writer.append(&sent);
    assert_eq!(base_offsets(&reader.receive_fetch().1), [0, 1, 2]);
}

#[test]
fn a_minimum_that_falls_inside_the_batch_at_the_limit_does_not_stall_a_reader_that_is_behind() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for _ in 0..5 {
        partition.append(&bulky_batch(1000));
    }
    let mut request = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: 1500,
        ..partition.fetch_request(0)
    };
    request.topics[0].partitions[0].partition_max_bytes = 1500;
    assert_eq!(base_offsets(&partition.fetch_with(&request).1), [0]);
}

#[test]
fn deleting_a_topic_ends_its_long_polls() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    start_long_poll(&node, &mut partition, 0, 1);
    node.connect().delete(Some(&partition.topic.name), Uuid::NONE);
    let code = partition.receive_fetch().0.error_code;
    assert!(
        [ErrorCode::UNKNOWN_TOPIC_ID, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION].contains(&code),
        "{code}"
    );
}

#[test]
fn a_long_poll_does_not_hold_up_a_shutdown() {
    let mut node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    start_long_poll(&node, &mut partition, 0, 1);
    node.stop(Stop::Terminate);
    assert!(node.total("requests") > 0);
}

#[test]
fn reading_committed_records_sees_everything_while_there_are_no_transactions() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["a", "b"]));
    let (found, bytes) = partition.fetch_with(&FetchRequest {
        isolation_level: 1,
        ..partition.fetch_request(0)
    });
    assert_eq!((found.last_stable_offset.0, values(&bytes).len()), (2, 2));
    assert_eq!(found.aborted_transactions.unwrap_or_default(), []);
}
