//! OffsetForLeaderEpoch returns the offset at which a leader epoch ended. A consumer uses it to detect that records
//! which it has read were truncated after a change of leader.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::{
    EpochEnd, EpochEndTopic, EpochPartition, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: OffsetForLeaderEpochRequest,
    _context: &RequestContext<'_, E>,
) -> Result<OffsetForLeaderEpochResponse, CloseReason> {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic
            .partitions
            .iter()
            .map(|requested| find_epoch_end(shard, &topic.topic, requested))
            .collect();
        EpochEndTopic {
            topic: topic.topic,
            partitions,
        }
    });
    Ok(OffsetForLeaderEpochResponse {
        throttle_time_ms: 0,
        topics: topics.collect(),
    })
}

fn find_epoch_end<E: Env>(shard: &Shard<E>, topic: &str, requested: &EpochPartition) -> EpochEnd {
    let unknown = EpochEnd {
        partition: requested.partition,
        ..Default::default()
    };
    match shard.replicas.topics().leader_log(
        topic,
        PartitionIndex(requested.partition),
        requested.current_leader_epoch,
    ) {
        Ok(log) => match log.epoch_end_for_consumer(requested.leader_epoch) {
            Some((leader_epoch, end_offset)) => EpochEnd {
                leader_epoch,
                end_offset,
                ..unknown
            },
            None => unknown,
        },
        Err(error_code) => EpochEnd {
            error_code,
            ..unknown
        },
    }
}
