//! Answers the two shard requests from which consumer lag is computed: committed offsets, and the ends of logs.

use std::rc::Rc;
use std::time::Duration;

use crate::broker::coordinators::CoordinatorSet;
use crate::broker::replicas::ReplicaManager;
use crate::broker::rpc::{
    GroupOffsetsReply, GroupOffsetsRequest, LogOffsets, LogOffsetsReply, LogOffsetsRequest, OffsetQuery,
};
use crate::coordinator::group::Coordinator;
use crate::metadata::Image;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, LogError};
use crate::storage::remote::{FirstTimestamp, Miss, RemoteReader};

/// How long one request may spend reading the timestamps of records, to find how old they are. Any age that has not
/// been found by then is reported as unknown.
const MAX_TIME_FOR_AGES: Duration = Duration::from_secs(1);
const UNKNOWN_AGE: i64 = -1;

/// Lists the committed offsets of the shard's groups. It does not wait for the coordinators' logs to be committed, so
/// lag can still be measured while replicas are down.
pub async fn handle_group_offsets<E: Env>(
    coordinators: &CoordinatorSet<Coordinator, E>,
    image: &Image,
    request: GroupOffsetsRequest,
) -> GroupOffsetsReply {
    let mut limits = request.limits;
    let mut reply = GroupOffsetsReply::default();
    for runtime in coordinators.runtimes() {
        match runtime.peek(|groups| groups.group_count() as u64) {
            Some(count) => reply.group_count += count,
            None => reply.error_code = ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        }
        let mut last_id = None;
        while limits.rows > 0
            && let Some(Some((id, offsets))) =
                runtime.peek(|groups| groups.offsets_of_next_group(last_id.as_deref(), image, &mut limits))
        {
            reply.groups.extend(offsets);
            last_id = Some(id);
            E::yield_if_needed().await;
        }
    }
    reply
}

/// A query whose offset is below the high watermark, so that a record's timestamp must be read for it.
struct AgeLookup<E: Env> {
    position_in_reply: usize,
    log: Rc<Log<E>>,
    offset: Offset,
}

impl<E: Env> AgeLookup<E> {
    /// Returns the age of the first record from the offset on, or the download that must finish first.
    async fn age_ms(&self, remote_reader: Option<&Rc<RemoteReader<E>>>) -> Result<i64, Rc<Miss>> {
        let log = &self.log;
        let offset = self.offset.max(log.start_offset());
        let timestamp_ms = match remote_reader.filter(|_| log.is_remote(offset)) {
            None if log.is_remote(offset) => Err(LogError::Offline),
            None => log.first_timestamp_from(offset).await,
            Some(reader) => match reader.first_timestamp_from(log, offset).await {
                Ok(FirstTimestamp::Known(timestamp_ms)) => Ok(Some(timestamp_ms)),
                Ok(FirstTimestamp::AtLocal(offset)) => log.first_timestamp_from(offset).await,
                Ok(FirstTimestamp::Missing(miss)) => return Err(miss),
                Err(error) => Err(error),
            },
        };
        Ok(match timestamp_ms {
            Ok(Some(timestamp_ms @ 0..)) => (E::wall_ms() - timestamp_ms).max(0),
            Ok(None) => 0,
            Ok(Some(_)) | Err(_) => UNKNOWN_AGE,
        })
    }
}

/// Reads the offsets of all queried logs from memory, and then as many ages from the disk as time allows.
pub async fn handle_log_offsets<E: Env>(
    replicas: &ReplicaManager<E>,
    remote_reader: Option<&Rc<RemoteReader<E>>>,
    request: LogOffsetsRequest,
) -> LogOffsetsReply {
    let mut logs = Vec::new();
    let mut lookups = Vec::new();
    for &OffsetQuery {
        topic_id,
        index,
        offset,
    } in &request.queries
    {
        let topic = replicas.topics().with_id(topic_id).ok();
        let mut offsets = LogOffsets::default();
        if let Some(log) = topic.and_then(|topic| topic.leader_log(index, LeaderEpoch::NONE).ok()) {
            offsets.start = log.start_offset();
            offsets.end = log.high_watermark();
            offsets.size_bytes = log.size_bytes();
            if (Offset(0)..offsets.end).contains(&offset) {
                offsets.age_ms = UNKNOWN_AGE;
                lookups.push(AgeLookup {
                    position_in_reply: logs.len(),
                    log,
                    offset,
                });
            }
        }
        logs.push(offsets);
        E::yield_if_needed().await;
    }
    let read_ages = async {
        let mut downloading = Vec::new();
        for lookup in lookups {
            match lookup.age_ms(remote_reader).await {
                Ok(age_ms) => logs[lookup.position_in_reply].age_ms = age_ms,
                Err(miss) => downloading.push((lookup, miss)),
            }
            E::yield_if_needed().await;
        }
        // These come last, so that a slow object store does not hide the ages of local records.
        for (lookup, miss) in downloading {
            if miss.wait().await.is_ok() {
                logs[lookup.position_in_reply].age_ms =
                    lookup.age_ms(remote_reader).await.unwrap_or(UNKNOWN_AGE);
            }
        }
    };
    race(read_ages, E::sleep(MAX_TIME_FOR_AGES)).await;
    LogOffsetsReply { logs }
}
