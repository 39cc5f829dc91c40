//! ShareGroupHeartbeat is the one request with which a member of a share group (KIP-932) joins, stays alive, gets its
//! assignment and leaves.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::group::check_share_heartbeat;
use crate::protocol::wire::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ShareGroupHeartbeatRequest,
    context: &RequestContext<'_, E>,
) -> Result<ShareGroupHeartbeatResponse, CloseReason> {
    let result = async {
        check_share_heartbeat(&request)?;
        let groups = &shard.coordinators.groups;
        groups
            .run(&request.group_id, |groups, operation_context| {
                groups.share_heartbeat(&request, context.caller(), operation_context)
            })
            .await?
    };
    Ok(result.await.unwrap_or_else(|error| ShareGroupHeartbeatResponse {
        error_code: error.code,
        error_message: Some(error.reason),
        ..Default::default()
    }))
}
