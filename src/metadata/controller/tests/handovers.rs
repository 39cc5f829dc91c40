//! Tests of planned changes of leader, which wait until the leader hands the partition over.

use super::cluster::Cluster;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::protocol::wire::ErrorCode;

#[test]
fn the_preferred_replica_leads_only_once_the_leader_has_handed_over() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
    cluster.reassign(Some(&[2, 1, 3]));
    cluster.run_maintenance();
    assert_eq!(
        (cluster.leader(), &cluster.partition().successors[..]),
        (Some(1), &[NodeId(2)][..])
    );
    cluster.hand_over(2);
    assert_eq!(
        (cluster.leader(), cluster.partition().successors.len()),
        (Some(2), 0)
    );
}

#[test]
fn an_offer_to_a_successor_that_has_been_fenced_is_refused_in_a_way_that_the_leader_sees() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
    cluster.reassign(Some(&[2, 1, 3]));
    cluster.run_maintenance();
    cluster.fence(&[2]);
    let epoch = cluster.partition().partition_epoch;
    cluster.hand_over(2);
    assert_eq!(
        (cluster.leader(), cluster.partition().successors.len()),
        (Some(1), 0)
    );
    assert_ne!(cluster.partition().partition_epoch, epoch);
}

#[test]
fn a_reassignment_drops_its_leader_only_after_a_handover_or_its_death() {
    for leave in [
        |cluster: &mut Cluster| cluster.hand_over(2),
        |cluster: &mut Cluster| cluster.fence(&[1]),
    ] {
        let mut cluster = Cluster::with_partition(&[1]).with_leases();
        cluster.reassign(Some(&[2]));
        cluster.propose_isr(&[cluster.in_epoch(2)]);
        assert_eq!(
            (cluster.leader(), cluster.partition().is_reassigning()),
            (Some(1), true)
        );
        leave(&mut cluster);
        assert_eq!(
            (cluster.leader(), cluster.partition().replica_brokers()),
            (Some(2), vec![BrokerId(2)])
        );
    }
}

#[test]
fn a_cancellation_drops_a_new_replica_that_leads_only_after_a_handover() {
    let mut cluster = Cluster::with_partition(&[1]).with_leases();
    cluster.reassign(Some(&[2, 3]));
    cluster.propose_isr(&[cluster.in_epoch(2)]);
    cluster.run_maintenance();
    cluster.hand_over(2);
    assert_eq!(
        (cluster.reassign(None), cluster.leader()),
        (ErrorCode::NONE, Some(2))
    );
    cluster.hand_over(1);
    assert_eq!(
        (cluster.leader(), cluster.partition().replica_brokers()),
        (Some(1), vec![BrokerId(1)])
    );
    assert!(!cluster.partition().is_reassigning());
}

#[test]
fn a_partition_waits_for_a_leader_that_stopped_ahead_of_its_followers_until_that_is_unregistered() {
    let waiting = || {
        let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
        cluster.stop_ahead_of_followers(1);
        cluster.report_end(2, 0, 8);
        cluster.report_end(3, 0, 9);
        assert_eq!(cluster.leader(), None);
        cluster
    };
    let mut restarted = waiting();
    let mut unregistered = waiting();
    restarted.restart_cleanly(1);
    unregistered.unregister(1);
    assert_eq!([restarted.leader(), unregistered.leader()], [Some(1), Some(3)]);
}
