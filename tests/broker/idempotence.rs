//! Idempotent producers: retries, sequence and epoch checks, and the bounds on their state.

use std::collections::HashSet;

use raudal::protocol::ids::ProducerId;
use raudal::protocol::wire::*;

use crate::support::*;

const OUT_OF_ORDER: Result<i64, ErrorCode> = Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);

/// Appends six batches of two records from a new producer, and returns them.
fn six_batches(partition: &mut Partition) -> [Vec<u8>; 6] {
    let producer = partition.connection.new_producer();
    let batches = [0, 2, 4, 6, 8, 10].map(|sequence| sequenced_batch(producer, 0, sequence));
    assert_eq!(
        batches.each_ref().map(|batch| partition.append(batch)),
        [0, 2, 4, 6, 8, 10]
    );
    batches
}

#[track_caller]
fn assert_last_five_are_remembered(partition: &mut Partition, batches: &[Vec<u8>; 6]) {
    let end = partition.end_offset();
    let retries = batches.each_ref().map(|batch| partition.produce(batch));
    assert_eq!(retries, [OUT_OF_ORDER, Ok(2), Ok(4), Ok(6), Ok(8), Ok(10)]);
    assert_eq!(partition.end_offset(), end);
}

#[test]
fn a_retry_of_any_of_the_last_five_batches_gets_its_first_offset() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let batches = six_batches(&mut partition);
    assert_last_five_are_remembered(&mut partition, &batches);
}

#[test]
fn retries_are_recognised_after_any_restart_also_from_an_older_segment() {
    for stops in [[Stop::Terminate, Stop::Kill], [Stop::Kill, Stop::Terminate]] {
        let mut node = Node::start(1, &[]);
        let mut partition = node.new_partition(&[("segment.bytes", "1048576")]);
        let batches = six_batches(&mut partition);
        for stop in stops {
            node.restart(stop);
            partition = node.partition(&partition.topic, 0);
            assert_last_five_are_remembered(&mut partition, &batches);
            partition.append(&bulky_batch(600_000));
            partition.append(&bulky_batch(600_000));
        }
    }
}

#[test]
fn a_retry_that_is_pipelined_behind_its_original_is_stored_once() {
    let node = Node::start(1, &["--append-io", "ring", "--fsync", "always"]);
    let mut partition = node.new_partition(&[]);
    let producer = partition.connection.new_producer();
    let sequences = [0, 0, 2, 0, 2, 4];
    for sequence in sequences {
        partition.send_produce(9, -1, &sequenced_batch(producer, 0, sequence));
    }
    assert_eq!(
        sequences.map(|_| partition.receive_produce().base_offset.0),
        sequences.map(i64::from)
    );
    assert_eq!(partition.end_offset(), 6);
}

#[test]
fn a_gap_or_an_overlap_in_the_sequence_is_refused() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let producer = partition.connection.new_producer();
    let outcomes = [0, 3, 1, 2].map(|sequence| partition.produce(&sequenced_batch(producer, 0, sequence)));
    assert_eq!(outcomes, [Ok(0), OUT_OF_ORDER, OUT_OF_ORDER, Ok(2)]);
}

#[test]
fn a_new_epoch_starts_at_sequence_0_and_fences_the_old_one() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let producer = partition.connection.new_producer();
    let outcomes = [(0, 0), (1, 2), (1, 0), (0, 2)]
        .map(|(epoch, sequence)| partition.produce(&sequenced_batch(producer, epoch, sequence)));
    assert_eq!(
        outcomes,
        [Ok(0), OUT_OF_ORDER, Ok(2), Err(ErrorCode::INVALID_PRODUCER_EPOCH)]
    );
}

#[test]
fn a_forgotten_producer_may_go_on_at_any_sequence_and_the_sequence_wraps() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["earlier"]));
    let producer = partition.connection.new_producer();
    let outcomes =
        [i32::MAX, i32::MAX, 1].map(|sequence| partition.produce(&sequenced_batch(producer, 0, sequence)));
    assert_eq!(outcomes, [Ok(1), Ok(1), Ok(3)]);
}

#[test]
fn a_producer_id_is_never_given_twice_by_any_shard_or_after_a_restart() {
    let mut node = Node::start(2, &[]);
    let mut seen = HashSet::new();
    // The first round uses up more than one block of producer ids.
    for (count, stop) in [(1100, Stop::Kill), (3, Stop::Terminate), (3, Stop::Kill)] {
        for &(broker, _) in &node.brokers {
            let mut connection = node.connect_to(broker);
            assert!((0..count).all(|_| seen.insert(connection.new_producer())));
        }
        node.restart(stop);
    }
    assert!(seen.insert(node.connect().new_producer()));
}

#[test]
fn an_idle_producer_expires() {
    let node = Node::start(1, &["--set", "producer.id.expiration.ms=200"]);
    let mut partition = node.new_partition(&[]);
    let sent = sequenced_batch(partition.connection.new_producer(), 0, 0);
    partition.append(&sent);
    let offset = wait_for("the retry to count as new", || {
        Some(partition.append(&sent)).filter(|&at| at > 0)
    });
    assert_eq!(offset, 2);
}

#[test]
fn a_retry_is_stored_once_however_many_other_producers_have_written_since() {
    const OTHERS: i64 = 12_000;
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut transactional_producer = node.transactional_producer(Generation::Older);
    let transactional = transactional_producer.write(&mut partition, "k=once");
    let plain = sequenced_batch(partition.connection.new_producer(), 0, 0);
    partition.append(&plain);
    for first in (0..OTHERS).step_by(500) {
        for id in first..first + 500 {
            partition.send_produce(12, 1, &sequenced_batch(ProducerId(1_000_000 + id), 0, 0));
        }
        (0..500).for_each(|_| assert_eq!(partition.receive_produce().error_code.0, OK));
    }
    assert_eq!(
        (
            transactional_producer.send(&mut partition, &transactional),
            partition.produce(&plain)
        ),
        (Ok(0), Ok(1))
    );
    transactional_producer.end(true);
    assert_eq!(
        partition
            .committed()
            .iter()
            .filter(|value| *value == "once")
            .count(),
        1
    );
    assert_eq!(partition.end_offset(), 4 + 2 * OTHERS);
}

#[test]
fn a_full_partition_refuses_new_producers_and_forgets_none() {
    let node = Node::start(1, &["--set", "raudal.max.producers.per.partition=10"]);
    let mut partition = node.new_partition(&[]);
    let producers = [(); 11].map(|()| partition.connection.new_producer());
    let batches = producers.map(|producer| sequenced_batch(producer, 0, 0));
    batches[..10].iter().for_each(|batch| _ = partition.append(batch));
    partition.send_produce(12, -1, &batches[10]);
    let refused = partition.receive_produce();
    assert_eq!(refused.error_code.0, ErrorCode::NOT_ENOUGH_REPLICAS);
    assert!(
        refused
            .error_message
            .unwrap()
            .contains("raudal.max.producers.per.partition")
    );
    node.wait_for_log("raudal.max.producers.per.partition");

    assert_eq!(partition.produce(&batches[0]), Ok(0));
    assert_eq!(partition.produce(&sequenced_batch(producers[0], 0, 2)), Ok(20));
    assert_eq!(partition.produce(&batch(&["not idempotent"])), Ok(22));
}

#[test]
fn a_full_shard_refuses_new_producers_also_after_a_restart_until_memory_is_freed() {
    let settings = ["--set", "raudal.producer.memory.bytes=4096"];
    let mut node = Node::start(1, &settings);
    let mut crowded = node.new_partition(&[]);
    let other = node.topic(1, &[]);
    let mut write = |id| crowded.produce(&sequenced_batch(ProducerId(id), 0, 0));
    assert_eq!((0..100).take_while(|&id| write(id).is_ok()).count(), 10);
    node.stop(Stop::Kill);
    node.start_again(1, &settings);

    let mut other = node.partition(&other, 0);
    let sent = sequenced_batch(ProducerId(100), 0, 0);
    assert_eq!(other.produce(&sent), Err(ErrorCode::NOT_ENOUGH_REPLICAS));
    node.wait_for_log("raudal.producer.memory.bytes");
    assert_eq!(node.connect().delete(None, crowded.topic.id).error_code, OK);
    assert_eq!(wait_for("room for the producer", || other.produce(&sent).ok()), 0);
}

#[test]
fn a_follower_that_copies_an_old_log_remembers_only_the_producers_that_its_leader_does() {
    let mut cluster = Cluster::unstarted(1, &["log.flush.scheduler.interval.ms=50"]);
    cluster.peers = vec![1];
    cluster.args.push("--set=producer.id.expiration.ms=100".into());
    cluster.start(&[1]);
    cluster.args.pop();
    cluster.start(&[2]);
    let topic = cluster.topic_on(&[1], &[]);
    let mut leader = cluster.leader(&topic);
    (1..5).for_each(|id| _ = leader.append(&sequenced_batch(ProducerId(id), 0, 0)));
    wait_for("the producers to expire", || {
        leader.producers().unwrap().is_empty().then_some(())
    });

    assert_eq!(leader.connection.reassign(&topic, Some(&[1, 2])), OK);
    cluster.wait_for_isr(&topic, &[1, 2]);
    assert_eq!(cluster.replica(2, &topic).producers(), Ok(Vec::new()));
}
