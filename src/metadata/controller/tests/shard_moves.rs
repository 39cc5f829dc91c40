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
        let mut current = cluster.partition().clone();
        cluster.move_to_shard(1, shard, if is_stale { &old } else { &current });
        // The new epoch keeps a delayed copy of the report from being accepted.
        current.partition_epoch += i32::from(!is_stale);
        assert_eq!(*cluster.partition(), current);
    };
    assert_ignored(|cluster| _ = cluster.reassign(Some(&[2, 1])), true, 1);
    assert_ignored(|_| {}, false, 2);
    assert_ignored(|cluster| _ = cluster.reassign(Some(&[1, 3])), false, 1);
    assert_ignored(|cluster| cluster.fence(&[2]), false, 1);
}
