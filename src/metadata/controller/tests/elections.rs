//! Tests of which replica is elected, and of which replicas may be in the ISR.

use super::cluster::Cluster;
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId};
use crate::protocol::wire::ErrorCode;
use crate::storage::share_state::ShareVersion;

#[test]
fn an_in_sync_follower_takes_over_in_a_new_epoch() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    let epoch = cluster.partition().leader_epoch;
    cluster.propose_isr(&[cluster.in_epoch(3)]);
    cluster.fence(&[1]);
    assert_eq!(
        (cluster.leader(), cluster.partition().leader_epoch),
        (Some(3), epoch.next())
    );
}

#[test]
fn a_replica_that_left_below_the_minimum_may_lead_and_one_that_left_above_it_may_not() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    cluster.fence(&[3, 2, 1]);
    cluster.restart_cleanly(3);
    assert_eq!(cluster.leader(), None);
    cluster.restart_cleanly(2);
    assert_eq!(cluster.leader(), Some(2));
}

#[test]
fn a_replica_that_may_have_lost_its_tail_waits_for_an_eligible_one() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    cluster.fence(&[3, 2, 1]);
    cluster.restart_uncleanly(1);
    cluster.report_end(1, 0, 10);
    assert_eq!(cluster.leader(), None);
    cluster.restart_cleanly(2);
    assert_eq!(cluster.leader(), Some(2));
}

/// Returns the leader after node 3 has left the ISR, and all three nodes have then crashed and reported `ends`. Each
/// end is a leader epoch and an offset.
fn leader_after_crashes(ends: [(i32, i64); 3]) -> Option<u16> {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    cluster.fence(&[3, 2, 1]);
    (1..=3).for_each(|id| cluster.restart_uncleanly(id));
    for (id, (epoch, offset)) in (1..).zip(ends) {
        assert_eq!(cluster.leader(), None);
        cluster.report_end(id, epoch, offset);
    }
    cluster.leader()
}

#[test]
fn the_longest_log_leads_once_every_replica_has_crashed_and_reported() {
    assert_eq!(leader_after_crashes([(4, 10), (4, 12), (4, 11)]), Some(2));
    assert_eq!(leader_after_crashes([(5, 10), (4, 12), (4, 11)]), Some(1));
    assert_eq!(leader_after_crashes([(4, 10), (4, 12), (4, 13)]), Some(3));
    assert_eq!(leader_after_crashes([(-1, 0), (-1, 0), (4, 13)]), Some(3));
}

#[test]
fn a_deposed_leaders_tail_does_not_beat_the_replicas_that_were_in_sync_after_it() {
    assert_eq!(leader_after_crashes([(4, 13), (4, 13), (5, 11)]), Some(1));
}

#[test]
fn the_longest_log_leads_only_once_it_has_the_newest_share_state() {
    let version = |sequence| ShareVersion {
        leader_epoch: LeaderEpoch(4),
        sequence,
    };
    // Node 1 was the leader and has lost changes. Node 3 left the ISR first and has missed them.
    for longest in [1, 3] {
        let mut cluster = Cluster::with_partition(&[1, 2, 3]);
        cluster.fence(&[3, 2, 1]);
        (1..=3).for_each(|id| cluster.restart_uncleanly(id));
        for (id, sequence) in [(1, 5), (2, 7), (3, 6)] {
            let offset = if id == longest { 12 } else { 10 };
            cluster.report_end_with_share_state(id, 4, offset, version(sequence));
        }
        assert_eq!(cluster.leader(), None);
        assert_eq!(cluster.partition().newest_share_state().unwrap().node, NodeId(2));
        cluster.report_end_with_share_state(longest, 4, 12, version(7));
        assert_eq!(cluster.leader(), Some(longest));
    }
}

#[test]
fn a_wiped_node_does_not_lead_though_it_was_the_last_in_sync() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    cluster.fence(&[3, 2, 1]);
    cluster.restart_wiped(1);
    cluster.report_end(1, -1, 0);
    assert_eq!(
        (cluster.leader(), &cluster.partition().elr[..]),
        (None, &[NodeId(2)][..])
    );
}

#[test]
fn an_accepted_loss_keeps_the_replica_that_has_most_left() {
    let mut cluster = Cluster::with_partition(&[1, 2]);
    [1, 2].into_iter().for_each(|id| cluster.restart_uncleanly(id));
    cluster.report_loss(1, 0);
    cluster.report_loss(2, 5000);
    assert_eq!(cluster.leader(), None);
    cluster.elect_uncleanly();
    assert_eq!(
        (cluster.leader(), cluster.partition().resume_at().0),
        (Some(2), 100)
    );
}

#[test]
fn an_undamaged_follower_takes_over_before_a_damaged_one() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
    cluster.report_damage(2);
    cluster.fence(&[1]);
    assert_eq!(cluster.leader(), Some(3));
}

#[test]
fn a_leader_that_stopped_cleanly_without_a_controller_goes_on_leading() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]).with_leases();
    cluster.restart_cleanly(1);
    assert_eq!(
        (cluster.leader(), &cluster.partition().isr[..]),
        (Some(1), &[NodeId(1)][..])
    );
}

#[test]
fn a_lost_log_is_remembered_until_the_next_leader_has_opened_its_own() {
    let mut cluster = Cluster::with_partition(&[1, 2]).with_leases();
    cluster.report_loss(1, 5000);
    assert_eq!(
        (cluster.leader(), cluster.partition().has_lost_log_on(NodeId(1))),
        (Some(2), true)
    );
    cluster.report_open_log(2);
    assert_eq!(cluster.partition().lost_logs, []);
}

#[test]
fn a_follower_that_has_restarted_since_it_caught_up_is_not_let_in() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3]);
    let seen = [2, 3].map(|id| cluster.in_epoch(id));
    cluster.restart_uncleanly(3);
    cluster.propose_isr(&seen);
    assert_eq!(cluster.partition().isr, [1, 2].map(NodeId));
}

#[test]
fn a_reassignment_drops_the_old_replica_only_when_the_new_one_is_in_sync() {
    let mut cluster = Cluster::with_partition(&[1]);
    assert_eq!(cluster.reassign(Some(&[1002])), ErrorCode::NONE);
    assert_eq!(cluster.leader(), Some(1));
    cluster.propose_isr(&[cluster.in_epoch(2)]);
    assert_eq!(
        (cluster.leader(), cluster.partition().replica_brokers()),
        (Some(2), vec![BrokerId(1002)])
    );
}

#[test]
fn a_cancellation_does_not_drop_the_only_replica_that_had_every_record() {
    let mut cluster = Cluster::with_partition(&[1]);
    cluster.reassign(Some(&[1, 2, 3]));
    cluster.propose_isr(&[cluster.in_epoch(2)]);
    cluster.fence(&[1]);
    assert_eq!(cluster.reassign(None), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
    cluster.restart_uncleanly(2);
    assert_eq!(cluster.reassign(None), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
}
