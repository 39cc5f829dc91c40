//! Plans where replicas should be. Planning sends no request, and the same layout always gives the same plan.

mod draft;
pub mod layout;
mod leaders;
mod load;
mod shards;
mod swaps;
#[cfg(test)]
mod tests;
pub mod usage;

use self::draft::DraftPlan;
use crate::client::PartitionName;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::tools::rebalance::layout::{Layout, Partition, has_node, node_of};
use crate::util::words::count_with_plural;

/// Why a plan cannot be made.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("there is no node {0}")]
    UnknownNode(NodeId),
    #[error("there is no broker {0}")]
    UnknownBroker(BrokerId),
    #[error("there is no topic {0}")]
    UnknownTopic(String),
    #[error("node {0} is down")]
    NodeDown(NodeId),
    #[error("{0} is offline, so there is no leader to copy it from")]
    Offline(PartitionName),
    #[error("node {node} has a replica of {partition} already")]
    AlreadyReplica { node: NodeId, partition: PartitionName },
    #[error("node {node} has no replica of {partition}")]
    NotReplica { node: NodeId, partition: PartitionName },
    #[error(
        "a replication factor of {factor} needs as many nodes, and only {} live",
        count_with_plural(*.live_nodes as u64, "node is", "nodes are")
    )]
    TooFewNodes { factor: usize, live_nodes: usize },
    #[error(
        "topic {topic} has {}, and only {} would be left; add a node, or lower its replication \
         factor with `raudal cluster rebalance --topic {topic} --replication-factor N`",
        count_with_plural(*.replicas as u64, "replica", "replicas"),
        count_with_plural(*.nodes_left as u64, "live node", "live nodes")
    )]
    TooFewNodesAfterDrain {
        topic: String,
        replicas: usize,
        nodes_left: usize,
    },
}

/// A reassignment of one partition, with its replicas before and after.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub name: PartitionName,
    pub from: Vec<BrokerId>,
    pub to: Vec<BrokerId>,
}

impl Change {
    /// Returns the change that gives the partition the replicas `to`, or `None` if it has them already.
    fn of(partition: &Partition, to: Vec<BrokerId>) -> Option<Self> {
        let Partition { name, replicas, .. } = partition;
        (to != *replicas).then(|| Self {
            name: name.clone(),
            from: replicas.clone(),
            to,
        })
    }

    /// Returns how many nodes must copy the partition. A change of shard or of the replicas' order needs no copy.
    pub fn copies(&self) -> usize {
        self.to
            .iter()
            .filter(|&&broker| !has_node(&self.from, node_of(broker)))
            .count()
    }
}

/// Plans an even spread of replicas, leaders, bytes and traffic over the live nodes and their shards. A partition for
/// which `factor` returns a number also gets that replication factor.
pub fn rebalance(
    layout: &Layout,
    factor: impl Fn(&Partition) -> Option<usize>,
) -> Result<Vec<Change>, PlanError> {
    let mut draft = DraftPlan::new(layout);
    for (index, partition) in layout.partitions.iter().enumerate() {
        let Some(factor) = factor(partition).filter(|&factor| factor != partition.replicas.len()) else {
            continue;
        };
        check_online(partition)?;
        if !draft.resize(index, factor) {
            return Err(PlanError::TooFewNodes {
                factor,
                live_nodes: draft.eligible_nodes().count(),
            });
        }
    }
    draft.spread_over_racks();
    // A swap can open a way to even out the numbers that the racks or the partitions' replicas had blocked.
    loop {
        draft.even_out_replicas();
        draft.even_out_leaders();
        if !draft.even_out_usage() {
            break;
        }
    }
    draft.assign_shards(true);
    Ok(draft.changes())
}

/// Plans to move every replica off `node`, and moves no other replica.
pub fn drain(layout: &Layout, node: NodeId) -> Result<Vec<Change>, PlanError> {
    layout.node(node)?;
    let mut draft = DraftPlan::new(layout);
    let drained = draft.exclude_node(node);
    for (index, partition) in layout.partitions.iter().enumerate() {
        if !has_node(&partition.replicas, node) {
            continue;
        }
        check_online(partition)?;
        if !draft.replace(index, drained) {
            return Err(PlanError::TooFewNodesAfterDrain {
                topic: partition.name.topic.clone(),
                replicas: partition.replicas.len(),
                nodes_left: draft.eligible_nodes().count(),
            });
        }
    }
    draft.assign_shards(false);
    Ok(draft.changes())
}

/// Plans to replace one replica of the partition with the broker `to`. The replica that is replaced is the one on the
/// node `from`. Without `from`, it is the one on the same node as `to`, or else the preferred leader.
pub fn move_one(
    layout: &Layout,
    partition: &Partition,
    from: Option<NodeId>,
    to: BrokerId,
) -> Result<Option<Change>, PlanError> {
    let name = &partition.name;
    let unknown = || PlanError::UnknownBroker(to);
    let (id, shard) = to.split().ok_or_else(unknown)?;
    let node = layout
        .node(id)
        .ok()
        .filter(|node| usize::from(shard.0) < node.shards)
        .ok_or_else(unknown)?;
    if !node.is_live {
        return Err(PlanError::NodeDown(id));
    }
    check_online(partition)?;
    let position_of = |node| {
        partition
            .replicas
            .iter()
            .position(|&broker| node_of(broker) == node)
    };
    let position = match (from, position_of(id)) {
        (Some(from), Some(_)) if from != id => {
            return Err(PlanError::AlreadyReplica {
                node: id,
                partition: name.clone(),
            });
        }
        (Some(from), _) => position_of(from).ok_or_else(|| PlanError::NotReplica {
            node: from,
            partition: name.clone(),
        })?,
        (None, position) => position.unwrap_or(0),
    };
    let mut replicas = partition.replicas.clone();
    if let Some(replaced) = replicas.get_mut(position) {
        *replaced = to;
    }
    Ok(Change::of(partition, replicas))
}

fn check_online(partition: &Partition) -> Result<(), PlanError> {
    match partition.leader {
        Some(_) => Ok(()),
        None => Err(PlanError::Offline(partition.name.clone())),
    }
}
