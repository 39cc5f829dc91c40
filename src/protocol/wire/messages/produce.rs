//! The messages that producers send: Produce and InitProducerId.

use super::{CurrentLeader, Endpoint};
use crate::protocol::ids::{Offset, ProducerId, Uuid};
use crate::protocol::wire::declare::{api, structs};
use crate::protocol::wire::{ErrorCode, OverwritableErrorCode, Records};

// The broker refuses versions 0 to 2. They are listed all the same, because older releases of librdkafka stop
// compressing if ApiVersions does not offer them.
api!(Produce = 0, ProduceRequest => ProduceResponse, versions 0..=13, flexible 9);
structs! {
    ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        timeout_ms: i32,
        topic_data: Vec<ProduceTopic>,
    }
    ProduceTopic { name: String [..=12], topic_id: Uuid [13..], partition_data: Vec<ProducePartition> }
    ProducePartition { index: i32, records: Records }
    ProduceResponse { responses: Vec<ProducedTopic>, throttle_time_ms: i32 [1..] } + {
        0 => node_endpoints: Vec<Endpoint> [10..],
    }
    ProducedTopic { name: String [..=12], topic_id: Uuid [13..], partition_responses: Vec<ProducedPartition> }
    ProducedPartition {
        index: i32,
        error_code: OverwritableErrorCode,
        base_offset: Offset,
        log_append_time_ms: i64 [2..] = -1,
        log_start_offset: Offset [5..] = Offset::NONE,
        record_errors: Vec<RecordError> [8..],
        error_message: Option<String> [8..],
    } + {
        0 => current_leader: CurrentLeader [10..],
    }
    RecordError { batch_index: i32, batch_index_error_message: Option<String> }
}

api!(InitProducerId = 22, InitProducerIdRequest => InitProducerIdResponse, versions 0..=5, flexible 2);
structs! {
    InitProducerIdRequest {
        transactional_id: Option<String>,
        transaction_timeout_ms: i32,
        producer_id: ProducerId [3..] = ProducerId::NONE,
        producer_epoch: i16 [3..] = -1,
    }
    InitProducerIdResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        producer_id: ProducerId = ProducerId::NONE,
        producer_epoch: i16,
    }
}
