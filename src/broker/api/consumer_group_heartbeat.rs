//! ConsumerGroupHeartbeat is the one request with which a member of a consumer-protocol group (KIP-848) joins, stays
//! alive, gets its assignment and leaves.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::group::check_heartbeat;
use crate::protocol::wire::{ApiError, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ConsumerGroupHeartbeatRequest,
    context: &RequestContext<'_, E>,
) -> Result<ConsumerGroupHeartbeatResponse, CloseReason> {
    let result = async {
        check_heartbeat(&request, context.version)?;
        shard
            .coordinators
            .groups
            .run(&request.group_id, |groups, operation_context| {
                groups.consumer_heartbeat(&request, context.caller(), operation_context)
            })
            .await?
    };
    Ok(result.await.unwrap_or_else(|error| {
        let (error_code, error_message) = ApiError::parts(Some(error));
        ConsumerGroupHeartbeatResponse {
            error_code,
            error_message,
            ..Default::default()
        }
    }))
}
