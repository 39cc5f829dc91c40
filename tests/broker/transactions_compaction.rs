//! Compaction of partitions that hold transactions.

use crate::support::Generation::*;
use crate::support::*;

fn eager_node() -> Node {
    Node::start(1, &[FREQUENT_CLEANUP, &["--set", ONE_COORDINATOR]].concat())
}

/// Rolls a new segment, so that the cleaner may compact the earlier ones.
fn roll(partition: &mut Partition) {
    partition.put(-2 * MINUTE_MS, "last=z");
}

#[test]
fn aborted_records_go_and_replace_nothing() {
    let mut node = eager_node();
    let mut partition = node.compacted_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    producer.transact(&mut partition, "k=old k=a", COMMIT);
    producer.transact(&mut partition, "k=no other=no", ABORT);
    roll(&mut partition);
    partition.wait_for_offsets(&[1, 2, 5, 6]);
    assert_eq!(partition.committed(), ["a", "z"]);
    let mut partition = node.restart_with_frequent_cleanup(Stop::Kill, &partition);
    assert_eq!(
        (partition.stable_offset(), partition.committed_from(0, 1)),
        (7, vec!["a".into(), "z".into()])
    );
}

#[test]
fn a_marker_stays_while_it_has_records_or_is_its_producers_last() {
    let node = eager_node();
    let mut partition = node.compacted_partition(&[("delete.retention.ms", "0")]);
    let mut producer = node.transactional_producer(Older);
    for (words, commits) in [
        ("k=old", COMMIT),
        ("k=no", ABORT),
        ("k=a", COMMIT),
        ("k=no", ABORT),
    ] {
        producer.transact(&mut partition, words, commits);
    }
    roll(&mut partition);
    partition.wait_for_offsets(&[4, 5, 7, 8]);
    node.wait_for_cleanup();
    assert_eq!(partition.offsets(), [4, 5, 7, 8]);
    assert_eq!(partition.committed(), ["a", "z"]);
}

#[test]
fn an_open_transaction_stops_compaction() {
    let node = eager_node();
    let mut partition = node.compacted_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    partition.put(HOUR_MS, "k=old k=a");
    producer.write(&mut partition, "k=no");
    partition.put(0, "j=old j=b");
    roll(&mut partition);
    node.wait_for_cleanup();
    partition.wait_for_offsets(&[1, 2, 3, 4, 5]);
    producer.end(ABORT);
    partition.wait_for_offsets(&[1, 4, 5, 6]);
    assert_eq!(partition.committed(), ["a", "b", "z"]);
}
