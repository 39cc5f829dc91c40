//! Which shard leads a partition, leader epochs, and restarts with another number of shards.

use raudal::protocol::ids::{LeaderEpoch, Offset};
use raudal::protocol::wire::*;

use crate::support::*;

fn partitions_per_shard(node: &Node, topics: &[Topic]) -> Vec<usize> {
    let partitions: Vec<_> = topics
        .iter()
        .flat_map(|topic| node.connect().describe(&topic.name).partitions)
        .collect();
    node.brokers
        .iter()
        .map(|(id, _)| partitions.iter().filter(|found| found.leader_id == *id).count())
        .collect()
}

/// Returns a partition in leader epoch 3. It has offsets 0 and 1 from epoch 0, none from epoch 1, and offset 2 from
/// epoch 2.
fn partition_with_history() -> (Node, Partition) {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    node.partition(&topic, 0).append(&batch(&["a", "b"]));
    node.restart(Stop::Terminate);
    node.restart(Stop::Kill);
    node.partition(&topic, 0).append(&batch(&["c"]));
    node.restart(Stop::Kill);
    let partition = node.partition(&topic, 0);
    (node, partition)
}

#[test]
fn the_wrong_shard_refuses_and_names_the_leader() {
    let node = Node::start(2, &[]);
    let topic = node.topic(2, &[]);
    let leader_id = node.connect().describe(&topic.name).partitions[0].leader_id;
    let (leader, other): (Vec<_>, Vec<_>) =
        node.brokers.iter().copied().partition(|(id, _)| *id == leader_id);
    let hint = CurrentLeader {
        leader_id,
        leader_epoch: LeaderEpoch(0),
    };
    let addresses = |endpoints: &[Endpoint]| -> Vec<_> {
        endpoints
            .iter()
            .map(|endpoint| (endpoint.node_id, endpoint.port as u16))
            .collect()
    };
    let mut wrong = node.connect_to(other[0].0).for_partition(&topic, 0);

    wrong.send_produce(10, 1, &batch(&["astray"]));
    let response = wrong.connection.receive::<ProduceRequest>();
    let refused = &response.responses[0].partition_responses[0];
    assert_eq!(
        (refused.error_code.0, &refused.current_leader),
        (ErrorCode::NOT_LEADER_OR_FOLLOWER, &hint)
    );
    assert_eq!(addresses(&response.node_endpoints), leader);

    let response = wrong.connection.call(&topic.fetch_request([(0, 0)]));
    assert_eq!(response.responses[0].partitions[0].current_leader, hint);
    assert_eq!(addresses(&response.node_endpoints), leader);
    assert_eq!(wrong.read_errors(), [ErrorCode::NOT_LEADER_OR_FOLLOWER; 3]);
    assert_eq!(node.partition(&topic, 0).end_offset(), 0);
}

#[test]
fn leaders_are_even_within_a_topic_and_across_small_topics() {
    let node = Node::start(3, &[]);
    assert_eq!(partitions_per_shard(&node, &[node.topic(9, &[])]), [3, 3, 3]);
    assert_eq!(
        partitions_per_shard(&node, &[(); 6].map(|()| node.topic(1, &[]))),
        [2, 2, 2]
    );
}

#[test]
fn another_number_of_shards_keeps_every_record_and_evens_the_leaders() {
    let mut node = Node::start(2, &[]);
    let topic = node.topic(8, &[]);
    let mut expected = vec![Vec::new(); 8];
    for (shards, stop) in [(1, Stop::Terminate), (4, Stop::Kill), (2, Stop::Terminate)] {
        for (index, expected) in (0..).zip(&mut expected) {
            let value = format!("partition {index} before {shards} shards");
            node.partition(&topic, index).append(&batch(&[&value]));
            expected.push(value);
        }
        node.stop(stop);
        node.start_again(shards, &[]);
        assert_eq!(
            partitions_per_shard(&node, std::slice::from_ref(&topic)),
            vec![8 / shards; shards]
        );
        for (index, expected) in (0..).zip(&expected) {
            assert_eq!(&values(&node.partition(&topic, index).read_all()), expected);
        }
    }
}

#[test]
fn records_cause_no_messages_between_shards() {
    let mut node = Node::start(2, &[]);
    let topic = node.topic(2, &[]);
    for mut partition in [0, 1].map(|index| node.partition(&topic, index)) {
        for offset in 0..200 {
            partition.append(&batch(&["local"]));
            partition.fetch(offset).unwrap();
        }
    }
    node.stop(Stop::Terminate);
    assert_eq!(
        node.logged::<usize>("shard stopped", "produce_requests"),
        [200, 200]
    );
    assert!(node.total("cross_shard_messages") < 20);
}

#[test]
fn each_restart_raises_the_leader_epoch_and_batches_keep_theirs() {
    let (node, mut partition) = partition_with_history();
    assert_eq!(
        node.connect().describe(&partition.topic.name).partitions[0]
            .leader_epoch
            .0,
        3
    );
    partition.append(&batch(&["d"]));
    let epochs: Vec<_> = headers(&partition.read_all())
        .iter()
        .map(|header| header.leader_epoch.0)
        .collect();
    assert_eq!(epochs, [0, 2, 3]);
    let kinds = [special_timestamp::EARLIEST, 0, special_timestamp::LATEST];
    assert_eq!(kinds.map(|kind| partition.list(kind).leader_epoch.0), [0, 0, 3]);
}

#[test]
fn an_older_epoch_is_fenced_and_a_newer_one_is_unknown() {
    let (node, mut partition) = partition_with_history();
    for (epoch, expected) in [
        (3, ErrorCode::NONE),
        (4, ErrorCode::UNKNOWN_LEADER_EPOCH),
        (2, ErrorCode::FENCED_LEADER_EPOCH),
    ] {
        partition.known_epoch = LeaderEpoch(epoch);
        assert_eq!(partition.read_errors(), [expected; 3]);
    }
    let hint = partition.fetch_with(&partition.fetch_request(0)).0.current_leader;
    assert_eq!(
        hint,
        CurrentLeader {
            leader_id: node.brokers[0].0,
            leader_epoch: LeaderEpoch(3)
        }
    );
}

#[test]
fn an_epoch_ends_where_the_next_one_with_records_begins() {
    let (_node, mut partition) = partition_with_history();
    let ends = [-1, 0, 1, 2, 3, 4].map(|epoch| {
        let end = partition.epoch_end(epoch);
        (end.leader_epoch.0, end.end_offset.0)
    });
    assert_eq!(ends, [(-1, -1), (0, 2), (0, 2), (2, 3), (3, 3), (-1, -1)]);
}

#[test]
fn a_fetch_past_the_end_of_its_last_epoch_is_told_where_the_logs_diverge() {
    let (_node, mut partition) = partition_with_history();
    let mut fetch = |offset, last_epoch| {
        let mut request = FetchRequest {
            max_wait_ms: FOREVER_MS,
            min_bytes: 1,
            ..partition.fetch_request(offset)
        };
        request.topics[0].partitions[0].last_fetched_epoch = LeaderEpoch(last_epoch);
        let (found, bytes) = partition.fetch_with(&request);
        (found.error_code, found.diverging_epoch, base_offsets(&bytes))
    };
    let diverged = (
        ErrorCode::NONE,
        DivergingEpoch {
            epoch: LeaderEpoch(0),
            end_offset: Offset(2),
        },
        vec![],
    );
    assert_eq!(fetch(2, 0), (ErrorCode::NONE, DivergingEpoch::default(), vec![2]));
    assert_eq!(fetch(3, 0), diverged);
    assert_eq!(fetch(2, 1), diverged);
}
