//! OffsetFetch returns the offsets that groups have committed.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::Offset;
use crate::protocol::wire::{
    CommittedGroup, CommittedPartition, CommittedTopic, ErrorCode, OffsetFetchGroup, OffsetFetchRequest,
    OffsetFetchResponse, OffsetFetchTopic,
};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

const FIRST_WITH_GROUP_ERROR: i16 = 2;
pub(super) const FIRST_WITH_MANY_GROUPS: i16 = 8;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: OffsetFetchRequest,
    context: &RequestContext<'_, E>,
) -> Result<OffsetFetchResponse, CloseReason> {
    let OffsetFetchRequest {
        group_id,
        topics,
        groups,
        require_stable,
    } = request;
    let mut response = OffsetFetchResponse::default();
    if context.version >= FIRST_WITH_MANY_GROUPS {
        for requested in distinct(&groups, |requested| &requested.group_id) {
            context.charge_memory(response_bytes(shard, requested)).await?;
            response
                .groups
                .push(fetch_group_offsets(shard, requested, require_stable, context.version).await);
            E::yield_if_needed().await;
        }
        return Ok(response);
    }
    let requested = OffsetFetchGroup {
        group_id,
        topics,
        ..Default::default()
    };
    context.charge_memory(response_bytes(shard, &requested)).await?;
    Ok(
        match fetch_group_offsets(shard, &requested, require_stable, context.version).await {
            CommittedGroup {
                error_code: ErrorCode::NONE,
                topics,
                ..
            } => OffsetFetchResponse { topics, ..response },
            CommittedGroup { error_code, .. } => refuse_group(requested.topics, error_code, context.version),
        },
    )
}

/// Returns the error response for the versions that ask about a single group. The oldest versions have no top-level
/// error code, so they get the error on each requested partition.
pub(super) fn refuse_group(
    topics: Option<Vec<OffsetFetchTopic>>,
    error_code: ErrorCode,
    version: i16,
) -> OffsetFetchResponse {
    let named = topics
        .filter(|_| version < FIRST_WITH_GROUP_ERROR)
        .into_iter()
        .flatten();
    OffsetFetchResponse {
        error_code,
        topics: named.map(|topic| refuse_topic(topic, error_code)).collect(),
        ..Default::default()
    }
}

/// Returns the memory to charge for one group's part of the response.
fn response_bytes<E: Env>(shard: &Shard<E>, requested: &OffsetFetchGroup) -> usize {
    let max_metadata_bytes = shard.config.settings.max_offset_metadata_bytes;
    shard.coordinators.groups.measure(&requested.group_id, |groups| {
        groups.offsets_bytes(requested, max_metadata_bytes)
    })
}

/// Returns one group's committed offsets. With `require_stable`, an offset that an open transaction may still change is
/// withheld.
async fn fetch_group_offsets<E: Env>(
    shard: &Shard<E>,
    requested: &OffsetFetchGroup,
    require_stable: bool,
    version: i16,
) -> CommittedGroup {
    let fetched = shard
        .coordinators
        .groups
        .run(&requested.group_id, |groups, operation_context| {
            let mut topics = groups.fetch_offsets(requested, version, operation_context.image)?;
            if require_stable {
                groups.withhold_unstable(&requested.group_id, &mut topics, operation_context);
            }
            Ok(topics)
        });
    let (topics, error_code) = fetched
        .await
        .flatten()
        .map_or_else(|code| (Vec::new(), code), |topics| (topics, ErrorCode::NONE));
    CommittedGroup {
        group_id: requested.group_id.clone(),
        topics,
        error_code,
    }
}

/// Returns a response entry that fails every partition of `topic` with `error_code`.
pub(super) fn refuse_topic(topic: OffsetFetchTopic, error_code: ErrorCode) -> CommittedTopic {
    let partitions = topic
        .partition_indexes
        .iter()
        .map(|&partition_index| CommittedPartition {
            partition_index,
            committed_offset: Offset::NONE,
            metadata: Some(String::new()),
            error_code,
            ..Default::default()
        });
    CommittedTopic {
        partitions: partitions.collect(),
        name: topic.name,
        topic_id: topic.topic_id,
    }
}
