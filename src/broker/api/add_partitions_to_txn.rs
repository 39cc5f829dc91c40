//! AddPartitionsToTxn: an older client names the partitions that its transaction is about to write to.

use super::{Close, fenced_in};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::transaction::Producer;
use crate::protocol::wire::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, AddedPartition, AddedTopic, ErrorCode,
    TransactionTopic,
};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AddPartitionsToTxnRequest,
    call: &Call<'_, E>,
) -> Result<AddPartitionsToTxnResponse, Close> {
    let producer = (request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
    let named = request.v3_and_below_topics.into_iter();
    let topics: Vec<_> =
        named.map(|it| TransactionTopic { topic: it.name, partitions: it.partitions }).collect();
    let image = shard.metadata.published_image();
    // All of them are added, or none.
    let code = match topics
        .iter()
        .all(|it| it.partitions.iter().all(|&index| image.has_partition(&it.topic, index)))
    {
        true => add(shard, &request.v3_and_below_transactional_id, producer, &topics, call.version).await,
        false => ErrorCode::OPERATION_NOT_ATTEMPTED,
    };
    let results = topics.into_iter().map(|TransactionTopic { topic, partitions }| {
        let results = partitions.into_iter().map(|partition_index| {
            let is_known = image.has_partition(&topic, partition_index);
            AddedPartition {
                partition_index,
                partition_error_code: if is_known { code } else { ErrorCode::UNKNOWN_TOPIC_OR_PARTITION },
            }
        });
        AddedTopic { results_by_partition: results.collect(), name: topic }
    });
    Ok(AddPartitionsToTxnResponse { throttle_time_ms: 0, results_by_topic_v3_and_below: results.collect() })
}

pub async fn add<E: Env>(
    shard: &Shard<E>,
    id: &str,
    producer: Producer,
    topics: &[TransactionTopic],
    version: i16,
) -> ErrorCode {
    let added = match id {
        "" => Err(ErrorCode::INVALID_REQUEST),
        id => {
            shard
                .coordinators
                .transactions
                .transact(&shard.producer_ids, id, |coordinator, turn| {
                    Ok(coordinator.add(id, producer, topics, turn)?)
                })
                .await
        }
    };
    fenced_in(version >= FIRST_WITH_PRODUCER_FENCED, added.err())
}
