//! DeleteRecords: moves a partition's start offset forward, on every replica that is in sync.

use std::time::{Duration, Instant};

use super::{Call, Close};
use crate::env::{Env, race};
use crate::ids::{LeaderEpoch, Offset};
use crate::metadata::INTERNAL_TOPICS;
use crate::shard::{Role, Shard};
use crate::wire::{
    DeleteRecordsRequest, DeleteRecordsResponse, ErrorCode, PartitionToTrim, TrimmedPartition, TrimmedTopic,
};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteRecordsRequest,
    _call: &Call<'_, E>,
) -> Result<DeleteRecordsResponse, Close> {
    let (deadline, mut topics) =
        (E::now() + Duration::from_millis(request.timeout_ms.max(0) as u64), Vec::new());
    for topic in request.topics {
        let mut partitions = Vec::new();
        for wanted in &topic.partitions {
            let (low_watermark, error_code) = match trim(shard, &topic.name, wanted, deadline).await {
                Ok(start) => (start, ErrorCode::NONE),
                Err(code) => (Offset::NONE, code),
            };
            partitions.push(TrimmedPartition {
                partition_index: wanted.partition_index,
                low_watermark,
                error_code,
            });
            E::yield_if_needed().await;
        }
        topics.push(TrimmedTopic { name: topic.name, partitions });
    }
    Ok(DeleteRecordsResponse { throttle_time_ms: 0, topics })
}

async fn trim<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    wanted: &PartitionToTrim,
    deadline: Instant,
) -> Result<Offset, ErrorCode> {
    if INTERNAL_TOPICS.contains(&topic) {
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    }
    let (hosted, index) = (shard.topics().named(topic)?, wanted.partition_index);
    let leader = hosted.leader(index, LeaderEpoch::NONE).map_err(|refusal| refusal.code)?;
    let (replica, log) = (&leader.replica, &leader.log);
    if log.settings().compacts && !log.settings().deletes {
        return Err(ErrorCode::POLICY_VIOLATION);
    }
    let offset = if wanted.offset == Offset::NONE { log.high_watermark() } else { wanted.offset };
    if !(Offset(0)..=log.high_watermark()).contains(&offset) {
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
    }
    log.trim(offset).await.map_err(|error| error.code())?;
    let has_resigned = || leader.role() == Role::Follower || !log.is_online();
    let is_everywhere = log.progress().until(|| replica.lowest_start(log) >= offset || has_resigned());
    race(is_everywhere, E::sleep_until(deadline)).await.ok_or(ErrorCode::REQUEST_TIMED_OUT)?;
    if has_resigned() { Err(ErrorCode::NOT_LEADER_OR_FOLLOWER) } else { Ok(replica.lowest_start(log)) }
}
