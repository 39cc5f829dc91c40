//! OffsetDelete removes a group's committed offsets for topics that it no longer consumes.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{OffsetDeleteRequest, OffsetDeleteResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: OffsetDeleteRequest,
    _context: &RequestContext<'_, E>,
) -> Result<OffsetDeleteResponse, CloseReason> {
    let deleted = async {
        local_group_coordinator(shard, &request.group_id)?
            .run(|groups, operation_context| groups.delete_offsets(&request, operation_context))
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
