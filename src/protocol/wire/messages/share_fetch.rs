//! The messages with which a share consumer acquires records and acknowledges them: ShareFetch and ShareAcknowledge.

use super::{CurrentLeader, Endpoint};
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::declare::{api, structs};
use crate::protocol::wire::{ErrorCode, Records};

/// The values of `share_session_epoch` that are not epochs.
pub mod share_session_epoch {
    pub const OPEN: i32 = 0;
    pub const CLOSE: i32 = -1;
}

/// The values of [`ShareFetchRequest::share_acquire_mode`].
pub mod share_acquire_mode {
    /// Whole batches are acquired, even if they hold more than `max_records` records.
    pub const BATCH_OPTIMIZED: i8 = 0;
    pub const RECORD_LIMIT: i8 = 1;
}

/// The values of [`AcknowledgementBatch::acknowledge_types`].
pub mod acknowledge_type {
    /// The offset holds no record for the consumer.
    pub const GAP: i8 = 0;
    pub const ACCEPT: i8 = 1;
    pub const RELEASE: i8 = 2;
    pub const REJECT: i8 = 3;
    pub const RENEW: i8 = 4;
}

api!(ShareFetch = 78, ShareFetchRequest => ShareFetchResponse, versions 1..=2, flexible 0);
structs! {
    ShareFetchRequest {
        group_id: Option<String>,
        member_id: Option<String>,
        share_session_epoch: i32,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        max_records: i32,
        batch_size: i32,
        share_acquire_mode: i8 [2..],
        is_renew_ack: bool [2..],
        topics: Vec<ShareTopic>,
        forgotten_topics_data: Vec<ForgottenShareTopic>,
    }
    ShareTopic { topic_id: Uuid, partitions: Vec<SharePartitionAcknowledgements> }
    SharePartitionAcknowledgements { partition_index: i32, acknowledgement_batches: Vec<AcknowledgementBatch> }
    /// `acknowledge_types` has one entry for all the offsets, or one for each.
    AcknowledgementBatch { first_offset: Offset, last_offset: Offset, acknowledge_types: Vec<i8> }
    ForgottenShareTopic { topic_id: Uuid, partitions: Vec<i32> }
    ShareFetchResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        acquisition_lock_timeout_ms: i32,
        responses: Vec<ShareFetchedTopic>,
        node_endpoints: Vec<Endpoint>,
    }
    ShareFetchedTopic { topic_id: Uuid, partitions: Vec<ShareFetchedPartition> }
    ShareFetchedPartition {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        acknowledge_error_code: ErrorCode,
        acknowledge_error_message: Option<String>,
        current_leader: CurrentLeader,
        records: Records,
        acquired_records: Vec<AcquiredRecords>,
    }
    AcquiredRecords { first_offset: Offset, last_offset: Offset, delivery_count: i16 }
}

api!(ShareAcknowledge = 79, ShareAcknowledgeRequest => ShareAcknowledgeResponse, versions 1..=2, flexible 0);
structs! {
    ShareAcknowledgeRequest {
        group_id: Option<String>,
        member_id: Option<String>,
        share_session_epoch: i32,
        is_renew_ack: bool [2..],
        topics: Vec<ShareTopic>,
    }
    ShareAcknowledgeResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        acquisition_lock_timeout_ms: i32 [2..],
        responses: Vec<ShareAcknowledgedTopic>,
        node_endpoints: Vec<Endpoint>,
    }
    ShareAcknowledgedTopic { topic_id: Uuid, partitions: Vec<ShareAcknowledgedPartition> }
    ShareAcknowledgedPartition {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        current_leader: CurrentLeader,
    }
}
