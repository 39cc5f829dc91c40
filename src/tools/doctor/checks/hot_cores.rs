//! Finds a broker that takes far more writes than the others, if moving one of its partitions would help. In Raudal,
//! each broker runs on one core.

use std::collections::BTreeMap;

use super::MIB;
use crate::client::PartitionName;
use crate::protocol::ids::BrokerId;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Partition};
use crate::util::words::{format_size, shell_operand};

const MIN_RECENT_BYTES: f64 = 64.0 * MIB;
const TIMES_THE_OTHERS: f64 = 3.0;
/// If one partition causes more than this share of a core's load, moving it would only make another core hot.
const MAX_SHARE_OF_ONE_PARTITION: f64 = 0.8;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    find_hot_core(snapshot).into_iter().collect()
}

/// Returns the bytes that each broker recently took as a leader. A broker with a partition whose traffic is unknown
/// is left out, because it would otherwise look idle and be suggested as a destination.
fn recent_bytes_by_leader(snapshot: &ClusterSnapshot) -> BTreeMap<BrokerId, f64> {
    let mut loads: BTreeMap<_, f64> = snapshot.uncordoned_brokers().map(|id| (id, 0.0)).collect();
    for (_, _, partition) in snapshot.partitions() {
        let Some(leader) = partition.leader else { continue };
        if let Some(bytes) = partition.recent_bytes() {
            loads.entry(leader).and_modify(|load| *load += bytes);
        } else {
            loads.remove(&leader);
        }
    }
    loads
}

fn find_hot_core(snapshot: &ClusterSnapshot) -> Option<Finding> {
    let mut loads = recent_bytes_by_leader(snapshot);
    let (&hottest, &bytes) = loads.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
    loads.remove(&hottest);
    let mean_bytes = loads.values().sum::<f64>() / loads.len() as f64;
    if loads.is_empty() || bytes < MIN_RECENT_BYTES.max(mean_bytes * TIMES_THE_OTHERS) {
        return None;
    }
    let led = snapshot
        .partitions()
        .filter(|(_, _, partition)| partition.leader == Some(hottest));
    let led = led.filter_map(|(name, _, partition)| Some((partition.recent_bytes()?, name, partition)));
    let (partition_bytes, name, partition) = led.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let mut cooler: Vec<_> = loads
        .into_iter()
        .filter(|(_, load)| load + partition_bytes < bytes)
        .collect();
    cooler.sort_by(|a, b| a.1.total_cmp(&b.1));
    if partition_bytes > bytes * MAX_SHARE_OF_ONE_PARTITION || cooler.is_empty() {
        return None;
    }
    Some(Finding {
        id: "hot-core",
        severity: Severity::Warning,
        subject: format!("broker {hottest}"),
        evidence: format!(
            "it took about {} in the last minute, {} of that in {name}; the mean of the other brokers is {}",
            format_size(bytes),
            format_size(partition_bytes),
            format_size(mean_bytes),
        ),
        figures: [("bytes", bytes as i64), ("mean_bytes", mean_bytes as i64)].into(),
        remedy: remedy(
            snapshot,
            hottest,
            &name,
            partition,
            cooler.iter().map(|&(id, _)| id).collect(),
        ),
    })
}

/// Returns advice on moving the partition from `hottest` to one of the `cooler` brokers, of which the least loaded
/// comes first.
fn remedy(
    snapshot: &ClusterSnapshot,
    hottest: BrokerId,
    name: &PartitionName,
    partition: &Partition,
    cooler: Vec<BrokerId>,
) -> String {
    // A node that has a follower of the partition is no destination, because `raudal cluster move --from` refuses to
    // give a node a second replica.
    let has_follower = |node| {
        partition
            .replicas
            .iter()
            .any(|&id| id != hottest && snapshot.node_of(id) == node)
    };
    let destinations = cooler
        .iter()
        .filter(|&&id| !has_follower(snapshot.node_of(id)) && !snapshot.is_kafka());
    // Another shard of the same node is preferred, because no data has to be copied.
    let destination = destinations.min_by_key(|&&id| snapshot.node_of(id) != snapshot.node_of(hottest));
    let follower = (cooler.iter()).find(|id| partition.isr.contains(id) && !snapshot.is_kafka());
    let operands = format!("{} {}", shell_operand(&name.topic), name.partition);
    match (destination, follower) {
        (Some(to), _) => {
            let from = snapshot.node_of(hottest);
            format!("Run `raudal cluster move --from {from} --to {to} {operands}`.")
        }
        (None, Some(&to)) => format!(
            "Run `raudal cluster lead --to {} {operands}`.",
            snapshot.node_of(to)
        ),
        (None, None) => format!(
            "Make broker {} the first replica of {name} with kafka-reassign-partitions.sh.",
            cooler[0]
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_leadership_is_handed_over_if_every_node_has_a_replica() {
        let brokers = [1, 2, 3].map(BrokerId);
        let partition = Partition {
            replicas: brokers.into(),
            isr: brokers.into(),
            ..Default::default()
        };
        let (snapshot, name) = (ClusterSnapshot::default(), PartitionName::new("orders", 4));
        assert_eq!(
            remedy(
                &snapshot,
                brokers[0],
                &name,
                &partition,
                vec![brokers[2], brokers[1]]
            ),
            "Run `raudal cluster lead --to 3 orders 4`."
        );
    }
}
