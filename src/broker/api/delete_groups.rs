//! DeleteGroups removes groups that have no members, together with their committed offsets or share state.

use super::share_offset_change::offsets_before_change;
use crate::broker::session::{CloseReason, RequestContext, WithoutController};
use crate::broker::state::Shard;
use crate::coordinator::group::removed_share_offsets;
use crate::protocol::wire::{ApiError, DeleteGroupsRequest, DeleteGroupsResponse, DeletedGroup};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteGroupsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteGroupsResponse, CloseReason> {
    let mut results = Vec::new();
    for id in distinct(&request.groups_names, |id| id) {
        let deletion = async {
            let runtime = shard.coordinators.groups.runtime_for(id)?;
            let share_offsets = offsets_before_change(shard, &runtime, id, |_, _| true).await?;
            context
                .run_recorded(
                    &runtime,
                    WithoutController::Refuse,
                    |groups, _| {
                        Some(
                            groups
                                .describe_deletion(id)?
                                .with_fields(removed_share_offsets(&share_offsets)),
                        )
                    },
                    |groups, operation_context| groups.delete_group(id, operation_context),
                    |deleted| deleted.err(),
                )
                .await??;
            Ok::<_, ApiError>(())
        };
        let (error_code, error_message) = ApiError::parts(deletion.await.err());
        results.push(DeletedGroup {
            group_id: id.clone(),
            error_code,
            error_message,
        });
        E::yield_if_needed().await;
    }
    let deleted = results.iter().filter(|group| !group.error_code.is_error());
    shard
        .coordinators
        .groups
        .wait_for_share_changes(deleted.map(|group| &group.group_id))
        .await;
    Ok(DeleteGroupsResponse {
        throttle_time_ms: 0,
        results,
    })
}
