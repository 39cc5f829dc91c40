//! OffsetFetch: tells how far groups have read.

use super::{Call, Close, distinct};
use crate::env::Env;
use crate::ids::Offset;
use crate::shard::Shard;
use crate::wire::{
    CommittedGroup, CommittedPartition, CommittedTopic, ErrorCode, OffsetFetchGroup, OffsetFetchRequest,
    OffsetFetchResponse, OffsetFetchTopic,
};

const FIRST_WITH_GROUP_ERROR: i16 = 2;
const FIRST_WITH_MANY_GROUPS: i16 = 8;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetFetchRequest,
    call: &Call<'_, E>,
) -> Result<OffsetFetchResponse, Close> {
    let OffsetFetchRequest { group_id, topics, groups, require_stable } = request;
    let mut response = OffsetFetchResponse::default();
    if call.version >= FIRST_WITH_MANY_GROUPS {
        for wanted in distinct(&groups, |wanted| &wanted.group_id) {
            response.groups.push(fetch(shard, wanted, require_stable, call.version).await);
            E::yield_if_needed().await;
        }
        return Ok(response);
    }
    let wanted = OffsetFetchGroup { group_id, topics, ..Default::default() };
    CommittedGroup { topics: response.topics, error_code: response.error_code, .. } =
        fetch(shard, &wanted, require_stable, call.version).await;
    if response.error_code.is_error() && call.version < FIRST_WITH_GROUP_ERROR {
        response.topics =
            wanted.topics.into_iter().flatten().map(|topic| refuse(topic, response.error_code)).collect();
    }
    Ok(response)
}

async fn fetch<E: Env>(
    shard: &Shard<E>,
    wanted: &OffsetFetchGroup,
    require_stable: bool,
    version: i16,
) -> CommittedGroup {
    let fetched = shard.groups.run(&wanted.group_id, |groups, turn| {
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

fn refuse(topic: OffsetFetchTopic, error_code: ErrorCode) -> CommittedTopic {
    let partitions = topic.partition_indexes.iter().map(|&partition_index| CommittedPartition {
        partition_index,
        committed_offset: Offset::NONE,
        metadata: Some(String::new()),
        error_code,
        ..Default::default()
    });
    CommittedTopic { partitions: partitions.collect(), name: topic.name, topic_id: topic.topic_id }
}
