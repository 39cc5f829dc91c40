//! DeleteShareGroupOffsets removes the state of a share group that has no members from some of its topics.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext, WithoutController};
use crate::broker::share_groups::describe_all_offsets;
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiError, DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteShareGroupOffsetsResponse, CloseReason> {
    let changed = async {
        let runtime = local_group_coordinator(shard, &request.group_id)?;
        let old = describe_all_offsets(shard, &runtime, &request.group_id).await?;
        let responses = context
            .run_recorded(
                &runtime,
                WithoutController::Refuse,
                |groups, operation_context| {
                    groups.describe_share_offset_deletion(&request, &old, operation_context.image)
                },
                |groups, operation_context| groups.delete_share_offsets(&request, operation_context),
                |result| result.as_ref().err().map(|error| error.code),
            )
            .await??;
        shard
            .coordinators
            .groups
            .wait_for_share_changes([&request.group_id])
            .await;
        Ok::<_, ApiError>(responses)
    };
    Ok(match changed.await {
        Ok(responses) => DeleteShareGroupOffsetsResponse {
            responses,
            ..Default::default()
        },
        Err(error) => DeleteShareGroupOffsetsResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        },
    })
}
