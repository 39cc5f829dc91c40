//! Finds brokers that lead far more or far fewer partitions than their share.

use std::collections::BTreeMap;

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::ClusterSnapshot;
use crate::util::words::count;

/// A broker is reported only if its number of leaders differs from the mean by at least this share of the mean, and
/// also by at least [`MIN_PARTITIONS_OFF`] partitions.
const MIN_SHARE_OFF: f64 = 0.5;
const MIN_PARTITIONS_OFF: f64 = 3.0;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    // While a node is down, the others lead its partitions. That imbalance is expected until the node returns, so
    // nothing is reported.
    if !snapshot.fenced.is_empty() {
        return Vec::new();
    }
    let mut led: BTreeMap<_, i64> = snapshot.uncordoned_brokers().map(|id| (id, 0)).collect();
    // This counts the partitions whose preferred leader is in the ISR but does not lead.
    let mut displaced = 0;
    for (_, _, partition) in snapshot.partitions() {
        let Some(leader) = partition.leader else { continue };
        led.entry(leader).and_modify(|count| *count += 1);
        let preferred = partition
            .replicas
            .first()
            .filter(|first| partition.isr.contains(first));
        displaced += i64::from(preferred.is_some_and(|&preferred| preferred != leader));
    }
    let by_count = || led.iter().map(|(&id, &count)| (count, id));
    let (Some((most, busiest)), Some((fewest, idlest))) = (by_count().max(), by_count().min()) else {
        return Vec::new();
    };
    let mean = led.values().sum::<i64>() as f64 / led.len() as f64;
    let largest_deviation = (most as f64 - mean).max(mean - fewest as f64);
    let tolerated_deviation = (mean * MIN_SHARE_OFF).max(MIN_PARTITIONS_OFF);
    if largest_deviation < tolerated_deviation {
        return Vec::new();
    }
    let command = match (snapshot.is_kafka(), displaced) {
        (false, _) => "`raudal cluster rebalance`",
        (true, 0) => "kafka-reassign-partitions.sh with other first replicas",
        (true, _) => "`kafka-leader-election.sh --election-type preferred --all-topic-partitions`",
    };
    let auto_rebalance_hint = if displaced > 0 {
        " With auto.leader.rebalance.enable=true, leaders return by themselves."
    } else {
        ""
    };
    vec![Finding {
        id: "leader-imbalance",
        severity: Severity::Warning,
        subject: format!("broker {busiest}"),
        evidence: format!(
            "it leads {} and broker {idlest} leads {fewest}, where the mean is {mean:.1}; \
             {displaced} could be led by their first replica and are not",
            count(most, "partition"),
        ),
        figures: [("most", most), ("fewest", fewest), ("displaced", displaced)].into(),
        remedy: format!("Run {command}.{auto_rebalance_hint}"),
    }]
}
