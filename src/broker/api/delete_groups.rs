//! DeleteGroups: removes groups that have no members, with their offsets.

use super::{Close, distinct};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteGroupsRequest, DeleteGroupsResponse, DeletedGroup};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteGroupsRequest,
    _call: &Call<'_, E>,
) -> Result<DeleteGroupsResponse, Close> {
    let mut results = Vec::new();
    for id in distinct(&request.groups_names, |id| id) {
        let deleted =
            shard.coordinators.groups.run(id, |groups, turn| groups.delete(id, turn)).await.flatten();
        results.push(DeletedGroup {
            group_id: id.clone(),
            error_code: deleted.err().unwrap_or_default(),
            error_message: None,
        });
        E::yield_if_needed().await;
    }
    Ok(DeleteGroupsResponse { throttle_time_ms: 0, results })
}
