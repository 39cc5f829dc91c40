//! The messages with which a client discovers the cluster: ApiVersions, Metadata, DescribeCluster and FindCoordinator.

use super::OPERATIONS_OMITTED;
use crate::protocol::ids::{BrokerId, LeaderEpoch, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(ApiVersions = 18, ApiVersionsRequest => ApiVersionsResponse, versions 0..=5, flexible 3);
structs! {
    ApiVersionsRequest {
        client_software_name: String [3..],
        client_software_version: String [3..],
        cluster_id: Option<String> [5..],
        node_id: BrokerId [5..] = BrokerId::NONE,
    }
    ApiVersionsResponse { error_code: ErrorCode, api_keys: Vec<ApiVersion>, throttle_time_ms: i32 [1..] } + {
        0 => supported_features: Vec<SupportedFeature> [3..],
        1 => finalized_features_epoch: i64 [3..] = -1,
        2 => finalized_features: Vec<FinalizedFeature> [3..],
    }
    SupportedFeature { name: String, min_version: i16, max_version: i16 }
    FinalizedFeature { name: String, max_version_level: i16, min_version_level: i16 }
    ApiVersion { api_key: i16, min_version: i16, max_version: i16 }
}

api!(Metadata = 3, MetadataRequest => MetadataResponse, versions 0..=13, flexible 9);
structs! {
    MetadataRequest {
        /// The topics to describe. Null asks for every topic, and so does an empty list in version 0.
        topics: Option<Vec<MetadataRequestTopic>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..=10],
        include_topic_authorized_operations: bool [8..],
    }
    MetadataRequestTopic { topic_id: Uuid [10..], name: Option<String> }
    MetadataResponse {
        throttle_time_ms: i32 [3..],
        brokers: Vec<Endpoint>,
        cluster_id: Option<String> [2..],
        controller_id: BrokerId [1..] = BrokerId::NONE,
        topics: Vec<MetadataTopic>,
        cluster_authorized_operations: i32 [8..=10] = OPERATIONS_OMITTED,
        error_code: ErrorCode [13..],
    }
    /// A broker's address. Produce and Fetch use it too, for their leader hints.
    Endpoint { node_id: BrokerId, host: String, port: i32, rack: Option<String> [1..] }
    MetadataTopic {
        error_code: ErrorCode,
        name: Option<String>,
        topic_id: Uuid [10..],
        is_internal: bool [1..],
        partitions: Vec<MetadataPartition>,
        topic_authorized_operations: i32 [8..] = OPERATIONS_OMITTED,
    }
    MetadataPartition {
        error_code: ErrorCode,
        partition_index: i32,
        leader_id: BrokerId,
        leader_epoch: LeaderEpoch [7..] = LeaderEpoch::NONE,
        replica_nodes: Vec<BrokerId>,
        isr_nodes: Vec<BrokerId>,
        offline_replicas: Vec<BrokerId> [5..],
    }
    /// The partition's current leader, sent as a hint with `NOT_LEADER_OR_FOLLOWER` and `FENCED_LEADER_EPOCH`.
    CurrentLeader { leader_id: BrokerId = BrokerId::NONE, leader_epoch: LeaderEpoch = LeaderEpoch::NONE }
}

api!(DescribeCluster = 60, DescribeClusterRequest => DescribeClusterResponse, versions 0..=2, flexible 0);
structs! {
    DescribeClusterRequest {
        include_cluster_authorized_operations: bool,
        endpoint_type: i8 [1..] = 1,
        include_fenced_brokers: bool [2..],
    }
    DescribeClusterResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        endpoint_type: i8 [1..] = 1,
        cluster_id: String,
        controller_id: BrokerId = BrokerId::NONE,
        brokers: Vec<DescribedBroker>,
        cluster_authorized_operations: i32 = OPERATIONS_OMITTED,
    }
    DescribedBroker { broker_id: BrokerId, host: String, port: i32, rack: Option<String>, is_fenced: bool [2..] } + {
        /// This field is Raudal's own. It says that the broker's node gets no new replicas.
        10_000 => is_cordoned: bool [2..],
    }
}

api!(FindCoordinator = 10, FindCoordinatorRequest => FindCoordinatorResponse, versions 0..=6, flexible 3);
structs! {
    FindCoordinatorRequest { key: String [..=3], key_type: i8 [1..], coordinator_keys: Vec<String> [4..] }
    FindCoordinatorResponse {
        throttle_time_ms: i32 [1..],
        error_code: ErrorCode [..=3],
        error_message: Option<String> [1..=3],
        node_id: BrokerId [..=3],
        host: String [..=3],
        port: i32 [..=3],
        coordinators: Vec<Coordinator> [4..],
    }
    Coordinator {
        key: String,
        node_id: BrokerId,
        host: String,
        port: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
    }
}
