//! Finds groups whose unread records retention has deleted, or will delete.

use std::collections::BTreeMap;

use super::HOUR_S;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{
    ClusterSnapshot, CommittedOffset, Group, LogOffsets, Partition, Unread,
};
use crate::util::words::{count, format_duration, format_size, shell_operand};

/// A group whose lag has reached this share of a retention limit is at risk, unless it is catching up.
const USED_SHARE: f64 = 0.5;

/// A forecast of when `retention.ms` or `retention.bytes` reaches a group's committed offset. Retention deletes whole
/// segments, so the records may in fact last longer.
struct RetentionRisk {
    setting: &'static str,
    limit: f64,
    /// How far behind the group is, in the setting's unit.
    used: f64,
    /// The seconds until the limit is reached.
    left_s: f64,
}

/// A group's committed offset in one partition, with the offsets of that partition's log.
struct OffsetInLog<'a> {
    position: &'a CommittedOffset,
    log: LogOffsets,
}

impl OffsetInLog<'_> {
    /// Returns how many offsets lie between the committed offset and the start of the log.
    fn lost_records(&self) -> i64 {
        self.log.start - self.position.committed
    }
}

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    for group in &snapshot.groups {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for position in &group.committed_offsets {
            if let Some((_, &Partition { log: Some(log), .. })) = snapshot.partition(&position.name) {
                by_topic
                    .entry(&position.name.topic)
                    .or_default()
                    .push(OffsetInLog { position, log });
            }
        }
        for (topic, committed_offsets) in by_topic {
            findings.extend(
                overtaken(group, topic, &committed_offsets)
                    .or_else(|| at_risk(snapshot, group, topic, &committed_offsets)),
            );
        }
    }
    findings
}

/// Returns the advice for a group that no longer reads the topic.
fn delete_offsets_advice(group: &Group, topic: &str) -> String {
    format!(
        "If it no longer needs the topic, run `raudal group delete --topic={topic} {}`.",
        shell_operand(&group.name)
    )
}

/// Returns a finding if retention has already deleted records that the group had not read.
fn overtaken(group: &Group, topic: &str, committed_offsets: &[OffsetInLog<'_>]) -> Option<Finding> {
    // A loss of one offset is ignored. It is most likely the transaction marker after the last record that the group
    // read.
    let lost: Vec<_> = committed_offsets
        .iter()
        .filter(|offset| offset.lost_records() > 1)
        .collect();
    let OffsetInLog { position, log } = lost.iter().max_by_key(|offset| offset.lost_records())?;
    let records = lost
        .iter()
        .map(|offset| offset.lost_records())
        .fold(0, i64::saturating_add);
    Some(Finding {
        id: "group-overtaken",
        severity: Severity::Critical,
        subject: format!("group {}, topic {topic}", group.name),
        evidence: format!(
            "{} in {} were deleted before it read them: it is at offset {} of {}, which starts at {}",
            count(records, "record"),
            count(lost.len(), "partition"),
            position.committed,
            position.name,
            log.start,
        ),
        figures: [("lost_records", records), ("partitions", lost.len() as i64)].into(),
        remedy: format!(
            "Stop its members and run `raudal group reset-offsets --topic={topic} --shift-by 0 {}`, which moves \
             only the offsets that are outside their logs. {}",
            shell_operand(&group.name),
            delete_offsets_advice(group, topic),
        ),
    })
}

/// Returns the risk from `retention.ms` and the risk from `retention.bytes` for one committed offset. A limit poses no
/// risk if it is switched off or if the group is catching up. Returns `None` if the group has read every record up to
/// [`LogOffsets::first_end`], or has only transaction markers left.
fn risks(
    snapshot: &ClusterSnapshot,
    position: &CommittedOffset,
    log: &LogOffsets,
) -> Option<[Option<RetentionRisk>; 2]> {
    let (topic, partition) = snapshot.partition(&position.name)?;
    if position.committed >= log.first_end || position.unread == Unread::OnlyMarkers {
        return None;
    }
    let lag = (log.end - position.committed) as f64;
    let read_per_s = position.records_per_s;
    // `loss_per_s` is how much closer the group gets to the limit each second, in the setting's unit.
    let risk = |setting, used: f64, loss_per_s: f64| {
        let limit = topic.settings.retention(setting)?;
        (loss_per_s > 0.0).then(|| RetentionRisk {
            setting,
            limit,
            used,
            left_s: (limit - used).max(0.0) / loss_per_s,
        })
    };
    let by_time = match position.unread {
        Unread::Since(oldest_ms) => {
            let age_ms = snapshot.now_ms.saturating_sub(oldest_ms).max(0) as f64;
            // The oldest unread record ages by 1000 ms each second. Each record that the group reads makes the oldest
            // one younger by `age_ms / lag`, if the unread records are spread evenly over time.
            risk("retention.ms", age_ms, 1000.0 - read_per_s * age_ms / lag)
        }
        _ => None,
    };
    let by_size = partition.record_bytes().and_then(|bytes| {
        risk(
            "retention.bytes",
            lag * bytes,
            (log.records_per_s() - read_per_s) * bytes,
        )
    });
    Some([by_time, by_size])
}

/// Returns a finding if retention is on course to delete records before the group reads them.
fn at_risk(
    snapshot: &ClusterSnapshot,
    group: &Group,
    topic: &str,
    committed_offsets: &[OffsetInLog<'_>],
) -> Option<Finding> {
    let soonest = committed_offsets
        .iter()
        .filter_map(|OffsetInLog { position, log }| {
            // Members commit only at intervals, so a group may show no commit between the two samples although it is
            // reading. A group with members therefore counts as stopped only if it also lags by more than `RECENT_S`
            // seconds.
            let has_stopped = position.records_per_s == 0.0
                && (!group.has_members || position.committed < log.recent_start);
            let is_worth_reporting = |risk: &RetentionRisk| {
                let is_far_behind = risk.used >= risk.limit * USED_SHARE;
                is_far_behind || (has_stopped && risk.left_s < HOUR_S)
            };
            let risks = risks(snapshot, position, log)?
                .into_iter()
                .flatten()
                .filter(is_worth_reporting);
            Some((risks.min_by(|a, b| a.left_s.total_cmp(&b.left_s))?, position, log))
        });
    let soonest: Vec<_> = soonest.collect();
    let (risk, position, log) = soonest.iter().min_by(|a, b| a.0.left_s.total_cmp(&b.0.left_s))?;
    let RetentionRisk {
        setting,
        limit,
        used,
        left_s,
    } = *risk;
    let in_units = |value| {
        if setting == "retention.ms" {
            format_duration(value / 1000.0)
        } else {
            format_size(value)
        }
    };
    let when = if left_s < 1.0 {
        "at any moment".to_owned()
    } else {
        format!("in {}", format_duration(left_s))
    };
    let lag = log.end - position.committed;
    let read_per_s = position.records_per_s;
    let (activity, speed_up) = match group.has_members {
        true => (
            format!("reads {read_per_s:.0} a second"),
            "Add members or make them faster",
        ),
        false if read_per_s > 0.0 => (
            format!("reads {read_per_s:.0} a second"),
            "Make its consumers faster",
        ),
        false => ("has no members".to_owned(), "Start its consumers"),
    };
    let min_suggested_limit = if setting == "retention.ms" {
        super::DAY_S * 1000.0
    } else {
        0.0
    };
    // The remedy suggests four times the limit, or four times the lag if that is larger, so that the group has room to
    // catch up.
    let suggested_limit = (4.0 * limit.max(used)).max(min_suggested_limit) as i64;
    Some(Finding {
        id: "group-falling-behind",
        severity: Severity::critical_if(left_s < HOUR_S),
        subject: format!("group {}, topic {topic}", group.name),
        evidence: format!(
            "retention can overtake it {when}: in {} it is {} or {} behind and {activity}, and {setting} keeps {}; \
             {} at risk",
            position.name,
            count(lag, "record"),
            in_units(used),
            in_units(limit),
            count(soonest.len(), "partition"),
        ),
        figures: [
            ("seconds_left", left_s as i64),
            ("lag", lag),
            ("partitions", soonest.len() as i64),
        ]
        .into(),
        remedy: format!(
            "{speed_up}, and gain time with `raudal topic alter --config {setting}={} {}`. {}",
            suggested_limit,
            shell_operand(topic),
            delete_offsets_advice(group, topic),
        ),
    })
}
