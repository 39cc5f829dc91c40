//! Transactions after a restart, including one after which files or their ends are missing.

use std::fs;
use std::path::PathBuf;

use raudal::protocol::ids::Uuid;

use crate::support::Generation::*;
use crate::support::*;

const QUICK_HANGING_TRANSACTION_CHECKS: &[&str] = &[
    "--set",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms=50",
];

/// Starts a node that never syncs, so that the end of any log may be lost. Its journal is off, because that would
/// restore what the tests truncate.
fn node_that_never_syncs() -> Node {
    Node::start(
        1,
        &[
            "--fsync",
            "never",
            "--journal-max-batch-bytes",
            "0",
            "--set",
            ONE_COORDINATOR,
        ],
    )
}

/// Returns the path of a log's file and its current length.
fn synced_part(node: &Node, name: &str) -> (PathBuf, u64) {
    let path = node
        .files(
            &Topic {
                name: name.into(),
                id: Uuid::NONE,
            },
            0,
            ".log",
        )
        .remove(0);
    let len = fs::metadata(&path).unwrap().len();
    (path, len)
}

fn cut_power(node: &mut Node, (path, len): (PathBuf, u64)) {
    node.stop(Stop::Kill);
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .set_len(len)
        .unwrap();
    node.start_again(1, QUICK_HANGING_TRANSACTION_CHECKS);
}

#[test]
fn a_node_killed_straight_after_a_commit_finishes_it() {
    let mut node = Node::for_transactions(2, &[]);
    let topic = node.topic(2, &[]);
    let mut producer = node.transactional_producer(Newer);
    for round in 1..=3 {
        (0..2).for_each(|index| _ = producer.write(&mut node.partition(&topic, index), "k=a"));
        producer.decide(COMMIT);
        node.restart(Stop::Kill);
        producer.reconnect(&node);
        producer.wait_for_state("CompleteCommit");
        (0..2).for_each(|index| assert_eq!(node.partition(&topic, index).committed(), vec!["a"; round]));
    }
}

#[test]
fn an_open_transaction_goes_on_after_a_restart() {
    let mut node = Node::for_transactions(1, &[]);
    for (generation, how) in [(Older, Stop::Kill), (Newer, Stop::Terminate)] {
        let mut partition = node.new_partition(&[]);
        let mut producer = node.transactional_producer(generation);
        producer.transact(&mut partition, "k=no", ABORT);
        let batch = producer.write(&mut partition, "k=a");
        node.restart(how);
        producer.reconnect(&node);
        let mut partition = node.partition(&partition.topic, 0);
        assert_eq!(
            (partition.stable_offset(), producer.send(&mut partition, &batch)),
            (2, Ok(2))
        );
        producer.transact(&mut partition, "k=b", COMMIT);
        assert_eq!(partition.committed(), ["a", "b"]);
    }
}

#[test]
fn a_lost_index_of_aborted_transactions_is_rebuilt() {
    let mut node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[("segment.ms", "60000")]);
    let mut producer = node.transactional_producer(Newer);
    // The first transaction begins in one segment and is aborted in the next. The second is in the last.
    producer.write(&mut partition, "k=no");
    partition.put(-2 * MINUTE_MS, "k=a");
    producer.end(ABORT);
    partition.put(-4 * MINUTE_MS, "k=b");
    producer.transact(&mut partition, "k=no", ABORT);
    for how in [Stop::Kill, Stop::Terminate] {
        // The entries are in memory until a clean stop writes them out.
        node.restart(Stop::Terminate);
        node.stop(how);
        let indexes = node.files(&partition.topic, 0, ".txnindex");
        assert!(indexes.len() >= 2, "{indexes:?}");
        indexes.iter().for_each(|path| fs::remove_file(path).unwrap());
        node.start_again(1, &[]);
        assert_eq!(
            node.partition(&partition.topic, 0).committed(),
            ["a", "b"],
            "{how:?}"
        );
    }
}

#[test]
fn a_transaction_that_its_coordinator_has_lost_is_aborted_and_a_live_one_is_not() {
    let mut node = node_that_never_syncs();
    let mut partition = node.new_partition(&[]);
    let mut live = node.transactional_producer(Newer);
    let mut lost = node.transactional_producer(Newer);
    live.write(&mut partition, "k=a");
    let synced = synced_part(&node, STATE_TOPIC);
    lost.write(&mut partition, "k=no");
    cut_power(&mut node, synced);
    let mut partition = node.partition(&partition.topic, 0);
    partition.wait_for_end(3);
    live.reconnect(&node);
    live.end(COMMIT);
    assert_eq!(
        (partition.stable_offset(), partition.committed()),
        (4, vec!["a".to_owned()])
    );
}

#[test]
fn a_lost_commit_marker_is_written_again() {
    let mut node = node_that_never_syncs();
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    producer.write(&mut partition, "k=a");
    let synced = synced_part(&node, &partition.topic.name);
    producer.end(COMMIT);
    cut_power(&mut node, synced);
    let mut partition = node.partition(&partition.topic, 0);
    partition.wait_for_end(2);
    assert_eq!(partition.committed(), ["a"]);
}
