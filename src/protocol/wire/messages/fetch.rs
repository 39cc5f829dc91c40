//! The Fetch messages. The tagged fields that only Kafka's replicas send are not declared, and are skipped like any
//! unknown tag.

use super::{CurrentLeader, Endpoint};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::declare::{api, structs};
use crate::protocol::wire::{ErrorCode, Records};

/// The isolation level of a consumer that must not see the records of aborted or open transactions.
pub const READ_COMMITTED: i8 = 1;

api!(Fetch = 1, FetchRequest => FetchResponse, versions 4..=18, flexible 12);
structs! {
    FetchRequest {
        replica_id: BrokerId [..=14] = BrokerId::NONE,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic>,
        forgotten_topics_data: Vec<ForgottenTopic> [7..],
        rack_id: String [11..],
    }
    FetchTopic { topic: String [..=12], topic_id: Uuid [13..], partitions: Vec<FetchPartition> }
    FetchPartition {
        partition: i32,
        current_leader_epoch: LeaderEpoch [9..] = LeaderEpoch::NONE,
        fetch_offset: Offset,
        last_fetched_epoch: LeaderEpoch [12..] = LeaderEpoch::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        partition_max_bytes: i32,
    }
    ForgottenTopic { topic: String [..=12], topic_id: Uuid [13..], partitions: Vec<i32> }
    FetchResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode [7..],
        session_id: i32 [7..],
        responses: Vec<FetchedTopic>,
    } + {
        0 => node_endpoints: Vec<Endpoint> [16..],
    }
    FetchedTopic { topic: String [..=12], topic_id: Uuid [13..], partitions: Vec<FetchedPartition> }
    FetchedPartition {
        partition_index: i32,
        error_code: ErrorCode,
        high_watermark: Offset,
        last_stable_offset: Offset = Offset::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        aborted_transactions: Option<Vec<AbortedTransaction>>,
        preferred_read_replica: BrokerId [11..] = BrokerId::NONE,
        records: Records,
    } + {
        0 => diverging_epoch: DivergingEpoch [12..],
        1 => current_leader: CurrentLeader [12..],
    }
    AbortedTransaction { producer_id: ProducerId, first_offset: Offset }
    DivergingEpoch { epoch: LeaderEpoch = LeaderEpoch::NONE, end_offset: Offset = Offset::NONE }
}
