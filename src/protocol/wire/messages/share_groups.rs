//! The messages for the membership of share groups, and for administering their offsets.

use super::{ConsumerGroupHeartbeatResponse, DescribedAssignment, OPERATIONS_OMITTED};
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

/// ShareGroupHeartbeat is answered with the same fields as ConsumerGroupHeartbeat.
pub type ShareGroupHeartbeatResponse = ConsumerGroupHeartbeatResponse;

api!(
    ShareGroupHeartbeat = 76, ShareGroupHeartbeatRequest => ShareGroupHeartbeatResponse,
    versions 1..=1, flexible 0
);
structs! {
    /// In this request, a null field means that the value has not changed since the last heartbeat.
    ShareGroupHeartbeatRequest {
        group_id: String,
        member_id: String,
        member_epoch: i32,
        rack_id: Option<String>,
        subscribed_topic_names: Option<Vec<String>>,
    }
}

api!(
    ShareGroupDescribe = 77, ShareGroupDescribeRequest => ShareGroupDescribeResponse,
    versions 1..=1, flexible 0
);
structs! {
    ShareGroupDescribeRequest { group_ids: Vec<String>, include_authorized_operations: bool }
    ShareGroupDescribeResponse { throttle_time_ms: i32, groups: Vec<DescribedShareGroup> }
    DescribedShareGroup {
        error_code: ErrorCode,
        error_message: Option<String>,
        group_id: String,
        group_state: String,
        group_epoch: i32,
        assignment_epoch: i32,
        assignor_name: String,
        members: Vec<DescribedShareConsumer>,
        authorized_operations: i32 = OPERATIONS_OMITTED,
    }
    DescribedShareConsumer {
        member_id: String,
        rack_id: Option<String>,
        member_epoch: i32,
        client_id: String,
        client_host: String,
        subscribed_topic_names: Vec<String>,
        assignment: DescribedAssignment,
    }
}

api!(
    DescribeShareGroupOffsets = 90, DescribeShareGroupOffsetsRequest => DescribeShareGroupOffsetsResponse,
    versions 0..=1, flexible 0
);
structs! {
    DescribeShareGroupOffsetsRequest { groups: Vec<ShareGroupToDescribe> }
    /// Null `topics` ask for every partition in which the group has state.
    ShareGroupToDescribe { group_id: String, topics: Option<Vec<ShareTopicToDescribe>> }
    ShareTopicToDescribe { topic_name: String, partitions: Vec<i32> }
    DescribeShareGroupOffsetsResponse { throttle_time_ms: i32, groups: Vec<ShareGroupOffsets> }
    ShareGroupOffsets {
        group_id: String,
        topics: Vec<ShareTopicOffsets>,
        error_code: ErrorCode,
        error_message: Option<String>,
    }
    ShareTopicOffsets { topic_name: String, topic_id: Uuid, partitions: Vec<SharePartitionOffset> }
    SharePartitionOffset {
        partition_index: i32,
        start_offset: Offset,
        leader_epoch: LeaderEpoch,
        /// The number of offsets from `start_offset` on whose delivery is not complete, or -1 if it is unknown.
        lag: i64 [1..] = -1,
        error_code: ErrorCode,
        error_message: Option<String>,
    } + {
        /// Raudal's own field: the number of records that members hold now.
        10_000 => in_flight: i64 [1..] = -1,
        /// Raudal's own field: the number of dead letters that are not in the dead-letter topic yet.
        10_001 => waiting_dead_letters: i64 [1..] = -1,
        /// Raudal's own field: the number of records that the current leader has delivered again.
        10_002 => redeliveries: i64 [1..] = -1,
        /// Raudal's own field: the number of dead letters that the current leader has written.
        10_003 => dead_letters: i64 [1..] = -1,
    }
}

api!(
    AlterShareGroupOffsets = 91, AlterShareGroupOffsetsRequest => AlterShareGroupOffsetsResponse,
    versions 0..=0, flexible 0
);
structs! {
    AlterShareGroupOffsetsRequest { group_id: String, topics: Vec<ShareTopicToAlter> }
    ShareTopicToAlter { topic_name: String, partitions: Vec<SharePartitionToAlter> }
    SharePartitionToAlter { partition_index: i32, start_offset: Offset }
    AlterShareGroupOffsetsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        responses: Vec<AlteredShareTopic>,
    }
    AlteredShareTopic { topic_name: String, topic_id: Uuid, partitions: Vec<AlteredSharePartition> }
    AlteredSharePartition { partition_index: i32, error_code: ErrorCode, error_message: Option<String> }
}

api!(
    DeleteShareGroupOffsets = 92, DeleteShareGroupOffsetsRequest => DeleteShareGroupOffsetsResponse,
    versions 0..=0, flexible 0
);
structs! {
    DeleteShareGroupOffsetsRequest { group_id: String, topics: Vec<ShareTopicToDelete> }
    ShareTopicToDelete { topic_name: String }
    DeleteShareGroupOffsetsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        responses: Vec<DeletedShareTopic>,
    }
    DeletedShareTopic { topic_name: String, topic_id: Uuid, error_code: ErrorCode, error_message: Option<String> }
}
