//! `/metrics` on one node: its values, its limits, and its behaviour when a shard is stuck.

use std::collections::BTreeSet;
use std::fs;

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn traffic_is_counted_once_by_shard_and_by_topic() {
    let node = Node::with_http(2, &[]);
    let topic = node.topic(2, &[]);
    let [mut first, mut second] = [0, 1].map(|index| node.partition(&topic, index));
    let retried = sequenced_batch(first.connection.new_producer(), 0, 0);
    let bulky = bulky_batch(100_000);
    assert_eq!(
        [
            first.append(&retried),
            first.append(&retried),
            second.append(&bulky)
        ],
        [0, 0, 0]
    );
    assert!(first.produce(&retried[..70]).is_err());
    node.wait_for_segments();
    let read_bytes = first.fetch(0).unwrap().len() + 2 * second.fetch(0).unwrap().len();
    second.fetch(0).unwrap();
    // The topic's counters survive a change to the topic.
    let grown = TopicToGrow {
        name: topic.name.clone(),
        count: 3,
        ..Default::default()
    };
    assert_eq!(node.connect().grow(grown, false), OK);

    let metrics = node.wait_for_metrics("a sync", |it| {
        it.sum("raudal_fsync_duration_seconds_count") >= 2.0
    });
    let stored_bytes = retried.len() + bulky.len();
    for (name, expected) in [
        ("produced_records_total", 3),
        ("produced_bytes_total", stored_bytes),
        ("fetched_records_total", 4),
        ("fetched_bytes_total", read_bytes),
    ] {
        assert_eq!(metrics.sum(&format!("raudal_{name}")), expected as f64, "{name}");
        assert_eq!(
            metrics.sum(&format!("raudal_topic_{name}")),
            expected as f64,
            "{name}"
        );
    }
    for (name, expected) in [
        ("raudal_zero_copy_bytes_total", 2 * bulky.len()),
        ("raudal_log_size_bytes", stored_bytes),
        ("raudal_topic_size_bytes", stored_bytes),
        ("raudal_replicas", 3),
        ("raudal_leader_replicas", 3),
        ("raudal_shard_responsive", 2),
        ("raudal_quorum_is_leader", 1),
        (r#"raudal_request_duration_seconds_count{api="Produce"}"#, 4),
        (
            r#"raudal_request_duration_seconds_bucket{le="+Inf",api="Fetch"}"#,
            3,
        ),
        (
            r#"raudal_request_duration_seconds_count{api="CreatePartitions"}"#,
            1,
        ),
    ] {
        assert_eq!(metrics.sum(name), expected as f64, "{name}");
    }
    for name in [
        "raudal_shard_cpu_seconds_total",
        "raudal_shard_busy_seconds_total",
        "raudal_disk_free_bytes",
    ] {
        assert!(metrics.sum(name) > 0.0, "{name}");
    }
    assert_eq!(first.trim(1), Ok(1));
    let metrics = node.metrics();
    let of_first = |name| {
        metrics.sum(&format!(
            r#"raudal_partition_{name}{{topic="{}",partition="0"}}"#,
            topic.name
        ))
    };
    let figures = [
        "start_offset",
        "high_watermark",
        "end_offset",
        "size_bytes",
        "leader",
    ]
    .map(of_first);
    assert_eq!(figures, [1.0, 2.0, 2.0, retried.len() as f64, 1.0]);
}

#[test]
fn connections_and_their_unanswered_requests_are_counted_until_they_go() {
    let node = Node::with_http(1, &[]);
    let mut partition = node.new_partition(&[]);
    let long_poll = FetchRequest {
        min_bytes: 1,
        max_wait_ms: FOREVER_MS,
        ..partition.fetch_request(0)
    };
    partition
        .connection
        .send(newest::<FetchRequest>(), &long_poll, &[]);
    let mut refused = node.connect();
    refused.send(99, &MetadataRequest::default(), &[]);
    refused.assert_closed("an unknown version");
    let both = |it: &Metrics| {
        (
            it.sum("raudal_connections"),
            it.sum("raudal_shard_unanswered_requests"),
        )
    };
    node.wait_for_metrics("one long poll", |it| both(it) == (1.0, 1.0));
    drop(partition);
    node.wait_for_metrics("no connection", |it| both(it) == (0.0, 0.0));
}

#[test]
fn the_compaction_backlog_is_the_rolled_segments_that_no_pass_has_seen() {
    let mut node = Node::with_http(1, &["log.cleaner.backoff.ms=3600000"]);
    let mut partition = node.compacted_partition(&[]);
    partition.put(HOUR_MS, "a=1 a=2");
    let rolled_bytes = partition.read_all().len();
    partition.put(0, "b=1");
    assert_eq!(
        node.metrics().sum("raudal_compaction_backlog_bytes"),
        rolled_bytes as f64
    );
    node.stop(Stop::Terminate);
    node.start_again(1, &[FREQUENT_CLEANUP, &WITH_HTTP].concat());
    node.wait_for_metrics("a pass", |it| it.sum("raudal_compaction_backlog_bytes") == 0.0);
}

#[test]
fn a_replica_that_cannot_be_opened_is_offline() {
    let mut node = Node::with_http(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["a"]));
    assert_eq!(node.metrics().sum("raudal_offline_replicas"), 0.0);
    node.stop(Stop::Terminate);
    fs::write(&node.files(&partition.topic, 0, ".log")[0], "cut").unwrap();
    node.start_again(1, &WITH_HTTP);
    assert_eq!(node.metrics().sum("raudal_offline_replicas"), 1.0);
}

#[test]
fn what_is_beyond_a_bound_is_counted_and_stays_in_the_totals() {
    let bounds = [
        "raudal.metrics.max.topics=2",
        "raudal.metrics.max.partitions=5",
        "raudal.metrics.max.groups=3",
    ];
    let node = Node::with_http(2, &bounds);
    let topics = ["A", "B", "C"].map(|name| {
        let created = node.connect().create(NewTopic {
            name: name.into(),
            ..new_topic(3, &[])
        });
        let topic = Topic {
            name: created.name,
            id: created.topic_id,
        };
        node.partition(&topic, 0).append(&batch(&["a"]));
        topic
    });
    for (id, topics) in [
        ("a", &topics[..2]),
        ("b", &topics[..]),
        ("c", &topics[..1]),
        ("d", &topics[..1]),
    ] {
        let mut group = node.group_named(id);
        topics.iter().for_each(|topic| group.commit(topic, &[(0, 0)]));
    }

    let metrics = node.metrics();
    let omitted = |kind| metrics.sum(&format!(r#"raudal_metrics_omitted{{kind="{kind}"}}"#));
    // The offsets topic is the fourth, with four partitions.
    assert_eq!(["topics", "partitions", "lags"].map(omitted), [2.0, 8.0, 0.0]);
    let sizes = metrics.named("raudal_topic_size_bytes");
    assert_eq!(
        sizes,
        [
            r#"raudal_topic_size_bytes{topic="A"}"#,
            r#"raudal_topic_size_bytes{topic="B"}"#
        ]
    );
    let leaders = metrics.named("raudal_partition_leader");
    assert_eq!(
        (leaders.len(), leaders[4]),
        (5, r#"raudal_partition_leader{topic="B",partition="1"}"#)
    );
    assert_eq!(
        (
            metrics.sum("raudal_produced_records_total"),
            metrics.sum("raudal_replicas")
        ),
        (3.0, 13.0)
    );
    assert!((2..=3).contains(&metrics.named("raudal_group_lag_records").len()));
    assert_eq!(
        metrics.named("raudal_group_members").len() as f64 + omitted("groups"),
        4.0
    );
}

#[test]
fn a_groups_name_stays_one_printable_label_of_bounded_length() {
    let node = Node::with_http(1, &[]);
    let topic = node.topic(1, &[]);
    let long = "é".repeat(10_000);
    for id in [
        "a\"} 1\nfake{b=\"\\\x1b[2J",
        &format!("{long}1"),
        &format!("{long}2"),
    ] {
        node.group_named(id).commit(&topic, &[(0, 0)]);
    }
    let metrics = node.metrics();
    let series = metrics.named("raudal_group_members");
    assert_eq!(
        series[0],
        r#"raudal_group_members{group="a\"} 1\\u000afake{b=\"\\\\u001b[2J"}"#
    );
    assert!(
        series.len() == 3 && series.iter().all(|it| it.len() < 300),
        "{series:?}"
    );
}

#[test]
fn lag_in_seconds_is_the_age_of_the_first_unread_record_and_no_marker_counts() {
    let node = Node::with_http(1, &["transaction.state.log.num.partitions=1"]);
    let mut partition = node.new_partition(&[]);
    let mut group = node.group();
    partition.put(2 * HOUR_MS, "k=a k=b");
    partition.put(HOUR_MS, "k=c");
    node.transactional_producer(GENERATIONS[1])
        .transact(&mut partition, "k=d", COMMIT);
    assert_eq!(partition.trim(1), Ok(1));
    let mut lag_at = |offset| {
        group.commit(&partition.topic, &[(0, offset)]);
        let metrics = node.metrics();
        (
            metrics.sum("raudal_group_lag_records") as u64,
            metrics.sum("raudal_group_lag_seconds"),
        )
    };
    for (offset, records, hours) in [(0, 5, 2.0), (2, 3, 1.0), (3, 2, 0.0)] {
        let (found, seconds) = lag_at(offset);
        assert!(
            found == records && (0.0..600.0).contains(&(seconds - hours * 3600.0)),
            "{found}, {seconds} s"
        );
    }
    assert_eq!([4, 5, 99].map(lag_at), [(1, 0.0), (0, 0.0), (0, 0.0)]);
}

/// Stops one thread of a child until it is dropped.
struct Frozen(libc::pid_t);

impl Frozen {
    fn new(thread: libc::pid_t) -> Self {
        // SAFETY: these calls are given no pointer but a null one, which `waitpid` allows.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL), thread);
        }
        Self(thread)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: the call is given no pointer to memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn a_stuck_shard_is_reported_and_its_counts_do_not_fall() {
    let node = Node::with_http(2, &[]);
    let topic = node.topic(2, &[]);
    (0..2).for_each(|index| assert_eq!(node.partition(&topic, index).append(&batch(&["a"])), 0));
    let figures = || {
        let metrics = node.metrics();
        [
            r#"shard_responsive{shard="0"}"#,
            r#"shard_responsive{shard="1"}"#,
            "topic_produced_records_total",
        ]
        .map(|name| metrics.sum(&format!("raudal_{name}")))
    };
    assert_eq!(figures(), [1.0, 1.0, 2.0]);
    let frozen: Vec<_> = node
        .process
        .threads("shard-0")
        .into_iter()
        .map(Frozen::new)
        .collect();
    assert_eq!(figures(), [0.0, 1.0, 2.0]);
    assert_eq!(node.get("/health").status, 200);
    drop(frozen);
    assert_eq!(figures(), [1.0, 1.0, 2.0]);
}

#[test]
fn every_declared_metric_is_served() {
    let authority = CertificateAuthority::named("ca");
    let tls = [
        "--listen=127.0.0.1:0",
        "--listener=SSL://127.0.0.1:0",
        "--tls-cert",
        &authority.issue("node"),
    ];
    let node = Node::start(1, &[&quick_group_flags(&[])[..], &WITH_HTTP, &tls].concat());
    let topic = node.topic(1, &[]);
    node.group().commit(&topic, &[(0, 0)]);
    let create_queue = format!("group reset-offsets q --create --share -t {} --to 0", topic.name);
    node.run(&create_queue, "");
    node.wait_for_metrics("the disk's size", |it| it.get("raudal_disk_size_bytes").is_some());
    let text = node.get("/metrics").body;
    let served: BTreeSet<_> = text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .collect();
    assert_eq!(
        served,
        raudal::daemon::http::catalogue()
            .iter()
            .map(|family| family.name)
            // Only a listener that takes tokens has these, and `security_oauth.rs` checks them there.
            .filter(|name| !name.starts_with("raudal_oauthbearer_"))
            .collect()
    );
}
