//! Finds compacted topics whose keys never repeat. Compaction removes nothing from them, so they grow without bound.

use super::DAY_S;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{BatchSummary, ClusterSnapshot, Partition, Topic};
use crate::util::words::{format_size, shell_operand};

/// A sample with fewer keys than this is too small to draw a conclusion from.
const MIN_KEYS: i64 = 1000;
/// A sample of a log that may not have been compacted yet must cover half of the log's records, or this many keys if
/// that is fewer.
const MANY_KEYS: i64 = 20_000;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let compacted = snapshot.user_topics().filter(|(_, topic)| topic.only_compacts());
    compacted
        .filter_map(|(name, topic)| check_topic(snapshot, name, topic))
        .collect()
}

/// Returns whether the batches show that the producers reuse keys: by a key that occurs twice, by a tombstone, or by
/// missing offsets. In a log that has been compacted, every key may be unique and only the missing offsets show reuse.
fn shows_repeated_keys(summary: &BatchSummary) -> bool {
    summary.removed > 0
        || summary.tombstones > 0
        || summary
            .top_key
            .as_ref()
            .is_some_and(|top_key| top_key.records > 1)
}

fn check_topic(snapshot: &ClusterSnapshot, name: &str, topic: &Topic) -> Option<Finding> {
    let summaries = || {
        topic
            .partitions
            .values()
            .flat_map(|partition| partition.head.iter().chain(&partition.tail))
    };
    let (index, head, log) = topic
        .partitions
        .iter()
        .find_map(|(index, partition)| match partition {
            Partition {
                head: Some(head),
                log: Some(log),
                ..
            } => Some((index, head, log)),
            _ => None,
        })?;
    // A log is assumed to have been compacted once it is larger than three segments. That allows for the active
    // segment, which the cleaner skips, and for closed ones that it has yet to reach.
    let has_been_compacted = log
        .size_bytes
        .zip(topic.settings.limit("segment.bytes"))
        .is_some_and(|(size, segment)| size > 3.0 * segment);
    let has_enough_keys =
        head.keyed >= MIN_KEYS && (head.keyed >= MANY_KEYS.min(log.records() / 2) || has_been_compacted);
    // A table that was loaded once also has unique keys, but it does not grow and so needs no warning.
    let newest_ms = summaries().map(|summary| summary.newest_ms).max()?;
    let is_growing =
        log.recent_records() > 0 || (snapshot.now_ms.saturating_sub(newest_ms) as f64) < DAY_S * 1000.0;
    (has_enough_keys && is_growing && !summaries().any(|summary| shows_repeated_keys(summary))).then(|| Finding {
        id: "keys-never-repeat",
        severity: Severity::Warning,
        subject: format!("topic {name}"),
        evidence: format!(
            "no key repeats in the oldest {} of the {} records of partition {index} ({} read), and compaction has \
             removed none of them, so nothing bounds the topic",
            head.keyed,
            log.records(),
            format_size(head.bytes as f64),
        ),
        figures: [("keys", head.keyed), ("records", log.records())].into(),
        remedy: format!(
            "Key the records by what they replace. If they are events and the old ones may go, run \
             `raudal topic alter --config cleanup.policy=delete {}`.",
            shell_operand(name)
        ),
    })
}
