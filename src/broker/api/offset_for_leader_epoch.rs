//! OffsetForLeaderEpoch: says where an epoch ended, so that a reader can detect a lost tail.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    EpochEnd, EpochEndTopic, EpochPartition, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetForLeaderEpochRequest,
    _call: &Call<'_, E>,
) -> Result<OffsetForLeaderEpochResponse, Close> {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|wanted| end_of(shard, &topic.topic, wanted)).collect();
        EpochEndTopic { topic: topic.topic, partitions }
    });
    Ok(OffsetForLeaderEpochResponse { throttle_time_ms: 0, topics: topics.collect() })
}

fn end_of<E: Env>(shard: &Shard<E>, topic: &str, wanted: &EpochPartition) -> EpochEnd {
    let unknown = EpochEnd { partition: wanted.partition, ..Default::default() };
    match shard.replicas.topics().log(topic, wanted.partition, wanted.current_leader_epoch) {
        Ok(log) => match log.epochs().end_of(wanted.leader_epoch, log.end_offset()) {
            Some((leader_epoch, end_offset)) => EpochEnd { leader_epoch, end_offset, ..unknown },
            None => unknown,
        },
        Err(error_code) => EpochEnd { error_code, ..unknown },
    }
}
