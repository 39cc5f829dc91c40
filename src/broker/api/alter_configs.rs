//! AlterConfigs: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterConfigsRequest, AlterConfigsResponse, AlteredResource, ApiError};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AlterConfigsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterConfigsResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        refuse_all(request.resources.into_iter().map(|it| (it.resource_type, it.resource_name)), &error)
    }))
}

pub fn refuse_all(resources: impl Iterator<Item = (i8, String)>, error: &ApiError) -> AlterConfigsResponse {
    let responses = resources.map(|(resource_type, resource_name)| AlteredResource {
        error_code: error.code,
        error_message: Some(error.reason.clone()),
        resource_type,
        resource_name,
    });
    AlterConfigsResponse { throttle_time_ms: 0, responses: responses.collect() }
}
