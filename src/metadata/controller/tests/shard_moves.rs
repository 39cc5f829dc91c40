//! Tests of the moves between shards that a node's balancer asks for.

use super::cluster::Cluster;
use crate::protocol::ids::BrokerId;

#[test]
fn a_node_moves_only_its_own_replica_and_starts_a_new_leader_epoch() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    let before = cluster.partition().clone();
    cluster.move_to_shard(2, 1, &before);
    let after = cluster.partition();
    assert_eq!(after.replica_brokers(), [1, 1002, 3].map(BrokerId));
    assert_eq!((after.leader, &after.isr), (before.leader, &before.isr));
    assert_eq!(after.leader_epoch, before.leader_epoch.next());
}

#[test]
fn a_move_is_ignored_if_it_is_stale_names_no_shard_or_finds_the_partition_unsettled() {
    let assert_ignored = |change: fn(&mut Cluster), is_stale, shard| {
        let mut cluster = Cluster::with_partition(&[1, 2]).with_leases();
        let old = cluster.partition().clone();
        change(&mut cluster);
        let current = cluster.partition().clone();
        cluster.move_to_shard(1, shard, if is_stale { &old } else { &current });
        assert_eq!(*cluster.partition(), current);
    };
    assert_ignored(|cluster| _ = cluster.reassign(Some(&[2, 1])), true, 1);
    assert_ignored(|_| {}, false, 2);
    assert_ignored(|cluster| _ = cluster.reassign(Some(&[1, 3])), false, 1);
    assert_ignored(|cluster| cluster.fence(&[2]), false, 1);
}

#[test]
fn a_leader_stays_on_its_shard_until_it_is_ready_or_no_longer_leads() {
    type Step = fn(&mut Cluster);
    let requests: [Step; 2] = [
        |cluster| _ = cluster.reassign(Some(&[1001, 2, 3])),
        |cluster| cluster.move_to_shard(1, 1, &cluster.partition().clone()),
    ];
    let endings: [(Step, i32); 4] = [
        (|cluster| cluster.hand_over(1), 1001),
        (|cluster| cluster.fence(&[1]), 1001),
        (|cluster| _ = cluster.reassign(None), 1),
        (|cluster| _ = cluster.reassign(Some(&[1, 2, 3])), 1),
    ];
    for request in requests {
        for (end, broker) in endings {
            let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
            request(&mut cluster);
            assert!(cluster.partition().is_reassigning());
            assert_eq!(cluster.partition().leader_broker(), BrokerId(1));
            end(&mut cluster);
            assert!(!cluster.partition().is_reassigning());
            assert_eq!(
                cluster.partition().replica_brokers(),
                [broker, 2, 3].map(BrokerId)
            );
        }
    }
}

#[test]
fn a_new_shard_count_drops_the_move_that_still_waits() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
    _ = cluster.reassign(Some(&[1001, 2, 3]));
    assert!(cluster.partition().is_reassigning());
    cluster.restart_with_one_shard(1);
    assert_eq!(cluster.partition().replica_brokers(), [1, 2, 3].map(BrokerId));
    assert!(!cluster.partition().is_reassigning());
}
