//! `raudal doctor` on one node: what it finds in the traffic, the records and the disk.

use std::time::Duration;

use raudal::protocol::batch::{BatchBuilder, Compression};

use crate::support::*;

/// Returns a timestamp in the future, so that records stay recent however slow the machine is.
fn soon_ms() -> i64 {
    now_ms() + 10 * MINUTE_MS
}

/// Appends batches of half a mebibyte, each of 16 records.
fn fill(node: &Node, (topic, index): (&Topic, i32), mebibytes: usize, key: impl Fn(usize) -> String) {
    let mut partition = node.partition(topic, index);
    for first in (0..32 * mebibytes).step_by(16) {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        (first..first + 16)
            .for_each(|n| builder.push(soon_ms(), Some(key(n).as_bytes()), Some(&[7; 32 << 10]), &[]));
        builder.finish(Compression::None, None, &mut batch).unwrap();
        partition.append(&batch);
    }
}

fn numbered(n: usize) -> String {
    n.to_string()
}

fn keys(range: std::ops::Range<usize>) -> String {
    Vec::from_iter(range.map(|n| format!("key-{n}=value"))).join(" ")
}

#[test]
fn a_partition_is_hot_only_beside_cool_ones_and_with_real_traffic() {
    let node = Node::start(1, &[]);
    let topic = node.topic(3, &[]);
    fill(&node, (&topic, 1), 4, numbered);
    node.doctor().finds(&[]);

    fill(&node, (&topic, 1), 6, numbered);
    fill(&node, (&topic, 2), 1, numbered);
    let found = node.doctor().finds(&["hot-partition"]);
    assert_eq!(
        found.text("hot-partition", "subject"),
        format!("partition {}-1", topic.name)
    );
    assert_eq!(
        ["records", "percent"].map(|name| found.figure("hot-partition", name)),
        [320, 91]
    );

    fill(&node, (&topic, 0), 5, numbered);
    node.doctor().finds(&[]);
    node.run_remedy(&found, "hot-partition", "raudal topic add-partitions");
    assert_eq!(node.connect().describe(&topic.name).partitions.len(), 6);
}

#[test]
fn the_key_that_heats_a_partition_is_named() {
    let node = Node::start(1, &[]);
    let topic = node.topic(2, &[]);
    fill(&node, (&topic, 0), 9, |n| {
        if n % 2 == 0 {
            "whale\x1b".into()
        } else {
            numbered(n)
        }
    });
    let found = node.doctor().finds(&["hot-key", "hot-partition"]);
    assert!(
        found.text("hot-key", "evidence").contains(r#""whale\x1b""#),
        "{found:?}"
    );
    assert_eq!(found.figure("hot-key", "percent"), 50);
}

#[test]
fn a_core_with_two_busy_partitions_is_relieved_by_the_remedy() {
    let node = Node::start(2, &[]);
    for topic in [node.topic(1, &[]), node.topic(1, &[])] {
        node.run(&format!("cluster move {} 0 --to 1001", topic.name), "");
        fill(&node, (&topic, 0), 33, numbered);
    }
    let found = node.doctor().finds(&["hot-core"]);
    assert_eq!(found.text("hot-core", "subject"), "broker 1001");
    assert_eq!(found.figure("hot-core", "bytes") as usize / MIB, 66);
    node.run_remedy(&found, "hot-core", "raudal cluster move");
    node.doctor().finds(&[]);
}

#[test]
fn a_record_near_the_limit_is_found_but_not_a_full_batch_of_small_ones() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[("max.message.bytes", "100000")]);
    partition.append(&batch(&[&*"x".repeat(980); 100]));
    node.doctor().finds(&[]);

    let large = bulky_batch(90_000);
    partition.append(&large);
    partition.append(&batch(&["small"]));
    let found = node.doctor().finds(&["oversized-records"]);
    assert_eq!(
        found.figure("oversized-records", "record_bytes"),
        large.len() as i64
    );
    node.run_remedy(&found, "oversized-records", "raudal topic alter");
    node.doctor().finds(&[]);
}

#[test]
fn a_topic_limit_above_another_limit_is_found() {
    const ID: &str = "size-limits-differ";
    let node = Node::start(1, &["--set", "socket.request.max.bytes=4000000"]);
    node.topic(1, &[("segment.bytes", "1048576")]);
    for (segment, setting, lowest) in [
        ("2000000", "segment.bytes", 2_000_000),
        ("9000000", "socket.request.max.bytes", 4_000_000),
    ] {
        node.topic(1, &[("max.message.bytes", "8000000"), ("segment.bytes", segment)]);
        let found = node.doctor().finds(&[ID]);
        assert!(found.text(ID, "evidence").contains(setting), "{found:?}");
        assert_eq!(found.figure(ID, "lowest_bytes"), lowest);
        node.run_remedy(&found, ID, "raudal topic alter");
    }
    node.doctor().finds(&[]);
}

#[test]
fn tiny_batches_are_found_only_where_waiting_would_fill_them() {
    let node = Node::start(1, &[]);
    let send = |gap_ms: i64| {
        let mut partition = node.new_partition(&[]);
        let start_ms = soon_ms();
        (0..600).for_each(|n| {
            partition.send_produce(3, 0, &timed_batch(Compression::None, &[start_ms + n * gap_ms]))
        });
        partition.wait_for_end(600);
    };
    send(5);
    node.doctor().finds(&[]);
    send(1);
    let found = node.doctor().finds(&["tiny-batches"]);
    assert_eq!(
        ["batches", "batches_per_second"].map(|name| found.figure("tiny-batches", name)),
        [600, 1001]
    );
}

#[test]
fn a_compacted_topic_whose_keys_never_repeat_is_found() {
    let node = Node::start(1, &[]);
    let write = |age_ms, words: &str| {
        let mut partition = node.new_partition(&[("cleanup.policy", "compact")]);
        partition.append(&keyed_batch(Compression::Lz4, now_ms() - age_ms, words));
    };
    write(0, &format!("{} key-7=again", keys(0..2000)));
    write(0, &format!("{} deleted", keys(0..2000)));
    write(48 * HOUR_MS, &keys(0..2000));
    write(0, &keys(0..100));
    node.doctor().finds(&[]);

    write(0, &keys(0..2000));
    let found = node.doctor().finds(&["keys-never-repeat"]);
    assert_eq!(found.figure("keys-never-repeat", "keys"), 2000);
    node.run_remedy(&found, "keys-never-repeat", "raudal topic alter");
    node.doctor().finds(&[]);
}

#[test]
fn keys_that_compaction_made_unique_are_not_taken_for_keys_that_never_repeat() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[]);
    partition.put(HOUR_MS, &format!("{} {}", keys(0..10), keys(0..2000)));
    partition.put(0, "last=value");
    partition.wait_for_offsets(&Vec::from_iter(10..2011));
    node.doctor().finds(&[]);
}

#[test]
fn a_disk_is_found_while_it_fills_and_when_it_is_full() {
    let node = Node::start_command(|dir| {
        with_mounts(
            &format!("mount -t tmpfs -o size=48m tmpfs '{}'", dir.display()),
            &serve(dir, 1, &[]),
        )
    });
    let mut partition = node.new_partition(&[]);
    let piece = bulky_batch(8 << 10);
    let mut write = || {
        partition.append(&piece);
        // This pause keeps the disk from filling up too soon.
        std::thread::sleep(Duration::from_millis(10));
    };
    // On a busy machine, two samples may see no write between them.
    let filling = || {
        wait_for("a finding", || {
            Some(node.doctor()).filter(|found| !found.ids().is_empty())
        })
    };
    let found = during(&mut write, filling).finds(&["disk-filling"]);
    let [left_s, free, rate] =
        ["seconds_left", "free_bytes", "bytes_per_second"].map(|name| found.figure("disk-filling", name));
    let expected_s = (free - 48 * MIB as i64 / 10) / rate;
    assert!((left_s - expected_s).abs() <= 1 + expected_s / 100, "{found:?}");
    node.run_remedy(&found, "disk-filling", "raudal topic alter");
    during(&mut write, || node.doctor()).finds(&[]);

    let mut other = node.new_partition(&[]);
    let piece = bulky_batch(MIB / 2);
    while other.produce(&piece).is_ok() {}
    wait_for("a full disk", || {
        let _ = other.produce(&piece);
        (node.doctor().ids() == ["disk-full"]).then_some(())
    });
}

#[test]
fn what_lies_beyond_the_bounds_is_listed() {
    let node = Node::start(1, &[]);
    for _ in 0..130 {
        node.new_partition(&[("max.message.bytes", "1000")])
            .append(&bulky_batch(900));
    }
    let found = node.doctor();
    assert_eq!(found.ids(), ["oversized-records"; 25]);
    assert_eq!(
        found.unchecked(),
        ["limit: batches of topics", "limit: further findings"]
    );
    assert_eq!([0, 1].map(|gap| &found.0["unchecked"][gap]["count"]), [2, 103]);
}
