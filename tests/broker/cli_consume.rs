//! `raudal consume`.

use std::fs;

use raudal::protocol::batch::{BatchBuilder, Compression};
use raudal::protocol::wire::TopicToGrow;
use serde_json::json;

use crate::support::*;

/// 2026-01-31T09:00:00Z.
const TIME_MS: i64 = 1_769_850_000_000;

fn wait_for_output(consumer: &Process, expected: &str) {
    wait_for(expected, || {
        (consumer.stdout() == expected.as_bytes()).then_some(())
    });
}

#[test]
fn reading_starts_at_a_place_or_a_time_and_stops_at_the_end_or_a_count() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let records = (0..)
        .zip(["a", "b", "c", "d"])
        .map(|(second, value)| (TIME_MS + 1000 * second, value.as_bytes()));
    partition.append(&build_batch(Compression::Zstd, records));
    for (flags, expected) in [
        ("--from beginning", "abcd"),
        ("--from end", ""),
        ("--from 1", "bcd"),
        ("--from 4", ""),
        ("--from -1", "d"),
        ("--from -9", "abcd"),
        ("--from 1 -n 2", "bc"),
        ("--follow -n 4", "abcd"),
        ("--follow -n 0", ""),
        ("--since 2026-01-31T09:00:02Z", "cd"),
        ("--since 2026-01-31T10:00:00.001+01:00", "bcd"),
        ("--since 1769850003000", "d"),
        ("--since 1769850003001", ""),
        ("--since @1769850002", "cd"),
        ("--until 2026-01-31T09:00:02Z", "ab"),
        ("--since @1769850001 --until @1769850003", "bc"),
        ("--from -1 --until @1769850003", "c"),
        ("--until @1769850009 --timeout 2m", "abcd"),
        ("--since 1969-12-31T23:59:59.999Z", "abcd"),
    ] {
        let output = node.run(&format!("consume {} {flags}", partition.topic.name), "");
        assert_eq!(output.replace('\n', ""), expected, "{flags}");
    }
}

#[test]
fn all_partitions_or_the_chosen_ones_are_read_across_shards() {
    let node = Node::start(2, &[]);
    let topic = node.topic(4, &[]);
    for index in 0..3 {
        node.partition(&topic, index)
            .append(&batch(&[&index.to_string()]));
    }
    assert_eq!(node.run(&format!("consume {}", topic.name), ""), "0\n1\n2\n");
    assert_eq!(
        node.run(&format!("consume {} -p 1,2,3,1", topic.name), ""),
        "1\n2\n"
    );
}

#[test]
fn what_cannot_be_read_is_named() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]).name;
    node.spawn("consume absent", "")
        .assert_fails_with(&["absent", "UNKNOWN_TOPIC"]);
    for (flags, words) in [
        ("-p 1", "no partition 1"),
        ("--from 1", "ends at 0"),
        ("--since 1769850000", "looks like seconds"),
        ("--until 1769850000000000", "13 digits"),
        ("--since 1h --until 2h", "is after --until"),
        ("--format {ofset}", "{offset}"),
        ("--format json", "--json"),
        ("--key k --group g", "cannot be used with"),
    ] {
        node.spawn(&format!("consume {topic} {flags}"), "")
            .assert_fails_with(&[words]);
    }
}

#[test]
fn json_keeps_nulls_headers_and_bytes_that_are_not_text() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut builder = BatchBuilder::default();
    let mut sent = Vec::new();
    builder.push(
        TIME_MS,
        Some(b"\xff\0"),
        Some("a\n\"ñ\"".as_bytes()),
        &[("h", Some(b"\x80")), ("h", None)],
    );
    builder.push(TIME_MS + 1, Some(b""), None, &[]);
    builder.finish(Compression::None, None, &mut sent).unwrap();
    partition.append(&sent);
    let topic = &partition.topic.name;
    let expected = [
        json!({
            "topic": topic, "partition": 0, "offset": 0, "timestamp": TIME_MS,
            "key": { "base64": "/wA=" }, "value": "a\n\"ñ\"",
            "headers": [{ "key": "h", "value": { "base64": "gA==" } }, { "key": "h", "value": null }],
        }),
        json!({
            "topic": topic, "partition": 0, "offset": 1, "timestamp": TIME_MS + 1,
            "key": "", "value": null, "headers": [],
        }),
    ];
    assert_eq!(node.run_json(&format!("consume {topic}")), expected);
}

#[test]
fn a_follower_goes_on_through_a_restart_and_into_new_partitions() {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    node.partition(&topic, 0).append(&batch(&["before"]));
    let consumer = node.spawn(&format!("consume {} --follow", topic.name), "");
    wait_for_output(&consumer, "before\n");
    node.stop(Stop::Kill);
    node.start_again_on_its_port();
    node.partition(&topic, 0).append(&batch(&["after"]));
    wait_for_output(&consumer, "before\nafter\n");
    node.connect().grow(
        TopicToGrow {
            name: topic.name.clone(),
            count: 2,
            assignments: None,
        },
        false,
    );
    node.partition(&topic, 1).append(&batch(&["beside"]));
    wait_for_output(&consumer, "before\nafter\nbeside\n");
}

#[test]
fn a_follower_does_not_carry_its_offsets_into_a_new_topic_of_the_same_name() {
    let node = Node::start(1, &[]);
    node.run("produce t", "old\n");
    let mut consumer = node.spawn("consume t --follow", "");
    wait_for_output(&consumer, "old\n");
    node.run("topic delete t", "");
    node.run("produce t", "new\nnewer\n");
    consumer.assert_fails_with(&["deleted"]);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_whether_busy_or_idle() {
    let node = Node::start(1, &[]);
    for size in [10, 500_000] {
        let mut partition = node.new_partition(&[]);
        partition.append(&bulky_batch(size));
        let (mut reader, writer) = std::io::pipe().unwrap();
        let words = format!("consume {} --follow", partition.topic.name);
        let mut consumer = Process::spawn_into(&mut node.command(&words), Some(writer.into()));
        std::io::Read::read_exact(&mut reader, &mut [0]).unwrap();
        drop(reader);
        consumer.assert_succeeds();
    }
}

#[test]
fn a_damaged_batch_ends_the_run_after_the_records_before_it() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["sound"]));
    partition.append(&batch(&["damaged"]));
    node.wait_for_segments();
    let log = fs::File::options()
        .write(true)
        .open(&node.files(&partition.topic, 0, ".log")[0])
        .unwrap();
    std::os::unix::fs::FileExt::write_all_at(&log, b"?", log.metadata().unwrap().len() - 2).unwrap();
    let mut consumer = node.spawn(&format!("consume {}", partition.topic.name), "");
    consumer.assert_fails_with(&["offset 1", "CRC"]);
    assert_eq!(consumer.stdout(), b"sound\n");
}

#[test]
fn aborted_and_open_transactions_are_printed_only_on_request() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Generation::Newer);
    producer.transact(&mut partition, "k=first", COMMIT);
    producer.transact(&mut partition, "k=aborted", ABORT);
    producer.transact(&mut partition, "k=second", COMMIT);
    producer.write(&mut partition, "k=open");
    let command = format!("consume {}", partition.topic.name);
    let mut consumer = node.spawn(&command, "");
    assert!(consumer.wait().success() && consumer.stderr().contains("has an open transaction at offset 6"));
    assert_eq!(consumer.stdout(), b"first\nsecond\n");
    let flags = "--isolation-level read_committed -n 2";
    assert_eq!(node.run(&format!("{command} {flags}"), ""), "first\nsecond\n");
    for flags in ["--isolation-level read_uncommitted", "--uncommitted"] {
        assert_eq!(
            node.run(&format!("{command} {flags}"), ""),
            "first\naborted\nsecond\nopen\n"
        );
    }
}
