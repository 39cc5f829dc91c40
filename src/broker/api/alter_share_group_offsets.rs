//! AlterShareGroupOffsets sets the start offsets of a share group that has no members. The group forgets
//! which records of these partitions it has acknowledged, and how often it got them.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, ApiError};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterShareGroupOffsetsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<AlterShareGroupOffsetsResponse, CloseReason> {
    let changed = async {
        let responses = local_group_coordinator(shard, &request.group_id)?
            .run(|groups, context| groups.alter_share_offsets(&request, context))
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
