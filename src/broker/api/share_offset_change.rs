//! The steps that the requests which reset or delete a share group's offsets have in common.

use std::time::Duration;

use super::find_coordinator::local_group_coordinator;
use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::{RequestContext, WithoutController};
use crate::broker::share_groups::describe_all_offsets;
use crate::broker::state::Shard;
use crate::config::DEAD_LETTER_TOPIC;
use crate::coordinator::group::{Coordinator, OperationContext};
use crate::metadata::Image;
use crate::metadata::audit::Change;
use crate::protocol::wire::{ApiError, ErrorCode, ShareTopicOffsets};
use crate::runtime::env::Env;

/// How long a request waits for dead letters, which the last member may have caused just before it left.
const DEAD_LETTER_WAIT: Duration = Duration::from_millis(500);
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_millis(100);

/// Records the change that `describe` derives from the old offsets, runs `operation`, and waits for the leaders.
/// `is_affected` gets a topic's name and a partition's index.
pub(super) async fn change_offsets<E: Env, T>(
    context: &RequestContext<'_, E>,
    group_id: &String,
    is_affected: impl Fn(&str, i32) -> bool,
    describe: impl FnOnce(&Coordinator, &[ShareTopicOffsets], &Image) -> Option<Change>,
    operation: impl Fn(&mut Coordinator, &mut OperationContext<'_>) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let shard = context.shard;
    let runtime = local_group_coordinator(shard, group_id)?;
    let old = offsets_before_change(shard, &runtime, group_id, is_affected).await?;
    let reply = context
        .run_recorded(
            &runtime,
            WithoutController::Refuse,
            |groups, operation_context| describe(groups, &old, operation_context.image),
            operation,
            |result| result.as_ref().err().map(|error| error.code),
        )
        .await??;
    shard.coordinators.groups.wait_for_share_changes([group_id]).await;
    Ok(reply)
}

/// Returns the group's offsets for the audit trail. Fails with `POLICY_VIOLATION` if records of the affected partitions
/// await their dead letters. A leader would postpone the change until those are written, and the client would not know.
pub(super) async fn offsets_before_change<E: Env>(
    shard: &Shard<E>,
    runtime: &GroupRuntime<E>,
    group_id: &str,
    is_affected: impl Fn(&str, i32) -> bool,
) -> Result<Vec<ShareTopicOffsets>, ApiError> {
    let deadline = E::now() + DEAD_LETTER_WAIT;
    loop {
        let topics = describe_all_offsets(shard, runtime, group_id).await?;
        let image = shard.replicas.applied_image();
        // A restore that starts over puts the same dead letters back.
        let is_restored = |id| image.topic_by_id(id).is_some_and(|it| it.is_being_restored());
        let mut waiting = 0;
        for topic in topics.iter().filter(|topic| !is_restored(topic.topic_id)) {
            let affected =
                (topic.partitions.iter()).filter(|it| is_affected(&topic.topic_name, it.partition_index));
            waiting += affected.map(|it| it.waiting_dead_letters.max(0)).sum::<i64>();
        }
        // The coordinator refuses to change a group with members, and that is the error to report first.
        if waiting == 0 || runtime.apply(None, |groups, _| groups.has_members(group_id))? {
            return Ok(topics);
        } else if E::now() >= deadline {
            return Err(ErrorCode::POLICY_VIOLATION.because(format!(
                "the group has dead letters that are not written yet ({waiting}); try again once its dead-letter topic \
                 takes them, or first clear its {DEAD_LETTER_TOPIC} to drop them"
            )));
        }
        E::sleep(PAUSE_BETWEEN_CHECKS).await;
    }
}
