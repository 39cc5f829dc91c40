//! The messages for committed offsets: OffsetCommit, OffsetFetch and OffsetDelete.

use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(OffsetCommit = 8, OffsetCommitRequest => OffsetCommitResponse, versions 2..=10, flexible 8);
structs! {
    OffsetCommitRequest {
        group_id: String,
        generation_id_or_member_epoch: i32 = -1,
        member_id: String,
        group_instance_id: Option<String> [7..],
        retention_time_ms: i64 [..=4] = -1,
        topics: Vec<CommitTopic>,
    }
    CommitTopic { name: String [..=9], topic_id: Uuid [10..], partitions: Vec<CommitPartition> }
    CommitPartition {
        partition_index: i32,
        committed_offset: Offset,
        committed_leader_epoch: LeaderEpoch [6..] = LeaderEpoch::NONE,
        committed_metadata: Option<String>,
    }
    OffsetCommitResponse { throttle_time_ms: i32 [3..], topics: Vec<TopicOutcome> }
    /// The result for each partition of one topic. OffsetDelete's response uses this struct too.
    TopicOutcome { name: String [..=9], topic_id: Uuid [10..], partitions: Vec<PartitionOutcome> }
    PartitionOutcome { partition_index: i32, error_code: ErrorCode }
}

api!(OffsetFetch = 9, OffsetFetchRequest => OffsetFetchResponse, versions 1..=10, flexible 6);
structs! {
    OffsetFetchRequest {
        group_id: String [..=7],
        /// Null asks for every topic.
        topics: Option<Vec<OffsetFetchTopic>> [..=7],
        groups: Vec<OffsetFetchGroup> [8..],
        require_stable: bool [7..],
    }
    OffsetFetchGroup {
        group_id: String,
        member_id: Option<String> [9..],
        member_epoch: i32 [9..] = -1,
        topics: Option<Vec<OffsetFetchTopic>>,
    }
    OffsetFetchTopic { name: String [..=9], topic_id: Uuid [10..], partition_indexes: Vec<i32> }
    OffsetFetchResponse {
        throttle_time_ms: i32 [3..],
        topics: Vec<CommittedTopic> [..=7],
        error_code: ErrorCode [2..=7],
        groups: Vec<CommittedGroup> [8..],
    }
    CommittedGroup { group_id: String, topics: Vec<CommittedTopic>, error_code: ErrorCode }
    CommittedTopic { name: String [..=9], topic_id: Uuid [10..], partitions: Vec<CommittedPartition> }
    CommittedPartition {
        partition_index: i32,
        committed_offset: Offset,
        committed_leader_epoch: LeaderEpoch [5..] = LeaderEpoch::NONE,
        metadata: Option<String>,
        error_code: ErrorCode,
    }
}

// OffsetDelete has no flexible version.
api!(OffsetDelete = 47, OffsetDeleteRequest => OffsetDeleteResponse, versions 0..=0, flexible 1);
structs! {
    OffsetDeleteRequest { group_id: String, topics: Vec<OffsetDeleteTopic> }
    OffsetDeleteTopic { name: String, partitions: Vec<OffsetDeletePartition> }
    OffsetDeletePartition { partition_index: i32 }
    OffsetDeleteResponse { error_code: ErrorCode, throttle_time_ms: i32, topics: Vec<TopicOutcome> }
}
