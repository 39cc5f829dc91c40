//! AlterClientQuotas: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterClientQuotasRequest, AlterClientQuotasResponse, AlteredQuotas};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AlterClientQuotasRequest,
    _call: &Call<'_, E>,
) -> Result<AlterClientQuotasResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let entries = request.entries.into_iter().map(|entry| AlteredQuotas {
            error_code: error.code,
            error_message: Some(error.reason.clone()),
            entity: entry.entity,
        });
        AlterClientQuotasResponse { throttle_time_ms: 0, entries: entries.collect() }
    }))
}
