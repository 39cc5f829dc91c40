//! Tests `raudal bench` against a node: its counts, its report and how it treats topics.

pub mod support;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use raudal::protocol::wire::ErrorCode;
use rustix::process::Signal;
use serde_json::Value;
use support::{Node, fresh_name, temp_dir, wait_for};

/// The exit status of a run that missed its rate.
const TOO_SLOW: i32 = 3;

/// Runs a benchmark that ends at its record count or at the topic's end, so that its counts do not depend on timing.
/// Whether it holds a `--rate` does depend on timing, so either outcome passes if the exit status agrees with it.
fn bench(node: &Node, words: &str) -> Value {
    let mut run = node.spawn(&format!("bench {words} --warmup 0 --duration 1m --json"), "");
    let status = run.wait().code();
    let report: Value = serde_json::from_slice(&run.stdout()).unwrap_or_else(|_| panic!("{}", run.stderr()));
    assert_eq!(
        status,
        Some(if report["rate"]["held"] == false {
            TOO_SLOW
        } else {
            0
        })
    );
    report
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
fn a_run_may_last_longer_than_the_broker_keeps_an_idle_connection() {
    let node = Node::start(1, &["--set", "connections.max.idle.ms=1000"]);
    let mut run = node.spawn(
        "bench produce --batch-size 0 --in-flight 1 --warmup 0 --duration 3s --json",
        "",
    );
    let report: Value = serde_json::from_str(&run.assert_succeeds()).unwrap();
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
fn queue_accepts_each_record_once_and_deletes_its_group() {
    let node = Node::start(2, &[]);
    for (flags, min_fetches) in [
        ("--fetch-records 1", 320),
        ("--fetch-records 5 --record-limit", 64),
    ] {
        let report = bench(
            &node,
            &format!("queue --fill 320KB --partitions 2 --consumers 5 {flags}"),
        );
        assert_eq!(report["consumed"]["records"], 320);
        assert!(
            report["latency_us"]["fetch"]["count"].as_u64() >= Some(min_fetches),
            "{report}"
        );
    }
    assert_eq!(node.run_json("group list"), [serde_json::json!([])]);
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
fn a_run_starts_again_when_its_partition_moves_to_another_shard() {
    let node = Node::start(2, &[]);
    let topic = node.topic(1, &[]);
    assert_eq!(node.connect().reassign(&topic, Some(&[1])), ErrorCode::NONE);
    let flags = "--rate 200 --records 1000 --batch-size 0 --groups 1 --warmup 0 --duration 1m --json";
    let mut run = node.spawn(&format!("bench e2e --topic {} {flags}", topic.name), "");
    wait_for("the first record", || {
        (!node.partition(&topic, 0).fetch(0).ok()?.is_empty()).then_some(())
    });
    // The pause keeps the run from ending before the move, however slow the host is.
    run.pause();
    assert_eq!(node.connect().reassign(&topic, Some(&[1001])), ErrorCode::NONE);
    wait_for("the move", || {
        (node.connect().describe(&topic.name).partitions[0].leader_id.0 == 1001).then_some(())
    });
    run.signal(Signal::CONT);
    let status = run.wait().code();
    assert!(matches!(status, Some(0 | TOO_SLOW)), "{}", run.stderr());
    assert!(run.stderr().contains("the run starts again"), "{}", run.stderr());
    let report: Value = serde_json::from_slice(&run.stdout()).unwrap();
    assert_eq!(report["consumed"]["records"], 1000);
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

#[test]
fn a_run_far_past_its_limit_ends_with_figures_and_fails() {
    let node = Node::start(1, &[]);
    // The backlog of this run would take hours to send.
    let flags = "--rate 100000000 --batch-size 0 --warmup 200ms --duration 2s --json";
    let mut run = node.spawn(&format!("bench e2e {flags}"), "");
    assert_eq!(run.wait().code(), Some(TOO_SLOW), "{}", run.stderr());
    assert!(
        run.stderr().contains("of 100000000 records a second"),
        "{}",
        run.stderr()
    );
    let report: Value = serde_json::from_slice(&run.stdout()).unwrap();
    assert_eq!(report["rate"]["held"], false);
    assert!(report["produced"]["records"].as_u64() > Some(0));
    assert!(report["latency_us"]["e2e"]["count"].as_u64() > Some(0));
    assert!(report["limited_by"]["resource"].is_string());
}

#[test]
fn a_rate_in_bytes_and_a_linger_decide_the_size_of_the_batches() {
    let node = Node::start(1, &[]);
    // Two producers share about 990 records a second, so each gets 4.9 in 10 ms.
    let report = bench(
        &node,
        "e2e --rate 1MB/s --linger 10ms --connections 2 --records 40",
    );
    assert_eq!(report["produced"]["requests"], 10);
    let records_per_s = report["rate"]["offered_records_per_s"].as_f64().unwrap();
    let record_bytes = report["produced"]["bytes"].as_f64().unwrap() / 40.0;
    assert!((records_per_s * record_bytes - 1e6).abs() < 1.0);
    // The first record of each batch waits for three more.
    assert_eq!(report["latency_us"]["e2e"]["count"], 40);
    assert!(report["latency_us"]["e2e"]["p90"].as_f64() > Some(6000.0));
}

#[test]
fn every_group_reads_every_record_and_is_deleted() {
    let node = Node::with_http(2, &[]);
    let report = bench(
        &node,
        "e2e --groups 3 --partitions 4 --batch-size 0 --records 100",
    );
    assert_eq!(report["consumed"]["records"], 300);
    let report = bench(&node, "consume --groups 2 --once --fill 160KB --partitions 3");
    assert_eq!(report["consumed"]["records"], 320);
    let commits = node
        .metrics()
        .get("raudal_request_duration_seconds_count{api=\"OffsetCommit\"}");
    assert!(commits >= Some(5.0), "{commits:?}");
    assert!(!node.run("group list", "").contains("raudal-bench"));
}

#[test]
fn the_json_says_what_was_measured_and_how_the_node_fared() {
    let node = Node::with_http(2, &[]);
    let words = "bench produce --partitions 2 --compression lz4 --topic-config retention.ms=777777";
    let report = node
        .run_json(&format!("{words} --warmup 0 --duration 1s"))
        .remove(0);
    assert_eq!(report["inputs"]["workload"], "produce");
    assert_eq!(report["inputs"]["compression"], "lz4");
    assert_eq!(report["inputs"]["batch_size"], 16384);
    assert!(
        report["started_at"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .is_ok()
    );
    assert_eq!(
        report["cluster"]["version"],
        concat!("Raudal ", env!("CARGO_PKG_VERSION"))
    );
    assert_eq!(report["cluster"]["broker_settings"]["raudal.fsync"], "always");
    assert_eq!(report["cluster"]["topic_settings"]["retention.ms"], "777777");
    assert_eq!(report["nodes"][0]["shards"].as_array().unwrap().len(), 2);
    assert!(report["nodes"][0]["journal_sync"]["mean_ms"].as_f64() > Some(0.0));
    assert!(!report["timeline"].as_array().unwrap().is_empty());
}

#[test]
fn a_node_without_http_is_named_and_the_run_goes_on() {
    let node = Node::start(1, &[]);
    let report = bench(&node, "produce --records 16");
    assert_eq!(report["metrics_problems"][0], "node 1 serves no HTTP");
}

#[test]
fn saved_repeats_are_compared_however_the_file_was_saved() {
    let node = Node::start(1, &[]);
    let dir = temp_dir();
    let words = "bench produce --records 32 --warmup 0 --duration 1m --repeats 3";
    assert!(node.run(words, "").contains("median (range), 3 runs"));
    let save = |name: &str, bytes: &[u8]| {
        let path = dir.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path.display().to_string()
    };
    let plain = save("plain.json", node.run(&format!("{words} --json"), "").as_bytes());
    let pretty = format!(
        "\u{feff}{:#}",
        Value::from(node.run_json(&format!("{words} --acks 1")))
    );
    let utf_16: Vec<_> = pretty
        .replace('\n', "\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let from_windows = save("windows.json", &utf_16);

    let comparison = node
        .run_json(&format!("bench compare {plain} {from_windows}"))
        .remove(0);
    assert_eq!(comparison["files"][1]["runs"], 3);
    assert!(comparison["figures"][0]["by_file"][1]["ratio"].as_f64() > Some(0.0));
    assert_eq!(
        comparison["differences"],
        serde_json::json!({"acks": [["-1"], ["1"]]})
    );

    let text = save("text.json", b"measured   10.0 s");
    node.spawn(&format!("bench compare {plain} {text}"), "")
        .assert_fails_with(&["text.json", "not the output of `bench --json`"]);
}

#[test]
fn a_search_that_finds_no_rate_fails_and_still_draws_its_curve() {
    let node = Node::start(1, &[]);
    let dir = temp_dir();
    let page = dir.path().join("search.html");
    let flags = "--rate 640 --batch-size 0 --warmup 0 --duration 100ms";
    let words = format!(
        "bench search --latency 1us --produce-only {flags} --json --html {}",
        page.display()
    );
    let mut search = node.spawn(&words, "");
    assert_eq!(search.wait().code(), Some(TOO_SLOW), "{}", search.stderr());
    let report: Value = serde_json::from_slice(&search.stdout()).unwrap();
    assert_eq!(report["highest_rate"], Value::Null);
    let rates = report["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| step["rate"].as_str().unwrap());
    assert_eq!(Vec::from_iter(rates), ["20", "40", "80", "160", "320", "640"]);
    assert!(
        std::fs::read_to_string(page)
            .unwrap()
            .contains("<h3>Latency by rate</h3><svg")
    );
}

#[test]
fn the_html_report_has_its_charts_and_keeps_settings_as_text() {
    let node = Node::start(1, &[]);
    let dir = temp_dir();
    let page = dir.path().join("run.html");
    // The settings of a topic that exists are not applied, but they are still listed among the inputs.
    let topic = node.topic(1, &[]).name;
    let flags = format!(
        "--topic {topic} --topic-config a=<script> --records 64 --html {}",
        page.display()
    );
    bench(&node, &format!("e2e {flags}"));
    let page = std::fs::read_to_string(page).unwrap();
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script>"));
}
