//! Transactions on three nodes, whose coordinators and leaders fail.

use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

/// Starts a cluster and a producer. Also returns the node ids, with the producer's coordinator first.
fn start(generation: Generation, settings: &[&str]) -> (Cluster, TransactionalProducer, [i32; 3]) {
    let always = [ONE_COORDINATOR, "auto.leader.rebalance.enable=false"];
    let cluster = Cluster::of_three(1, &[settings, &always].concat());
    let producer = cluster.any().transactional_producer(generation);
    let nodes = [0, 1, 2].map(|step| (producer.broker.0 - 1 + step) % 3 + 1);
    (cluster, producer, nodes)
}

#[test]
fn a_new_coordinator_finishes_a_commit_that_had_reached_only_some_partitions() {
    let (mut cluster, mut producer, [coordinator, away, other]) = start(Newer, &[]);
    let topics = [other, away].map(|node| cluster.topic_on(&[node], &[]));
    topics
        .iter()
        .for_each(|topic| _ = producer.write(&mut cluster.leader(topic), "k=a"));
    cluster.stop(away, Stop::Terminate);
    producer.decide(COMMIT);
    cluster.leader(&topics[0]).wait_for_end(2);
    assert_eq!(producer.state(), "PrepareCommit");

    cluster.stop(coordinator, Stop::Kill);
    cluster.start(&[away]);
    cluster.redirect(&mut producer);
    producer.wait_for_state("CompleteCommit");
    topics
        .iter()
        .for_each(|topic| assert_eq!(cluster.leader(topic).committed(), ["a"]));
}

#[test]
fn no_marker_is_written_before_the_decision_is_replicated() {
    let (mut cluster, mut producer, [coordinator, followers @ ..]) = start(Newer, &[]);
    let topic = cluster.topic_on(&[coordinator], &[]);
    let mut partition = cluster.leader(&topic);
    producer.write(&mut partition, "k=a");
    followers.into_iter().for_each(|node| cluster.pause(node));
    producer
        .connection
        .send(newest::<EndTxnRequest>(), &producer.end_request(COMMIT), &[]);
    // Each round trip takes a loop iteration of the shard, in which it could have written the marker.
    assert!((0..50).all(|_| partition.end_offset() == 1));
    producer.connection.assert_no_reply_yet();
    followers.into_iter().for_each(|node| cluster.resume(node));
    cluster.redirect(&mut producer);
    producer.end(COMMIT);
    assert_eq!(cluster.leader(&topic).committed(), ["a"]);
}

#[test]
fn a_coordinator_that_is_cut_off_neither_confirms_nor_refuses_from_memory() {
    let (mut cluster, mut producer, [coordinator, followers @ ..]) = start(Older, &[]);
    let mut partition = cluster.leader(&cluster.topic_on(&[coordinator], &[]));
    producer.transact(&mut partition, "k=a", COMMIT);
    followers.into_iter().for_each(|node| cluster.pause(node));
    // For all that this coordinator knows, a successor may have begun the producer's next transaction in the same
    // epoch.
    let asked = [COMMIT, ABORT].map(|commits| {
        let mut connection = cluster[coordinator].connect();
        connection.send(3, &producer.end_request(commits), &[]);
        connection
    });
    assert!((0..50).all(|_| partition.end_offset() == 2));
    asked.iter().for_each(Connection::assert_no_reply_yet);
    followers.into_iter().for_each(|node| cluster.resume(node));
    cluster.redirect(&mut producer);
    assert_eq!(
        with_retries(|| producer.try_end(ABORT)),
        Err(ErrorCode::INVALID_TXN_STATE)
    );
}

#[test]
fn an_open_transaction_outlives_its_partitions_leader_and_then_its_coordinator() {
    let (mut cluster, mut producer, [coordinator, leader, heir]) = start(Older, &[]);
    let topic = cluster.topic_on(&[leader, heir, coordinator], &[]);
    producer.transact(&mut cluster.leader(&topic), "k=no", ABORT);
    let batch = producer.write(&mut cluster.leader(&topic), "k=a");
    cluster.stop(leader, Stop::Kill);
    let mut partition = cluster.leader(&topic);
    assert_eq!(
        (producer.send(&mut partition, &batch), partition.stable_offset()),
        (Ok(2), 2)
    );
    cluster.start(&[leader]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);

    cluster.stop(coordinator, Stop::Kill);
    cluster.wait_for_isr(&topic, &[leader, heir]);
    cluster.redirect(&mut producer);
    producer.transact(&mut cluster.leader(&topic), "k=b", COMMIT);
    for node in [leader, heir] {
        wait_for("the replica to serve the commit", || {
            (cluster.replica(node, &topic).committed() == ["a", "b"]).then_some(())
        });
    }
}

#[test]
fn a_follower_that_truncates_a_marker_opens_its_transaction_again() {
    let (mut cluster, mut producer, [_, former, heir]) = start(
        Newer,
        &["transaction.abort.timed.out.transaction.cleanup.interval.ms=600000"],
    );
    let topic = cluster.topic_on(
        &[former, heir],
        &[
            ("min.insync.replicas", "1"),
            ("unclean.leader.election.enable", "true"),
        ],
    );
    producer.write(&mut cluster.leader(&topic), "k=no");
    cluster.stop(heir, Stop::Terminate);
    producer.end(ABORT);
    cluster.stop(former, Stop::Terminate);
    cluster.start(&[heir]);
    assert_eq!(cluster.leader(&topic).put(0, "k=a"), 1);
    cluster.start(&[former]);
    assert_eq!(cluster.agreed_values(&topic), ["no", "a"]);

    cluster.move_leadership(&topic, &[former, heir]);
    let mut partition = cluster.leader(&topic);
    assert_eq!(partition.stable_offset(), 0);
    cluster.redirect(&mut producer);
    producer.transact(&mut partition, "k=no", ABORT);
    // The old transaction is ended first, and its outcome must not apply to the new one.
    let aborted = aborts(&partition.fetch_with(&partition.committed_request(0)).0);
    assert_eq!(aborted, [0, 3].map(|offset| (offset, producer.identity.0)));
    assert_eq!(partition.committed(), ["a"]);
}
