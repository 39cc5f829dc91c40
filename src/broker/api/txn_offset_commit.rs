//! TxnOffsetCommit stores a group's offsets as part of a transaction. They take effect only if the transaction commits.

use super::offset_commit::{coordinator_for_commit, refuse_all};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::broker::transactions::PartitionToVerify;
use crate::coordinator::group::errors_if_all_partitions_unknown;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::{
    CommitTopic, ErrorCode, OffsetCommitRequest, TopicOutcome, TxnCommittedTopic, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};
use crate::runtime::env::Env;

const FIRST_WITH_ABORTABLE: i16 = 4;
/// From this version on, the broker adds the group's partition to the transaction, and the client sends no
/// AddOffsetsToTxn.
const FIRST_THAT_ADDS: i16 = 5;
pub(super) const FIRST_WITH_TOPIC_IDS: i16 = 6;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: TxnOffsetCommitRequest,
    &RequestContext { version, .. }: &RequestContext<'_, E>,
) -> Result<TxnOffsetCommitResponse, CloseReason> {
    let TxnOffsetCommitRequest {
        transactional_id,
        group_id,
        generation_id,
        member_id,
        group_instance_id,
        topics,
        ..
    } = request;
    let topics = topics.into_iter().map(|topic| CommitTopic {
        name: topic.name,
        topic_id: topic.topic_id,
        partitions: topic.partitions.into_iter().map(Into::into).collect(),
    });
    let commit = OffsetCommitRequest {
        group_id,
        generation_id_or_member_epoch: generation_id,
        member_id,
        group_instance_id,
        retention_time_ms: -1,
        topics: topics.collect(),
    };
    let producer = ProducerIdAndEpoch::new(request.producer_id, request.producer_epoch);
    let committed = commit_in_transaction(shard, &transactional_id, producer, &commit, version).await;
    let topics = committed.unwrap_or_else(|code| refuse_all(commit.topics, code));
    let topics = topics.into_iter().map(
        |TopicOutcome {
             name,
             topic_id,
             mut partitions,
         }| {
            for partition in &mut partitions {
                partition.error_code = error_code_for_version(partition.error_code, version);
            }
            TxnCommittedTopic {
                name,
                topic_id,
                partitions,
            }
        },
    );
    Ok(TxnOffsetCommitResponse {
        throttle_time_ms: 0,
        topics: topics.collect(),
    })
}

/// Verifies that the group's partition of `__consumer_offsets` is in the producer's transaction, appends the offsets to
/// it, and waits until they are replicated.
async fn commit_in_transaction<E: Env>(
    shard: &Shard<E>,
    transactional_id: &str,
    producer: ProducerIdAndEpoch,
    commit: &OffsetCommitRequest,
    version: i16,
) -> Result<Vec<TopicOutcome>, ErrorCode> {
    // The coordinator handles the request as an OffsetCommit of a version that behaves like this version of
    // TxnOffsetCommit. OffsetCommit 10 identifies topics by id, and reports a missing group as GROUP_ID_NOT_FOUND.
    // OffsetCommit 8 identifies them by name, and reports ILLEGAL_GENERATION.
    let commit_version = if version >= FIRST_WITH_TOPIC_IDS { 10 } else { 8 };
    // Verification may add the group's partition to the transaction, and so begin one. That must not happen for a
    // request that has no offset to store.
    if let Some(refused) =
        errors_if_all_partitions_unknown(&commit.topics, commit_version, &shard.metadata.published_image())
    {
        return Ok(refused);
    }
    let runtime = coordinator_for_commit(shard, &commit.group_id)?;
    let log = runtime.log.partition_log();
    let index = shard
        .coordinators
        .groups
        .partition_of(&commit.group_id)
        .unwrap_or_default();
    runtime.loaded().await?;
    let partitions = [PartitionToVerify {
        topic: OFFSETS_TOPIC,
        index,
        log,
    }];
    let adds_partition = version >= FIRST_THAT_ADDS;
    let guard = shard
        .transaction_verifier
        .verify_partitions(transactional_id, producer, adds_partition, &partitions)
        .await[0]?;
    guard.check(log, producer)?;
    let topics = runtime.apply(Some(producer), |groups, operation_context| {
        groups.commit_offsets(commit, commit_version, operation_context)
    })?;
    runtime.committed().await?;
    Ok(topics)
}

/// Translates an error into one that a client expects from this version of TxnOffsetCommit.
fn error_code_for_version(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        ErrorCode::NOT_LEADER_OR_FOLLOWER => ErrorCode::NOT_COORDINATOR,
        ErrorCode::TRANSACTION_ABORTABLE if version < FIRST_WITH_ABORTABLE => ErrorCode::INVALID_TXN_STATE,
        ErrorCode::STALE_MEMBER_EPOCH if version < FIRST_WITH_TOPIC_IDS => ErrorCode::ILLEGAL_GENERATION,
        code => code,
    }
}
