//! ListOffsets: a partition's first or last offset, or one by time.

use std::collections::BTreeMap;

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::*;
use crate::protocol::wire::{
    ErrorCode, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsResponse, ListedPartition, ListedTopic,
    READ_COMMITTED,
};
use crate::runtime::env::Env;
use crate::util::lists::repeated;

const FIRST_WITH_NOT_AVAILABLE: i16 = 5;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListOffsetsRequest,
    call: &Call<'_, E>,
) -> Result<ListOffsetsResponse, Close> {
    // A name may be long, so it is compared once for each topic and not for each partition.
    let mut indexes = BTreeMap::<_, Vec<_>>::new();
    for topic in &request.topics {
        indexes.entry(&topic.name).or_default().extend(topic.partitions.iter().map(|it| it.partition_index));
    }
    let twice = BTreeMap::from_iter(indexes.into_iter().map(|(name, indexes)| (name, repeated(indexes))));
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        let twice = &twice[&topic.name];
        for wanted in &topic.partitions {
            let partition_index = wanted.partition_index;
            let listed = match twice.contains(&partition_index) {
                true => Err(ErrorCode::INVALID_REQUEST),
                false => list(shard, &topic.name, wanted, request.isolation_level, call.version).await,
            };
            let listed =
                listed.unwrap_or_else(|error_code| ListedPartition { error_code, ..Default::default() });
            partitions.push(ListedPartition { partition_index, ..listed });
            E::yield_if_needed().await;
            // A lookup by time may read the disk and decompress a batch.
            call.check_wanted().await?;
        }
        topics.push(ListedTopic { name: topic.name.clone(), partitions });
    }
    Ok(ListOffsetsResponse { throttle_time_ms: 0, topics })
}

async fn list<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    wanted: &ListOffsetsPartition,
    isolation_level: i8,
    version: i16,
) -> Result<ListedPartition, ErrorCode> {
    let first_version = match wanted.timestamp {
        EARLIEST.. => 0,
        MAX_TIMESTAMP => 7,
        EARLIEST_LOCAL => 8,
        LATEST_TIERED => 9,
        EARLIEST_PENDING_UPLOAD => 11,
        _ => i16::MAX,
    };
    if version < first_version {
        return Err(ErrorCode::UNSUPPORTED_VERSION);
    }
    let log = shard.replicas.topics().log(topic, wanted.partition_index, wanted.current_leader_epoch)?;
    // An earlier leader's high watermark may have been higher, and an answer must never go back.
    let is_catching_up = log.high_watermark() < log.epoch_start();
    let too_early = if version >= FIRST_WITH_NOT_AVAILABLE {
        ErrorCode::OFFSET_NOT_AVAILABLE
    } else {
        ErrorCode::LEADER_NOT_AVAILABLE
    };
    let end =
        || if isolation_level == READ_COMMITTED { log.last_stable_offset() } else { log.high_watermark() };
    let readable = |found: Option<(Offset, i64)>| found.filter(|(offset, _)| *offset < end());
    let found = match wanted.timestamp {
        LATEST | MAX_TIMESTAMP if is_catching_up => return Err(too_early),
        LATEST => Ok(Some((end(), -1))),
        EARLIEST | EARLIEST_LOCAL => Ok(Some((log.start_offset(), -1))),
        MAX_TIMESTAMP => log.first_with_max_timestamp().await.map(readable),
        // Nothing is ever in remote storage, or on its way there.
        LATEST_TIERED | EARLIEST_PENDING_UPLOAD => Ok(None),
        timestamp_ms => log.offset_for_timestamp(timestamp_ms).await.map(readable),
    };
    let listed = |(offset, timestamp)| ListedPartition {
        offset,
        timestamp,
        leader_epoch: log.epochs().epoch_at(offset),
        ..Default::default()
    };
    match found.map_err(|error| error.code())? {
        None if is_catching_up && wanted.timestamp >= 0 => Err(too_early),
        found => Ok(found.map(listed).unwrap_or_default()),
    }
}
