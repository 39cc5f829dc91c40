//! Finds a partition that takes far more writes than the others of its topic, and the key that causes this.

use super::MIB;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Partition, TopKey, Topic};
use crate::util::words::{count, format_size, shell_operand};

/// Less traffic than this may be a few large batches that happened to go to one partition.
const MIN_RECENT_BYTES: f64 = 8.0 * MIB;
const MIN_RECENT_RECORDS: i64 = 100;
const TIMES_THE_OTHERS: f64 = 4.0;
const MIN_SAMPLED_RECORDS: i64 = 20;
/// A key is hot if it has at least this share of the partition's sampled records.
const HOT_KEY_SHARE: f64 = 0.3;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    snapshot
        .user_topics()
        .filter_map(|(name, topic)| check_topic(name, topic))
        .flatten()
        .collect()
}

fn check_topic(name: &str, topic: &Topic) -> Option<Vec<Finding>> {
    // The topic is skipped if the traffic of any partition is unknown, because the comparison would be skewed.
    let mut rates = Vec::new();
    for (&index, partition) in &topic.partitions {
        rates.push((partition.recent_bytes()?, index, partition));
    }
    if rates.len() < 2 {
        return None;
    }
    let &(bytes, index, partition) = rates.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let total_bytes: f64 = rates.iter().map(|(bytes, ..)| bytes).sum();
    let mean_bytes = (total_bytes - bytes) / (rates.len() - 1) as f64;
    let records = partition.log?.recent_records();
    if bytes < MIN_RECENT_BYTES.max(mean_bytes * TIMES_THE_OTHERS) || records < MIN_RECENT_RECORDS {
        return None;
    }
    let subject = format!("partition {name}-{index}");
    let percent = (100.0 * bytes / total_bytes).round() as i64;
    let key = hot_key(subject.clone(), partition);
    let more_partitions = match key {
        Some(_) => "More partitions would not help, since one key stays in one".to_owned(),
        None => format!(
            "If many keys meet here, `raudal topic add-partitions --total {} {}` spreads them anew",
            2 * rates.len(),
            shell_operand(name)
        ),
    };
    let hot = Finding {
        id: "hot-partition",
        severity: Severity::Warning,
        subject,
        evidence: format!(
            "it took {} or about {} in the last minute, {percent}% of its topic; the mean of the {} is {}",
            count(records, "record"),
            format_size(bytes),
            count(rates.len() - 1, "other"),
            format_size(mean_bytes),
        ),
        figures: [
            ("records", records),
            ("bytes", bytes as i64),
            ("percent", percent),
        ]
        .into(),
        remedy: format!(
            "Check that no producer names this partition, or has a partitioner.class that favours it. {more_partitions}."
        ),
    };
    Some([hot].into_iter().chain(key).collect())
}

/// Returns a finding if one key has a large share of the partition's newest records.
fn hot_key(subject: String, partition: &Partition) -> Option<Finding> {
    let tail = partition
        .tail
        .as_ref()
        .filter(|tail| tail.decoded >= MIN_SAMPLED_RECORDS)?;
    let TopKey {
        printable: key,
        records,
    } = tail.top_key.as_ref()?;
    let share = *records as f64 / tail.decoded as f64;
    (share >= HOT_KEY_SHARE).then(|| Finding {
        id: "hot-key",
        severity: Severity::Warning,
        subject,
        evidence: format!(
            "the key {key} has {records} of {} recent records in this hot partition",
            tail.decoded
        ),
        figures: [("records", *records), ("percent", (100.0 * share).round() as i64)].into(),
        remedy:
            "Give these records a finer key. If their order does not matter, send them without one, or set \
                 partitioner.ignore.keys=true in the Java producer."
                .to_owned(),
    })
}
