//! The admin requests that the simulated operator sends: creating topics, reassigning partitions and electing leaders.

use super::client::{Connection, back_off, first_broker};
use super::{Cluster, Partition, SimHost, draw, milestones, one_in, pick, world};
use crate::broker::balancer::{BalancerRequest, Move};
use crate::net::rpc::reply_channel;
use crate::protocol::ids::{BrokerId, NodeId, PartitionIndex, ShardId, TopicIdPartition};
use crate::protocol::wire::*;

/// The default replication factor of the simulated cluster.
const REPLICATION_FACTOR: usize = 3;

impl Cluster {
    /// Creates the scenario's topics.
    pub(super) async fn create_topics(&self) {
        for partitions in self
            .scenario
            .all_partitions()
            .chunk_by(|one, other| one.topic == other.topic)
        {
            self.create_topic(partitions[0].topic, partitions.len()).await;
        }
    }

    /// Creates a topic, and retries until it exists.
    pub(super) async fn create_topic(&self, name: &str, partition_count: usize) {
        let topic = NewTopic {
            name: name.into(),
            num_partitions: partition_count as i32,
            replication_factor: -1,
            configs: self.scenario.topic_settings(name),
            ..Default::default()
        };
        let request = CreateTopicsRequest {
            topics: vec![topic],
            ..Default::default()
        };
        let exists = |response: CreateTopicsResponse| {
            matches!(
                response.topics[0].error_code,
                ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS
            )
        };
        while !self.call_any_node(&request).await.is_some_and(exists) {
            back_off().await;
        }
    }

    /// Moves a random partition to random brokers, or sometimes cancels its reassignment.
    pub(super) async fn reassign(&self) {
        let partition = pick(&self.scenario.all_partitions());
        let mut nodes = self.nodes.clone();
        world(|world| world.random.shuffle(&mut nodes));
        let brokers = nodes[..REPLICATION_FACTOR].iter().map(|node| {
            BrokerId::of(
                NodeId(node.host.0),
                ShardId(draw(0..node.shard_count.get().into()) as u16),
            )
        });
        let replicas = (!one_in(5)).then(|| brokers.collect());
        self.send_reassignment(partition, replicas).await;
    }

    /// Keeps a random partition on its nodes, and moves it to the other shard on each node that has two.
    pub(super) async fn move_between_shards(&self) -> Option<()> {
        let partition = pick(&self.scenario.all_partitions());
        let before = self.partition_metadata(partition).await?.replica_nodes;
        let on_next_shard = |(node, shard): (NodeId, ShardId)| {
            BrokerId::of(
                node,
                ShardId((shard.0 + 1) % self.nodes[usize::from(node.0) - 1].shard_count.get()),
            )
        };
        let after: Vec<_> = before
            .iter()
            .filter_map(|broker| broker.split())
            .map(on_next_shard)
            .collect();
        if after != before
            && after.len() == REPLICATION_FACTOR
            && self.send_reassignment(partition, Some(after)).await
        {
            milestones::record("moved between shards", partition);
        }
        Some(())
    }

    /// Asks a shard to give all of its partitions to the node's other shard, as the balancer would. The
    /// balancer never does so by itself here, because simulated work takes no time.
    pub(super) async fn move_as_balancer(&self) -> Option<()> {
        let topics = self.call_any_node(&MetadataRequest::default()).await?.topics;
        let shards = pick(&self.nodes).balanced_shards.borrow().clone();
        let from = draw(0..2);
        let source = shards.get(from).filter(|_| shards.len() == 2)?;
        let keys = topics.iter().flat_map(|topic| {
            let topic_id = topic.topic_id;
            PartitionIndex::enumerate(&topic.partitions)
                .map(move |(index, _)| TopicIdPartition { topic_id, index })
        });
        let moves = keys.map(|key| Move {
            key,
            from: ShardId(from as u16),
            to: ShardId(1 - from as u16),
            cpu: 0.0,
        });
        // Nobody waits for the reply, so that the next fault can strike during the moves.
        let (reply_to, _) = reply_channel();
        source
            .try_send(BalancerRequest::Move(moves.collect(), reply_to))
            .ok()
    }

    /// Sends one reassignment, and returns whether the controller accepted it. `None` cancels a reassignment.
    async fn send_reassignment(&self, partition: Partition, replicas: Option<Vec<BrokerId>>) -> bool {
        tracing::info!("reassigning {partition:?} to {replicas:?}");
        let partitions = vec![PartitionToReassign {
            partition_index: partition.index,
            replicas,
        }];
        let topics = vec![TopicToReassign {
            name: partition.topic.into(),
            partitions,
        }];
        let response = self
            .call_any_node(&AlterPartitionReassignmentsRequest {
                topics,
                ..Default::default()
            })
            .await;
        let topic = response.and_then(|mut response| response.responses.pop());
        let is_accepted = topic.is_some_and(|topic| !topic.partitions[0].error_code.is_error());
        if is_accepted {
            milestones::record("reassignment accepted", partition);
        }
        is_accepted
    }

    pub(super) async fn elect_preferred_leaders(&self) {
        milestones::record("preferred election", ());
        self.call_any_node(&ElectLeadersRequest::default()).await;
    }

    /// Waits until the metadata of `witness` shows a leader and a full ISR for every partition.
    pub(super) async fn wait_for_full_isrs(&self, witness: SimHost) {
        let has_full_isr = |partition: &MetadataPartition| {
            partition.leader_id != BrokerId::NONE
                && partition.replica_nodes.len() == REPLICATION_FACTOR
                && partition.isr_nodes.len() == REPLICATION_FACTOR
        };
        let fetch_metadata = async || {
            Connection::open(first_broker(witness))
                .await?
                .call(&MetadataRequest::default())
                .await
        };
        loop {
            let topics = fetch_metadata().await.unwrap_or_default().topics;
            if !topics.is_empty()
                && topics
                    .iter()
                    .flat_map(|topic| &topic.partitions)
                    .all(has_full_isr)
            {
                return;
            }
            tracing::debug!("not in sync: {topics:?}");
            back_off().await;
        }
    }
}
