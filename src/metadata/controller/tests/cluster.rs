//! A test fixture with several nodes and one topic, whose methods run the controller's operations.

use super::*;
use crate::metadata::{LogEnd, NodeInEpoch, Partition, ProtocolUpgrade, ProtocolVersion};
use crate::protocol::ids::{NodeEpoch, Offset, PartitionIndex, ShardId, TopicIdPartition, Uuid};
use crate::protocol::wire::{
    AlterPartitionReassignmentsRequest, ElectLeadersRequest, PartitionToReassign, UnregisterBrokerRequest,
    election_type,
};
use crate::storage::share_state::ShareVersion;

pub const TOPIC: &str = "t";

#[derive(Default)]
pub struct Cluster {
    pub image: Image,
    config: NodeConfig,
    /// The number of registrations so far, which serves as the next node epoch.
    starts: u64,
}

impl Cluster {
    /// Registers one node for each letter of `racks`, with ids from 1 and that letter as its rack.
    pub fn new(racks: &str, shards: usize) -> Self {
        let mut cluster = Self::default();
        cluster.config.peers = (1..=3).map(|id| (NodeId(id), Address::default())).collect();
        cluster.config.apply_cluster_defaults();
        for (id, rack) in (1..).map(NodeId).zip(racks.chars()) {
            let shards = vec![Address::default(); shards];
            cluster.register(
                Node {
                    id,
                    rack: rack.into(),
                    shards,
                    ..Node::default()
                },
                NodeEpoch::NONE,
            );
        }
        cluster
    }

    /// Returns a cluster of three nodes with one partition, whose replicas are on `brokers`.
    pub fn with_partition(brokers: &[i32]) -> Self {
        let mut cluster = Self::new("abc", 2);
        let assignments = vec![ReplicaAssignment {
            partition_index: 0,
            broker_ids: broker_ids(brokers),
        }];
        cluster.create(-1, -1, assignments);
        cluster
    }

    pub fn with_leases(mut self) -> Self {
        self.run(|proposal| {
            proposal.add(ProtocolUpgrade {
                version: ProtocolVersion::LEASES,
            })
        });
        self
    }

    fn run<T>(&mut self, decide: impl FnOnce(&mut Proposal<'_>) -> T) -> T {
        decide_on(&mut self.image, &self.config, decide)
    }

    pub fn create(
        &mut self,
        num_partitions: i32,
        replication_factor: i16,
        assignments: Vec<ReplicaAssignment>,
    ) {
        assert_eq!(
            self.try_create(num_partitions, replication_factor, assignments),
            ErrorCode::NONE
        );
    }

    pub fn try_create(
        &mut self,
        num_partitions: i32,
        replication_factor: i16,
        assignments: Vec<ReplicaAssignment>,
    ) -> ErrorCode {
        let name = TOPIC.to_owned();
        let topics = vec![NewTopic {
            name,
            num_partitions,
            replication_factor,
            assignments,
            configs: vec![],
        }];
        let reply = self.run(|proposal| {
            CreateTopicsRequest {
                topics,
                ..Default::default()
            }
            .decide(proposal)
        });
        reply.topics[0].error_code
    }

    fn register(&mut self, node: Node, clean_epoch: NodeEpoch) {
        self.starts += 1;
        let node = Node {
            epoch: NodeEpoch(self.starts),
            is_fenced: false,
            has_stopped: false,
            ..node
        };
        self.run(|proposal| RegisterNode { node, clean_epoch }.decide(proposal));
    }

    fn node(&self, id: u16) -> Node {
        self.image.nodes[&NodeId(id)].clone()
    }

    pub fn fence(&mut self, ids: &[u16]) {
        ids.iter()
            .for_each(|&id| self.run(|proposal| proposal.set_fenced(NodeId(id), true)));
    }

    pub fn unregister(&mut self, id: u16) {
        let request = UnregisterBrokerRequest {
            broker_id: BrokerId(id.into()),
            is_forced: false,
        };
        assert_eq!(
            self.run(|proposal| request.decide(proposal)).error_code,
            ErrorCode::NONE
        );
    }

    pub fn restart_cleanly(&mut self, id: u16) {
        self.register(self.node(id), self.node(id).epoch);
    }

    pub fn restart_uncleanly(&mut self, id: u16) {
        self.register(self.node(id), NodeEpoch::NONE);
    }

    pub fn restart_with_one_shard(&mut self, id: u16) {
        let mut node = self.node(id);
        node.shards.truncate(1);
        self.register(node, NodeEpoch::NONE);
    }

    pub fn restart_wiped(&mut self, id: u16) {
        self.register(
            Node {
                directory_id: Uuid::generate(|| fastrand::u64(..)),
                ..self.node(id)
            },
            NodeEpoch::NONE,
        );
    }

    pub fn partition(&self) -> &Partition {
        &self.image.topics[TOPIC].partitions[0]
    }

    pub fn leader(&self) -> Option<u16> {
        self.partition().has_leader().then_some(self.partition().leader.0)
    }

    pub fn in_epoch(&self, id: u16) -> NodeInEpoch {
        NodeInEpoch {
            id: NodeId(id),
            epoch: self.node(id).epoch,
        }
    }

    fn report(&mut self, sender: u16, report: ReplicaReport) {
        let topic_id = self.image.topics[TOPIC].id;
        let &Partition {
            leader_epoch,
            partition_epoch: epoch,
            ..
        } = self.partition();
        let reports = vec![ReplicaReport {
            topic_id,
            leader_epoch,
            partition_epoch: epoch,
            ..report
        }];
        let sender = self.in_epoch(sender);
        self.run(|proposal| ReportReplicas { sender, reports }.decide(proposal));
    }

    pub fn propose_isr(&mut self, followers: &[NodeInEpoch]) {
        self.report(
            self.leader().unwrap(),
            ReplicaReport {
                new_isr: Some(followers.to_vec()),
                ..ReplicaReport::default()
            },
        );
    }

    /// Reports that the leader offers the partition to the node `id`.
    pub fn hand_over(&mut self, id: u16) {
        self.report(
            self.leader().unwrap(),
            ReplicaReport {
                hands_over_to: NodeId(id),
                ..ReplicaReport::default()
            },
        );
    }

    /// Reports that the balancer of the node `id` wants to move its replica, and had last seen the partition as `seen`.
    pub fn move_to_shard(&mut self, id: u16, shard: u16, seen: &Partition) {
        let reports = vec![ReplicaReport {
            topic_id: self.image.topics[TOPIC].id,
            leader_epoch: seen.leader_epoch,
            partition_epoch: seen.partition_epoch,
            moves_to: Some(ShardId(shard)),
            ..ReplicaReport::default()
        }];
        let sender = self.in_epoch(id);
        self.run(|proposal| ReportReplicas { sender, reports }.decide(proposal));
    }

    /// Stops a node that has acknowledged records which no follower has.
    pub fn stop_ahead_of_followers(&mut self, id: u16) {
        let unreplicated = vec![TopicIdPartition {
            topic_id: self.image.topics[TOPIC].id,
            index: PartitionIndex(0),
        }];
        let stop = StopNode {
            id: NodeId(id),
            epoch: self.node(id).epoch,
            unreplicated,
        };
        self.run(|proposal| stop.decide(proposal));
    }

    pub fn run_maintenance(&mut self) {
        self.run(|proposal| proposal.run_periodic_maintenance());
    }

    pub fn report_end(&mut self, id: u16, epoch: i32, offset: i64) {
        self.report_end_with_share_state(id, epoch, offset, ShareVersion::NONE);
    }

    pub fn report_end_with_share_state(
        &mut self,
        id: u16,
        epoch: i32,
        offset: i64,
        share_version: ShareVersion,
    ) {
        let end = LogEnd {
            node: NodeId(id),
            epoch: LeaderEpoch(epoch),
            offset: Offset(offset),
            share_version,
            ..LogEnd::default()
        };
        self.report(
            id,
            ReplicaReport {
                log_end: Some(end),
                ..ReplicaReport::default()
            },
        );
    }

    /// Reports that the log on the node `id` had reached offset 100, and has lost records since.
    pub fn report_loss(&mut self, id: u16, remaining_bytes: u64) {
        let epoch = LeaderEpoch::NONE;
        let offset = Offset::NONE;
        let end = LogEnd {
            node: NodeId(id),
            epoch,
            offset,
            size_bytes: remaining_bytes,
            ..LogEnd::default()
        };
        self.report(
            id,
            ReplicaReport {
                lost_end: Some(Offset(100)),
                log_end: Some(end),
                ..ReplicaReport::default()
            },
        );
    }

    pub fn report_damage(&mut self, id: u16) {
        self.report(
            id,
            ReplicaReport {
                is_damaged: Some(true),
                ..ReplicaReport::default()
            },
        );
    }

    pub fn report_open_log(&mut self, id: u16) {
        self.report(
            id,
            ReplicaReport {
                is_log_open: true,
                ..ReplicaReport::default()
            },
        );
    }

    pub fn elect_uncleanly(&mut self) {
        self.run(|proposal| {
            ElectLeadersRequest {
                election_type: election_type::UNCLEAN,
                ..Default::default()
            }
            .decide(proposal)
        });
    }

    /// Reassigns the partition to `brokers`, or cancels the reassignment if that is `None`.
    pub fn reassign(&mut self, brokers: Option<&[i32]>) -> ErrorCode {
        let mut request = AlterPartitionReassignmentsRequest {
            topics: vec![Default::default()],
            ..Default::default()
        };
        request.topics[0].name = TOPIC.to_owned();
        request.topics[0].partitions = vec![PartitionToReassign {
            partition_index: 0,
            replicas: brokers.map(broker_ids),
        }];
        self.run(|proposal| request.decide(proposal)).responses[0].partitions[0].error_code
    }
}

fn broker_ids(brokers: &[i32]) -> Vec<BrokerId> {
    brokers.iter().copied().map(BrokerId).collect()
}
