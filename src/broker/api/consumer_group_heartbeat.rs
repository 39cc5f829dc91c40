//! ConsumerGroupHeartbeat: all that a member of a consumer-protocol group says and hears.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::group::check_heartbeat;
use crate::protocol::wire::{ApiError, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ConsumerGroupHeartbeatRequest,
    call: &Call<'_, E>,
) -> Result<ConsumerGroupHeartbeatResponse, Close> {
    let heard = async {
        check_heartbeat(&request, call.version)?;
        shard
            .coordinators
            .groups
            .run(&request.group_id, |groups, turn| groups.consumer_heartbeat(&request, call.caller(), turn))
            .await?
    };
    Ok(heard.await.unwrap_or_else(|error| {
        let (error_code, error_message) = ApiError::parts(Some(error));
        ConsumerGroupHeartbeatResponse { error_code, error_message, ..Default::default() }
    }))
}
