//! AlterClientQuotas sets or removes the quotas of users, client ids and IP addresses. The request is forwarded to the
//! controller, and is answered once every shard of this node has applied the change.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterClientQuotasRequest, AlterClientQuotasResponse, AlteredQuotas};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    request: AlterClientQuotasRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterClientQuotasResponse, CloseReason> {
    Ok(context.call_controller(&request).await.unwrap_or_else(|error| {
        let entries = request.entries.into_iter().map(|entry| AlteredQuotas {
            error_code: error.code,
            error_message: Some(error.reason.clone()),
            entity: entry.entity,
        });
        AlterClientQuotasResponse {
            throttle_time_ms: 0,
            entries: entries.collect(),
        }
    }))
}
