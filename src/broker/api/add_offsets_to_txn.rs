//! AddOffsetsToTxn adds a group's partition of `__consumer_offsets` to a transaction. A client that uses
//! TxnOffsetCommit version 5 or later does not send it, because TxnOffsetCommit then adds the partition itself
//! (KIP-890).

use super::add_partitions_to_txn::add_to_transaction;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, ErrorCode, TransactionTopic};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AddOffsetsToTxnRequest,
    context: &RequestContext<'_, E>,
) -> Result<AddOffsetsToTxnResponse, CloseReason> {
    shard
        .controller
        .create_internal_topic(&shard.metadata, OFFSETS_TOPIC)
        .await;
    let error_code = match shard.coordinators.groups.partition_of(&request.group_id) {
        Some(partition) => {
            let topics = [TransactionTopic {
                topic: OFFSETS_TOPIC.to_owned(),
                partitions: vec![partition.0],
            }];
            let producer = ProducerIdAndEpoch::new(request.producer_id, request.producer_epoch);
            add_to_transaction(
                shard,
                &request.transactional_id,
                producer,
                &topics,
                context.version,
            )
            .await
        }
        None => ErrorCode::COORDINATOR_NOT_AVAILABLE,
    };
    Ok(AddOffsetsToTxnResponse {
        throttle_time_ms: 0,
        error_code,
    })
}
