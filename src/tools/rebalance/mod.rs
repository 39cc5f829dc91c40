//! Decides where replicas should be. It talks to no broker, and equal layouts give equal plans.

mod draft;
pub mod layout;
mod leaders;
mod load;
mod shards;
#[cfg(test)]
mod tests;

use self::draft::Draft;
use crate::client::PartitionName;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::tools::rebalance::layout::{Layout, Partition, has_node, node_of};
use crate::util::words::counted;

#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub name: PartitionName,
    pub from: Vec<BrokerId>,
    pub to: Vec<BrokerId>,
}

impl Change {
    fn of(partition: &Partition, to: Vec<BrokerId>) -> Option<Self> {
        let Partition { name, replicas, .. } = partition;
        (to != *replicas).then(|| Self { name: name.clone(), from: replicas.clone(), to })
    }

    /// How many nodes must copy the partition. A change of shard or of order costs nothing.
    pub fn copies(&self) -> usize {
        self.to.iter().filter(|&&broker| !has_node(&self.from, node_of(broker))).count()
    }
}

/// Gives each partition its `factor`, if it has one, and evens everything out over the live nodes.
pub fn rebalance(
    layout: &Layout,
    factor: impl Fn(&Partition) -> Option<usize>,
) -> Result<Vec<Change>, String> {
    let mut draft = Draft::new(layout);
    for (index, partition) in layout.partitions.iter().enumerate() {
        let Some(factor) = factor(partition).filter(|&factor| factor != partition.replicas.len()) else {
            continue;
        };
        check_online(partition)?;
        if !draft.resize(index, factor) {
            let live = counted(draft.open_nodes().count() as u64, "node is", "nodes are");
            return Err(format!(
                "a replication factor of {factor} needs as many nodes, and only {live} live"
            ));
        }
    }
    draft.spread_over_racks();
    draft.even_out_replicas();
    draft.even_out_leaders();
    draft.assign_shards(true);
    Ok(draft.changes())
}

/// Replaces each of the node's replicas, and moves no others.
pub fn drain(layout: &Layout, node: NodeId) -> Result<Vec<Change>, String> {
    layout.node(node)?;
    let mut draft = Draft::new(layout);
    let drained = draft.close(node);
    for (index, partition) in layout.partitions.iter().enumerate() {
        if !has_node(&partition.replicas, node) {
            continue;
        }
        check_online(partition)?;
        if !draft.replace(index, drained) {
            let topic = &partition.name.topic;
            let left = draft.open_nodes().count() as u64;
            return Err(format!(
                "topic {topic} has {}, and only {} would be left; add a node, or lower its replication \
                 factor with `raudal cluster rebalance --topic {topic} --replication-factor N`",
                counted(partition.replicas.len() as u64, "replica", "replicas"),
                counted(left, "live node", "live nodes"),
            ));
        }
    }
    draft.assign_shards(false);
    Ok(draft.changes())
}

/// Puts `to` in the place of one replica.
pub fn move_one(
    layout: &Layout,
    partition: &Partition,
    from: Option<NodeId>,
    to: BrokerId,
) -> Result<Option<Change>, String> {
    let name = &partition.name;
    let unknown = || format!("there is no broker {to}");
    let (id, shard) = to.split().ok_or_else(unknown)?;
    let node = layout.node(id).ok().filter(|node| usize::from(shard.0) < node.shards).ok_or_else(unknown)?;
    if !node.is_live {
        return Err(format!("node {id} is down"));
    }
    check_online(partition)?;
    let place_of = |node| partition.replicas.iter().position(|&broker| node_of(broker) == node);
    let place = match (from, place_of(id)) {
        (Some(from), Some(_)) if from != id => Err(format!("node {id} has a replica of {name} already"))?,
        (Some(from), _) => place_of(from).ok_or_else(|| format!("node {from} has no replica of {name}"))?,
        (None, place) => place.unwrap_or(0),
    };
    let replicas = partition.replicas.iter().enumerate().map(|(at, &old)| if at == place { to } else { old });
    Ok(Change::of(partition, replicas.collect()))
}

fn check_online(partition: &Partition) -> Result<(), String> {
    let Partition { name, leader, .. } = partition;
    leader.map(drop).ok_or_else(|| format!("{name} is offline, so there is no leader to copy it from"))
}
