//! UnregisterBroker asks the controller to remove a stopped node from the cluster.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{UnregisterBrokerRequest, UnregisterBrokerResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    request: UnregisterBrokerRequest,
    context: &RequestContext<'_, E>,
) -> Result<UnregisterBrokerResponse, CloseReason> {
    Ok(context.call_controller(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        UnregisterBrokerResponse {
            throttle_time_ms: 0,
            error_code,
            error_message,
        }
    }))
}
