//! AlterConfigs replaces all the settings of each resource. The request is forwarded to the controller, and is answered
//! once every shard of this node has applied the change.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterConfigsRequest, AlterConfigsResponse, AlteredResource, ApiError};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    request: AlterConfigsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterConfigsResponse, CloseReason> {
    Ok(context.call_controller(&request).await.unwrap_or_else(|error| {
        refuse_all(
            request
                .resources
                .into_iter()
                .map(|resource| (resource.resource_type, resource.resource_name)),
            &error,
        )
    }))
}

/// Returns a response that fails every resource, given by its type and name, with `error`.
pub(super) fn refuse_all(
    resources: impl Iterator<Item = (i8, String)>,
    error: &ApiError,
) -> AlterConfigsResponse {
    let responses = resources.map(|(resource_type, resource_name)| AlteredResource {
        error_code: error.code,
        error_message: Some(error.reason.clone()),
        resource_type,
        resource_name,
    });
    AlterConfigsResponse {
        throttle_time_ms: 0,
        responses: responses.collect(),
    }
}
