//! Finds records that are close to their topic's size limit, and size limits that contradict each other.

use crate::protocol::ids::BrokerId;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Topic};
use crate::util::words::{format_size, shell_operand};

/// A record is reported if it takes at least this share of `max.message.bytes`.
const NEAR_THE_LIMIT: f64 = 0.8;
/// The size of a batch's offset and length fields. The default `max.message.bytes` is 1 MiB plus these bytes, and that
/// must not count as a conflict with the smallest `segment.bytes`, which is 1 MiB.
const BATCH_PREFIX_BYTES: f64 = 12.0;
/// The broker settings that also limit a batch's size, each with what happens to a batch above the limit.
const BROKER_LIMITS: [(&str, &str); 2] = [
    ("socket.request.max.bytes", "closes the producer's connection"),
    ("raudal.max.decompressed.bytes", "is refused if it is compressed"),
];

/// One broker's value of a size limit. The ordering is by value first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BrokerValue {
    bytes: i64,
    broker: BrokerId,
}

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let lowest = BROKER_LIMITS.map(|(setting, _)| broker_values(snapshot, setting).min());
    let mut findings = Vec::from_iter(brokers_differ(snapshot));
    for (name, topic) in snapshot.user_topics() {
        let Some(limit) = topic.settings.limit("max.message.bytes") else {
            continue;
        };
        findings.extend(oversized(name, topic, limit));
        findings.extend(contradicted(name, topic, limit, lowest));
    }
    findings
}

/// Returns each broker's value of a numeric setting.
fn broker_values(snapshot: &ClusterSnapshot, setting: &str) -> impl Iterator<Item = BrokerValue> {
    snapshot.brokers.iter().filter_map(move |(&id, broker)| {
        Some(BrokerValue {
            bytes: broker.settings.limit(setting)? as i64,
            broker: id,
        })
    })
}

/// Returns a finding if the topic's largest sampled record is close to `limit`, its `max.message.bytes`.
fn oversized(name: &str, topic: &Topic, limit: f64) -> Option<Finding> {
    let largest = topic.partitions.iter().filter_map(|(index, partition)| {
        Some((
            partition
                .tail
                .iter()
                .chain(&partition.head)
                .map(|sample| sample.largest_record_bytes)
                .max()?,
            index,
        ))
    });
    let (bytes, index) = largest
        .max()
        .filter(|&(bytes, _)| bytes as f64 >= limit * NEAR_THE_LIMIT)?;
    let suggested_limit = bytes.saturating_mul(2).min(i32::MAX.into());
    Some(Finding {
        id: "oversized-records",
        severity: Severity::Warning,
        subject: format!("topic {name}"),
        evidence: format!(
            "a record in partition {index} takes {}, and max.message.bytes refuses a batch above {}",
            format_size(bytes as f64),
            format_size(limit)
        ),
        figures: [("record_bytes", bytes), ("limit_bytes", limit as i64)].into(),
        remedy: format!(
            "Split or compress the records, or run `raudal topic alter --config max.message.bytes={suggested_limit} {}` and \
             raise the producers' max.request.size (message.max.bytes in librdkafka) to match.",
            shell_operand(name)
        ),
    })
}

/// Returns a finding if another setting refuses batches that the topic's `max.message.bytes` allows. `lowest` has the
/// lowest value of each of [`BROKER_LIMITS`], with the broker that has it.
fn contradicted(name: &str, topic: &Topic, limit: f64, lowest: [Option<BrokerValue>; 2]) -> Option<Finding> {
    let of_brokers = BROKER_LIMITS
        .into_iter()
        .zip(lowest)
        .filter_map(|((setting, effect), lowest)| {
            let BrokerValue { bytes, broker: id } = lowest?;
            Some((bytes, format!("{setting} of broker {id}"), effect))
        });
    let segment = topic.settings.limit("segment.bytes");
    let segment = segment.map(|bytes| (bytes as i64, "its segment.bytes".to_owned(), "is refused"));
    let (bytes, setting, effect) = of_brokers
        .chain(segment)
        .min()
        .filter(|&(bytes, ..)| bytes as f64 + BATCH_PREFIX_BYTES < limit)?;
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
            shell_operand(name)
        ),
    })
}

/// Returns a finding if the brokers have different values of `message.max.bytes`.
fn brokers_differ(snapshot: &ClusterSnapshot) -> Option<Finding> {
    const SETTING: &str = "message.max.bytes";
    let BrokerValue {
        bytes: lowest,
        broker: strictest,
    } = broker_values(snapshot, SETTING).min()?;
    let BrokerValue {
        bytes: highest,
        broker: most_lenient,
    } = broker_values(snapshot, SETTING).max()?;
    let strictest = snapshot.node_of(strictest);
    let most_lenient = snapshot.node_of(most_lenient);
    (lowest < highest).then(|| Finding {
        id: "size-limits-differ",
        severity: Severity::Warning,
        subject: format!("node {strictest}"),
        evidence: format!(
            "its {SETTING} is {lowest} and that of node {most_lenient} is {highest}, so whether a batch is accepted \
             depends on who leads its partition"
        ),
        figures: [("limit_bytes", highest), ("lowest_bytes", lowest)].into(),
        remedy: format!("Set {SETTING}={highest} on every node."),
    })
}
