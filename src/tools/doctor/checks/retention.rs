//! Groups whose unread records retention has deleted, or will delete.

use std::collections::BTreeMap;

use super::HOUR_S;
use crate::tools::doctor::observed::{Group, Log, Observed, Partition, Position, Unread};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{count, operand, size, span};

/// A group that has used this much of what retention keeps is at risk, unless it is catching up.
const USED_SHARE: f64 = 0.5;

/// When one of the two limits reaches a group. Whole segments are deleted, so it may be later.
struct Threat {
    setting: &'static str,
    limit: f64,
    /// How far behind the group is, in the setting's unit.
    used: f64,
    left_s: f64,
}

pub fn check(seen: &Observed) -> Vec<Finding> {
    let mut findings = Vec::new();
    for group in &seen.groups {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for position in &group.positions {
            if let Some((_, &Partition { log: Some(log), .. })) = seen.partition(&position.name) {
                by_topic.entry(&position.name.topic).or_default().push((position, log));
            }
        }
        for (topic, positions) in by_topic {
            findings.extend(
                overtaken(group, topic, &positions).or_else(|| at_risk(seen, group, topic, &positions)),
            );
        }
    }
    findings
}

fn give_up(group: &Group, topic: &str) -> String {
    format!(
        "If it no longer needs the topic, run `raudal group delete --topic={topic} {}`.",
        operand(&group.name)
    )
}

fn overtaken(group: &Group, topic: &str, positions: &[(&Position, Log)]) -> Option<Finding> {
    let lost = positions.iter().map(|(position, log)| (log.start - position.committed, position, log));
    // A single offset is most likely the marker after the last record that the group read.
    let lost: Vec<_> = lost.filter(|(records, ..)| *records > 1).collect();
    let (_, position, log) = lost.iter().max_by_key(|(records, ..)| records)?;
    let records = lost.iter().fold(0i64, |sum, (records, ..)| sum.saturating_add(*records));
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
            operand(&group.name),
            give_up(group, topic),
        ),
    })
}

fn threats(seen: &Observed, position: &Position, log: &Log) -> Option<[Option<Threat>; 2]> {
    let (topic, partition) = seen.partition(&position.name)?;
    if position.committed >= log.first_end || position.unread == Unread::OnlyMarkers {
        return None;
    }
    let lag = (log.end - position.committed) as f64;
    let reading = position.records_per_s;
    // `pace` is how much of the limit the group loses in a second.
    let threat = |setting, used: f64, pace: f64| {
        let limit = topic.settings.retention(setting)?;
        (pace > 0.0).then(|| Threat { setting, limit, used, left_s: (limit - used).max(0.0) / pace })
    };
    let by_time = match position.unread {
        Unread::Since(oldest_ms) => {
            let age_ms = seen.now_ms.saturating_sub(oldest_ms).max(0) as f64;
            threat("retention.ms", age_ms, 1000.0 - reading * age_ms / lag)
        }
        _ => None,
    };
    let by_size = partition
        .record_bytes()
        .and_then(|bytes| threat("retention.bytes", lag * bytes, (log.records_per_s() - reading) * bytes));
    Some([by_time, by_size])
}

fn at_risk(seen: &Observed, group: &Group, topic: &str, positions: &[(&Position, Log)]) -> Option<Finding> {
    let soonest = positions.iter().filter_map(|(position, log)| {
        // Members commit only every so often, so seeing no commit means little while they are nearly up to date.
        let has_stopped =
            position.records_per_s == 0.0 && (!group.has_members || position.committed < log.recent_start);
        let is_real = |threat: &Threat| {
            threat.used >= threat.limit * USED_SHARE || has_stopped && threat.left_s < HOUR_S
        };
        let threats = threats(seen, position, log)?.into_iter().flatten().filter(is_real);
        Some((threats.min_by(|a, b| a.left_s.total_cmp(&b.left_s))?, position, log))
    });
    let soonest: Vec<_> = soonest.collect();
    let (threat, position, log) = soonest.iter().min_by(|a, b| a.0.left_s.total_cmp(&b.0.left_s))?;
    let Threat { setting, limit, used, left_s } = *threat;
    let worded = |value| if setting == "retention.ms" { span(value / 1000.0) } else { size(value) };
    let when = if left_s < 1.0 { "at any moment".to_owned() } else { format!("in {}", span(left_s)) };
    let lag = log.end - position.committed;
    let reading = position.records_per_s;
    let (doing, speed_up) = match group.has_members {
        true => (format!("reads {reading:.0} a second"), "Add members or make them faster"),
        false if reading > 0.0 => (format!("reads {reading:.0} a second"), "Make its consumers faster"),
        false => ("has no members".to_owned(), "Start its consumers"),
    };
    Some(Finding {
        id: "group-falling-behind",
        severity: Severity::critical_if(left_s < HOUR_S),
        subject: format!("group {}, topic {topic}", group.name),
        evidence: format!(
            "retention can overtake it {when}: in {} it is {} or {} behind and {doing}, and {setting} keeps {}; \
             {} at risk",
            position.name,
            count(lag, "record"),
            worded(used),
            worded(limit),
            count(soonest.len(), "partition"),
        ),
        figures: [("seconds_left", left_s as i64), ("lag", lag), ("partitions", soonest.len() as i64)].into(),
        remedy: format!(
            "{speed_up}, and gain time with `raudal topic alter --config {setting}={} {}`. {}",
            (4.0 * limit.max(used)).max(if setting == "retention.ms" { super::DAY_S * 1000.0 } else { 0.0 })
                as i64,
            operand(topic),
            give_up(group, topic),
        ),
    })
}
