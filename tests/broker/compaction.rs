//! Compaction: what survives it, when it may run, and what producers and consumers see of it.

use std::collections::BTreeMap;

use raudal::protocol::batch::{Compression, Header};
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn each_keys_latest_record_survives_whole_in_every_codec() {
    let mut node = Node::start(1, FREQUENT_CLEANUP);
    for codec in Compression::ALL {
        let mut partition = node.compacted_partition(&[("cleanup.policy", "delete")]);
        let batches = [
            (3, "a=1 b=1 c=1 d=1"),
            (3, "a=2 a=3"),
            (2, "c=2 e=1 a=4 e=2"),
            (0, "f=1"),
        ];
        for (age_hours, words) in batches {
            partition.append(&keyed_batch(codec, now_ms() - age_hours * HOUR_MS, words));
        }
        let survivors = [1, 3, 6, 8, 9, 10];
        let mut expected = partition.records();
        expected.retain(|record| survivors.contains(&record.offset));

        partition.set("cleanup.policy", "compact");
        partition.wait_for_offsets(&survivors);
        assert_eq!(partition.records(), expected, "{codec}");
        for header in headers(&partition.read_all())
            .iter()
            .filter(|header| header.record_count > 0)
        {
            assert_eq!(header.compression(), Ok(codec));
        }
        assert_eq!(
            node.restart_with_frequent_cleanup(Stop::Kill, &partition)
                .records(),
            expected,
            "{codec}"
        );
    }
    node.stop(Stop::Terminate);
    let output = Process::spawn(raudal().args(["log", "verify"]).arg(node.dir())).assert_succeeds();
    assert!(output.ends_with("30 records: no damage.\n"), "{output}");
}

#[test]
fn a_reader_at_a_removed_offset_or_time_gets_the_next_record() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[]);
    for (age_hours, words) in [(4, "a=1"), (3, "a=2 a=3"), (2, "a=4 a=5"), (0, "b=1")] {
        partition.put(age_hours * HOUR_MS, words);
    }
    partition.wait_for_offsets(&[4, 5]);
    assert_eq!((partition.start_offset(), partition.end_offset()), (0, 6));
    assert_eq!(partition.list(0).offset.0, 4);
    for offset in 0..5 {
        assert_eq!(
            node.run(&format!("consume {} --from {offset}", partition.topic.name), ""),
            "5\n1\n"
        );
    }
}

#[test]
fn the_active_segment_is_not_compacted() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[]);
    partition.put(HOUR_MS, "a=1 a=2");
    partition.put(0, "a=3 a=4");
    node.wait_for_cleanup();
    partition.wait_for_offsets(&[1, 2, 3]);
}

#[test]
fn small_segments_are_merged() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("cleanup.policy", "delete")]);
    for age_hours in (0..8).rev() {
        partition.put(age_hours * HOUR_MS, &format!("same=1 {age_hours}=1"));
    }
    node.wait_for_segments();
    assert_eq!(node.files(&partition.topic, 0, ".log").len(), 8);
    partition.set("cleanup.policy", "compact");
    wait_for("two segments to remain", || {
        (node.files(&partition.topic, 0, ".log").len() == 2).then_some(())
    });
    assert_eq!(partition.offsets(), [1, 3, 5, 7, 9, 11, 12, 13, 14, 15]);
}

#[test]
fn a_tombstone_removes_its_key_and_stays_for_the_delete_retention_time() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("delete.retention.ms", "3600000")]);
    // `delete.retention.ms` counts from the first compaction of a tombstone, however old the tombstone is by then.
    partition.put(5 * HOUR_MS, "a=1 b=1 a");
    partition.put(4 * HOUR_MS, "c=1 c=2");
    partition.put(3 * HOUR_MS, "c=3");
    node.wait_for_cleanup();
    partition.put(0, "d=1");
    partition.wait_for_offsets(&[1, 2, 5, 6]);
    node.wait_for_cleanup();
    let tombstone = partition.records().remove(1);
    assert_eq!(
        (tombstone.offset, tombstone.key.as_deref(), tombstone.value),
        (2, Some("a"), None)
    );
}

#[test]
fn a_tombstone_goes_after_the_delete_retention_time() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("delete.retention.ms", "100")]);
    partition.put(HOUR_MS, "a=1 b=1 a");
    partition.put(0, "c=1");
    partition.wait_for_offsets(&[1, 3]);
}

#[test]
fn records_younger_than_the_minimum_lag_are_left_alone() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("min.compaction.lag.ms", "3600000")]);
    partition.put(2 * HOUR_MS, "a=1 a=2");
    partition.put(30 * MINUTE_MS, "b=1 b=2");
    partition.put(0, "c=1");
    node.wait_for_cleanup();
    partition.wait_for_offsets(&[1, 2, 3, 4]);
    partition.set("min.compaction.lag.ms", "60000");
    partition.wait_for_offsets(&[1, 3, 4]);
}

#[test]
fn a_log_below_the_dirty_ratio_waits_until_the_maximum_lag() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("min.cleanable.dirty.ratio", "0.5")]);
    partition.put(3 * HOUR_MS, &format!("a=1 a={}", "x".repeat(10_000)));
    partition.put(2 * HOUR_MS, "b=1");
    partition.wait_for_offsets(&[1, 2]);
    partition.put(HOUR_MS, "b=2 b=3");
    partition.put(0, "c=1");
    node.wait_for_cleanup();
    assert_eq!(partition.offsets(), [1, 2, 3, 4, 5]);
    partition.set("max.compaction.lag.ms", "1800000");
    partition.wait_for_offsets(&[1, 4, 5]);
}

#[test]
fn a_record_without_a_key_is_refused() {
    let node = Node::start(1, &[]);
    for policy in ["compact", "compact,delete"] {
        let mut partition = node.new_partition(&[("cleanup.policy", policy)]);
        for codec in Compression::ALL {
            assert_eq!(
                partition.produce(&timed_batch(codec, &[now_ms()])),
                Err(ErrorCode::INVALID_RECORD)
            );
        }
        assert_eq!(partition.put(0, "=an-empty-key-is-a-key"), 0);
    }
}

#[test]
fn a_retry_is_still_recognised_after_its_batch_was_compacted_away() {
    let mut node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[]);
    let producer_id = partition.connection.new_producer();
    let sequenced = |base_sequence| {
        altered(
            &keyed_batch(Compression::None, now_ms() - HOUR_MS, "a=1 a=2"),
            |header, _| {
                *header = Header {
                    producer_id,
                    producer_epoch: 0,
                    base_sequence,
                    ..*header
                };
            },
        )
    };
    assert_eq!(
        [0, 2].map(|sequence| partition.append(&sequenced(sequence))),
        [0, 2]
    );
    partition.put(HOUR_MS, "a=3");
    partition.put(0, "b=1");
    partition.wait_for_offsets(&[4, 5]);
    for how in [Stop::Kill, Stop::Terminate] {
        assert_eq!(partition.produce(&sequenced(2)), Ok(2));
        partition = node.restart_with_frequent_cleanup(how, &partition);
    }
    // Without a checkpoint, the producer's state can come only from the compacted log.
    node.stop(Stop::Terminate);
    std::fs::remove_file(&node.files(&partition.topic, 0, "recovery.checkpoint")[0]).unwrap();
    node.start_again(1, FREQUENT_CLEANUP);
    partition = node.partition(&partition.topic, 0);
    assert_eq!(partition.produce(&sequenced(2)), Ok(2));
    assert_eq!(
        partition.produce(&sequenced(6)),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(partition.produce(&sequenced(4)), Ok(6));
}

#[test]
fn no_keys_latest_record_is_lost_to_a_kill_during_compaction() {
    let mut node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("segment.ms", "5"), ("index.interval.bytes", "100")]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut latest = BTreeMap::new();
    for _ in 0..8 {
        for _ in 0..random.usize(50..150) {
            let keys = [(); 3].map(|()| random.u8(..40));
            let codec = random.choice(Compression::ALL).unwrap();
            let words = keys.map(|key| format!("{key}=v")).join(" ");
            let base = partition.append(&keyed_batch(codec, now_ms(), &words));
            latest.extend(keys.map(|key| key.to_string()).into_iter().zip(base..));
        }
        partition = node.restart_with_frequent_cleanup(Stop::Kill, &partition);
        let found = partition
            .records()
            .into_iter()
            .map(|record| (record.key.unwrap(), record.offset));
        assert_eq!(found.collect::<BTreeMap<_, _>>(), latest);
    }
    node.stop(Stop::Terminate);
    Process::spawn(raudal().args(["log", "verify"]).arg(node.dir())).assert_succeeds();
}
