//! Heartbeat: keeps a classic member's session alive, and tells it when to join again.

use super::{Close, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, HeartbeatRequest, HeartbeatResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: HeartbeatRequest,
    _call: &Call<'_, E>,
) -> Result<HeartbeatResponse, Close> {
    let heard = async {
        named_group(shard, &request.group_id)?.run(|groups, turn| groups.heartbeat(&request, turn)).await?
    };
    // Sessions start only once the coordinator has loaded, and clients do not expect to hear of that here.
    let error_code = heard.await.err().filter(|code| *code != ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    Ok(HeartbeatResponse { throttle_time_ms: 0, error_code: error_code.unwrap_or_default() })
}
