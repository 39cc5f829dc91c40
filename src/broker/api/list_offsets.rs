//! ListOffsets returns a partition's earliest or latest offset, or looks an offset up by timestamp.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::special_timestamp::*;
use crate::protocol::wire::{
    ErrorCode, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsResponse, ListedPartition, ListedTopic,
    READ_COMMITTED,
};
use crate::runtime::env::Env;
use crate::util::lists::repeated;

const FIRST_WITH_NOT_AVAILABLE: i16 = 5;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListOffsetsResponse, CloseReason> {
    let duplicates_by_topic = duplicate_partitions(&request);
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        let duplicates = &duplicates_by_topic[topic.name.as_str()];
        for requested in &topic.partitions {
            let partition_index = requested.partition_index;
            let listed = if duplicates.contains(&partition_index) {
                Err(ErrorCode::INVALID_REQUEST)
            } else {
                find_offset(
                    shard,
                    &topic.name,
                    requested,
                    request.isolation_level,
                    context.version,
                )
                .await
            };
            let listed = listed.unwrap_or_else(|error_code| ListedPartition {
                error_code,
                ..Default::default()
            });
            partitions.push(ListedPartition {
                partition_index,
                ..listed
            });
            E::yield_if_needed().await;
            // A lookup by timestamp may read the disk and decompress a batch, so stop if the client has left.
            context.check_not_abandoned().await?;
        }
        topics.push(ListedTopic {
            name: topic.name.clone(),
            partitions,
        });
    }
    Ok(ListOffsetsResponse {
        throttle_time_ms: 0,
        topics,
    })
}

/// Returns, for every topic of the request, the partitions that are named more than once. They are grouped by topic so
/// that a name, which may be long, is compared once for each topic and not once for each partition.
fn duplicate_partitions(request: &ListOffsetsRequest) -> BTreeMap<&str, BTreeSet<i32>> {
    let mut indexes_by_topic = BTreeMap::<_, Vec<_>>::new();
    for topic in &request.topics {
        let indexes = topic.partitions.iter().map(|partition| partition.partition_index);
        indexes_by_topic
            .entry(topic.name.as_str())
            .or_default()
            .extend(indexes);
    }
    indexes_by_topic
        .into_iter()
        .map(|(name, indexes)| (name, repeated(indexes)))
        .collect()
}

/// Returns the first version of the API that may ask for `timestamp`. Negative timestamps stand for special offsets.
fn first_version_for(timestamp: i64) -> i16 {
    match timestamp {
        EARLIEST.. => 0,
        MAX_TIMESTAMP => 7,
        EARLIEST_LOCAL => 8,
        LATEST_TIERED => 9,
        EARLIEST_PENDING_UPLOAD => 11,
        _ => i16::MAX,
    }
}

/// Looks up one partition's offset. Offsets that a consumer with this isolation level cannot read yet are not found.
async fn find_offset<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    requested: &ListOffsetsPartition,
    isolation_level: i8,
    version: i16,
) -> Result<ListedPartition, ErrorCode> {
    if version < first_version_for(requested.timestamp) {
        return Err(ErrorCode::UNSUPPORTED_VERSION);
    }
    let log = shard.replicas.topics().leader_log(
        topic,
        PartitionIndex(requested.partition_index),
        requested.current_leader_epoch,
    )?;
    // A new leader's high watermark may be lower than the one that the previous leader reported, until it reaches
    // the start of the new epoch. The client must retry until then, or it could see the latest offset go backwards
    // (KIP-207).
    let is_catching_up = log.high_watermark() < log.epoch_start();
    let not_available = if version >= FIRST_WITH_NOT_AVAILABLE {
        ErrorCode::OFFSET_NOT_AVAILABLE
    } else {
        ErrorCode::LEADER_NOT_AVAILABLE
    };
    let readable_end = || {
        if isolation_level == READ_COMMITTED {
            log.last_stable_offset()
        } else {
            log.high_watermark()
        }
    };
    let readable = |found: Option<(Offset, i64)>| found.filter(|(offset, _)| *offset < readable_end());
    let found = match requested.timestamp {
        LATEST | MAX_TIMESTAMP if is_catching_up => return Err(not_available),
        LATEST => Ok(Some((readable_end(), -1))),
        EARLIEST | EARLIEST_LOCAL => Ok(Some((log.start_offset(), -1))),
        MAX_TIMESTAMP => log.first_with_max_timestamp().await.map(readable),
        // There is no tiered storage, so no offset is in remote storage or waiting to be uploaded.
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
        None if is_catching_up && requested.timestamp >= 0 => Err(not_available),
        found => Ok(found.map(listed).unwrap_or_default()),
    }
}
