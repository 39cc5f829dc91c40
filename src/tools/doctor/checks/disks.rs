//! Disks that are full, or that will be before retention makes the logs level off.

use std::collections::BTreeMap;

use super::{DAY_S, HOUR_S};
use crate::tools::doctor::observed::{Disk, Growth, Observed};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{operand, size, span};

/// A few seconds of growth say little about tomorrow, unless the disk is nearly full anyway.
const HORIZON_S: f64 = 6.0 * HOUR_S;
const HORIZON_IF_LOW_S: f64 = 7.0 * DAY_S;
const LOW_SHARE: f64 = 0.1;
/// As in the node: the reserve is never more than this share of a disk.
const MAX_RESERVED_SHARE: f64 = 0.1;

pub fn check(seen: &Observed) -> Vec<Finding> {
    // Each shard of a node reports its own replicas on the same disk.
    let mut shared = BTreeMap::<_, (&Disk, f64, Vec<&Growth>)>::new();
    for (&id, broker) in &seen.brokers {
        for disk in &broker.disks {
            let reserve = broker.settings.limit("raudal.disk.reserve.bytes").unwrap_or(0.0);
            let first = (disk, reserve.min(disk.total_bytes * MAX_RESERVED_SHARE), Vec::new());
            shared.entry((seen.node_of(id), &disk.path)).or_insert(first).2.extend(&disk.growing);
        }
    }
    let judged = shared
        .into_iter()
        .map(|((node, _), (disk, reserve, growing))| judge(seen, node, disk, reserve, &growing));
    judged.flatten().collect()
}

fn judge(
    seen: &Observed,
    node: i32,
    disk: &Disk,
    reserve_bytes: f64,
    growing: &[&Growth],
) -> Option<Finding> {
    let subject = format!("node {node}, {}", disk.path);
    let space = format!("{} of {} are free", size(disk.free_bytes), size(disk.total_bytes));
    let room_bytes = disk.free_bytes - reserve_bytes;
    if room_bytes <= 0.0 {
        return Some(Finding {
            id: "disk-full",
            severity: Severity::Critical,
            subject,
            evidence: format!("{space}, and appends are refused at {}", size(reserve_bytes)),
            figures: [("free_bytes", disk.free_bytes as i64)].into(),
            remedy: "Enlarge the disk, or make room with `raudal topic trim TOPIC --before OFFSET` or \
                     `raudal topic alter TOPIC --config retention.bytes=BYTES`."
                .to_owned(),
        });
    }
    let logs: Vec<_> = growing.iter().map(|log| (log.bytes_per_s, headroom_bytes(seen, log))).collect();
    let left_s = seconds_to_fill(room_bytes, logs)?;
    let is_low = disk.free_bytes < disk.total_bytes * LOW_SHARE;
    if left_s > if is_low { HORIZON_IF_LOW_S } else { HORIZON_S } {
        return None;
    }
    let mut topics = BTreeMap::<_, f64>::new();
    growing.iter().for_each(|log| *topics.entry(&log.name.topic).or_default() += log.bytes_per_s);
    let rate: f64 = topics.values().sum();
    let (topic, topic_rate) = topics.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let its_logs = || growing.iter().filter(|log| log.name.topic == *topic);
    let share_bytes =
        (its_logs().map(|log| log.size_bytes).sum::<f64>() + room_bytes / 2.0) / its_logs().count() as f64;
    let segment_bytes = seen.topics.get(topic).and_then(|topic| topic.settings.limit("segment.bytes"));
    let smaller = (share_bytes / 4.0).max(super::MIB).min(segment_bytes.unwrap_or(f64::MAX));
    Some(Finding {
        id: "disk-filling",
        severity: Severity::critical_if(left_s < HOUR_S),
        subject,
        evidence: format!(
            "it will be full in {}, before retention bounds the logs: {space}, and they grow by {} a second, \
             {} of that in topic {topic}",
            span(left_s),
            size(rate),
            size(topic_rate),
        ),
        figures: [
            ("seconds_left", left_s as i64),
            ("free_bytes", disk.free_bytes as i64),
            ("bytes_per_second", rate as i64),
        ]
        .into(),
        remedy: format!(
            "Enlarge the disk, or give up the oldest records with \
             `raudal topic alter --config retention.bytes={share_bytes:.0} --config segment.bytes={smaller:.0} {}`.",
            operand(topic)
        ),
    })
}

/// How much more a log can grow at its rate.
fn headroom_bytes(seen: &Observed, log: &Growth) -> f64 {
    let Some(settings) = seen.topics.get(&log.name.topic).map(|topic| &topic.settings) else { return 0.0 };
    let segment_bytes = settings.limit("segment.bytes").unwrap_or(0.0);
    let kept = [
        settings.retention("retention.bytes"),
        settings.retention("retention.ms").map(|ms| ms / 1000.0 * log.bytes_per_s),
        // By default, a log is compacted once half of it is new.
        settings.has_policy("compact").then_some(2.0 * log.size_bytes + segment_bytes),
    ];
    (kept.into_iter().flatten().fold(f64::INFINITY, f64::min) + segment_bytes - log.size_bytes).max(0.0)
}

/// Each log has a rate and a headroom, at which it stops growing.
pub(super) fn seconds_to_fill(mut room_bytes: f64, mut logs: Vec<(f64, f64)>) -> Option<f64> {
    logs.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    let mut rate: f64 = logs.iter().map(|(rate, _)| rate).sum();
    for (own_rate, headroom_bytes) in logs {
        if room_bytes / rate <= headroom_bytes / own_rate {
            return Some(room_bytes / rate);
        }
        (room_bytes, rate) = (room_bytes - headroom_bytes, rate - own_rate);
    }
    None
}
