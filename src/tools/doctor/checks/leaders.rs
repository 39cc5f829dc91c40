//! Brokers that lead far more or far fewer partitions than their share.

use std::collections::BTreeMap;

use crate::tools::doctor::observed::Observed;
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::count;

/// A broker must be this far from the mean both as a share of it and in partitions.
const MIN_SHARE_OFF: f64 = 0.5;
const MIN_PARTITIONS_OFF: f64 = 3.0;

pub fn check(seen: &Observed) -> Vec<Finding> {
    // The others lead for a node that is down, and only its return can even that out.
    if !seen.fenced.is_empty() {
        return Vec::new();
    }
    let mut led: BTreeMap<_, i64> = seen.brokers.keys().map(|&id| (id, 0)).collect();
    let mut displaced = 0;
    for (_, _, partition) in seen.partitions() {
        let Some(leader) = partition.leader else { continue };
        led.entry(leader).and_modify(|count| *count += 1);
        let preferred = partition.replicas.first().filter(|first| partition.in_sync.contains(first));
        displaced += i64::from(preferred.is_some_and(|&preferred| preferred != leader));
    }
    let by_count = || led.iter().map(|(&id, &count)| (count, id));
    let (Some((most, busiest)), Some((fewest, idlest))) = (by_count().max(), by_count().min()) else {
        return Vec::new();
    };
    let mean = led.values().sum::<i64>() as f64 / led.len() as f64;
    if (most as f64 - mean).max(mean - fewest as f64) < (mean * MIN_SHARE_OFF).max(MIN_PARTITIONS_OFF) {
        return Vec::new();
    }
    let command = match (seen.is_kafka(), displaced) {
        (false, _) => "`raudal cluster rebalance`",
        (true, 0) => "kafka-reassign-partitions.sh with other first replicas",
        (true, _) => "`kafka-leader-election.sh --election-type preferred --all-topic-partitions`",
    };
    let lasting = if displaced > 0 {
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
        remedy: format!("Run {command}.{lasting}"),
    }]
}
