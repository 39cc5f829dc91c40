//! The messages for looking up offsets: ListOffsets and OffsetForLeaderEpoch.

use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

/// The values of [`ListOffsetsPartition::timestamp`] that are not times.
pub mod special_timestamp {
    pub const LATEST: i64 = -1;
    pub const EARLIEST: i64 = -2;
    pub const MAX_TIMESTAMP: i64 = -3;
    pub const EARLIEST_LOCAL: i64 = -4;
    pub const LATEST_TIERED: i64 = -5;
    pub const EARLIEST_PENDING_UPLOAD: i64 = -6;
}

api!(ListOffsets = 2, ListOffsetsRequest => ListOffsetsResponse, versions 1..=11, flexible 6);
structs! {
    ListOffsetsRequest {
        replica_id: BrokerId,
        isolation_level: i8 [2..],
        topics: Vec<ListOffsetsTopic>,
        timeout_ms: i32 [10..],
    }
    ListOffsetsTopic { name: String, partitions: Vec<ListOffsetsPartition> }
    ListOffsetsPartition {
        partition_index: i32,
        current_leader_epoch: LeaderEpoch [4..] = LeaderEpoch::NONE,
        timestamp: i64,
    }
    ListOffsetsResponse { throttle_time_ms: i32 [2..], topics: Vec<ListedTopic> }
    ListedTopic { name: String, partitions: Vec<ListedPartition> }
    ListedPartition {
        partition_index: i32,
        error_code: ErrorCode,
        timestamp: i64 = -1,
        offset: Offset = Offset::NONE,
        leader_epoch: LeaderEpoch [4..] = LeaderEpoch::NONE,
    }
}

api!(
    OffsetForLeaderEpoch = 23, OffsetForLeaderEpochRequest => OffsetForLeaderEpochResponse,
    versions 2..=4, flexible 4
);
structs! {
    OffsetForLeaderEpochRequest { replica_id: BrokerId [3..] = BrokerId(-2), topics: Vec<EpochTopic> }
    EpochTopic { topic: String, partitions: Vec<EpochPartition> }
    EpochPartition {
        partition: i32,
        current_leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        leader_epoch: LeaderEpoch,
    }
    OffsetForLeaderEpochResponse { throttle_time_ms: i32, topics: Vec<EpochEndTopic> }
    EpochEndTopic { topic: String, partitions: Vec<EpochEnd> }
    EpochEnd {
        error_code: ErrorCode,
        partition: i32,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        end_offset: Offset = Offset::NONE,
    }
}
