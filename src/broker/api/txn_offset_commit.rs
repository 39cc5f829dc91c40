//! TxnOffsetCommit: stores offsets that count only once the producer's transaction commits.

use super::Close;
use super::offset_commit::{committing_coordinator, refuse_all};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::broker::transactions::PartitionToVerify;
use crate::coordinator::group::refuse_if_all_unknown;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::wire::{
    CommitTopic, ErrorCode, OffsetCommitRequest, TopicOutcome, TxnCommittedTopic, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};
use crate::runtime::env::Env;

const FIRST_WITH_ABORTABLE: i16 = 4;
const FIRST_THAT_ADDS: i16 = 5;
pub const FIRST_WITH_TOPIC_IDS: i16 = 6;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: TxnOffsetCommitRequest,
    &Call { version, .. }: &Call<'_, E>,
) -> Result<TxnOffsetCommitResponse, Close> {
    let TxnOffsetCommitRequest {
        transactional_id,
        group_id,
        generation_id,
        member_id,
        group_instance_id,
        topics,
        ..
    } = request;
    let topics = topics.into_iter().map(|it| CommitTopic {
        name: it.name,
        topic_id: it.topic_id,
        partitions: it.partitions.into_iter().map(Into::into).collect(),
    });
    let commit = OffsetCommitRequest {
        group_id,
        generation_id_or_member_epoch: generation_id,
        member_id,
        group_instance_id,
        retention_time_ms: -1,
        topics: topics.collect(),
    };
    // The version of OffsetCommit that names topics, and a missing group, in the same way.
    let producer = (request.producer_id, request.producer_epoch);
    let like_version = if version >= FIRST_WITH_TOPIC_IDS { 10 } else { 8 };
    let committed = async {
        // A request that can store nothing must not begin a transaction.
        if let Some(refused) =
            refuse_if_all_unknown(&commit.topics, like_version, &shard.metadata.published_image())
        {
            return Ok(refused);
        }
        let runtime = committing_coordinator(shard, &commit.group_id)?;
        let log = runtime.log.partition_log();
        let partition = shard.coordinators.groups.partition_of(&commit.group_id).unwrap_or_default() as i32;
        runtime.loaded().await?;
        let guard = shard
            .transaction_verifier
            .verify_partitions(
                &transactional_id,
                producer,
                version >= FIRST_THAT_ADDS,
                &[PartitionToVerify { topic: OFFSETS_TOPIC, index: partition, log }],
            )
            .await[0];
        guard?.check(log, producer)?;
        let topics =
            runtime.apply(Some(producer), |groups, turn| groups.commit(&commit, like_version, turn))?;
        runtime.committed().await.map(|()| topics)
    };
    let topics = committed.await.unwrap_or_else(|code| refuse_all(commit.topics, code));
    let topics = topics.into_iter().map(|TopicOutcome { name, topic_id, mut partitions }| {
        partitions
            .iter_mut()
            .for_each(|partition| partition.error_code = in_version(partition.error_code, version));
        TxnCommittedTopic { name, topic_id, partitions }
    });
    Ok(TxnOffsetCommitResponse { throttle_time_ms: 0, topics: topics.collect() })
}

fn in_version(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        ErrorCode::NOT_LEADER_OR_FOLLOWER => ErrorCode::NOT_COORDINATOR,
        ErrorCode::TRANSACTION_ABORTABLE if version < FIRST_WITH_ABORTABLE => ErrorCode::INVALID_TXN_STATE,
        ErrorCode::STALE_MEMBER_EPOCH if version < FIRST_WITH_TOPIC_IDS => ErrorCode::ILLEGAL_GENERATION,
        code => code,
    }
}
