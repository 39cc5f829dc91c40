//! Reads a cluster's nodes and the replicas of its partitions through the admin APIs.

use std::collections::BTreeMap;

use super::PlanError;
use super::usage::Usage;
use crate::client::{self, Cluster, PartitionName};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::{DescribedBroker, MovingPartition};

/// The current placement of a cluster's replicas.
#[derive(Clone, Debug)]
pub struct Layout {
    pub cluster_id: String,
    /// The nodes in order of id. Every replica is on one of them.
    pub nodes: Vec<Node>,
    /// The partitions in order of name.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    /// The address of the node's first shard.
    pub address: String,
    /// The node's rack. A node without one is treated as a rack of its own.
    pub rack: String,
    pub shards: usize,
    pub is_live: bool,
    /// Whether the node must get no new replicas.
    pub is_cordoned: bool,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub name: PartitionName,
    pub is_internal: bool,
    pub leader: Option<BrokerId>,
    /// The replicas as they will be once any reassignment is over. The first is the preferred leader.
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    /// The members of the ISR that Metadata also lists as offline, which is how Raudal shows a replica with batches
    /// that cannot be read.
    pub damaged: Vec<BrokerId>,
    /// The replicas that a reassignment is adding.
    pub adding: Vec<BrokerId>,
    /// The replicas that a reassignment is removing.
    pub removing: Vec<BrokerId>,
    /// This is all zeros until [`Layout::read_usage`] fills it in.
    pub usage: Usage,
}

/// Returns the node that a broker is a shard of, or an id that no node has if the broker id is not valid.
pub fn node_of(broker: BrokerId) -> NodeId {
    broker.split().map_or(NodeId(u16::MAX), |(node, _)| node)
}

/// Returns whether any of the brokers is a shard of `node`.
pub fn has_node(brokers: &[BrokerId], node: NodeId) -> bool {
    brokers.iter().any(|&broker| node_of(broker) == node)
}

/// Returns the ids as plain integers, for printing.
pub fn broker_numbers(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|broker| broker.0).collect()
}

impl Node {
    /// Returns a placeholder for a node that has replicas but is not registered.
    fn absent(id: NodeId) -> Self {
        Self {
            id,
            address: String::new(),
            rack: String::new(),
            shards: 1,
            is_live: false,
            is_cordoned: false,
        }
    }
}

impl Partition {
    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// Returns whether the node holds a replica, including one that a reassignment is adding or removing.
    pub fn involves(&self, node: NodeId) -> bool {
        has_node(&self.replicas, node) || has_node(&self.removing, node)
    }

    /// Returns whether the broker is a replica that is in sync and not damaged.
    pub fn can_be_led_by(&self, broker: BrokerId) -> bool {
        self.isr.contains(&broker) && !self.damaged.contains(&broker)
    }

    /// Returns whether the preferred replica could lead, while another one does.
    pub fn awaits_preferred_leader(&self) -> bool {
        let preferred = self.replicas[0];
        self.can_be_led_by(preferred) && self.leader.is_some_and(|leader| leader != preferred)
    }

    /// Returns whether a replica is missing from the ISR. Replicas that a reassignment is still adding do not count.
    pub fn is_under_replicated(&self) -> bool {
        let mut expected = self.replicas.iter().chain(&self.removing);
        expected.any(|broker| !self.adding.contains(broker) && !self.isr.contains(broker))
    }
}

impl Layout {
    pub fn read(cluster: &mut Cluster) -> client::Result<Self> {
        let moving = cluster.reassignments()?;
        Self::read_with(cluster, moving)
    }

    /// Reads the layout, taking `moving` as the reassignments in progress. Unlike [`Self::read`], this works without a
    /// controller.
    pub fn read_with(
        cluster: &mut Cluster,
        mut moving: BTreeMap<PartitionName, MovingPartition>,
    ) -> client::Result<Self> {
        let mut partitions = Vec::new();
        for topic in cluster.metadata(None)?.topics {
            for found in topic.partitions {
                let name =
                    PartitionName::new(topic.name.as_deref().unwrap_or_default(), found.partition_index);
                // A reassignment in `moving` may have ended before the metadata was read. The replicas are therefore
                // taken from the reassignment, because only that list is sure to agree with the replicas that it adds
                // and removes.
                let not_moving = MovingPartition {
                    replicas: found.replica_nodes,
                    ..Default::default()
                };
                let MovingPartition {
                    replicas,
                    adding_replicas: adding,
                    removing_replicas: removing,
                    ..
                } = moving.remove(&name).unwrap_or(not_moving);
                partitions.push(Partition {
                    name,
                    is_internal: topic.is_internal,
                    leader: Some(found.leader_id).filter(|&leader| leader != BrokerId::NONE),
                    replicas: replicas.into_iter().filter(|id| !removing.contains(id)).collect(),
                    damaged: found
                        .offline_replicas
                        .into_iter()
                        .filter(|id| found.isr_nodes.contains(id))
                        .collect(),
                    isr: found.isr_nodes,
                    adding,
                    removing,
                    usage: Usage::default(),
                });
            }
        }
        partitions.retain(|partition| !partition.replicas.is_empty());
        partitions.sort_by(|a, b| a.name.cmp(&b.name));
        let described = cluster.describe_brokers()?;
        let mut nodes = nodes_of(described.brokers).ok_or_else(|| client::ClientError::Protocol {
            address: format!("cluster {}", described.cluster_id),
            problem: "does not number its brokers as Raudal does".to_owned(),
        })?;
        // Replicas may be assigned to a peer that has not started yet, or to a node that has been unregistered.
        for partition in &partitions {
            for id in partition
                .replicas
                .iter()
                .chain(&partition.removing)
                .copied()
                .map(node_of)
            {
                nodes.entry(id).or_insert_with(|| Node::absent(id));
            }
        }
        Ok(Self {
            cluster_id: described.cluster_id,
            nodes: nodes.into_values().collect(),
            partitions,
        })
    }

    pub fn node(&self, id: NodeId) -> Result<&Node, PlanError> {
        self.nodes
            .iter()
            .find(|node| node.id == id)
            .ok_or(PlanError::UnknownNode(id))
    }

    pub fn partition(&self, name: &PartitionName) -> Result<&Partition, PlanError> {
        let found = self.partitions.iter().find(|partition| partition.name == *name);
        found.ok_or_else(|| PlanError::UnknownPartition(name.clone()))
    }

    /// Drops the partitions of all topics but `topics`. An empty list keeps every topic.
    pub fn keep_topics(&mut self, topics: &[String]) -> Result<(), PlanError> {
        self.partitions
            .retain(|partition| topics.is_empty() || topics.contains(&partition.name.topic));
        for topic in topics {
            if !self
                .partitions
                .iter()
                .any(|partition| partition.name.topic == *topic)
            {
                return Err(PlanError::UnknownTopic(topic.clone()));
            }
        }
        Ok(())
    }
}

/// Groups the brokers into nodes. Returns `None` unless the ids stand for shards that count up from 0 on every node, as
/// Raudal's do.
fn nodes_of(mut brokers: Vec<DescribedBroker>) -> Option<BTreeMap<NodeId, Node>> {
    brokers.sort_by_key(|broker| broker.broker_id);
    let mut nodes = BTreeMap::new();
    for broker in brokers {
        let (id, ShardId(shard)) = broker.broker_id.split()?;
        let node = nodes.entry(id).or_insert_with(|| Node {
            id,
            address: client::address_of(&broker.host, broker.port),
            rack: broker.rack.unwrap_or_else(|| format!("node-{id}")),
            shards: 0,
            is_live: !broker.is_fenced,
            is_cordoned: broker.is_cordoned,
        });
        if node.shards != usize::from(shard) {
            return None;
        }
        node.shards += 1;
    }
    Some(nodes)
}
