//! AddPartitionsToTxn adds partitions to a transaction before the producer writes to them. A client that uses Produce
//! version 12 or later does not send it, because Produce then adds the partitions itself (KIP-890).

use super::init_producer_id::producer_error_code;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{PartitionIndex, ProducerIdAndEpoch};
use crate::protocol::wire::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, AddedPartition, AddedTopic, ErrorCode,
    TransactionTopic,
};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AddPartitionsToTxnRequest,
    context: &RequestContext<'_, E>,
) -> Result<AddPartitionsToTxnResponse, CloseReason> {
    let producer = ProducerIdAndEpoch::new(
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let topics: Vec<_> = request
        .v3_and_below_topics
        .into_iter()
        .map(|topic| TransactionTopic {
            topic: topic.name,
            partitions: topic.partitions,
        })
        .collect();
    let image = shard.metadata.published_image();
    // If any partition does not exist, none is added.
    let all_exist = topics.iter().all(|topic| {
        topic
            .partitions
            .iter()
            .all(|&index| image.has_partition(&topic.topic, PartitionIndex(index)))
    });
    let code = if all_exist {
        add_to_transaction(
            shard,
            &request.v3_and_below_transactional_id,
            producer,
            &topics,
            context.version,
        )
        .await
    } else {
        ErrorCode::OPERATION_NOT_ATTEMPTED
    };
    let results = topics.into_iter().map(|TransactionTopic { topic, partitions }| {
        let results = partitions.into_iter().map(|partition_index| {
            let is_known = image.has_partition(&topic, PartitionIndex(partition_index));
            AddedPartition {
                partition_index,
                partition_error_code: if is_known {
                    code
                } else {
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                },
            }
        });
        AddedTopic {
            results_by_partition: results.collect(),
            name: topic,
        }
    });
    Ok(AddPartitionsToTxnResponse {
        throttle_time_ms: 0,
        results_by_topic_v3_and_below: results.collect(),
    })
}

/// Asks the transaction coordinator to add `topics` to the transaction of `id`, and returns the code for the response.
pub(super) async fn add_to_transaction<E: Env>(
    shard: &Shard<E>,
    id: &str,
    producer: ProducerIdAndEpoch,
    topics: &[TransactionTopic],
    version: i16,
) -> ErrorCode {
    if id.is_empty() {
        return ErrorCode::INVALID_REQUEST;
    }
    let added = shard
        .coordinators
        .transactions
        .transact(&shard.producer_ids, id, |coordinator, operation_context| {
            Ok(coordinator.add_partitions(id, producer, topics, operation_context)?)
        })
        .await;
    producer_error_code(version >= FIRST_WITH_PRODUCER_FENCED, added.err())
}
