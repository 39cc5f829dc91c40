//! The edges of the thresholds, on made-up observations that a test of the binary cannot hold still.

use super::*;
use crate::client::PartitionName;
use crate::protocol::ids::{BrokerId, Offset};
use crate::tools::doctor::observed::*;

const WEEK_S: f64 = 7.0 * DAY_S;

/// One partition of a million records of 100 bytes, which takes 10 more each second.
fn cluster(settings: &[(&str, &str)]) -> Observed {
    let end = Offset(1_000_000);
    let first_end = end + -50;
    let recent_start = end + -600;
    let log = Log { start: Offset(0), first_end, end, recent_start, seconds: 5.0, size_bytes: Some(1e8) };
    let settings = [("cleanup.policy", "delete")].iter().chain(settings);
    let topic = Topic {
        settings: Settings(settings.map(|&(name, value)| (name.into(), value.into())).collect()),
        partitions: [(0, Partition { log: Some(log), ..Default::default() })].into(),
        ..Default::default()
    };
    Observed { now_ms: 1 << 40, topics: [("t".into(), topic)].into(), ..Default::default() }
}

/// The seconds left to a group with members.
fn left(setting: (&str, &str), lag: i64, age_s: f64, records_per_s: f64) -> Option<i64> {
    let mut seen = cluster(&[setting]);
    let unread = Unread::Since(seen.now_ms - (age_s * 1000.0) as i64);
    let position = Position {
        name: PartitionName::new("t", 0),
        committed: Offset(1_000_000 - lag),
        records_per_s,
        unread,
    };
    seen.groups.push(Group {
        name: "g".into(),
        has_members: true,
        description: None,
        positions: vec![position],
    });
    all(&seen).first().map(|finding| finding.figures["seconds_left"])
}

#[test]
fn the_time_left_to_a_group_follows_from_how_fast_it_reads() {
    let week = ("retention.ms", "604800000");
    let age_s = 400_000.0;
    assert_eq!(left(week, 400_000, age_s, 0.0), Some((WEEK_S - age_s) as i64));
    assert_eq!(left(week, 400_000, age_s, 0.5), Some(2 * (WEEK_S - age_s) as i64));
    assert_eq!(left(week, 400_000, age_s, 1.5), None, "it is catching up");
    assert_eq!(left(week, 400_000, DAY_S, 0.0), None, "it has most of its time left");
    assert_eq!(left(("retention.ms", "-1"), 400_000, age_s, 0.0), None);

    let size = ("retention.bytes", "50000000");
    assert_eq!(left(size, 400_000, age_s, 0.0), Some(10_000));
    assert_eq!(left(size, 400_000, age_s, 5.0), Some(20_000));
    assert_eq!(left(size, 400_000, age_s, 11.0), None);
}

#[test]
fn members_between_two_commits_have_not_stopped() {
    let ten_minutes = ("retention.ms", "600000");
    assert_eq!(left(ten_minutes, 300, 30.0, 0.0), None);
    assert_eq!(left(ten_minutes, 1000, 100.0, 0.0), Some(500));
}

#[test]
fn logs_stop_filling_a_disk_when_they_reach_their_retention() {
    let unbounded = (10.0, f64::INFINITY);
    assert_eq!(disks::seconds_to_fill(1000.0, vec![unbounded, (90.0, 2000.0)]), Some(10.0));
    assert_eq!(disks::seconds_to_fill(1000.0, vec![unbounded, (90.0, 200.0)]), Some(80.0));
    assert_eq!(disks::seconds_to_fill(1000.0, vec![(10.0, 700.0), (90.0, 200.0)]), None);
    assert_eq!(disks::seconds_to_fill(1000.0, Vec::new()), None);
}

#[test]
fn the_shards_of_a_node_fill_one_disk_together() {
    let mut seen = cluster(&[]);
    for id in [1, 1001] {
        let growing = vec![Growth { name: PartitionName::new("t", 0), size_bytes: 0.0, bytes_per_s: 1e6 }];
        let disks = vec![Disk { path: "/data".into(), total_bytes: 2e10, free_bytes: 1e10, growing }];
        seen.brokers.insert(BrokerId(id), Broker { address: id.to_string(), disks, ..Default::default() });
    }
    let found: Vec<_> = all(&seen).iter().map(|found| (found.id, found.figures["seconds_left"])).collect();
    assert_eq!(found, [("disk-filling", 5000)]);
}

#[test]
fn a_batch_that_the_broker_made_up_causes_no_panic() {
    let mut seen = cluster(&[("cleanup.policy", "compact"), ("max.message.bytes", "0")]);
    let extreme = || Sample { batches: 1000, oldest_ms: i64::MAX, newest_ms: i64::MIN, ..Default::default() };
    let partition = seen.partition_mut(&PartitionName::new("t", 0)).unwrap();
    partition.log = Some(Log { start: Offset(i64::MIN), end: Offset(i64::MAX), ..Default::default() });
    (partition.head, partition.tail) = (Some(extreme().into()), Some(extreme().into()));
    let found = Vec::from_iter(all(&seen).iter().map(|found| found.id));
    assert_eq!(found, ["oversized-records", "tiny-batches"]);
}
