//! Finds disks that have failed or are full, or that will fill up before retention stops their logs from growing.

use std::collections::{BTreeMap, BTreeSet};

use super::{DAY_S, HOUR_S};
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Disk, GrowingReplica};
use crate::util::words::{format_duration, format_size, shell_operand};

/// A disk is reported if it will be full within this time. The rate is measured over only a few seconds, so a longer
/// forecast would be unreliable.
const HORIZON_S: f64 = 6.0 * HOUR_S;
/// The longer forecast that applies to a disk that is already low on space.
const HORIZON_IF_LOW_S: f64 = 7.0 * DAY_S;
/// A disk is low on space if less than this share of it is free.
const LOW_SHARE: f64 = 0.1;
/// A node never reserves more than this share of a disk, whatever `raudal.disk.reserve.bytes` says.
const MAX_RESERVED_SHARE: f64 = 0.1;

/// One disk of a node, with the growing replicas of all the node's shards.
struct NodeDisk<'a> {
    disk: &'a Disk,
    /// The node refuses appends once only this much is free.
    reserve_bytes: f64,
    growing: Vec<&'a GrowingReplica>,
}

/// A log that grows at a steady rate until it reaches its retention limit.
#[derive(Clone, Copy)]
pub(super) struct LogForecast {
    pub bytes_per_s: f64,
    /// How much more the log can grow before retention or compaction keeps its size level.
    pub headroom_bytes: f64,
}

impl LogForecast {
    fn seconds_of_growth(&self) -> f64 {
        self.headroom_bytes / self.bytes_per_s
    }
}

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    // The shards of a node share a disk, but each reports only its own replicas, so their growth is added up.
    let mut node_disks = BTreeMap::new();
    for (&id, broker) in &snapshot.brokers {
        let configured_reserve = broker.settings.limit("raudal.disk.reserve.bytes").unwrap_or(0.0);
        for disk in &broker.disks {
            let node_disk = node_disks
                .entry((snapshot.node_of(id), &disk.path))
                .or_insert_with(|| NodeDisk {
                    disk,
                    reserve_bytes: configured_reserve.min(disk.total_bytes * MAX_RESERVED_SHARE),
                    growing: Vec::new(),
                });
            node_disk.growing.extend(&disk.growing);
        }
    }
    node_disks
        .into_iter()
        .filter_map(|((node, _), node_disk)| check_disk(snapshot, node, node_disk))
        .chain(offline_dirs(snapshot))
        .collect()
}

fn offline_dirs(snapshot: &ClusterSnapshot) -> impl Iterator<Item = Finding> {
    let brokers = snapshot.brokers.iter();
    let offline = brokers.flat_map(|(&id, broker)| {
        broker
            .offline_dirs
            .iter()
            .map(move |path| (snapshot.node_of(id), path))
    });
    BTreeSet::from_iter(offline)
        .into_iter()
        .map(|(node, path)| Finding {
            id: "disk-offline",
            severity: Severity::Critical,
            subject: format!("node {node}, {path}"),
            evidence: "the data directory has failed or is missing".to_owned(),
            figures: [].into(),
            remedy:
                "The node's log gives the cause. Mount, repair or replace the disk, and restart the node."
                    .to_owned(),
        })
}

fn check_disk(snapshot: &ClusterSnapshot, node: i32, node_disk: NodeDisk<'_>) -> Option<Finding> {
    let NodeDisk {
        disk,
        reserve_bytes,
        growing,
    } = node_disk;
    let subject = format!("node {node}, {}", disk.path);
    let space = format!(
        "{} of {} are free",
        format_size(disk.free_bytes),
        format_size(disk.total_bytes)
    );
    let available_bytes = disk.free_bytes - reserve_bytes;
    if available_bytes <= 0.0 {
        return Some(Finding {
            id: "disk-full",
            severity: Severity::Critical,
            subject,
            evidence: format!(
                "{space}, and appends are refused at {}",
                format_size(reserve_bytes)
            ),
            figures: [("free_bytes", disk.free_bytes as i64)].into(),
            remedy: "Enlarge the disk, or make room with `raudal topic trim TOPIC --before OFFSET` or \
                     `raudal topic alter TOPIC --config retention.bytes=BYTES`."
                .to_owned(),
        });
    }
    let forecasts = growing.iter().map(|log| LogForecast {
        bytes_per_s: log.bytes_per_s,
        headroom_bytes: headroom_bytes(snapshot, log),
    });
    let left_s = seconds_to_fill(available_bytes, forecasts.collect())?;
    let is_low = disk.free_bytes < disk.total_bytes * LOW_SHARE;
    let horizon_s = if is_low { HORIZON_IF_LOW_S } else { HORIZON_S };
    if left_s > horizon_s {
        return None;
    }
    let mut topics = BTreeMap::<_, f64>::new();
    growing
        .iter()
        .for_each(|log| *topics.entry(&log.name.topic).or_default() += log.bytes_per_s);
    let rate: f64 = topics.values().sum();
    let (topic, topic_rate) = topics.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    // The remedy suggests limits under which the fastest-growing topic takes half of the remaining space.
    let topic_logs = || growing.iter().filter(|log| log.name.topic == *topic);
    let suggested_retention_bytes = (topic_logs().map(|log| log.size_bytes).sum::<f64>()
        + available_bytes / 2.0)
        / topic_logs().count() as f64;
    let segment_bytes = snapshot
        .topics
        .get(topic)
        .and_then(|topic| topic.settings.limit("segment.bytes"));
    // Retention deletes whole segments, so a segment should be at most a quarter of the retained size. The smallest
    // `segment.bytes` is 1 MiB.
    let suggested_segment_bytes = (suggested_retention_bytes / 4.0)
        .max(super::MIB)
        .min(segment_bytes.unwrap_or(f64::MAX));
    let (step, setting) = match snapshot.topics.get(topic) {
        Some(topic) if topic.settings.is_tiered() => (
            "keep fewer of the uploaded records on it",
            "local.retention.bytes",
        ),
        _ => ("give up the oldest records", "retention.bytes"),
    };
    Some(Finding {
        id: "disk-filling",
        severity: Severity::critical_if(left_s < HOUR_S),
        subject,
        evidence: format!(
            "it will be full in {}, before retention bounds the logs: {space}, and they grow by {} a second, \
             {} of that in topic {topic}",
            format_duration(left_s),
            format_size(rate),
            format_size(topic_rate),
        ),
        figures: [
            ("seconds_left", left_s as i64),
            ("free_bytes", disk.free_bytes as i64),
            ("bytes_per_second", rate as i64),
        ]
        .into(),
        remedy: format!(
            "Enlarge the disk, or {step} with \
             `raudal topic alter --config {setting}={suggested_retention_bytes:.0} --config segment.bytes={suggested_segment_bytes:.0} {}`.",
            shell_operand(topic)
        ),
    })
}

/// Returns how much more a log can grow at its current rate before retention or compaction keeps its size level.
fn headroom_bytes(snapshot: &ClusterSnapshot, log: &GrowingReplica) -> f64 {
    let Some(settings) = snapshot.topics.get(&log.name.topic).map(|topic| &topic.settings) else {
        return 0.0;
    };
    let uploads = (snapshot.partition(&log.name)).and_then(|(_, partition)| partition.uploads.as_ref());
    if uploads.is_some_and(|uploads| uploads.are_stalled()) {
        // A tiered log deletes no segment that has yet to be uploaded.
        return f64::INFINITY;
    }
    let segment_bytes = settings.limit("segment.bytes").unwrap_or(0.0);
    let size_limits = [
        settings.local_retention("retention.bytes"),
        settings
            .local_retention("retention.ms")
            .map(|ms| ms / 1000.0 * log.bytes_per_s),
        // With the default `min.cleanable.dirty.ratio` of 0.5, a log is compacted once half of it is new. It therefore
        // reaches about twice its size, plus the active segment.
        settings
            .has_policy("compact")
            .then_some(2.0 * log.size_bytes + segment_bytes),
    ];
    // A log can exceed its lowest limit by one segment, because only whole segments are removed.
    (size_limits.into_iter().flatten().fold(f64::INFINITY, f64::min) + segment_bytes - log.size_bytes)
        .max(0.0)
}

/// Returns how long the logs take to use up `available_bytes`, or `None` if they all stop growing before that.
pub(super) fn seconds_to_fill(mut available_bytes: f64, mut logs: Vec<LogForecast>) -> Option<f64> {
    logs.sort_by(|a, b| a.seconds_of_growth().total_cmp(&b.seconds_of_growth()));
    let mut rate: f64 = logs.iter().map(|log| log.bytes_per_s).sum();
    for log in logs {
        if available_bytes / rate <= log.seconds_of_growth() {
            return Some(available_bytes / rate);
        }
        // This log levels off before the disk is full. It takes its headroom, and the others share the rest.
        available_bytes -= log.headroom_bytes;
        rate -= log.bytes_per_s;
    }
    None
}
