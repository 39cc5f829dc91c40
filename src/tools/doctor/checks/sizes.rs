//! Records that are close to their topic's size limit, and limits that contradict each other.

use crate::protocol::ids::BrokerId;
use crate::tools::doctor::observed::{Observed, Topic};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{operand, size};

const NEAR_THE_LIMIT: f64 = 0.8;
/// The default `max.message.bytes` is 1 MiB and these, and must fit the smallest `segment.bytes`.
const BATCH_PREFIX_BYTES: f64 = 12.0;
/// Each setting of a broker that also bounds a batch, and what becomes of one above it.
const BROKER_LIMITS: [(&str, &str); 2] = [
    ("socket.request.max.bytes", "closes the producer's connection"),
    ("raudal.max.decompressed.bytes", "is refused if it is compressed"),
];

pub fn check(seen: &Observed) -> Vec<Finding> {
    let lowest = BROKER_LIMITS.map(|(setting, _)| values(seen, setting).min());
    let mut findings = Vec::from_iter(brokers_differ(seen));
    for (name, topic) in seen.own_topics() {
        let Some(limit) = topic.settings.limit("max.message.bytes") else { continue };
        findings.extend(oversized(name, topic, limit));
        findings.extend(contradicted(name, topic, limit, lowest));
    }
    findings
}

fn values(seen: &Observed, setting: &str) -> impl Iterator<Item = (i64, BrokerId)> {
    seen.brokers.iter().filter_map(move |(&id, broker)| Some((broker.settings.limit(setting)? as i64, id)))
}

fn oversized(name: &str, topic: &Topic, limit: f64) -> Option<Finding> {
    let largest = topic.partitions.iter().filter_map(|(index, found)| {
        Some((found.tail.iter().chain(&found.head).map(|sample| sample.largest_record_bytes).max()?, index))
    });
    let (bytes, index) = largest.max().filter(|&(bytes, _)| bytes as f64 >= limit * NEAR_THE_LIMIT)?;
    let enough = bytes.saturating_mul(2).min(i32::MAX.into());
    Some(Finding {
        id: "oversized-records",
        severity: Severity::Warning,
        subject: format!("topic {name}"),
        evidence: format!(
            "a record in partition {index} takes {}, and max.message.bytes refuses a batch above {}",
            size(bytes as f64),
            size(limit)
        ),
        figures: [("record_bytes", bytes), ("limit_bytes", limit as i64)].into(),
        remedy: format!(
            "Split or compress the records, or run `raudal topic alter --config max.message.bytes={enough} {}` and \
             raise the producers' max.request.size (message.max.bytes in librdkafka) to match.",
            operand(name)
        ),
    })
}

fn contradicted(
    name: &str,
    topic: &Topic,
    limit: f64,
    lowest: [Option<(i64, BrokerId)>; 2],
) -> Option<Finding> {
    let of_brokers = BROKER_LIMITS.into_iter().zip(lowest).filter_map(|((setting, effect), lowest)| {
        let (bytes, id) = lowest?;
        Some((bytes, format!("{setting} of broker {id}"), effect))
    });
    let segment = topic.settings.limit("segment.bytes");
    let segment = segment.map(|bytes| (bytes as i64, "its segment.bytes".to_owned(), "is refused"));
    let (bytes, setting, effect) =
        of_brokers.chain(segment).min().filter(|&(bytes, ..)| bytes as f64 + BATCH_PREFIX_BYTES < limit)?;
    Some(Finding {
        id: "size-limits-differ",
        severity: Severity::Warning,
        subject: format!("topic {name}"),
        evidence: format!(
            "its max.message.bytes is {limit}, but {setting} is {bytes}, and a batch above that {effect}"
        ),
        figures: [("limit_bytes", limit as i64), ("lowest_bytes", bytes)].into(),
        remedy: format!(
            "Raise {setting} above {limit}, or run `raudal topic alter --config max.message.bytes={bytes} {}`.",
            operand(name)
        ),
    })
}

fn brokers_differ(seen: &Observed) -> Option<Finding> {
    const SETTING: &str = "message.max.bytes";
    let (lowest, strictest) = values(seen, SETTING).min()?;
    let (highest, laxest) = values(seen, SETTING).max()?;
    let strictest = seen.node_of(strictest);
    let laxest = seen.node_of(laxest);
    (lowest < highest).then(|| Finding {
        id: "size-limits-differ",
        severity: Severity::Warning,
        subject: format!("node {strictest}"),
        evidence: format!(
            "its {SETTING} is {lowest} and that of node {laxest} is {highest}, so whether a batch is accepted \
             depends on who leads its partition"
        ),
        figures: [("limit_bytes", highest), ("lowest_bytes", lowest)].into(),
        remedy: format!("Set {SETTING}={highest} on every node."),
    })
}
