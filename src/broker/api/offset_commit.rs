//! OffsetCommit: stores how far a group has read.

use std::rc::Rc;

use super::Close;
use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    CommitTopic, ErrorCode, OffsetCommitRequest, OffsetCommitResponse, PartitionOutcome, TopicOutcome,
};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetCommitRequest,
    call: &Call<'_, E>,
) -> Result<OffsetCommitResponse, Close> {
    let committed = async {
        committing_coordinator(shard, &request.group_id)?
            .run(|groups, turn| groups.commit(&request, call.version, turn))
            .await
    };
    let topics = committed.await.unwrap_or_else(|code| refuse_all(request.topics, code));
    Ok(OffsetCommitResponse { throttle_time_ms: 0, topics })
}

/// Commits never stop coming, so unlike changes of membership they may not use up the disk's reserve.
pub fn committing_coordinator<E: Env>(
    shard: &Shard<E>,
    group: &str,
) -> Result<Rc<GroupRuntime<E>>, ErrorCode> {
    let runtime = shard.coordinators.groups.runtime_for(group)?;
    if shard.storage.disk_budget.is_used_up() || !runtime.log.can_commit() {
        Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
    } else {
        Ok(runtime)
    }
}

pub fn refuse_all(topics: Vec<CommitTopic>, error_code: ErrorCode) -> Vec<TopicOutcome> {
    let refused = topics.into_iter().map(|topic| {
        let indexes = topic.partitions.iter().map(|partition| partition.partition_index);
        let partitions =
            indexes.map(|partition_index| PartitionOutcome { partition_index, error_code }).collect();
        TopicOutcome { name: topic.name, topic_id: topic.topic_id, partitions }
    });
    refused.collect()
}
