//! Retention by time and by size, and what readers and writers see of it.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_segment_expires_once_its_newest_record_is_older_than_the_retention_time() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("retention.ms", "-1"), ("segment.ms", "3600000")]);
    // This writes three segments. The second has one record that has expired and one that has not.
    for age_minutes in [300, 290, 130, 110, 0] {
        partition.put(age_minutes * MINUTE_MS, "k=v");
    }
    node.wait_for_cleanup();
    assert_eq!(partition.start_offset(), 0);

    partition.set("retention.ms", &(2 * HOUR_MS).to_string());
    partition.wait_for_start(2);
    node.wait_for_cleanup();
    assert_eq!(partition.offsets(), [2, 3, 4]);
    assert_eq!(partition.list(0).offset.0, 2);
    wait_for("the segment's files to go", || {
        let gone = |end| {
            node.files(&partition.topic, 0, &format!("{:020}.{end}", 0))
                .is_empty()
        };
        ["log", "index", "timeindex"].into_iter().all(gone).then_some(())
    });
}

#[test]
fn records_are_kept_for_seven_days_by_default() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("segment.ms", "60000")]);
    for age_hours in [7 * 24 + 1, 7 * 24 - 1, 0] {
        partition.put(age_hours * HOUR_MS, "k=v");
    }
    node.wait_for_cleanup();
    partition.wait_for_start(1);
}

#[test]
fn the_oldest_segments_go_while_the_rest_still_reach_the_retention_size() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("segment.bytes", "1048576"), ("retention.bytes", "1000000")]);
    for _ in 0..10 {
        partition.append(&bulky_batch(300_000));
    }
    partition.wait_for_start(6);
    node.wait_for_cleanup();
    assert_eq!(partition.offsets(), [6, 7, 8, 9]);
}

#[test]
fn a_fetch_below_the_start_is_out_of_range_and_replies_tell_the_start() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("retention.ms", "3600000"), ("segment.ms", "60000")]);
    partition.put(2 * HOUR_MS, "a=1 b=1");
    partition.put(0, "c=1");
    partition.wait_for_start(2);
    for offset in [0, 1] {
        assert_eq!(partition.fetch(offset), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    }
    assert_eq!(
        partition
            .fetch_with(&partition.fetch_request(2))
            .0
            .log_start_offset
            .0,
        2
    );
    partition.send_produce(newest::<ProduceRequest>(), -1, &batch(&["d"]));
    assert_eq!(partition.receive_produce().log_start_offset.0, 2);
}

#[test]
fn an_idle_partition_expires_whole_and_its_offsets_are_not_reused_after_a_restart() {
    let mut node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("retention.ms", "100")]);
    for (how, end) in [(Stop::Kill, 2), (Stop::Terminate, 4), (Stop::Kill, 6)] {
        assert_eq!(partition.put(0, "a=1 b=1"), end - 2);
        partition.wait_for_start(end);
        partition = node.restart_with_frequent_cleanup(how, &partition);
        assert_eq!(
            (partition.start_offset(), partition.end_offset()),
            (end, end),
            "{how:?}"
        );
        assert_eq!(partition.fetch(end), Ok(Vec::new()));
    }
}

#[test]
fn a_fetch_in_flight_finishes_although_its_segment_is_deleted() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[]);
    // This is more than the sockets' buffers hold, so most of the response stays unsent while the client does not read.
    for _ in 0..15 {
        partition.append(&bulky_batch(1_000_000));
    }
    let segment = node.files(&partition.topic, 0, ".log").remove(0);
    let written = std::fs::read(&segment).unwrap();
    let mut slow = node.partition(&partition.topic, 0);
    slow.connection
        .send(newest::<FetchRequest>(), &slow.fetch_request(0), &[]);
    slow.connection.stream.peek(&mut [0]).unwrap();

    partition.set("retention.ms", "1");
    partition.wait_for_start(15);
    wait_for("the segment to go", || (!segment.exists()).then_some(()));
    assert!(slow.receive_fetch().1 == written);
    assert_eq!(slow.fetch(0), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
}

#[test]
fn a_compacted_topic_expires_only_if_its_policy_includes_delete() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("retention.ms", "3600000")]);
    partition.put(2 * HOUR_MS, "a=1");
    partition.put(30 * MINUTE_MS, "b=1 b=2");
    partition.put(0, "c=1");
    partition.wait_for_offsets(&[0, 2, 3]);
    node.wait_for_cleanup();
    assert_eq!(partition.start_offset(), 0);

    let mut both =
        node.compacted_partition(&[("retention.ms", "3600000"), ("cleanup.policy", "compact,delete")]);
    both.put(2 * HOUR_MS, "a=1");
    both.wait_for_start(1);
    both.put(30 * MINUTE_MS, "b=1 b=2");
    both.put(0, "c=1");
    both.wait_for_offsets(&[2, 3]);
}

#[test]
fn an_idle_partition_rolls_by_age_once_and_keeps_its_records() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("segment.ms", "100")]);
    partition.put(0, "a=1 b=1");
    let segments = || node.files(&partition.topic, 0, ".log").len();
    wait_for("the roll", || (segments() > 1).then_some(()));
    node.wait_for_cleanup();
    assert_eq!(segments(), 2);
    assert_eq!(partition.offsets(), [0, 1]);
}
