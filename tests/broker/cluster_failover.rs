//! Leader changes: which records survive them, and which must be truncated.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn acknowledged_records_survive_the_death_of_a_leader_and_then_of_the_controller() {
    let mut cluster = Cluster::of_three(2, &[]);
    let [controller, first, last] = cluster.roles();
    let topic = cluster.topic_on(&[1000 + first, controller, 1000 + last], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    for (dead, value) in [(first, "b"), (controller, "c")] {
        let epoch = cluster.state(&topic).leader_epoch;
        cluster.stop(dead, Stop::Kill);
        cluster.leader(&topic).append(&batch(&[value]));
        assert!(cluster.state(&topic).leader_epoch > epoch);
        cluster.wait_for_all("the node to be fenced", |node| {
            !node.live_brokers().contains(&(1000 + dead))
        });
        cluster.start(&[dead]);
        cluster.agreed_values(&topic);
    }
    assert_eq!(cluster.agreed_values(&topic), ["a", "b", "c"]);
}

#[test]
fn a_silent_leader_is_replaced_and_acknowledges_nothing_when_it_wakes() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, silent, other] = cluster.roles();
    let topic = cluster.topic_on(&[silent, other, controller], &[]);
    let mut old = cluster.leader(&topic);
    old.append(&batch(&["a"]));
    cluster.pause(silent);
    old.send_produce(newest::<ProduceRequest>(), -1, &batch(&["stale"]));
    cluster.leader(&topic).append(&batch(&["b"]));
    cluster.resume(silent);
    assert_eq!(
        old.receive_produce().error_code.0,
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    );
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
}

#[test]
fn a_former_leader_never_shows_the_records_that_it_alone_had() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, former, heir] = cluster.roles();
    let topic = cluster.topic_on(&[former, heir], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a"]));
    cluster.stop(heir, Stop::Terminate);
    cluster.wait_for_isr(&topic, &[former]);
    assert_eq!(
        [
            partition.append_with_acks_1("lost"),
            partition.append_with_acks_1("lost")
        ],
        [1, 2]
    );
    cluster.stop(former, Stop::Kill);
    cluster.start(&[heir]);
    cluster.wait_for_leader(&topic, heir);
    cluster.leader(&topic).append_with_acks_1("b");

    cluster.start(&[former]);
    wait_for("the former leader to serve the new record", || {
        let seen = values(&cluster.replica(former, &topic).fetch(0).unwrap_or_default());
        assert!(!seen.contains(&"lost".to_owned()), "{seen:?}");
        (seen == ["a", "b"]).then_some(())
    });
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
}

#[test]
fn replicas_that_led_in_turn_without_meeting_are_cut_back_to_their_last_common_epoch() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, a, b] = cluster.roles();
    let topic = cluster.topic_on(
        &[a, b],
        &[
            ("min.insync.replicas", "1"),
            ("unclean.leader.election.enable", "true"),
        ],
    );
    cluster.leader(&topic).append(&batch(&["both"]));
    cluster.stop(b, Stop::Terminate);
    cluster.leader(&topic).append(&batch(&["a1"]));
    // Both replicas write at offset 1 and beyond, so only their leader epochs show where their logs diverge.
    for (leaving, coming, value) in [(a, b, "b1"), (b, a, "a2")] {
        cluster.stop(leaving, Stop::Terminate);
        cluster.start(&[coming]);
        cluster.leader(&topic).append(&batch(&[value]));
    }
    cluster.start(&[b]);
    assert_eq!(cluster.agreed_values(&topic), ["both", "a1", "a2"]);
}

#[test]
fn a_retry_at_the_new_leader_is_stored_once() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, first, other] = cluster.roles();
    let topic = cluster.topic_on(&[first, other, controller], &[]);
    let producers = [1, 2, 3].map(|id| cluster[id].connect().new_producer());
    assert!(producers[0] != producers[1] && !producers[..2].contains(&producers[2]));
    let batches = [0, 2, 4, 8].map(|sequence| sequenced_batch(producers[0], 0, sequence));
    let mut partition = cluster.leader(&topic);
    assert_eq!(
        [partition.append(&batches[0]), partition.append(&batches[1])],
        [0, 2]
    );
    cluster.stop(first, Stop::Kill);
    let mut partition = cluster.leader(&topic);
    let outcomes = batches.map(|batch| partition.produce(&batch));
    assert_eq!(
        outcomes,
        [Ok(0), Ok(2), Ok(4), Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)]
    );
    assert_eq!(partition.end_offset(), 6);
}

#[test]
fn a_group_keeps_its_members_and_offsets_when_its_coordinator_dies() {
    let mut cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    let mut group = cluster.group("group");
    let mut member = group.consumer(&[&topic]).joined();
    assert_eq!(group.commit_as(member.identity(), &topic, 7), OK);
    cluster.stop(group.broker.0, Stop::Kill);
    let mut group = cluster.group("group");
    member.connection = group.connect();
    member.heartbeat();
    assert_eq!(
        (member.owned(&topic), group.offsets(&topic)),
        (vec![0], vec![(0, 7)])
    );
    assert_eq!(group.commit_as(member.identity(), &topic, 8), OK);
}

#[test]
fn a_terminated_node_hands_over_before_it_exits_and_leads_again_after_it_returns() {
    let mut cluster = Cluster::of_three(1, &["leader.imbalance.check.interval.seconds=1"]);
    let roles @ [controller, ..] = cluster.roles();
    let topic = cluster.topic_on(&roles, &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(controller, Stop::Terminate);
    // Another node can already be the leader only if the stopping node handed over. Otherwise the others would still be
    // electing a controller.
    let leaders = cluster
        .running
        .iter()
        .map(|&id| cluster[id].connect().state(&topic).unwrap().leader_id.0);
    assert!(
        leaders
            .into_iter()
            .any(|leader| cluster.running.contains(&leader))
    );
    cluster.leader(&topic).append(&batch(&["b"]));

    cluster.start(&[controller]);
    cluster.wait_for_leader(&topic, controller);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
}
