//! The messages for managing topics: CreateTopics, DeleteTopics, CreatePartitions and DescribeTopicPartitions.

use super::OPERATIONS_OMITTED;
use crate::protocol::ids::{BrokerId, LeaderEpoch, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(CreateTopics = 19, CreateTopicsRequest => CreateTopicsResponse, versions 2..=7, flexible 5);
structs! {
    CreateTopicsRequest { topics: Vec<NewTopic>, timeout_ms: i32 = 60_000, validate_only: bool }
    NewTopic {
        name: String,
        /// The number of partitions. This and the replication factor are -1 to ask for the broker's default, and also
        /// when the request lists assignments.
        num_partitions: i32,
        replication_factor: i16,
        assignments: Vec<ReplicaAssignment>,
        configs: Vec<NewTopicConfig>,
    }
    ReplicaAssignment { partition_index: i32, broker_ids: Vec<BrokerId> }
    NewTopicConfig { name: String, value: Option<String> }
    CreateTopicsResponse { throttle_time_ms: i32, topics: Vec<CreatedTopic> }
    CreatedTopic {
        name: String,
        topic_id: Uuid [7..],
        error_code: ErrorCode,
        error_message: Option<String>,
        num_partitions: i32 [5..] = -1,
        replication_factor: i16 [5..] = -1,
        configs: Option<Vec<CreatedTopicConfig>> [5..] = Some(Vec::new()),
    } + {
        0 => topic_config_error_code: ErrorCode [5..],
    }
    CreatedTopicConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        config_source: i8 = -1,
        is_sensitive: bool,
    }
}

api!(DeleteTopics = 20, DeleteTopicsRequest => DeleteTopicsResponse, versions 1..=6, flexible 4);
structs! {
    DeleteTopicsRequest { topics: Vec<TopicToDelete> [6..], topic_names: Vec<String> [..=5], timeout_ms: i32 }
    TopicToDelete { name: Option<String>, topic_id: Uuid }
    DeleteTopicsResponse { throttle_time_ms: i32, responses: Vec<DeletedTopic> }
    DeletedTopic {
        name: Option<String>,
        topic_id: Uuid [6..],
        error_code: ErrorCode,
        error_message: Option<String> [5..],
    }
}

api!(CreatePartitions = 37, CreatePartitionsRequest => CreatePartitionsResponse, versions 0..=3, flexible 2);
structs! {
    CreatePartitionsRequest { topics: Vec<TopicToGrow>, timeout_ms: i32, validate_only: bool }
    TopicToGrow { name: String, count: i32, assignments: Option<Vec<NewPartition>> }
    NewPartition { broker_ids: Vec<BrokerId> }
    CreatePartitionsResponse { throttle_time_ms: i32, results: Vec<GrownTopic> }
    GrownTopic { name: String, error_code: ErrorCode, error_message: Option<String> }
}

api!(
    DescribeTopicPartitions = 75, DescribeTopicPartitionsRequest => DescribeTopicPartitionsResponse,
    versions 0..=0, flexible 0
);
structs! {
    DescribeTopicPartitionsRequest {
        topics: Vec<TopicToDescribe>,
        response_partition_limit: i32 = 2000,
        cursor: Option<Cursor>,
    }
    TopicToDescribe { name: String }
    Cursor { topic_name: String, partition_index: i32 }
    DescribeTopicPartitionsResponse {
        throttle_time_ms: i32,
        topics: Vec<DescribedTopic>,
        next_cursor: Option<Cursor>,
    }
    DescribedTopic {
        error_code: ErrorCode,
        name: Option<String>,
        topic_id: Uuid,
        is_internal: bool,
        partitions: Vec<DescribedPartition>,
        topic_authorized_operations: i32 = OPERATIONS_OMITTED,
    }
    DescribedPartition {
        error_code: ErrorCode,
        partition_index: i32,
        leader_id: BrokerId,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        replica_nodes: Vec<BrokerId>,
        isr_nodes: Vec<BrokerId>,
        eligible_leader_replicas: Option<Vec<BrokerId>>,
        last_known_elr: Option<Vec<BrokerId>>,
        offline_replicas: Vec<BrokerId>,
    }
}
