//! What an operator asks of the cluster.

use super::client::{Connection, back_off, first_broker};
use super::{Cluster, Host, Partition, draw, milestones, one_in, pick, world};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::*;

const FACTOR: usize = 3;

impl Cluster {
    pub(super) async fn create_topics(&self) {
        for partitions in self.scenario.all_partitions().chunk_by(|one, other| one.topic == other.topic) {
            self.create_topic(partitions[0].topic, partitions.len(), partitions[0].topic_settings()).await;
        }
    }

    pub(super) async fn create_topic(&self, name: &str, partition_count: usize, settings: &[(&str, &str)]) {
        let setting =
            |&(name, value): &(&str, &str)| NewTopicConfig { name: name.into(), value: Some(value.into()) };
        let topic = NewTopic {
            name: name.into(),
            num_partitions: partition_count as i32,
            replication_factor: -1,
            configs: settings.iter().map(setting).collect(),
            ..Default::default()
        };
        let request = CreateTopicsRequest { topics: vec![topic], ..Default::default() };
        let exists = |response: CreateTopicsResponse| {
            matches!(response.topics[0].error_code, ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS)
        };
        while !self.ask(&request).await.is_some_and(exists) {
            back_off().await;
        }
    }

    /// Moves a partition to other nodes or shards, or cancels its move.
    pub(super) async fn reassign(&self) {
        let partition = pick(&self.scenario.all_partitions());
        let mut nodes = self.nodes.clone();
        world(|world| world.random.shuffle(&mut nodes));
        let brokers = nodes[..FACTOR].iter().map(|node| {
            BrokerId::of(NodeId(node.host.0), ShardId(draw(0..node.shard_count.get().into()) as u16))
        });
        let replicas = (!one_in(5)).then(|| brokers.collect());
        self.assign(partition, replicas).await;
    }

    /// Keeps a partition on its nodes, and moves it to the other shard of those that have two.
    pub(super) async fn move_between_shards(&self) -> Option<()> {
        let partition = pick(&self.scenario.all_partitions());
        let before = self.locate(partition).await?.replica_nodes;
        let on_next_shard = |(node, shard): (NodeId, ShardId)| {
            BrokerId::of(node, ShardId((shard.0 + 1) % self.nodes[usize::from(node.0) - 1].shard_count.get()))
        };
        let after: Vec<_> = before.iter().filter_map(|broker| broker.split()).map(on_next_shard).collect();
        if after != before && after.len() == FACTOR && self.assign(partition, Some(after)).await {
            milestones::note("moved between shards", partition);
        }
        Some(())
    }

    /// Says whether the controller has accepted it.
    async fn assign(&self, partition: Partition, replicas: Option<Vec<BrokerId>>) -> bool {
        tracing::info!("reassigning {partition:?} to {replicas:?}");
        let partitions = vec![PartitionToReassign { partition_index: partition.index, replicas }];
        let topics = vec![TopicToReassign { name: partition.topic.into(), partitions }];
        let response = self.ask(&AlterPartitionReassignmentsRequest { topics, ..Default::default() }).await;
        let topic = response.and_then(|mut response| response.responses.pop());
        let is_accepted = topic.is_some_and(|topic| !topic.partitions[0].error_code.is_error());
        if is_accepted {
            milestones::note("reassignment accepted", partition);
        }
        is_accepted
    }

    pub(super) async fn elect_preferred_leaders(&self) {
        milestones::note("preferred election", ());
        self.ask(&ElectLeadersRequest::default()).await;
    }

    /// Waits until `witness` says that every partition has a leader, and all its replicas in sync.
    pub(super) async fn in_sync(&self, witness: Host) {
        let is_whole = |partition: &MetadataPartition| {
            partition.leader_id != BrokerId::NONE
                && (partition.replica_nodes.len(), partition.isr_nodes.len()) == (FACTOR, FACTOR)
        };
        let ask =
            async || Connection::open(first_broker(witness)).await?.call(&MetadataRequest::default()).await;
        loop {
            let topics = ask().await.unwrap_or_default().topics;
            if !topics.is_empty() && topics.iter().flat_map(|topic| &topic.partitions).all(is_whole) {
                return;
            }
            tracing::debug!("not in sync: {topics:?}");
            back_off().await;
        }
    }
}
