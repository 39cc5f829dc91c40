//! ListOffsets returns a partition's earliest or latest offset, or looks an offset up by timestamp.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::special_timestamp::*;
use crate::protocol::wire::{
    ErrorCode, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsResponse, ListedPartition, ListedTopic,
    READ_COMMITTED,
};
use crate::runtime::env::{Env, race};
use crate::storage::log::Log;
use crate::util::lists::repeated;

const FIRST_WITH_NOT_AVAILABLE: i16 = 5;
/// How many of a request's partitions are searched in the object store at once.
const REMOTE_SEARCHES_AT_ONCE: usize = 32;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListOffsetsResponse, CloseReason> {
    let duplicates_by_topic = duplicate_partitions(&request);
    let mut topics = Vec::new();
    let mut remote_searches = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        let duplicates = &duplicates_by_topic[topic.name.as_str()];
        for requested in &topic.partitions {
            let lookup = if duplicates.contains(&requested.partition_index) {
                Err(ErrorCode::INVALID_REQUEST)
            } else {
                Lookup::new(
                    shard,
                    &topic.name,
                    requested,
                    request.isolation_level,
                    context.version,
                )
            };
            let listed = match lookup {
                Ok(lookup) if lookup.searches_remote_segments() => {
                    remote_searches.push(((topics.len(), partitions.len()), lookup));
                    // The search replaces this answer, unless the time runs out first.
                    Err(ErrorCode::REQUEST_TIMED_OUT)
                }
                Ok(lookup) => lookup.find_offset(shard).await,
                Err(code) => Err(code),
            };
            partitions.push(answer(requested.partition_index, listed));
            E::yield_if_needed().await;
            // A lookup by timestamp may read the disk and decompress a batch, so stop if the client has left.
            context.check_not_abandoned().await?;
        }
        topics.push(ListedTopic {
            name: topic.name.clone(),
            partitions,
        });
    }
    if !remote_searches.is_empty() {
        let timeout = Duration::from_millis(match request.timeout_ms {
            1.. => request.timeout_ms as u64,
            _ => shard.config.settings.remote_list_offsets_timeout_ms,
        });
        let searches = race(search_all(shard, remote_searches, &mut topics), E::sleep(timeout));
        Box::pin(context.wait_unless_hung_up(searches)).await?;
    }
    Ok(ListOffsetsResponse {
        throttle_time_ms: 0,
        topics,
    })
}

/// Makes lookups that may wait for the object store. Each has the positions of its topic and its partition in `topics`.
async fn search_all<E: Env>(
    shard: &Shard<E>,
    lookups: Vec<((usize, usize), Lookup<E>)>,
    topics: &mut [ListedTopic],
) {
    let searches = lookups
        .into_iter()
        .map(async |(positions, lookup)| (positions, lookup.find_offset(shard).await));
    let mut searches = stream::iter(searches).buffer_unordered(REMOTE_SEARCHES_AT_ONCE);
    while let Some(((topic, partition), listed)) = searches.next().await {
        let entry = &mut topics[topic].partitions[partition];
        *entry = answer(entry.partition_index, listed);
        E::yield_if_needed().await;
    }
}

fn answer(partition_index: i32, listed: Result<ListedPartition, ErrorCode>) -> ListedPartition {
    let listed = listed.unwrap_or_else(|error_code| ListedPartition {
        error_code,
        ..Default::default()
    });
    ListedPartition {
        partition_index,
        ..listed
    }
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

/// The lookup of one offset in a log that this shard leads.
struct Lookup<E: Env> {
    log: Rc<Log<E>>,
    timestamp: i64,
    isolation_level: i8,
    version: i16,
}

impl<E: Env> Lookup<E> {
    fn new(
        shard: &Shard<E>,
        topic: &str,
        requested: &ListOffsetsPartition,
        isolation_level: i8,
        version: i16,
    ) -> Result<Self, ErrorCode> {
        if version < first_version_for(requested.timestamp) {
            return Err(ErrorCode::UNSUPPORTED_VERSION);
        }
        let log = shard.replicas.topics().leader_log(
            topic,
            PartitionIndex(requested.partition_index),
            requested.current_leader_epoch,
        )?;
        Ok(Self {
            log,
            timestamp: requested.timestamp,
            isolation_level,
            version,
        })
    }

    fn searches_remote_segments(&self) -> bool {
        let is_search = self.timestamp >= 0 || self.timestamp == MAX_TIMESTAMP;
        is_search && self.log.tiered().is_some_and(|tiered| !tiered.is_empty())
    }

    /// Finds the offset. Offsets that a consumer with this isolation level cannot read yet are not found.
    async fn find_offset(&self, shard: &Shard<E>) -> Result<ListedPartition, ErrorCode> {
        let log = &self.log;
        // A new leader's high watermark may be lower than the one that the previous leader reported, until it reaches
        // the start of the new epoch. The client must retry until then, or it could see the latest offset go backwards
        // (KIP-207).
        let is_catching_up = log.high_watermark() < log.epoch_start();
        let not_available = if self.version >= FIRST_WITH_NOT_AVAILABLE {
            ErrorCode::OFFSET_NOT_AVAILABLE
        } else {
            ErrorCode::LEADER_NOT_AVAILABLE
        };
        let readable_end = || {
            if self.isolation_level == READ_COMMITTED {
                log.last_stable_offset()
            } else {
                log.high_watermark()
            }
        };
        let uploaded_end = log.tiered().map_or(Offset(0), |tiered| tiered.extent.end);
        let found = match self.timestamp {
            LATEST | MAX_TIMESTAMP if is_catching_up => return Err(not_available),
            LATEST => Some((readable_end(), -1)),
            EARLIEST => Some((log.start_offset(), -1)),
            EARLIEST_LOCAL => Some((log.local_start_offset(), -1)),
            LATEST_TIERED | EARLIEST_PENDING_UPLOAD if !log.settings().tiering.is_enabled => None,
            LATEST_TIERED => (uploaded_end > Offset(0)).then_some((uploaded_end + -1, -1)),
            EARLIEST_PENDING_UPLOAD => Some((uploaded_end.max(log.start_offset()), -1)),
            _ => (self.search(shard).await?).filter(|(offset, _)| *offset < readable_end()),
        };
        let listed = |(offset, timestamp)| ListedPartition {
            offset,
            timestamp,
            leader_epoch: log.epochs().epoch_at(offset),
            ..Default::default()
        };
        match found {
            None if is_catching_up && self.timestamp >= 0 => Err(not_available),
            found => Ok(found.map(listed).unwrap_or_default()),
        }
    }

    /// Returns the offset and the timestamp of the first record with the wanted time, or with the largest timestamp.
    async fn search(&self, shard: &Shard<E>) -> Result<Option<(Offset, i64)>, ErrorCode> {
        let log = &self.log;
        match (&shard.remote_reader, self.timestamp) {
            (Some(reader), MAX_TIMESTAMP) => Box::pin(reader.first_with_max_timestamp(log)).await,
            (Some(reader), timestamp_ms) => Box::pin(reader.offset_for_timestamp(log, timestamp_ms)).await,
            (None, _) if log.is_remote(log.start_offset()) => Err(ErrorCode::KAFKA_STORAGE_ERROR),
            (None, MAX_TIMESTAMP) => log.first_with_max_timestamp().await.map_err(|error| error.code()),
            (None, timestamp_ms) => {
                (log.offset_for_timestamp(timestamp_ms).await).map_err(|error| error.code())
            }
        }
    }
}
