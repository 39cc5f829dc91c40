//! Heartbeat keeps the session of a classic group's member alive, and tells the member when it must rejoin.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, HeartbeatRequest, HeartbeatResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: HeartbeatRequest,
    _context: &RequestContext<'_, E>,
) -> Result<HeartbeatResponse, CloseReason> {
    let result = async {
        local_group_coordinator(shard, &request.group_id)?
            .run(|groups, operation_context| groups.heartbeat(&request, operation_context))
            .await?
    };
    // Clients do not expect COORDINATOR_LOAD_IN_PROGRESS from a heartbeat, so it is reported as success. That is
    // safe, because session timeouts start only once the coordinator has loaded.
    let error_code = result
        .await
        .err()
        .filter(|code| *code != ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    Ok(HeartbeatResponse {
        throttle_time_ms: 0,
        error_code: error_code.unwrap_or_default(),
    })
}
