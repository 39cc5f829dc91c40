//! OffsetDelete removes a group's committed offsets for topics that it no longer consumes.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext, WithoutController};
use crate::broker::state::Shard;
use crate::protocol::wire::{OffsetDeleteRequest, OffsetDeleteResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: OffsetDeleteRequest,
    context: &RequestContext<'_, E>,
) -> Result<OffsetDeleteResponse, CloseReason> {
    let deleted = async {
        let runtime = local_group_coordinator(shard, &request.group_id)?;
        context
            .run_recorded(
                &runtime,
                WithoutController::Refuse,
                |groups, _| groups.describe_offset_deletion(&request),
                |groups, operation_context| groups.delete_offsets(&request, operation_context),
                |deleted| deleted.as_ref().err().copied(),
            )
            .await?
    };
    Ok(match deleted.await {
        Ok(topics) => OffsetDeleteResponse {
            topics,
            ..Default::default()
        },
        Err(error_code) => OffsetDeleteResponse {
            error_code,
            ..Default::default()
        },
    })
}
