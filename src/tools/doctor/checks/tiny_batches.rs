//! Finds producers that send a record or two at a time, so often that a short linger would fill a batch.

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{BatchSummary, ClusterSnapshot, Topic};
use crate::util::words::format_size;

const MIN_BATCHES: i64 = 500;
const MAX_MEAN_RECORDS: f64 = 2.0;
const MAX_MEAN_BYTES: f64 = 2048.0;
/// The lowest rate that is reported, for one producer and one partition. A producer with the usual `linger.ms` of 5
/// sends no more than 200 batches a second.
const MIN_BATCHES_PER_S: f64 = 250.0;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    snapshot
        .user_topics()
        .filter_map(|(name, topic)| check_topic(name, topic))
        .collect()
}

fn batches_per_s(summary: &BatchSummary) -> f64 {
    summary.batches as f64 * 1000.0 / summary.newest_ms.saturating_sub(summary.oldest_ms).max(1) as f64
}

fn check_topic(name: &str, topic: &Topic) -> Option<Finding> {
    topic.partitions.iter().find_map(|(index, partition)| {
        // Transactional batches are skipped, because lingering cannot make a batch larger than its transaction.
        let tail = partition.tail.as_ref();
        let tail = tail.filter(|tail| tail.batches >= MIN_BATCHES && !tail.is_transactional)?;
        let records = tail.records as f64 / tail.batches as f64;
        let bytes = tail.bytes as f64 / tail.batches as f64;
        let rate = batches_per_s(tail);
        let is_wasteful = records <= MAX_MEAN_RECORDS
            && bytes <= MAX_MEAN_BYTES
            && rate / tail.producers as f64 >= MIN_BATCHES_PER_S
            && partition.log?.recent_records() >= MIN_BATCHES;
        is_wasteful.then(|| Finding {
            id: "tiny-batches",
            severity: Severity::Warning,
            subject: format!("topic {name}"),
            evidence: format!(
                "{} recent batches of partition {index} came at {rate:.0} a second, with {records:.1} records and {} \
                 each; every batch costs a header of 61 B and most cost a request",
                tail.batches,
                format_size(bytes),
            ),
            figures: [("batches", tail.batches), ("mean_bytes", bytes as i64), ("batches_per_second", rate as i64)]
                .into(),
            remedy: "Set linger.ms=10 and batch.size=65536 in the producers, and do not flush or wait after each record."
                .to_owned(),
        })
    })
}
