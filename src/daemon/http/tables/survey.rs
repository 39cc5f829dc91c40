//! Decides what the dashboard can say about the state of each node and partition.
//!
//! The metadata alone is not enough. Only a controller can change it, so without one it goes on listing dead nodes as
//! live and their replicas as in sync. A survey therefore checks that this node is in touch with a controller, and asks
//! each node directly.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::broker::replicas::Lease;
use crate::broker::rpc::LogOffsetsRequest;
use crate::daemon::http::collector::{MetricsCollector, REQUEST_TIMEOUT};
use crate::metadata::{Image, Node, Partition};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};

/// The most nodes that are asked at once. It leaves room in a shard's queue for the HTTP thread's other requests.
const NODES_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Live,
    /// The controller has fenced the node.
    Down,
    /// The node did not answer this one, and is not known to be fenced.
    #[serde(rename = "not answering")]
    NotAnswering,
    /// The node's process answers, but without a controller it is unknown whether the node serves clients.
    Answering,
    Unknown,
}

/// The states are listed with the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PartitionState {
    Offline,
    Damaged,
    UnderReplicated,
    Unknown,
    Moving,
    #[serde(rename = "in sync")]
    InSync,
}

/// Counts the partitions in each state. The worst state comes first.
pub fn count_states(states: impl Iterator<Item = PartitionState>) -> Vec<(PartitionState, usize)> {
    let mut counts = BTreeMap::new();
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts.into_iter().collect()
}

/// The cluster's metadata, and the evidence of how far it can be trusted.
#[derive(Default)]
pub struct Survey {
    pub image: Arc<Image>,
    /// The active controller, or `None` if this node is not in touch with one, so that the image may be out of date.
    pub controller: Option<NodeId>,
    /// Whether each node that was asked has answered.
    pub answers: BTreeMap<NodeId, bool>,
}

impl Survey {
    pub async fn take(collector: &MetricsCollector, lease: &Lease, image: Arc<Image>) -> Self {
        let has_lease = || lease.is_held(std::time::Instant::now());
        // A node that is only a controller has no brokers to ask, and brokers need not accept its requests.
        let asked = image.nodes.values().filter(|node| {
            let is_known_down = node.is_fenced && has_lease();
            !is_known_down && !node.shards.is_empty() && !collector.config.is_controller_only
        });
        let questions = stream::iter(asked).map(async |node| {
            let broker = BrokerId::of(node.id, ShardId(0));
            let deadline = Instant::now() + REQUEST_TIMEOUT;
            let reply = collector.send(deadline, broker, LogOffsetsRequest::default());
            (node.id, reply.await.is_some())
        });
        let answers = questions.buffer_unordered(NODES_AT_ONCE).collect();
        let (shards, answers) = join(collector.shard_metrics(), answers).await;
        let quorum = shards.first().and_then(|shard| shard.metrics.quorum);
        Self {
            controller: quorum.and_then(|quorum| quorum.leader).filter(|_| has_lease()),
            answers,
            image,
        }
    }

    pub fn node_state(&self, node: &Node) -> NodeState {
        match (self.controller, self.answers.get(&node.id)) {
            (Some(_), _) if node.is_fenced => NodeState::Down,
            (_, Some(false)) => NodeState::NotAnswering,
            (Some(_), _) => NodeState::Live,
            (None, Some(true)) => NodeState::Answering,
            (None, None) => NodeState::Unknown,
        }
    }

    pub fn partition_state(&self, partition: &Partition) -> PartitionState {
        let is_silent = |node| self.answers.get(node) == Some(&false);
        if self.controller.is_none() {
            PartitionState::Unknown
        } else if !partition.has_leader() {
            PartitionState::Offline
        } else if !partition.damaged_replicas.is_empty() {
            PartitionState::Damaged
        } else if partition.is_under_replicated() {
            PartitionState::UnderReplicated
        } else if partition.isr.iter().any(is_silent) {
            PartitionState::Unknown
        } else if partition.is_reassigning() {
            PartitionState::Moving
        } else {
            PartitionState::InSync
        }
    }

    fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.image.topics.values().flat_map(|topic| &topic.partitions)
    }

    /// Returns the body of `/dashboard/cluster`.
    pub fn to_json(&self) -> Value {
        json!({
            "id": (!self.image.nodes.is_empty()).then(|| self.image.reported_cluster_id()),
            "has_controller": self.controller.is_some(),
            "nodes": self.nodes_json(),
            "topic_count": self.image.topics.len(),
            "partitions": count_states(self.partitions().map(|partition| self.partition_state(partition))),
        })
    }

    /// Lists the nodes, with those that are not live first.
    fn nodes_json(&self) -> Vec<Value> {
        let mut counts_by_node = BTreeMap::<NodeId, ReplicaCounts>::new();
        for partition in self.partitions() {
            for replica in &partition.replicas {
                let counts = counts_by_node.entry(replica.node).or_default();
                counts.replicas += 1;
                counts.leaders += usize::from(partition.leader == replica.node);
            }
        }
        let mut nodes: Vec<_> = self.image.nodes.values().collect();
        nodes.sort_by_key(|node| matches!(self.node_state(node), NodeState::Live | NodeState::Answering));
        let nodes = nodes.into_iter().map(|node| {
            let counts = counts_by_node.get(&node.id).copied().unwrap_or_default();
            json!({
                "id": node.id.0,
                "address": node.shards.first().map(ToString::to_string),
                "rack": node.rack,
                "shards": node.shards.len(),
                "state": self.node_state(node),
                "is_cordoned": node.is_cordoned,
                "is_controller": self.controller == Some(node.id),
                "replicas": counts.replicas,
                "leaders": self.controller.map(|_| counts.leaders),
            })
        });
        nodes.collect()
    }
}

#[derive(Clone, Copy, Default)]
struct ReplicaCounts {
    replicas: usize,
    leaders: usize,
}
