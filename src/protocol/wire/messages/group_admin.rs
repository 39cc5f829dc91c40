//! The messages for administering groups: ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use bytes::Bytes;

use super::OPERATIONS_OMITTED;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(ListGroups = 16, ListGroupsRequest => ListGroupsResponse, versions 0..=5, flexible 3);
structs! {
    ListGroupsRequest { states_filter: Vec<String> [4..], types_filter: Vec<String> [5..] }
    ListGroupsResponse { throttle_time_ms: i32 [1..], error_code: ErrorCode, groups: Vec<ListedGroup> }
    ListedGroup { group_id: String, protocol_type: String, group_state: String [4..], group_type: String [5..] }
}

api!(DescribeGroups = 15, DescribeGroupsRequest => DescribeGroupsResponse, versions 0..=6, flexible 5);
structs! {
    DescribeGroupsRequest { groups: Vec<String>, include_authorized_operations: bool [3..] }
    DescribeGroupsResponse { throttle_time_ms: i32 [1..], groups: Vec<DescribedGroup> }
    DescribedGroup {
        error_code: ErrorCode,
        error_message: Option<String> [6..],
        group_id: String,
        group_state: String,
        protocol_type: String,
        protocol_data: String,
        members: Vec<DescribedMember>,
        authorized_operations: i32 [3..] = OPERATIONS_OMITTED,
    }
    DescribedMember {
        member_id: String,
        group_instance_id: Option<String> [4..],
        client_id: String,
        client_host: String,
        member_metadata: Bytes,
        member_assignment: Bytes,
    }
}

api!(
    ConsumerGroupDescribe = 69, ConsumerGroupDescribeRequest => ConsumerGroupDescribeResponse,
    versions 0..=1, flexible 0
);
structs! {
    ConsumerGroupDescribeRequest { group_ids: Vec<String>, include_authorized_operations: bool }
    ConsumerGroupDescribeResponse { throttle_time_ms: i32, groups: Vec<DescribedConsumerGroup> }
    DescribedConsumerGroup {
        error_code: ErrorCode,
        error_message: Option<String>,
        group_id: String,
        group_state: String,
        group_epoch: i32,
        assignment_epoch: i32,
        assignor_name: String,
        members: Vec<DescribedConsumer>,
        authorized_operations: i32 = OPERATIONS_OMITTED,
    }
    DescribedConsumer {
        member_id: String,
        instance_id: Option<String>,
        rack_id: Option<String>,
        member_epoch: i32,
        client_id: String,
        client_host: String,
        subscribed_topic_names: Vec<String>,
        subscribed_topic_regex: Option<String>,
        assignment: DescribedAssignment,
        target_assignment: DescribedAssignment,
        /// The member's protocol: 0 for the classic protocol, and 1 for the consumer protocol.
        member_type: i8 [1..] = -1,
    }
    DescribedAssignment { topic_partitions: Vec<AssignedTopic> }
    AssignedTopic { topic_id: Uuid, topic_name: String, partitions: Vec<i32> }
}

api!(DeleteGroups = 42, DeleteGroupsRequest => DeleteGroupsResponse, versions 0..=3, flexible 2);
structs! {
    DeleteGroupsRequest { groups_names: Vec<String> }
    DeleteGroupsResponse { throttle_time_ms: i32, results: Vec<DeletedGroup> }
    DeletedGroup { group_id: String, error_code: ErrorCode, error_message: Option<String> [3..] }
}

impl DescribedConsumer {
    /// Returns the topics in the member's assignments and subscription. A name may be repeated.
    pub fn topic_names(&self) -> impl Iterator<Item = &String> {
        let assigned =
            (self.assignment.topic_partitions.iter()).chain(&self.target_assignment.topic_partitions);
        assigned
            .map(|topic| &topic.topic_name)
            .chain(&self.subscribed_topic_names)
    }
}
