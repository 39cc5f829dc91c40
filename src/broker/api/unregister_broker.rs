//! UnregisterBroker: makes the cluster forget a node that has stopped.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{UnregisterBrokerRequest, UnregisterBrokerResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: UnregisterBrokerRequest,
    _call: &Call<'_, E>,
) -> Result<UnregisterBrokerResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        UnregisterBrokerResponse { throttle_time_ms: 0, error_code, error_message }
    }))
}
