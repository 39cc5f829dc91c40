//! OffsetCommit stores the offsets up to which a group has consumed.

use std::rc::Rc;

use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::{CloseReason, RequestContext, WithoutController};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    CommitTopic, ErrorCode, OffsetCommitRequest, OffsetCommitResponse, PartitionOutcome, TopicOutcome,
};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: OffsetCommitRequest,
    context: &RequestContext<'_, E>,
) -> Result<OffsetCommitResponse, CloseReason> {
    let topics = commit(shard, &request, context)
        .await
        .unwrap_or_else(|code| refuse_all(request.topics, code));
    Ok(OffsetCommitResponse {
        throttle_time_ms: 0,
        topics,
    })
}

/// Stores the offsets. A commit that resets them gets an audit entry first.
async fn commit<E: Env>(
    shard: &Shard<E>,
    request: &OffsetCommitRequest,
    context: &RequestContext<'_, E>,
) -> Result<Vec<TopicOutcome>, ErrorCode> {
    let group_id = &request.group_id;
    let runtime = coordinator_for_commit(shard, group_id)?;
    let detector = &context.client.offset_resets;
    // Any other client may be a consumer, which must be able to commit while the cluster has no controller.
    let without_controller = if detector.is_tool() {
        WithoutController::Refuse
    } else {
        WithoutController::Log
    };
    context
        .run_recorded(
            &runtime,
            without_controller,
            |groups, operation_context| {
                let commit = groups.describe_outside_commit(request, context.version, operation_context)?;
                context.change_to_record(group_id, &commit)
            },
            |groups, operation_context| groups.commit_offsets(request, context.version, operation_context),
            |topics| refusal_of_all(topics),
        )
        .await
        .inspect_err(|_| detector.forget_commits())
}

/// Returns the first error, if no offset was stored. Otherwise the refused offsets are not in the audit entry.
fn refusal_of_all(topics: &[TopicOutcome]) -> Option<ErrorCode> {
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let mut codes = partitions.map(|partition| partition.error_code);
    let first = codes.next()?;
    (first.is_error() && codes.all(ErrorCode::is_error)).then_some(first)
}

/// Returns the group's coordinator, if it can accept an offset commit now. Commits are refused while the ISR of the
/// coordinator's partition is too small, and while the disk has only its reserve of free space left. Changes of
/// membership may use that reserve, but commits never stop coming, so they would use it up.
pub(super) fn coordinator_for_commit<E: Env>(
    shard: &Shard<E>,
    group: &str,
) -> Result<Rc<GroupRuntime<E>>, ErrorCode> {
    let runtime = shard.coordinators.groups.runtime_for(group)?;
    if runtime.log.is_disk_full() || !runtime.log.can_commit() {
        Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
    } else {
        Ok(runtime)
    }
}

/// Returns response entries that fail every partition of `topics` with `error_code`.
pub(super) fn refuse_all(topics: Vec<CommitTopic>, error_code: ErrorCode) -> Vec<TopicOutcome> {
    let refused = topics.into_iter().map(|topic| {
        let indexes = topic.partitions.iter().map(|partition| partition.partition_index);
        let partitions = indexes
            .map(|partition_index| PartitionOutcome {
                partition_index,
                error_code,
            })
            .collect();
        TopicOutcome {
            name: topic.name,
            topic_id: topic.topic_id,
            partitions,
        }
    });
    refused.collect()
}
