//! Tests `raudal bench` against a node: its counts, its report and how it treats topics.

pub mod support;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use raudal::protocol::wire::ErrorCode;
use rustix::process::Signal;
use serde_json::Value;
use support::{Node, fresh_name, temp_dir, wait_for};

/// Runs a benchmark that ends at its record count or at the topic's end, so that its counts do not depend on timing.
fn bench(node: &Node, words: &str) -> Value {
    node.run_json(&format!("bench {words} --warmup 0 --duration 1m"))
        .remove(0)
}

fn exists(node: &Node, topic: &str) -> bool {
    node.connect().describe(topic).error_code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
}

fn wait_until_deleted(node: &Node, topic: &str) {
    wait_for("the topic to be deleted", || (!exists(node, topic)).then_some(()));
}

#[test]
fn produce_reaches_every_shard_and_deletes_its_topic() {
    let node = Node::start(2, &[]);
    let flags = "--partitions 8 --partitions-per-request 2 --connections 6 --batch-size 0 --records 600";
    let report = bench(&node, &format!("produce {flags}"));
    assert_eq!(report["produced"]["records"], 600);
    assert_eq!(report["produced"]["requests"], 300);
    assert_eq!(report["latency_us"]["ack"]["count"], 300);
    wait_until_deleted(&node, report["topic"].as_str().unwrap());
}

#[test]
fn requests_larger_than_the_socket_buffer_arrive_whole_under_any_acks() {
    let node = Node::start(1, &[]);
    for acks in ["all", "1", "0"] {
        let flags =
            "--record-size 900KB --partitions 8 --partitions-per-request 8 --connections 2 --records 32";
        assert_eq!(
            bench(&node, &format!("produce {flags} --acks {acks}"))["produced"]["records"],
            32
        );
    }
}

#[test]
fn consume_reads_back_what_it_filled_in_every_codec() {
    let node = Node::start(2, &[]);
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let flags = format!("--once --fill 160KB --partitions 3 --fetch-size 16KiB --compression {codec}");
        assert_eq!(
            bench(&node, &format!("consume {flags}"))["consumed"]["records"],
            160,
            "{codec}"
        );
    }
}

#[test]
fn end_to_end_times_every_batch_and_logs_its_histograms() {
    let node = Node::start(2, &[]);
    let dir = temp_dir();
    let path = dir.path().join("latency.hlog");
    let flags = "--rate 5000 --records 200 --batch-size 0 --key-size 8 --partitions 4 --connections 6";
    let report = bench(&node, &format!("e2e {flags} --hdr-log {}", path.display()));
    assert_eq!(report["consumed"]["records"], 200);
    assert_eq!(report["latency_us"]["e2e"]["count"], 200);
    let log = std::fs::read(path).unwrap();
    let tags = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => interval.tag().map(|tag| tag.as_str()),
        _ => None,
    });
    assert_eq!(tags.collect::<Vec<_>>(), ["ack", "e2e", "send_lag"]);
}

#[test]
fn a_topic_that_was_there_is_used_and_kept() {
    let node = Node::start(1, &[]);
    let topic = node.topic(2, &[]).name;
    bench(&node, &format!("produce --topic {topic} --records 32"));
    bench(&node, &format!("produce --topic {topic} --records 16"));
    assert_eq!(
        bench(&node, &format!("consume --topic {topic} --once"))["consumed"]["records"],
        48
    );
    assert!(exists(&node, &topic));
}

#[test]
fn a_refused_request_fails_the_run_and_the_topic_still_goes() {
    let node = Node::start(1, &[]);
    let topic = fresh_name();
    let words = format!("bench produce --topic {topic} --topic-config max.message.bytes=1000");
    node.spawn(&words, "").assert_fails_with(&["MESSAGE_TOO_LARGE"]);
    wait_until_deleted(&node, &topic);
}

#[test]
fn an_interrupt_fails_the_run_and_the_topic_still_goes() {
    let node = Node::start(1, &[]);
    let topic = fresh_name();
    let mut run = node.spawn(&format!("bench e2e --topic {topic} --rate 100 --duration 1m"), "");
    wait_for("the topic to appear", || exists(&node, &topic).then_some(()));
    run.signal(Signal::INT);
    run.assert_fails_with(&["interrupted"]);
    wait_until_deleted(&node, &topic);
}
