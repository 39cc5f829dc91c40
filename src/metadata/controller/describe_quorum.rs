//! Answers DescribeQuorum. This is a controller operation because only the Raft leader knows each member's progress.

use super::{Operation, Proposal};
use crate::protocol::ids::{BrokerId, NodeEpoch, NodeId, Offset, RaftId, ShardId, Uuid};
use crate::protocol::wire::{
    DescribeQuorumRequest, DescribeQuorumResponse, DescribedQuorum, DescribedQuorumTopic, ErrorCode,
    METADATA_TOPIC, QuorumListener, QuorumNode, QuorumPartition, QuorumReplica, QuorumTopic,
};

/// The Raft leader's view of the metadata quorum.
#[derive(Default)]
pub struct QuorumStatus {
    pub term: u64,
    /// The index of the last committed entry.
    pub committed: u64,
    pub members: Vec<QuorumMember>,
}

/// A voter or a learner of the metadata quorum. Kafka calls a learner an observer.
pub struct QuorumMember {
    pub raft_id: RaftId,
    pub is_voter: bool,
    /// Whether the member is running, and lists itself in `--peers`.
    pub wants_vote: bool,
    /// Whether the member is running, and may vote as a substitute.
    pub may_vote: bool,
    /// The index of the last entry that the member is known to have.
    pub matched_index: u64,
    /// The node epoch of the process that sends the member's heartbeats, or `None` if the member is dead.
    pub running_epoch: Option<NodeEpoch>,
    /// The wall-clock time of the member's last heartbeat.
    pub last_heartbeat_ms: i64,
}

impl Operation for DescribeQuorumRequest {
    type Reply = DescribeQuorumResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> DescribeQuorumResponse {
        if !names_only_metadata_partition(&self.topics) {
            return refuse_all(self.topics);
        }
        let status = &proposal.quorum;
        let describe_members = |are_voters| {
            let members = status
                .members
                .iter()
                .filter(|member| member.is_voter == are_voters);
            members.map(|member| describe_member(member, proposal)).collect()
        };
        let quorum = DescribedQuorum {
            leader_id: first_broker(proposal.config.node_id),
            leader_epoch: status.term as i32,
            high_watermark: Offset(status.committed as i64),
            current_voters: describe_members(true),
            observers: describe_members(false),
            ..Default::default()
        };
        let topics = vec![DescribedQuorumTopic {
            topic_name: METADATA_TOPIC.to_owned(),
            partitions: vec![quorum],
        }];
        let plan = proposal.voter_plan(&proposal.draft);
        let next_voters = plan.next_voters().into_iter().map(|id| first_broker(id.node()));
        let down_controllers =
            (proposal.draft.nodes.values()).filter(|node| !node.is_broker() && node.is_fenced);
        DescribeQuorumResponse {
            topics,
            nodes: voter_addresses(proposal),
            kept_voter_count: plan.kept_count() as i32,
            next_voters: next_voters.collect(),
            down_controllers: down_controllers.map(|node| first_broker(node.id)).collect(),
            rebalances_leaders: proposal.settings.rebalances_leaders,
            ..Default::default()
        }
    }
}

/// Returns the broker id of a node's shard 0, which stands for the node in the reply.
fn first_broker(node: NodeId) -> BrokerId {
    BrokerId::of(node, ShardId(0))
}

fn names_only_metadata_partition(topics: &[QuorumTopic]) -> bool {
    let [topic] = topics else { return false };
    topic.topic_name == METADATA_TOPIC
        && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0)
}

/// Answers every requested partition with an error. Only the first gets the message, because a message for each would
/// let a small request cause a huge reply.
fn refuse_all(topics: Vec<QuorumTopic>) -> DescribeQuorumResponse {
    let mut error_message = Some(format!("only partition 0 of {METADATA_TOPIC} has a quorum"));
    let topics = topics.into_iter().map(
        |QuorumTopic {
             topic_name,
             partitions,
         }| {
            let refuse = |QuorumPartition { partition_index }| DescribedQuorum {
                partition_index,
                error_code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                error_message: error_message.take(),
                ..Default::default()
            };
            DescribedQuorumTopic {
                topic_name,
                partitions: partitions.into_iter().map(refuse).collect(),
            }
        },
    );
    DescribeQuorumResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}

fn describe_member(member: &QuorumMember, proposal: &Proposal<'_>) -> QuorumReplica {
    let node = member.raft_id.node();
    let registered = proposal
        .draft
        .nodes
        .get(&node)
        .filter(|node| node.raft_id() == member.raft_id);
    let is_caught_up = member.matched_index >= proposal.quorum.committed;
    QuorumReplica {
        replica_id: first_broker(node),
        replica_directory_id: registered.map_or(Uuid::NONE, |node| node.directory_id),
        log_end_offset: Offset(member.matched_index as i64),
        last_fetch_timestamp: member.last_heartbeat_ms,
        last_caught_up_timestamp: if is_caught_up {
            member.last_heartbeat_ms
        } else {
            -1
        },
    }
}

/// Returns the cluster addresses of the voters, and of the nodes in `--peers` that have yet to become voters. The
/// address that a node has registered takes precedence over the one in `--peers`.
fn voter_addresses(proposal: &Proposal<'_>) -> Vec<QuorumNode> {
    let mut addresses = proposal.config.peers.clone();
    addresses.retain(|node, _| !proposal.draft.was_unregistered(*node));
    for node in proposal.draft.nodes.values() {
        let is_voter = proposal
            .quorum
            .members
            .iter()
            .any(|member| member.is_voter && member.raft_id == node.raft_id());
        if is_voter || addresses.contains_key(&node.id) {
            addresses.extend(node.cluster_address.clone().map(|address| (node.id, address)));
        }
    }
    let nodes = addresses.into_iter().map(|(node, address)| {
        // DescribeCluster lists only brokers, so this name is how `raudal cluster status` knows that a controller is up.
        let registered = proposal.draft.nodes.get(&node);
        let is_live_controller = registered.is_some_and(|node| !node.is_broker() && !node.is_fenced);
        let listener = QuorumListener {
            name: if is_live_controller {
                "CONTROLLER"
            } else {
                "CLUSTER"
            }
            .to_owned(),
            host: address.host,
            port: address.port,
        };
        QuorumNode {
            node_id: first_broker(node),
            listeners: vec![listener],
        }
    });
    nodes.collect()
}
