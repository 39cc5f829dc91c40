//! DeleteRecords: moving a partition's start, and the requests that are refused.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn the_start_moves_in_every_version_and_never_back() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "a=1 b=1 c=1 d=1");
    for version in DeleteRecordsRequest::VERSIONS {
        let start = i64::from(version) + 1;
        assert_eq!(partition.trim_in(version, start), Ok(start));
        assert_eq!(partition.fetch(start - 1), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    }
    assert_eq!(partition.trim(1), Ok(3));
    assert_eq!(partition.offsets(), [3]);
}

#[test]
fn a_lookup_by_time_finds_no_record_before_the_start() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.put(MINUTE_MS, "a=1");
    partition.put(0, "b=1 c=1 d=1");
    assert_eq!(partition.trim(2), Ok(2));
    assert_eq!(partition.list(0).offset.0, 2);
}

#[test]
fn a_start_inside_a_batch_or_at_the_end_survives_a_restart() {
    for how in [Stop::Kill, Stop::Terminate] {
        let mut node = Node::start(1, FREQUENT_CLEANUP);
        let mut partition = node.new_partition(&[]);
        partition.put(0, "a=1 b=1 c=1");
        for (asked, start) in [(1, 1), (-1, 3)] {
            assert_eq!(partition.trim(asked), Ok(start));
            partition = node.restart_with_frequent_cleanup(how, &partition);
            assert_eq!(
                (partition.start_offset(), partition.end_offset()),
                (start, 3),
                "{how:?}"
            );
            assert_eq!(partition.fetch(start - 1), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
        }
        assert_eq!(partition.put(0, "d=1"), 3);
    }
}

#[test]
fn the_segments_wholly_before_the_start_are_deleted() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.new_partition(&[("segment.ms", "60000")]);
    for age_hours in [2, 1, 0] {
        partition.put(age_hours * HOUR_MS, "a=1 b=1");
    }
    let segments = node.files(&partition.topic, 0, ".log");
    assert_eq!(partition.trim(3), Ok(3));
    wait_for("the first segment to go", || {
        (!segments[0].exists()).then_some(())
    });
    assert_eq!(partition.offsets(), [3, 4, 5]);
}

#[test]
fn an_offset_outside_the_log_is_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "a=1 b=1");
    for offset in [3, i64::MAX, -2] {
        assert_eq!(
            partition.trim(offset),
            Err(ErrorCode::OFFSET_OUT_OF_RANGE),
            "{offset}"
        );
    }
    assert_eq!(partition.start_offset(), 0);
}

#[test]
fn a_topic_that_is_only_compacted_cannot_be_trimmed() {
    let node = Node::start(1, &[]);
    for (policy, expected) in [
        ("compact", Err(ErrorCode::POLICY_VIOLATION)),
        ("compact,delete", Ok(1)),
    ] {
        let mut partition = node.new_partition(&[("cleanup.policy", policy)]);
        partition.put(0, "a=1 b=1");
        assert_eq!(partition.trim(1), expected);
        assert_eq!(partition.start_offset(), expected.unwrap_or(0));
    }
}

#[test]
fn only_the_leader_of_a_known_partition_trims_it() {
    let node = Node::start(2, &[]);
    let topic = node.topic(1, &[]);
    let leader = node.connect().describe(&topic.name).partitions[0].leader_id;
    let (other, _) = *node.brokers.iter().find(|(id, _)| *id != leader).unwrap();
    assert_eq!(
        node.connect_to(other).for_partition(&topic, 0).trim(0),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );
    for (topic, index) in [(&topic, 1), (&topic, -1), (&Topic::unknown(), 0)] {
        assert_eq!(
            node.connect().for_partition(topic, index).trim(0),
            Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
        );
    }
}
