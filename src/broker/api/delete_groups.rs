//! DeleteGroups removes groups that have no members, together with their committed offsets.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteGroupsRequest, DeleteGroupsResponse, DeletedGroup};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteGroupsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<DeleteGroupsResponse, CloseReason> {
    let mut results = Vec::new();
    for id in distinct(&request.groups_names, |id| id) {
        let deleted = shard
            .coordinators
            .groups
            .run(id, |groups, operation_context| {
                groups.delete_group(id, operation_context)
            })
            .await
            .flatten();
        results.push(DeletedGroup {
            group_id: id.clone(),
            error_code: deleted.err().unwrap_or_default(),
            error_message: None,
        });
        E::yield_if_needed().await;
    }
    Ok(DeleteGroupsResponse {
        throttle_time_ms: 0,
        results,
    })
}
