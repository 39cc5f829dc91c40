//! AddOffsetsToTxn: an older client adds a group's partition of `__consumer_offsets` to its transaction.

use super::Close;
use super::add_partitions_to_txn::add;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::wire::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, ErrorCode, TransactionTopic};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AddOffsetsToTxnRequest,
    call: &Call<'_, E>,
) -> Result<AddOffsetsToTxnResponse, Close> {
    shard.controller.create_internal_topic(&shard.metadata, OFFSETS_TOPIC).await;
    let error_code = match shard.coordinators.groups.partition_of(&request.group_id) {
        Some(partition) => {
            let topics =
                [TransactionTopic { topic: OFFSETS_TOPIC.to_owned(), partitions: vec![partition as i32] }];
            add(
                shard,
                &request.transactional_id,
                (request.producer_id, request.producer_epoch),
                &topics,
                call.version,
            )
            .await
        }
        None => ErrorCode::COORDINATOR_NOT_AVAILABLE,
    };
    Ok(AddOffsetsToTxnResponse { throttle_time_ms: 0, error_code })
}
