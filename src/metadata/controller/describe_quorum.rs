//! Answers DescribeQuorum, which only the Raft leader can.

use super::{Operation, Proposal};
use crate::protocol::ids::{BrokerId, NodeId, Offset, ShardId, Uuid};
use crate::protocol::wire::{
    DescribeQuorumRequest, DescribeQuorumResponse, DescribedQuorum, DescribedQuorumTopic, ErrorCode,
    METADATA_TOPIC, QuorumListener, QuorumNode, QuorumPartition, QuorumReplica, QuorumTopic,
};

#[derive(Default)]
pub struct QuorumStatus {
    pub term: u64,
    pub committed: u64,
    pub members: Vec<QuorumMember>,
}

pub struct QuorumMember {
    pub raft_id: u64,
    pub is_voter: bool,
    /// The last entry that it is known to have, and when it was last heard from.
    pub matched: u64,
    pub heard_ms: i64,
}

impl Operation for DescribeQuorumRequest {
    type Reply = DescribeQuorumResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> DescribeQuorumResponse {
        let names_the_log = matches!(&self.topics[..], [topic] if topic.topic_name == METADATA_TOPIC
            && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
        if !names_the_log {
            let mut error_message = Some(format!("only partition 0 of {METADATA_TOPIC} has a quorum"));
            let error_code = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
            let topics = self.topics.into_iter().map(|QuorumTopic { topic_name, partitions }| {
                let refuse = |QuorumPartition { partition_index }| DescribedQuorum {
                    partition_index,
                    error_code,
                    // A reason for each would let a small request ask for a huge reply.
                    error_message: error_message.take(),
                    ..Default::default()
                };
                DescribedQuorumTopic { topic_name, partitions: partitions.into_iter().map(refuse).collect() }
            });
            return DescribeQuorumResponse { topics: topics.collect(), ..Default::default() };
        }
        let status = &proposal.quorum;
        let nodes = &proposal.draft.nodes;
        let broker = |node| BrokerId::of(node, ShardId(0));
        let replicas = |are_voters| {
            let members =
                status.members.iter().filter(|member| member.is_voter == are_voters).map(|member| {
                    let node = NodeId::of_raft_id(member.raft_id);
                    let registered = nodes.get(&node).filter(|node| node.raft_id() == member.raft_id);
                    QuorumReplica {
                        replica_id: broker(node),
                        replica_directory_id: registered.map_or(Uuid::NONE, |node| node.directory_id),
                        log_end_offset: Offset(member.matched as i64),
                        last_fetch_timestamp: member.heard_ms,
                        last_caught_up_timestamp: if member.matched >= status.committed {
                            member.heard_ms
                        } else {
                            -1
                        },
                    }
                });
            members.collect()
        };
        let quorum = DescribedQuorum {
            leader_id: broker(proposal.config.node_id),
            leader_epoch: status.term as i32,
            high_watermark: Offset(status.committed as i64),
            current_voters: replicas(true),
            observers: replicas(false),
            ..Default::default()
        };
        // The voters, and the peers that are to become voters.
        let mut addresses = proposal.config.peers.clone();
        addresses.retain(|node, _| !proposal.draft.was_unregistered(*node));
        for node in nodes.values() {
            let votes = status.members.iter().any(|it| it.is_voter && it.raft_id == node.raft_id());
            if votes || addresses.contains_key(&node.id) {
                addresses.extend(node.cluster_address.clone().map(|address| (node.id, address)));
            }
        }
        let listed = addresses.into_iter().map(|(node, address)| {
            let listener =
                QuorumListener { name: "CLUSTER".to_owned(), host: address.host, port: address.port };
            QuorumNode { node_id: broker(node), listeners: vec![listener] }
        });
        let topics =
            vec![DescribedQuorumTopic { topic_name: METADATA_TOPIC.to_owned(), partitions: vec![quorum] }];
        DescribeQuorumResponse { topics, nodes: listed.collect(), ..Default::default() }
    }
}
