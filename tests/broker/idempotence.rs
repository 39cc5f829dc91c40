//! Idempotent producers: retries, sequence and epoch checks, and the bounds on their state.

use std::collections::HashSet;

use raudal::wire::*;

use crate::support::*;

const OUT_OF_ORDER: Result<i64, ErrorCode> = Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);

/// Appends six batches of two records from a new producer, and returns them.
fn six_batches(partition: &mut Partition) -> [Vec<u8>; 6] {
    let producer = partition.connection.new_producer();
    let batches = [0, 2, 4, 6, 8, 10].map(|sequence| sequenced_batch(producer, 0, sequence));
    assert_eq!(batches.each_ref().map(|batch| partition.append(batch)), [0, 2, 4, 6, 8, 10]);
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
    assert_eq!(sequences.map(|_| partition.receive_produce().base_offset.0), sequences.map(i64::from));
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
    assert_eq!(outcomes, [Ok(0), OUT_OF_ORDER, Ok(2), Err(ErrorCode::INVALID_PRODUCER_EPOCH)]);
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
    let (mut node, mut seen) = (Node::start(2, &[]), HashSet::new());
    // The first round outlasts a block of ids.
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
    let offset = wait_for("the retry to count as new", || Some(partition.append(&sent)).filter(|&at| at > 0));
    assert_eq!(offset, 2);
}

#[test]
fn past_the_bound_the_producer_that_was_idle_longest_is_forgotten() {
    let node = Node::start(1, &["--set", "raudal.max.producers.per.partition=10"]);
    let mut partition = node.new_partition(&[]);
    let batches: Vec<_> =
        (0..30).map(|_| sequenced_batch(partition.connection.new_producer(), 0, 0)).collect();
    for batch in &batches {
        partition.append(batch);
    }
    assert_eq!(partition.append(&batches[29]), 58);
    assert_eq!(partition.append(&batches[0]), 60);
}
