//! OffsetCommit: stores how far a group has read.

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{ErrorCode, OffsetCommitRequest, OffsetCommitResponse, PartitionOutcome, TopicOutcome};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetCommitRequest,
    call: &Call<'_, E>,
) -> Result<OffsetCommitResponse, Close> {
    let committed = async {
        let host = shard.groups.host_of(&request.group_id)?;
        // Commits never stop coming, so unlike changes of membership they may not use up the disk's reserve.
        if shard.storage.room.is_used_up() || !host.can_commit() {
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
        }
        host.run(|groups, turn| groups.commit(&request, call.version, turn)).await
    };
    let committed = committed.await;
    let topics = committed.unwrap_or_else(|error_code| {
        let refused = request.topics.into_iter().map(|topic| {
            let indexes = topic.partitions.iter().map(|partition| partition.partition_index);
            let partitions =
                indexes.map(|partition_index| PartitionOutcome { partition_index, error_code }).collect();
            TopicOutcome { name: topic.name, topic_id: topic.topic_id, partitions }
        });
        refused.collect()
    });
    Ok(OffsetCommitResponse { throttle_time_ms: 0, topics })
}
