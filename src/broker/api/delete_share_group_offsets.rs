//! DeleteShareGroupOffsets removes the state of a share group that has no members from some of its topics.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiError, DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteShareGroupOffsetsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<DeleteShareGroupOffsetsResponse, CloseReason> {
    let changed = async {
        let responses = local_group_coordinator(shard, &request.group_id)?
            .run(|groups, context| groups.delete_share_offsets(&request, context))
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
