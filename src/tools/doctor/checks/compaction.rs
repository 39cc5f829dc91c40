//! Compacted topics whose keys never repeat. Nothing is ever removed from them, so they grow for ever.

use super::DAY_S;
use crate::tools::doctor::observed::{Observed, Partition, Sample, Topic};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{operand, size};

const MIN_KEYS: i64 = 1000;
/// So many keys are evidence even if they are a small part of a log that is too young to be compacted.
const MANY_KEYS: i64 = 20_000;

pub fn check(seen: &Observed) -> Vec<Finding> {
    let compacted = seen.own_topics().filter(|(_, topic)| topic.only_compacts());
    compacted.filter_map(|(name, topic)| judge(seen, name, topic)).collect()
}

/// Keys are unique after compaction too, but then offsets are missing.
fn shows_reuse(sample: &Sample) -> bool {
    sample.removed > 0
        || sample.tombstones > 0
        || sample.top_key.as_ref().is_some_and(|(_, count)| *count > 1)
}

fn judge(seen: &Observed, name: &str, topic: &Topic) -> Option<Finding> {
    let samples = || topic.partitions.values().flat_map(|found| found.head.iter().chain(&found.tail));
    let (index, head, log) = topic.partitions.iter().find_map(|(index, found)| match found {
        Partition { head: Some(head), log: Some(log), .. } => Some((index, head, log)),
        _ => None,
    })?;
    let has_been_compacted = log
        .size_bytes
        .zip(topic.settings.limit("segment.bytes"))
        .is_some_and(|(size, segment)| size > 3.0 * segment);
    let is_telling =
        head.keyed >= MIN_KEYS && (head.keyed >= MANY_KEYS.min(log.records() / 2) || has_been_compacted);
    // A table that was loaded once does not grow.
    let newest_ms = samples().map(|sample| sample.newest_ms).max()?;
    let is_growing =
        log.recent_records() > 0 || (seen.now_ms.saturating_sub(newest_ms) as f64) < DAY_S * 1000.0;
    (is_telling && is_growing && !samples().any(|sample| shows_reuse(sample))).then(|| Finding {
        id: "keys-never-repeat",
        severity: Severity::Warning,
        subject: format!("topic {name}"),
        evidence: format!(
            "no key repeats in the oldest {} of the {} records of partition {index} ({} read), and compaction has \
             removed none of them, so nothing bounds the topic",
            head.keyed,
            log.records(),
            size(head.bytes as f64),
        ),
        figures: [("keys", head.keyed), ("records", log.records())].into(),
        remedy: format!(
            "Key the records by what they replace. If they are events and the old ones may go, run \
             `raudal topic alter --config cleanup.policy=delete {}`.",
            operand(name)
        ),
    })
}
