//! Tests the checks at the edges of their thresholds. The snapshots are made up, because a test against a running node
//! cannot control rates and times precisely enough.

use super::*;
use crate::client::PartitionName;
use crate::protocol::ids::{BrokerId, Offset};
use crate::tools::doctor::snapshot::*;

const WEEK_S: f64 = 7.0 * DAY_S;

/// Returns a cluster with one partition of a million 100-byte records, which takes 10 more each second.
fn cluster(settings: &[(&str, &str)]) -> ClusterSnapshot {
    let end = Offset(1_000_000);
    let first_end = end + -50;
    let recent_start = end + -600;
    let log = LogOffsets {
        start: Offset(0),
        first_end,
        end,
        recent_start,
        seconds: 5.0,
        size_bytes: Some(1e8),
    };
    let settings = [("cleanup.policy", "delete")].iter().chain(settings);
    let topic = Topic {
        settings: Settings(
            settings
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
        ),
        partitions: [(
            0,
            Partition {
                log: Some(log),
                ..Default::default()
            },
        )]
        .into(),
        ..Default::default()
    };
    ClusterSnapshot {
        now_ms: 1 << 40,
        topics: [("t".into(), topic)].into(),
        ..Default::default()
    }
}

/// Returns the seconds until retention overtakes a group with members, or `None` if the doctor reports nothing.
fn seconds_left(setting: (&str, &str), lag: i64, age_s: f64, records_per_s: f64) -> Option<i64> {
    let mut snapshot = cluster(&[setting]);
    let unread = Unread::Since(snapshot.now_ms - (age_s * 1000.0) as i64);
    let position = CommittedOffset {
        name: PartitionName::new("t", 0),
        committed: Offset(1_000_000 - lag),
        records_per_s,
        unread,
    };
    snapshot.groups.push(Group {
        queues: Default::default(),
        name: "g".into(),
        has_members: true,
        description: None,
        committed_offsets: vec![position],
    });
    all(&snapshot)
        .first()
        .map(|finding| finding.figures["seconds_left"])
}

#[test]
fn the_time_left_to_a_group_follows_from_how_fast_it_reads() {
    let week = ("retention.ms", "604800000");
    let age_s = 400_000.0;
    assert_eq!(
        seconds_left(week, 400_000, age_s, 0.0),
        Some((WEEK_S - age_s) as i64)
    );
    assert_eq!(
        seconds_left(week, 400_000, age_s, 0.5),
        Some(2 * (WEEK_S - age_s) as i64)
    );
    assert_eq!(seconds_left(week, 400_000, age_s, 1.5), None, "it is catching up");
    assert_eq!(
        seconds_left(week, 400_000, DAY_S, 0.0),
        None,
        "it has most of its time left"
    );
    assert_eq!(seconds_left(("retention.ms", "-1"), 400_000, age_s, 0.0), None);

    let size = ("retention.bytes", "50000000");
    assert_eq!(seconds_left(size, 400_000, age_s, 0.0), Some(10_000));
    assert_eq!(seconds_left(size, 400_000, age_s, 5.0), Some(20_000));
    assert_eq!(seconds_left(size, 400_000, age_s, 11.0), None);
}

#[test]
fn members_between_two_commits_have_not_stopped() {
    let ten_minutes = ("retention.ms", "600000");
    assert_eq!(seconds_left(ten_minutes, 300, 30.0, 0.0), None);
    assert_eq!(seconds_left(ten_minutes, 1000, 100.0, 0.0), Some(500));
}

#[test]
fn logs_stop_filling_a_disk_when_they_reach_their_retention() {
    let log = |bytes_per_s, headroom_bytes| disks::LogForecast {
        bytes_per_s,
        headroom_bytes,
    };
    let unbounded = log(10.0, f64::INFINITY);
    assert_eq!(
        disks::seconds_to_fill(1000.0, vec![unbounded, log(90.0, 2000.0)]),
        Some(10.0)
    );
    assert_eq!(
        disks::seconds_to_fill(1000.0, vec![unbounded, log(90.0, 200.0)]),
        Some(80.0)
    );
    assert_eq!(
        disks::seconds_to_fill(1000.0, vec![log(10.0, 700.0), log(90.0, 200.0)]),
        None
    );
    assert_eq!(disks::seconds_to_fill(1000.0, Vec::new()), None);
}

#[test]
fn a_tiered_log_stops_filling_its_disk_at_the_local_retention_unless_its_uploads_stall() {
    let findings = |local_retention_bytes, overdue_s| {
        let tiered = ("remote.storage.enable", "true");
        let mut snapshot = cluster(&[tiered, ("local.retention.bytes", local_retention_bytes)]);
        let name = PartitionName::new("t", 0);
        let partition = snapshot.partition_mut(&name).unwrap();
        partition.leader = Some(BrokerId(1));
        partition.uploads = Some(Uploads {
            overdue_s,
            ..Default::default()
        });
        let disk = Disk {
            path: "/data".into(),
            total_bytes: 1e9,
            free_bytes: 5e8,
            growing: vec![GrowingReplica {
                name,
                size_bytes: 0.0,
                bytes_per_s: 1e6,
            }],
        };
        snapshot.brokers.entry(BrokerId(1)).or_default().disks.push(disk);
        Vec::from_iter(all(&snapshot).iter().map(|finding| finding.id))
    };
    assert!(findings("1000", 59.0).is_empty());
    assert_eq!(findings("-2", 0.0), ["disk-filling"]);
    assert_eq!(findings("1000", 60.0), ["uploads-stalled", "disk-filling"]);
}

#[test]
fn the_shards_of_a_node_fill_one_disk_together() {
    let mut snapshot = cluster(&[]);
    for id in [1, 1001] {
        let growing = vec![GrowingReplica {
            name: PartitionName::new("t", 0),
            size_bytes: 0.0,
            bytes_per_s: 1e6,
        }];
        let disks = vec![Disk {
            path: "/data".into(),
            total_bytes: 2e10,
            free_bytes: 1e10,
            growing,
        }];
        snapshot.brokers.insert(
            BrokerId(id),
            Broker {
                address: id.to_string(),
                disks,
                ..Default::default()
            },
        );
    }
    let found: Vec<_> = all(&snapshot)
        .iter()
        .map(|found| (found.id, found.figures["seconds_left"]))
        .collect();
    assert_eq!(found, [("disk-filling", 5000)]);
}

#[test]
fn a_batch_that_the_broker_made_up_causes_no_panic() {
    let mut snapshot = cluster(&[("cleanup.policy", "compact"), ("max.message.bytes", "0")]);
    let extreme = || BatchSummary {
        batches: 1000,
        oldest_ms: i64::MAX,
        newest_ms: i64::MIN,
        ..Default::default()
    };
    let partition = snapshot.partition_mut(&PartitionName::new("t", 0)).unwrap();
    partition.log = Some(LogOffsets {
        start: Offset(i64::MIN),
        end: Offset(i64::MAX),
        ..Default::default()
    });
    partition.head = Some(extreme().into());
    partition.tail = Some(extreme().into());
    let found = Vec::from_iter(all(&snapshot).iter().map(|found| found.id));
    assert_eq!(found, ["oversized-records", "tiny-batches"]);
}

#[test]
fn a_queue_is_retrying_if_it_has_many_redeliveries_and_finishes_fewer_records() {
    let findings = |redeliveries, finished| {
        let queue = Queue {
            redeliveries,
            finished,
            ..Default::default()
        };
        let mut snapshot = cluster(&[]);
        snapshot.groups.push(Group {
            queues: [("t".into(), queue)].into(),
            name: "g".into(),
            has_members: true,
            description: None,
            committed_offsets: Vec::new(),
        });
        Vec::from_iter(
            all(&snapshot)
                .iter()
                .map(|found| (found.id, found.figures["redeliveries"])),
        )
    };
    assert_eq!(findings(100, 99), [("queue-retrying", 100)]);
    assert_eq!(findings(100, 100), []);
    assert_eq!(findings(99, 0), []);
}
