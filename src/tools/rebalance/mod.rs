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
    #[error("there is no partition {0}")]
    UnknownPartition(PartitionName),
    #[error("node {0} is up, so move its replicas with `raudal cluster drain {0}`")]
    NodeUp(NodeId),
    #[error("node {0} is cordoned; `raudal cluster uncordon {0}` lets it take replicas again")]
    NodeCordoned(NodeId),
    #[error("{0} is being reassigned; wait for that, or run `raudal cluster rebalance --cancel`")]
    Moving(PartitionName),
    #[error("the replica of {partition} on node {node} is out of sync or damaged, so it cannot lead")]
    CannotLead { node: NodeId, partition: PartitionName },
    #[error("node {0} is down")]
    NodeDown(NodeId),
    #[error("{0} is offline, so there is no leader to copy it from")]
    Offline(PartitionName),
    #[error("node {node} has a replica of {partition} already")]
    AlreadyReplica { node: NodeId, partition: PartitionName },
    #[error("node {node} has no replica of {partition}")]
    NotReplica { node: NodeId, partition: PartitionName },
    #[error(
        "a replication factor of {factor} needs as many nodes, and only {} live and not cordoned",
        count_with_plural(*.live_nodes as u64, "node is", "nodes are")
    )]
    TooFewNodes { factor: usize, live_nodes: usize },
    #[error(
        "topic {topic} has {}, and only {} would be left; add or uncordon a node, or lower its replication \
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

/// A plan that moves as many replicas off a node as it can.
#[derive(Default)]
pub struct PartialDrain {
    pub changes: Vec<Change>,
    /// The partitions that stay on the node, because they have no leader to copy from.
    pub offline: Vec<PartitionName>,
    /// The partitions that stay on the node, because every node that could take a replica has one.
    pub without_room: Vec<PartitionName>,
}

/// Plans to move every replica off `node`, and moves no other replica.
pub fn drain(layout: &Layout, node: NodeId) -> Result<Vec<Change>, PlanError> {
    let plan = drain_what_can_move(layout, node)?;
    if let Some(name) = plan.offline.first() {
        return Err(PlanError::Offline(name.clone()));
    }
    let Some(name) = plan.without_room.first() else {
        return Ok(plan.changes);
    };
    let others = layout.nodes.iter().filter(|other| other.id != node);
    Err(PlanError::TooFewNodesAfterDrain {
        topic: name.topic.clone(),
        replicas: layout.partition(name)?.replicas.len(),
        nodes_left: others.filter(|other| other.is_live && !other.is_cordoned).count(),
    })
}

/// Plans new copies of the replicas of a node that is down. A partition that cannot be copied holds up no other.
pub fn rebuild(layout: &Layout, node: NodeId) -> Result<PartialDrain, PlanError> {
    if layout.node(node)?.is_live {
        return Err(PlanError::NodeUp(node));
    }
    drain_what_can_move(layout, node)
}

fn drain_what_can_move(layout: &Layout, node: NodeId) -> Result<PartialDrain, PlanError> {
    layout.node(node)?;
    let mut draft = DraftPlan::new(layout);
    let drained = draft.exclude_node(node);
    let mut plan = PartialDrain::default();
    for (index, partition) in layout.partitions.iter().enumerate() {
        if !has_node(&partition.replicas, node) {
            continue;
        }
        if partition.leader.is_none() {
            plan.offline.push(partition.name.clone());
        } else if !draft.replace(index, drained) {
            plan.without_room.push(partition.name.clone());
        }
    }
    draft.assign_shards(false);
    plan.changes = draft.changes();
    Ok(plan)
}

/// Plans to make the replica on `node` the partition's preferred leader. The other replicas keep their order.
pub fn prefer_leader(
    layout: &Layout,
    partition: &Partition,
    node: NodeId,
) -> Result<Option<Change>, PlanError> {
    let name = partition.name.clone();
    if !layout.node(node)?.is_live {
        return Err(PlanError::NodeDown(node));
    }
    if partition.is_moving() {
        return Err(PlanError::Moving(name));
    }
    let mut replicas = partition.replicas.clone();
    let Some(position) = replicas.iter().position(|&broker| node_of(broker) == node) else {
        return Err(PlanError::NotReplica {
            node,
            partition: name,
        });
    };
    if !partition.can_be_led_by(replicas[position]) {
        return Err(PlanError::CannotLead {
            node,
            partition: name,
        });
    }
    replicas[..=position].rotate_right(1);
    Ok(Change::of(partition, replicas))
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
    if node.is_cordoned && !partition.involves(id) {
        return Err(PlanError::NodeCordoned(id));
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
