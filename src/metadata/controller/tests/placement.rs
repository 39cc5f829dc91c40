//! Tests of where the replicas of a new topic are placed.

use std::collections::BTreeSet;

use super::cluster::{Cluster, TOPIC};
use super::imbalance;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::protocol::wire::ErrorCode;

#[test]
fn leaders_and_replicas_are_even_over_nodes_and_shards() {
    for (racks, shards) in [("abc", 1), ("abc", 4), ("abcd", 2), ("abcde", 3), ("aabbcc", 2)] {
        let mut cluster = Cluster::new(racks, shards);
        cluster.create((6 * racks.len() * shards) as i32, 3, vec![]);
        let image = &cluster.image;
        let topic = &cluster.image.topics[TOPIC];
        assert_eq!(imbalance(image, &[topic]), 0);
        for shard in image.all_shards() {
            let held = topic
                .partitions
                .iter()
                .filter(|partition| partition.replicas.contains(&shard))
                .count();
            assert!(
                held.abs_diff(18) <= 2,
                "{shard:?} holds {held} with racks {racks} and {shards} shards"
            );
        }
    }
}

#[test]
fn a_partition_spans_as_many_racks_as_it_can_and_never_shares_a_node() {
    for (racks, spanned) in [("aabbcc", 3), ("aaaabc", 3), ("aaab", 2), ("aaa", 1)] {
        let mut cluster = Cluster::new(racks, 2);
        cluster.create(25, 3, vec![]);
        for partition in &cluster.image.topics[TOPIC].partitions {
            let nodes: BTreeSet<_> = partition.replicas.iter().map(|replica| replica.node).collect();
            let used: BTreeSet<_> = nodes.iter().map(|node| &cluster.image.nodes[node].rack).collect();
            assert_eq!((nodes.len(), used.len()), (3, spanned), "racks {racks}");
        }
    }
}

#[test]
fn a_fenced_node_gets_no_replica_while_enough_others_are_live() {
    let mut cluster = Cluster::new("abcd", 2);
    cluster.fence(&[2]);
    cluster.create(12, 3, vec![]);
    assert!(
        cluster.image.topics[TOPIC]
            .partitions
            .iter()
            .all(|partition| !partition.has_replica_on(NodeId(2)))
    );
}

#[test]
fn a_peer_that_has_not_started_yet_gets_its_copy_but_is_not_in_sync() {
    let mut cluster = Cluster::new("ab", 1);
    cluster.create(1, -1, vec![]);
    assert_eq!(cluster.partition().replica_brokers(), [1, 2, 3].map(BrokerId));
    assert_eq!(cluster.partition().isr, [1, 2].map(NodeId));
}

#[test]
fn a_peer_that_was_unregistered_gets_no_replica_even_after_a_snapshot() {
    let mut cluster = Cluster::new("abcd", 1);
    cluster.fence(&[3]);
    cluster.unregister(3);
    let records = std::mem::take(&mut cluster.image).snapshot_records();
    records
        .iter()
        .for_each(|record| cluster.image.replay(record).unwrap());
    assert_eq!(
        cluster.try_create(1, 4, vec![]),
        ErrorCode::INVALID_REPLICATION_FACTOR
    );
}

#[test]
fn the_partitions_of_a_dead_node_go_to_both_of_the_others() {
    let mut cluster = Cluster::new("abc", 1);
    cluster.create(12, 3, vec![]);
    cluster.fence(&[1]);
    let led_by = |id| {
        cluster.image.topics[TOPIC]
            .partitions
            .iter()
            .filter(|partition| partition.leader == NodeId(id))
            .count()
    };
    assert_eq!([2, 3].map(led_by), [6, 6]);
}
