//! OffsetFetch: tells how far groups have read.

use super::{Close, distinct};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::ids::Offset;
use crate::protocol::wire::{
    CommittedGroup, CommittedPartition, CommittedTopic, ErrorCode, OffsetFetchGroup, OffsetFetchRequest,
    OffsetFetchResponse, OffsetFetchTopic,
};
use crate::runtime::env::Env;

const FIRST_WITH_GROUP_ERROR: i16 = 2;
pub const FIRST_WITH_MANY_GROUPS: i16 = 8;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetFetchRequest,
    call: &Call<'_, E>,
) -> Result<OffsetFetchResponse, Close> {
    let OffsetFetchRequest { group_id, topics, groups, require_stable } = request;
    let mut response = OffsetFetchResponse::default();
    if call.version >= FIRST_WITH_MANY_GROUPS {
        for wanted in distinct(&groups, |wanted| &wanted.group_id) {
            call.make_room(reply_bytes(shard, wanted)).await?;
            response.groups.push(fetch(shard, wanted, require_stable, call.version).await);
            E::yield_if_needed().await;
        }
        return Ok(response);
    }
    let wanted = OffsetFetchGroup { group_id, topics, ..Default::default() };
    call.make_room(reply_bytes(shard, &wanted)).await?;
    Ok(match fetch(shard, &wanted, require_stable, call.version).await {
        CommittedGroup { error_code: ErrorCode::NONE, topics, .. } => {
            OffsetFetchResponse { topics, ..response }
        }
        CommittedGroup { error_code, .. } => refuse_group(wanted.topics, error_code, call.version),
    })
}

/// For the versions that ask about one group.
pub fn refuse_group(
    topics: Option<Vec<OffsetFetchTopic>>,
    error_code: ErrorCode,
    version: i16,
) -> OffsetFetchResponse {
    let named = topics.filter(|_| version < FIRST_WITH_GROUP_ERROR).into_iter().flatten();
    OffsetFetchResponse {
        error_code,
        topics: named.map(|topic| refuse(topic, error_code)).collect(),
        ..Default::default()
    }
}

fn reply_bytes<E: Env>(shard: &Shard<E>, wanted: &OffsetFetchGroup) -> usize {
    let max_metadata_bytes = shard.config.settings.max_offset_metadata_bytes;
    shard
        .coordinators
        .groups
        .measure(&wanted.group_id, |groups| groups.offsets_bytes(wanted, max_metadata_bytes))
}

async fn fetch<E: Env>(
    shard: &Shard<E>,
    wanted: &OffsetFetchGroup,
    require_stable: bool,
    version: i16,
) -> CommittedGroup {
    let fetched = shard.coordinators.groups.run(&wanted.group_id, |groups, turn| {
        let mut topics = groups.fetch_offsets(wanted, version, turn.image)?;
        if require_stable {
            groups.withhold_unstable(&wanted.group_id, &mut topics, turn);
        }
        Ok(topics)
    });
    let (topics, error_code) =
        fetched.await.flatten().map_or_else(|code| (Vec::new(), code), |topics| (topics, ErrorCode::NONE));
    CommittedGroup { group_id: wanted.group_id.clone(), topics, error_code }
}

pub fn refuse(topic: OffsetFetchTopic, error_code: ErrorCode) -> CommittedTopic {
    let partitions = topic.partition_indexes.iter().map(|&partition_index| CommittedPartition {
        partition_index,
        committed_offset: Offset::NONE,
        metadata: Some(String::new()),
        error_code,
        ..Default::default()
    });
    CommittedTopic { partitions: partitions.collect(), name: topic.name, topic_id: topic.topic_id }
}
