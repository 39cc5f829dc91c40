//! Where everything is: a cluster's nodes and its partitions' replicas, as the admin APIs tell them.

use std::collections::BTreeMap;

use crate::client::{self, Cluster, PartitionName};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::{DescribedBroker, MovingPartition};

#[derive(Clone, Debug)]
pub struct Layout {
    pub cluster_id: String,
    /// In order of id. Every replica is on one of them.
    pub nodes: Vec<Node>,
    /// In order of name.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    /// That of its first shard.
    pub address: String,
    pub rack: String,
    pub shards: usize,
    pub is_live: bool,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub name: PartitionName,
    pub is_internal: bool,
    pub leader: Option<BrokerId>,
    /// As they will be once any reassignment is over. The first is the preferred leader.
    pub replicas: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
    /// Those of them that have batches which cannot be read.
    pub damaged: Vec<BrokerId>,
    pub adding: Vec<BrokerId>,
    pub removing: Vec<BrokerId>,
}

pub fn node_of(broker: BrokerId) -> NodeId {
    broker.split().map_or(NodeId(u16::MAX), |(node, _)| node)
}

pub fn has_node(brokers: &[BrokerId], node: NodeId) -> bool {
    brokers.iter().any(|&broker| node_of(broker) == node)
}

pub fn numbers(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|broker| broker.0).collect()
}

impl Node {
    fn absent(id: NodeId) -> Self {
        Self { id, address: String::new(), rack: String::new(), shards: 1, is_live: false }
    }
}

impl Partition {
    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// Whether the node holds a replica, even one that is on its way in or out.
    pub fn involves(&self, node: NodeId) -> bool {
        has_node(&self.replicas, node) || has_node(&self.removing, node)
    }

    /// Replicas that a reassignment is still adding are not expected to be in sync.
    pub fn is_under_replicated(&self) -> bool {
        let mut expected = self.replicas.iter().chain(&self.removing);
        expected.any(|broker| !self.adding.contains(broker) && !self.in_sync.contains(broker))
    }
}

impl Layout {
    pub fn read(cluster: &mut Cluster) -> client::Result<Self> {
        let moving = cluster.reassignments()?;
        Self::read_with(cluster, moving)
    }

    /// As [`Self::read`], but with these reassignments. The rest needs no controller.
    pub fn read_with(
        cluster: &mut Cluster,
        mut moving: BTreeMap<PartitionName, MovingPartition>,
    ) -> client::Result<Self> {
        let mut partitions = Vec::new();
        for topic in cluster.metadata(None)?.topics {
            for found in topic.partitions {
                let name =
                    PartitionName::new(topic.name.as_deref().unwrap_or_default(), found.partition_index);
                // A reassignment may have ended since it was listed, so its own list of replicas goes with it.
                let settled = MovingPartition { replicas: found.replica_nodes, ..Default::default() };
                let MovingPartition {
                    replicas, adding_replicas: adding, removing_replicas: removing, ..
                } = moving.remove(&name).unwrap_or(settled);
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
                    in_sync: found.isr_nodes,
                    adding,
                    removing,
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
        // A peer that has yet to start may have been given replicas, and so may one that is unregistered.
        for partition in &partitions {
            for id in partition.replicas.iter().chain(&partition.removing).copied().map(node_of) {
                nodes.entry(id).or_insert_with(|| Node::absent(id));
            }
        }
        Ok(Self { cluster_id: described.cluster_id, nodes: nodes.into_values().collect(), partitions })
    }

    pub fn node(&self, id: NodeId) -> Result<&Node, String> {
        self.nodes.iter().find(|node| node.id == id).ok_or_else(|| format!("there is no node {id}"))
    }

    /// Forgets all other topics, unless `topics` is empty.
    pub fn keep_topics(&mut self, topics: &[String]) -> Result<(), String> {
        self.partitions.retain(|partition| topics.is_empty() || topics.contains(&partition.name.topic));
        let is_missing = |topic: &&String| self.partitions.iter().all(|found| found.name.topic != **topic);
        topics.iter().find(is_missing).map_or(Ok(()), |topic| Err(format!("there is no topic {topic}")))
    }
}

/// `None` unless the ids stand for shards that count up from 0 on every node.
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
        });
        node.shards = Some(node.shards + 1).filter(|_| node.shards == usize::from(shard))?;
    }
    Some(nodes)
}
