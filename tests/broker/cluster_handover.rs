//! Planned changes of leader lose no record, not even one that only the leader had acknowledged.

use raudal::protocol::wire::*;
use rustix::process::Signal;

use crate::support::*;

/// Settings under which only a planned change moves a leader.
const STEADY: [&str; 2] = [
    "broker.session.timeout.ms=60000",
    "auto.leader.rebalance.enable=false",
];

fn steady_cluster() -> Cluster {
    Cluster::of_three(1, &STEADY)
}

/// Pauses `successor`, and writes with `acks=1` from before `change` runs until the leader refuses a write. Returns the
/// acknowledged values.
fn write_through(
    cluster: &mut Cluster,
    topic: &Topic,
    successor: i32,
    change: impl FnOnce(&Cluster),
) -> Vec<String> {
    let mut partition = cluster.leader(topic);
    let mut written = Vec::new();
    let mut write = || {
        let value = written.len().to_string();
        let outcome = partition.produce_in(newest::<ProduceRequest>(), 1, &batch(&[&value]));
        outcome.map(|_| written.push(value)).err()
    };
    cluster.pause(successor);
    // The first record may still reach the paused successor's socket, so write several.
    assert_eq!([write(), write(), write()], [None; 3]);
    change(cluster);
    assert_eq!(
        wait_for("the leader to refuse", write),
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    );
    cluster.resume(successor);
    written
}

fn assert_values(cluster: &Cluster, topic: &Topic, expected: &[String]) {
    assert_eq!(values(&cluster.leader(topic).read_all()), expected);
}

#[test]
fn a_terminated_leader_waits_for_a_follower_to_catch_up() {
    let mut cluster = steady_cluster();
    let [_, leader, successor] = cluster.roles();
    let topic = cluster.topic_on(&[leader, successor], &[("min.insync.replicas", "1")]);
    let written = write_through(&mut cluster, &topic, successor, |it| {
        it[leader].process.signal(Signal::TERM)
    });
    assert_eq!(cluster[leader].process.wait().code(), Some(0));
    cluster.running.remove(&leader);
    assert_values(&cluster, &topic, &written);
}

#[test]
fn a_terminated_leader_passes_over_a_follower_that_is_stuck() {
    let mut cluster = steady_cluster();
    let [controller, leader, stuck] = cluster.roles();
    let topic = cluster.topic_on(&[leader, stuck, controller], &[]);
    let mut partition = cluster.leader(&topic);
    cluster.pause(stuck);
    let written = ["a", "b", "c"].map(String::from);
    written
        .iter()
        .for_each(|value| _ = partition.append_with_acks_1(value));
    cluster.stop(leader, Stop::Terminate);
    cluster.resume(stuck);
    cluster.wait_for_leader(&topic, controller);
    assert_values(&cluster, &topic, &written);
}

#[test]
fn a_preferred_election_waits_for_the_preferred_replica_to_catch_up() {
    let mut cluster = steady_cluster();
    let [controller, leader, successor] = cluster.roles();
    let topic = cluster.topic_on(&[leader, successor], &[]);
    let mut admin = cluster[controller].connect();
    assert_eq!(admin.reassign(&topic, Some(&[successor, leader])), OK);
    let request = topic.election_request(election_type::PREFERRED);
    let written = write_through(&mut cluster, &topic, successor, |_| {
        admin.send(newest::<ElectLeadersRequest>(), &request, &[]);
    });
    let response = admin.receive::<ElectLeadersRequest>();
    assert_eq!(
        response.replica_election_results[0].partition_result[0].error_code,
        OK
    );
    assert_eq!(admin.state(&topic).unwrap().leader_id.0, successor);
    cluster.wait_for_leader(&topic, successor);
    assert_values(&cluster, &topic, &written);
}

#[test]
fn a_reassignment_drops_the_leader_only_when_its_successor_has_caught_up() {
    let mut cluster = steady_cluster();
    let [controller, leader, successor] = cluster.roles();
    let topic = cluster.topic_on(&[leader, successor], &[]);
    let mut admin = cluster[controller].connect();
    let written = write_through(&mut cluster, &topic, successor, |_| {
        assert_eq!(admin.reassign(&topic, Some(&[successor])), OK);
    });
    cluster.wait_for_leader(&topic, successor);
    assert_values(&cluster, &topic, &written);
}

#[test]
fn a_partition_waits_for_a_terminated_leader_whose_records_no_follower_could_take() {
    let mut cluster = steady_cluster();
    let [controller, leader, away] = cluster.roles();
    cluster.start(&[4]);
    let topic = cluster.topic_on(&[leader, 4], &[]);
    let mut partition = cluster.leader(&topic);
    cluster.stop(4, Stop::Terminate);
    cluster.wait_for_isr(&topic, &[leader]);
    partition.append_with_acks_1("a");
    cluster.stop(leader, Stop::Terminate);
    cluster.start(&[4]);
    assert_eq!(
        [controller, away].map(|id| cluster[id].connect().state(&topic).unwrap().leader_id.0),
        [-1; 2]
    );
    cluster.start(&[leader]);
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}

#[test]
fn a_leader_moves_to_another_shard_only_after_it_has_acknowledged_what_it_accepted() {
    let cluster = &mut Cluster::of_three(2, &STEADY);
    let [controller, leader, follower] = cluster.roles();
    let topic = cluster.topic_on(&[leader, follower], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["committed"]));
    cluster.pause(follower);
    // The first record may still reach the paused follower's socket, but it cannot be confirmed.
    partition.send_produce(newest::<ProduceRequest>(), -1, &batch(&["waiting"]));
    wait_for("the leader to accept the record", || {
        let log = std::fs::read(cluster[leader].files(&topic, 0, ".log").first()?).ok()?;
        (values(&log).len() == 2).then_some(())
    });
    let mut admin = cluster[controller].connect();
    assert_eq!(admin.reassign(&topic, Some(&[leader + 1000, follower])), OK);
    assert_eq!(admin.reassignments(), [(vec![leader + 1000], vec![leader])]);
    cluster.resume(follower);
    assert_eq!(partition.receive_produce().error_code.0, OK);
    cluster.wait_for_leader(&topic, leader + 1000);
    assert_values(cluster, &topic, &["committed", "waiting"].map(String::from));
}
