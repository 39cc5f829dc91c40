//! Finds nodes that are down, and partitions that were offline or under-replicated both at the start and at the end of
//! the examination.

use std::collections::BTreeSet;

use crate::client::PartitionName;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Partition, Topic};
use crate::util::words::{count, list_briefly};

/// The ways in which a partition can be unhealthy, from the worst to the mildest.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Offline,
    UnderMinIsr,
    UnderReplicated,
}

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let down: BTreeSet<_> = snapshot.fenced.iter().map(|&id| snapshot.node_of(id)).collect();
    let states = [State::Offline, State::UnderMinIsr, State::UnderReplicated];
    let nodes = down.into_iter().map(|node| node_down(snapshot, node));
    nodes
        .chain(
            states
                .into_iter()
                .filter_map(|state| partitions_in_state(snapshot, state)),
        )
        .collect()
}

/// Returns what is wrong with the partition, or `None` if it is healthy.
fn state_of(topic: &Topic, partition: &Partition) -> Option<State> {
    let minimum = topic.settings.limit("min.insync.replicas").unwrap_or(1.0);
    match partition {
        Partition { is_offline: true, .. } => Some(State::Offline),
        Partition { out_of_sync, .. } if out_of_sync.is_empty() => None,
        Partition { isr, .. } if (isr.len() as f64) < minimum => Some(State::UnderMinIsr),
        _ => Some(State::UnderReplicated),
    }
}

fn node_down(snapshot: &ClusterSnapshot, node: i32) -> Finding {
    let has_replica_on_node =
        |partition: &Partition| partition.replicas.iter().any(|&id| snapshot.node_of(id) == node);
    let replicas = snapshot
        .partitions()
        .filter(|(_, _, partition)| has_replica_on_node(partition))
        .count();
    let retire = match snapshot.is_kafka() {
        true => format!(
            "move its replicas with kafka-reassign-partitions.sh, and run `kafka-cluster.sh unregister --id {node}`"
        ),
        false => format!("run `raudal cluster rebuild {node}` and `raudal cluster unregister {node}`"),
    };
    Finding {
        id: "node-down",
        severity: Severity::Warning,
        subject: format!("node {node}"),
        evidence: format!(
            "the controller has fenced it, and it holds {}",
            count(replicas, "replica")
        ),
        figures: [("replicas", replicas as i64)].into(),
        remedy: format!("Start it. If it is gone for good, {retire}."),
    }
}

/// Returns one finding for all the partitions that are in `state`, or `None` if there are none.
fn partitions_in_state(snapshot: &ClusterSnapshot, state: State) -> Option<Finding> {
    let found: Vec<_> = snapshot
        .partitions()
        .filter(|(_, topic, partition)| state_of(topic, partition) == Some(state))
        .collect();
    let missing = found.iter().flat_map(|(_, _, partition)| match state {
        State::Offline => &partition.replicas,
        _ => &partition.out_of_sync,
    });
    let nodes: BTreeSet<_> = missing.map(|&id| snapshot.node_of(id)).collect();
    let (id, effect) = match state {
        State::Offline => (
            "partition-offline",
            "no leader, so nobody can read or write there",
        ),
        State::UnderMinIsr => (
            "below-min-insync",
            "fewer replicas in sync than min.insync.replicas, so acks=all is refused",
        ),
        State::UnderReplicated => (
            "under-replicated",
            "replicas out of sync, so fewer failures can be survived",
        ),
    };
    let describe = |(name, _, partition): &(PartitionName, _, &Partition)| match state {
        State::Offline => name.to_string(),
        _ => format!(
            "{name} ({} of {} in sync)",
            partition.isr.len(),
            partition.replicas.len()
        ),
    };
    let total = snapshot.partitions().count();
    let first = nodes.first()?;
    let next_step = match (state, snapshot.is_kafka()) {
        (State::Offline, false) => {
            "If their data is gone for good, `raudal cluster accept-loss --all` goes on with what is left"
                .to_owned()
        }
        (State::Offline, true) => {
            "If their data is gone for good, unclean.leader.election.enable=true on the topic \
                                elects any live replica, and loses what that lacks"
                .to_owned()
        }
        (_, true) => {
            "`kafka-topics.sh --describe --under-replicated-partitions` lists what is left".to_owned()
        }
        (_, false) => format!(
            "`raudal cluster status --wait` waits for the copies, and `raudal cluster drain {first}` moves them \
             to other nodes"
        ),
    };
    Some(Finding {
        id,
        severity: Severity::critical_if(state != State::UnderReplicated),
        subject: count(found.len(), "partition"),
        evidence: format!(
            "{} of {total} had {effect}: {}",
            found.len(),
            list_briefly(found.iter().map(describe))
        ),
        figures: [("partitions", found.len() as i64), ("nodes", nodes.len() as i64)].into(),
        remedy: format!(
            "Start node {}, or look in its log for a full disk or a lost link. {next_step}.",
            list_briefly(&nodes)
        ),
    })
}
