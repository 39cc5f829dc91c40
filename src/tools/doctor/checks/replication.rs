//! Nodes that are down, and partitions that lack a leader or copies in both samples.

use std::collections::BTreeSet;

use crate::client::PartitionName;
use crate::tools::doctor::observed::{Observed, Partition, Topic};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{count, some};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Offline,
    BelowMinimum,
    Short,
}

pub fn check(seen: &Observed) -> Vec<Finding> {
    let down: BTreeSet<_> = seen.fenced.iter().map(|&id| seen.node_of(id)).collect();
    let states = [State::Offline, State::BelowMinimum, State::Short];
    let nodes = down.into_iter().map(|node| node_down(seen, node));
    nodes.chain(states.into_iter().filter_map(|state| partitions_in(seen, state))).collect()
}

fn state_of(topic: &Topic, partition: &Partition) -> Option<State> {
    let minimum = topic.settings.limit("min.insync.replicas").unwrap_or(1.0);
    match partition {
        Partition { is_offline: true, .. } => Some(State::Offline),
        Partition { behind, .. } if behind.is_empty() => None,
        Partition { in_sync, .. } if (in_sync.len() as f64) < minimum => Some(State::BelowMinimum),
        _ => Some(State::Short),
    }
}

fn node_down(seen: &Observed, node: i32) -> Finding {
    let is_there = |partition: &Partition| partition.replicas.iter().any(|&id| seen.node_of(id) == node);
    let replicas = seen.partitions().filter(|(_, _, partition)| is_there(partition)).count();
    let retire = match seen.is_kafka() {
        true => format!(
            "move its replicas with kafka-reassign-partitions.sh, and run `kafka-cluster.sh unregister --id {node}`"
        ),
        false => format!("run `raudal cluster drain {node}` and `raudal cluster unregister {node}`"),
    };
    Finding {
        id: "node-down",
        severity: Severity::Warning,
        subject: format!("node {node}"),
        evidence: format!("the controller has fenced it, and it holds {}", count(replicas, "replica")),
        figures: [("replicas", replicas as i64)].into(),
        remedy: format!("Start it. If it is gone for good, {retire}."),
    }
}

fn partitions_in(seen: &Observed, state: State) -> Option<Finding> {
    let found: Vec<_> =
        seen.partitions().filter(|(_, topic, partition)| state_of(topic, partition) == Some(state)).collect();
    let missing = found.iter().flat_map(|(_, _, partition)| match state {
        State::Offline => &partition.replicas,
        _ => &partition.behind,
    });
    let nodes: BTreeSet<_> = missing.map(|&id| seen.node_of(id)).collect();
    let (id, effect) = match state {
        State::Offline => ("partition-offline", "no leader, so nobody can read or write there"),
        State::BelowMinimum => {
            ("below-min-insync", "fewer replicas in sync than min.insync.replicas, so acks=all is refused")
        }
        State::Short => ("under-replicated", "replicas out of sync, so fewer failures can be survived"),
    };
    let describe = |(name, _, partition): &(PartitionName, _, &Partition)| match state {
        State::Offline => name.to_string(),
        _ => format!("{name} ({} of {} in sync)", partition.in_sync.len(), partition.replicas.len()),
    };
    let total = seen.partitions().count();
    let first = nodes.first()?;
    let next = match (state, seen.is_kafka()) {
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
        severity: Severity::critical_if(state != State::Short),
        subject: count(found.len(), "partition"),
        evidence: format!("{} of {total} had {effect}: {}", found.len(), some(found.iter().map(describe))),
        figures: [("partitions", found.len() as i64), ("nodes", nodes.len() as i64)].into(),
        remedy: format!(
            "Start node {}, or look in its log for a full disk or a lost link. {next}.",
            some(&nodes)
        ),
    })
}
