//! DeleteRecords: moves a partition's start offset forward.

use super::{Call, Close};
use crate::env::Env;
use crate::ids::{LeaderEpoch, Offset};
use crate::metadata::OFFSETS_TOPIC;
use crate::shard::Shard;
use crate::wire::{
    DeleteRecordsRequest, DeleteRecordsResponse, ErrorCode, PartitionToTrim, TrimmedPartition, TrimmedTopic,
};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteRecordsRequest,
    _call: &Call<'_, E>,
) -> Result<DeleteRecordsResponse, Close> {
    let mut topics = Vec::new();
    for topic in request.topics {
        let mut partitions = Vec::new();
        for wanted in &topic.partitions {
            let (low_watermark, error_code) = match trim(shard, &topic.name, wanted).await {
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

async fn trim<E: Env>(shard: &Shard<E>, topic: &str, wanted: &PartitionToTrim) -> Result<Offset, ErrorCode> {
    if topic == OFFSETS_TOPIC {
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    }
    let log = shard.topics().log(topic, wanted.partition_index, LeaderEpoch::NONE)?;
    if log.settings().compacts && !log.settings().deletes {
        return Err(ErrorCode::POLICY_VIOLATION);
    }
    let offset = if wanted.offset == Offset::NONE { log.high_watermark() } else { wanted.offset };
    if !(Offset(0)..=log.high_watermark()).contains(&offset) {
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
    }
    log.trim(offset).await.map_err(|error| error.code())?;
    Ok(log.start_offset())
}
