//! AlterShareGroupOffsets sets the start offsets of a share group that has no members. The group forgets
//! which records of these partitions it has acknowledged, and how often it got them.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext, WithoutController};
use crate::broker::share_groups::describe_all_offsets;
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, ApiError};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterShareGroupOffsetsResponse, CloseReason> {
    let changed = async {
        let runtime = local_group_coordinator(shard, &request.group_id)?;
        let old = describe_all_offsets(shard, &runtime, &request.group_id).await?;
        let responses = context
            .run_recorded(
                &runtime,
                WithoutController::Refuse,
                |groups, operation_context| {
                    groups.describe_share_reset(&request, &old, operation_context.image)
                },
                |groups, operation_context| groups.alter_share_offsets(&request, operation_context),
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
        Ok(responses) => AlterShareGroupOffsetsResponse {
            responses,
            ..Default::default()
        },
        Err(error) => AlterShareGroupOffsetsResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        },
    })
}
