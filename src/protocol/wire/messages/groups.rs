//! The messages for group membership, in the classic protocol and in the consumer protocol of KIP-848.

use bytes::Bytes;

use crate::protocol::ids::Uuid;
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(JoinGroup = 11, JoinGroupRequest => JoinGroupResponse, versions 0..=9, flexible 6);
structs! {
    JoinGroupRequest {
        group_id: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..] = -1,
        member_id: String,
        group_instance_id: Option<String> [5..],
        protocol_type: String,
        protocols: Vec<GroupProtocol>,
        reason: Option<String> [8..],
    }
    GroupProtocol { name: String, metadata: Bytes }
    JoinGroupResponse {
        throttle_time_ms: i32 [2..],
        error_code: ErrorCode,
        generation_id: i32 = -1,
        protocol_type: Option<String> [7..],
        /// This field may be null only from version 7 on.
        protocol_name: Option<String>,
        leader: String,
        skip_assignment: bool [9..],
        member_id: String,
        members: Vec<JoinedMember>,
    }
    JoinedMember { member_id: String, group_instance_id: Option<String> [5..], metadata: Bytes }
}

api!(SyncGroup = 14, SyncGroupRequest => SyncGroupResponse, versions 0..=5, flexible 4);
structs! {
    SyncGroupRequest {
        group_id: String,
        generation_id: i32,
        member_id: String,
        group_instance_id: Option<String> [3..],
        protocol_type: Option<String> [5..],
        protocol_name: Option<String> [5..],
        assignments: Vec<MemberAssignment>,
    }
    MemberAssignment { member_id: String, assignment: Bytes }
    SyncGroupResponse {
        throttle_time_ms: i32 [1..],
        error_code: ErrorCode,
        protocol_type: Option<String> [5..],
        protocol_name: Option<String> [5..],
        assignment: Bytes,
    }
}

api!(Heartbeat = 12, HeartbeatRequest => HeartbeatResponse, versions 0..=4, flexible 4);
structs! {
    HeartbeatRequest { group_id: String, generation_id: i32, member_id: String, group_instance_id: Option<String> [3..] }
    HeartbeatResponse { throttle_time_ms: i32 [1..], error_code: ErrorCode }
}

api!(LeaveGroup = 13, LeaveGroupRequest => LeaveGroupResponse, versions 0..=5, flexible 4);
structs! {
    LeaveGroupRequest { group_id: String, member_id: String [..=2], members: Vec<LeavingMember> [3..] }
    LeavingMember { member_id: String, group_instance_id: Option<String>, reason: Option<String> [5..] }
    LeaveGroupResponse { throttle_time_ms: i32 [1..], error_code: ErrorCode, members: Vec<LeftMember> [3..] }
    LeftMember { member_id: String, group_instance_id: Option<String>, error_code: ErrorCode }
}

/// The values of [`ConsumerGroupHeartbeatRequest::member_epoch`] that are not epochs.
pub mod special_epoch {
    pub const JOIN: i32 = 0;
    pub const LEAVE: i32 = -1;
    /// A static member leaves for a while, and its partitions are kept for its return.
    pub const LEAVE_STATIC: i32 = -2;
}

api!(
    ConsumerGroupHeartbeat = 68, ConsumerGroupHeartbeatRequest => ConsumerGroupHeartbeatResponse,
    versions 0..=1, flexible 0
);
structs! {
    /// In this request, a null field or a timeout of -1 means that the value has not changed since the last heartbeat.
    ConsumerGroupHeartbeatRequest {
        group_id: String,
        member_id: String,
        member_epoch: i32,
        instance_id: Option<String>,
        rack_id: Option<String>,
        rebalance_timeout_ms: i32 = -1,
        subscribed_topic_names: Option<Vec<String>>,
        subscribed_topic_regex: Option<String> [1..],
        server_assignor: Option<String>,
        topic_partitions: Option<Vec<TopicPartitions>>,
    }
    TopicPartitions { topic_id: Uuid, partitions: Vec<i32> }
    ConsumerGroupHeartbeatResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        member_id: Option<String>,
        member_epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: Option<Assignment>,
    }
    Assignment { topic_partitions: Vec<TopicPartitions> }
}
