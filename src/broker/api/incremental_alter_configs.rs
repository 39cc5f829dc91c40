//! IncrementalAlterConfigs changes individual settings of each resource. The request is forwarded to the controller,
//! and is answered once every shard of this node has applied the change. Only log levels are changed on this node.

use super::alter_configs::refuse_all;
use super::broker_loggers;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterConfigsResponse, IncrementalAlterConfigsRequest, resource_type};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    mut request: IncrementalAlterConfigsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterConfigsResponse, CloseReason> {
    let of_loggers =
        (request.resources).extract_if(.., |it| it.resource_type == resource_type::BROKER_LOGGER);
    let mut altered_loggers = Vec::new();
    for resource in Vec::from_iter(of_loggers) {
        altered_loggers.push(broker_loggers::alter(resource, request.validate_only, context).await);
        E::yield_if_needed().await;
    }
    let mut response = if request.resources.is_empty() {
        AlterConfigsResponse::default()
    } else {
        context.call_controller(&request).await.unwrap_or_else(|error| {
            let resources = request.resources.into_iter();
            refuse_all(resources.map(|it| (it.resource_type, it.resource_name)), &error)
        })
    };
    response.responses.extend(altered_loggers);
    Ok(response)
}
