//! A core that takes far more writes than the others, where moving one of its partitions would help.

use std::collections::BTreeMap;

use super::MIB;
use crate::client::PartitionName;
use crate::protocol::ids::BrokerId;
use crate::tools::doctor::observed::{Observed, Partition};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{operand, size};

const MIN_RECENT_BYTES: f64 = 64.0 * MIB;
const TIMES_THE_OTHERS: f64 = 3.0;
/// A core that is busy with a single partition is as well off as it can be.
const MAX_SHARE_OF_ONE_PARTITION: f64 = 0.8;

pub fn check(seen: &Observed) -> Vec<Finding> {
    judge(seen).into_iter().collect()
}

fn judge(seen: &Observed) -> Option<Finding> {
    let mut loads: BTreeMap<_, f64> = seen.brokers.keys().map(|&id| (id, 0.0)).collect();
    for (_, _, partition) in seen.partitions() {
        match (partition.leader, partition.recent_bytes()) {
            (Some(leader), Some(bytes)) => drop(loads.entry(leader).and_modify(|load| *load += bytes)),
            // A broker whose load is unknown must not pass for an idle one.
            (Some(leader), None) => drop(loads.remove(&leader)),
            (None, _) => {}
        }
    }
    let (&hottest, &bytes) = loads.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
    loads.remove(&hottest);
    let mean_bytes = loads.values().sum::<f64>() / loads.len() as f64;
    if loads.is_empty() || bytes < MIN_RECENT_BYTES.max(mean_bytes * TIMES_THE_OTHERS) {
        return None;
    }
    let led = seen.partitions().filter(|(_, _, partition)| partition.leader == Some(hottest));
    let led = led.filter_map(|(name, _, partition)| Some((partition.recent_bytes()?, name, partition)));
    let (its_bytes, name, partition) = led.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let mut cooler: Vec<_> = loads.into_iter().filter(|(_, load)| load + its_bytes < bytes).collect();
    cooler.sort_by(|a, b| a.1.total_cmp(&b.1));
    if its_bytes > bytes * MAX_SHARE_OF_ONE_PARTITION || cooler.is_empty() {
        return None;
    }
    Some(Finding {
        id: "hot-core",
        severity: Severity::Warning,
        subject: format!("broker {hottest}"),
        evidence: format!(
            "it took about {} in the last minute, {} of that in {name}; the mean of the other brokers is {}",
            size(bytes),
            size(its_bytes),
            size(mean_bytes),
        ),
        figures: [("bytes", bytes as i64), ("mean_bytes", mean_bytes as i64)].into(),
        remedy: remedy(seen, hottest, (&name, partition), Vec::from_iter(cooler.iter().map(|&(id, _)| id))),
    })
}

fn remedy(
    seen: &Observed,
    hottest: BrokerId,
    (name, partition): (&PartitionName, &Partition),
    cooler: Vec<BrokerId>,
) -> String {
    // On a follower's node, `cluster move` would only change the follower's shard.
    let has_follower = |node| partition.replicas.iter().any(|&id| id != hottest && seen.node_of(id) == node);
    let free = cooler.iter().filter(|&&id| !has_follower(seen.node_of(id)) && !seen.is_kafka());
    // Another shard of the same node needs no copy.
    match free.min_by_key(|&&id| seen.node_of(id) != seen.node_of(hottest)) {
        Some(to) => format!(
            "Run `raudal cluster move --from {} --to {to} {} {}`.",
            seen.node_of(hottest),
            operand(&name.topic),
            name.partition
        ),
        None => format!(
            "Make broker {} the first replica of {name} with kafka-reassign-partitions.sh.",
            cooler[0]
        ),
    }
}
