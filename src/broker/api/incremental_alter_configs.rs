//! IncrementalAlterConfigs: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use super::alter_configs::refuse_all;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterConfigsResponse, IncrementalAlterConfigsRequest};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: IncrementalAlterConfigsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterConfigsResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        refuse_all(request.resources.into_iter().map(|it| (it.resource_type, it.resource_name)), &error)
    }))
}
