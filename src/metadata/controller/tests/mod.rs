//! Tests of the controller's decisions on a standalone node, and the helpers that the submodules share.

mod access;
mod audit;
mod cluster;
mod elections;
mod handovers;
mod placement;
mod restore;
mod shard_moves;
mod tiering;
mod voters;

use super::*;
use crate::metadata::{Address, Node, Topic};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeEpoch, NodeId};
use crate::protocol::wire::{
    CreateTopicsRequest, DecodeError, ErrorCode, MAX_ELEMENTS, NewTopic, ReplicaAssignment,
};

fn run<O: Operation>(image: &mut Image, operation: O) -> O::Reply {
    decide_on(image, &NodeConfig::default(), |proposal| {
        operation.decide(proposal)
    })
}

/// Runs `decide` on a proposal, and applies the resulting records to `image` as if they were committed.
fn decide_on<T>(image: &mut Image, config: &NodeConfig, decide: impl FnOnce(&mut Proposal<'_>) -> T) -> T {
    let mut random = fastrand::Rng::with_seed(image.topics.len() as u64);
    let mut random = || random.u64(..);
    let mut proposal = Proposal::new(image, config, &mut random);
    let reply = decide(&mut proposal);
    proposal
        .into_records()
        .iter()
        .for_each(|record| image.replay(record).unwrap());
    reply
}

/// Registers node 1 in a new node epoch, as after a crash.
fn start(image: &mut Image, shards: usize) {
    let epoch = NodeEpoch(image.nodes.values().map(|node| node.epoch.0).sum::<u64>() + 1);
    let node = Node {
        id: NodeId(1),
        shards: vec![Address::default(); shards],
        epoch,
        ..Node::default()
    };
    run(
        image,
        RegisterNode {
            node,
            clean_epoch: NodeEpoch::NONE,
        },
    );
}

fn create(image: &mut Image, name: &str, num_partitions: i32, assigned: &[&[i32]]) -> ErrorCode {
    let assignments = (0..)
        .zip(assigned)
        .map(|(partition_index, brokers)| ReplicaAssignment {
            partition_index,
            broker_ids: brokers.iter().copied().map(BrokerId).collect(),
        });
    let name = name.to_owned();
    let assignments = assignments.collect();
    let topics = vec![NewTopic {
        name,
        num_partitions,
        replication_factor: -1,
        assignments,
        configs: vec![],
    }];
    run(
        image,
        CreateTopicsRequest {
            topics,
            ..Default::default()
        },
    )
    .topics[0]
        .error_code
}

/// Returns the difference between the most and the fewest partitions of `topics` that any shard leads.
fn imbalance(image: &Image, topics: &[&Topic]) -> usize {
    let leaders: Vec<_> = topics
        .iter()
        .flat_map(|topic| &topic.partitions)
        .map(|partition| partition.leader_broker())
        .collect();
    let loads: Vec<_> = image
        .all_shards()
        .map(|shard| leaders.iter().filter(|&&leader| leader == shard.broker()).count())
        .collect();
    assert_eq!(loads.iter().sum::<usize>(), leaders.len(), "a leader is no shard");
    loads.iter().max().unwrap() - loads.iter().min().unwrap()
}

#[test]
fn leaders_stay_even_in_each_topic_and_overall_across_restarts() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut image = Image::default();
    for round in 0..20 {
        start(&mut image, random.usize(1..7));
        for topic in 0..3 {
            assert_eq!(
                create(&mut image, &format!("t{round}-{topic}"), random.i32(1..12), &[]),
                ErrorCode::NONE
            );
        }
        let topics: Vec<&Topic> = image.topics.values().map(AsRef::as_ref).collect();
        assert!(imbalance(&image, &topics) <= 1);
        assert!(topics.iter().all(|topic| imbalance(&image, &[topic]) <= 1));
    }
    assert_eq!(image.topics["t0-0"].partitions[0].leader_epoch, LeaderEpoch(19));

    let mut replayed = Image::default();
    image
        .snapshot_records()
        .iter()
        .for_each(|record| replayed.replay(record).unwrap());
    assert_eq!(replayed, image);
}

#[test]
fn a_chosen_placement_survives_a_restart_with_as_many_shards() {
    let mut image = Image::default();
    start(&mut image, 2);
    assert_eq!(create(&mut image, "a", -1, &[&[1001], &[1001]]), ErrorCode::NONE);
    start(&mut image, 2);
    assert!(
        image.topics["a"]
            .partitions
            .iter()
            .all(|partition| partition.leader_broker() == BrokerId(1001))
    );
}

#[test]
fn a_refused_topic_leaves_no_trace() {
    let mut image = Image::default();
    start(&mut image, 2);
    assert_eq!(create(&mut image, "a.b", 1, &[]), ErrorCode::NONE);
    let before = image.clone();
    assert_eq!(
        create(&mut image, "a_b", 1, &[]),
        ErrorCode::INVALID_TOPIC_EXCEPTION
    );
    assert_eq!(
        create(&mut image, "../up", 1, &[]),
        ErrorCode::INVALID_TOPIC_EXCEPTION
    );
    assert_eq!(
        create(&mut image, "__consumer_offsets", 1, &[]),
        ErrorCode::INVALID_REQUEST
    );
    assert_eq!(
        create(&mut image, "huge", i32::MAX, &[]),
        ErrorCode::POLICY_VIOLATION
    );
    assert_eq!(
        create(&mut image, "twins", -1, &[&[1, 1001]]),
        ErrorCode::INVALID_REPLICA_ASSIGNMENT
    );
    assert_eq!(
        create(&mut image, "lost", -1, &[&[1], &[2001]]),
        ErrorCode::INVALID_REPLICA_ASSIGNMENT
    );
    assert_eq!(image, before);
}

#[test]
fn an_envelope_holds_no_more_than_a_request_unless_it_is_a_report() {
    let decide = |envelope: Envelope| {
        decide_on(&mut Image::default(), &NodeConfig::default(), |proposal| {
            envelope.decide(proposal).err()
        })
    };
    let topics = vec![NewTopic::default(); MAX_ELEMENTS + 1];
    let creation = CreateTopicsRequest {
        topics,
        ..Default::default()
    };
    assert_eq!(decide(creation.envelope()), Some(DecodeError::TooManyElements));
    let reports = vec![ReplicaReport::default(); MAX_ELEMENTS + 1];
    assert_eq!(
        decide(
            ReportReplicas {
                reports,
                ..Default::default()
            }
            .envelope()
        ),
        None
    );
}
