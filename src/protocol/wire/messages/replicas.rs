//! The messages for operating a cluster: DescribeQuorum, ElectLeaders, UnregisterBroker and those for reassignments.

use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

/// The only topic that DescribeQuorum describes. Its only partition is 0.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

api!(DescribeQuorum = 55, DescribeQuorumRequest => DescribeQuorumResponse, versions 0..=2, flexible 0, unthrottled);
structs! {
    DescribeQuorumRequest { topics: Vec<QuorumTopic> }
    QuorumTopic { topic_name: String, partitions: Vec<QuorumPartition> }
    QuorumPartition { partition_index: i32 }
    DescribeQuorumResponse {
        error_code: ErrorCode,
        error_message: Option<String> [2..],
        topics: Vec<DescribedQuorumTopic>,
        nodes: Vec<QuorumNode> [2..],
    } + {
        /// This field and the others are Raudal's own, for its tools. This one is the number of voters that the cluster
        /// keeps if it has enough nodes.
        10_000 => kept_voter_count: i32 [2..],
        /// The observers that are about to become voters.
        10_001 => next_voters: Vec<BrokerId> [2..],
        /// The controller's `auto.leader.rebalance.enable`.
        10_002 => rebalances_leaders: bool [2..],
        /// The fenced nodes that are only controllers, which DescribeCluster does not list.
        10_003 => down_controllers: Vec<BrokerId> [2..],
    }
    DescribedQuorumTopic { topic_name: String, partitions: Vec<DescribedQuorum> }
    DescribedQuorum {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String> [2..],
        leader_id: BrokerId,
        leader_epoch: i32,
        high_watermark: Offset,
        current_voters: Vec<QuorumReplica>,
        observers: Vec<QuorumReplica>,
    }
    QuorumReplica {
        replica_id: BrokerId,
        replica_directory_id: Uuid [2..],
        log_end_offset: Offset,
        last_fetch_timestamp: i64 [1..] = -1,
        last_caught_up_timestamp: i64 [1..] = -1,
    }
    QuorumNode { node_id: BrokerId, listeners: Vec<QuorumListener> }
    QuorumListener { name: String, host: String, port: u16 }
}

/// The values of [`ElectLeadersRequest::election_type`].
pub mod election_type {
    pub const PREFERRED: i8 = 0;
    pub const UNCLEAN: i8 = 1;
}

api!(ElectLeaders = 43, ElectLeadersRequest => ElectLeadersResponse, versions 0..=2, flexible 2);
structs! {
    ElectLeadersRequest {
        election_type: i8 [1..],
        /// Null asks for every partition that needs an election.
        topic_partitions: Option<Vec<TopicToElect>>,
        timeout_ms: i32 = 60_000,
    }
    TopicToElect { topic: String, partitions: Vec<i32> } + {
        /// This field is Raudal's own, for `raudal cluster accept-loss`. It holds, for each partition, the lowest
        /// offset that the next record may get. With such an offset, a request of the type `UNCLEAN` holds an election
        /// even if the partition has a leader. A request of the type `PREFERRED` ignores the field.
        10_000 => resume_at: Vec<Offset> [2..],
    }
    ElectLeadersResponse { throttle_time_ms: i32, error_code: ErrorCode [1..], replica_election_results: Vec<ElectedTopic> }
    ElectedTopic { topic: String, partition_result: Vec<ElectedPartition> }
    ElectedPartition { partition_id: i32, error_code: ErrorCode, error_message: Option<String> }
}

api!(UnregisterBroker = 64, UnregisterBrokerRequest => UnregisterBrokerResponse, versions 0..=0, flexible 0);
structs! {
    UnregisterBrokerRequest { broker_id: BrokerId } + {
        /// This field is Raudal's own. It removes a voter even if the cluster then survives the loss of fewer voters.
        10_000 => is_forced: bool [0..],
    }
    UnregisterBrokerResponse { throttle_time_ms: i32, error_code: ErrorCode, error_message: Option<String> }
}

api!(
    AlterPartitionReassignments = 45, AlterPartitionReassignmentsRequest => AlterPartitionReassignmentsResponse,
    versions 0..=1, flexible 0
);
structs! {
    AlterPartitionReassignmentsRequest {
        timeout_ms: i32 = 60_000,
        allow_replication_factor_change: bool [1..] = true,
        topics: Vec<TopicToReassign>,
    } + {
        /// This field is Raudal's own, for `raudal cluster`. If the cordon is refused, so is the whole request.
        10_000 => cordon: Option<Cordon> [0..],
    }
    /// Says whether the node of a broker must get no new replicas.
    Cordon { broker_id: BrokerId, is_cordoned: bool }
    TopicToReassign { name: String, partitions: Vec<PartitionToReassign> }
    PartitionToReassign {
        partition_index: i32,
        /// The target replicas. Null cancels the partition's reassignment.
        replicas: Option<Vec<BrokerId>>,
    }
    AlterPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        allow_replication_factor_change: bool [1..] = true,
        error_code: ErrorCode,
        error_message: Option<String>,
        responses: Vec<ReassignedTopic>,
    } + {
        /// This field is Raudal's own. An older release ignores the request's `cordon`, and leaves this unset.
        10_000 => has_applied_cordon: bool [0..],
    }
    ReassignedTopic { name: String, partitions: Vec<ReassignedPartition> }
    ReassignedPartition { partition_index: i32, error_code: ErrorCode, error_message: Option<String> }
}

api!(
    ListPartitionReassignments = 46, ListPartitionReassignmentsRequest => ListPartitionReassignmentsResponse,
    versions 0..=0, flexible 0
);
structs! {
    ListPartitionReassignmentsRequest { timeout_ms: i32 = 60_000, topics: Option<Vec<TopicToList>> }
    TopicToList { name: String, partition_indexes: Vec<i32> }
    ListPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        topics: Vec<MovingTopic>,
    }
    MovingTopic { name: String, partitions: Vec<MovingPartition> }
    MovingPartition {
        partition_index: i32,
        replicas: Vec<BrokerId>,
        adding_replicas: Vec<BrokerId>,
        removing_replicas: Vec<BrokerId>,
    }
}
