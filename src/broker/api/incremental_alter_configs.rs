//! IncrementalAlterConfigs changes individual settings of each resource. The request is forwarded to the controller,
//! and is answered once every shard of this node has applied the change.

use super::alter_configs::refuse_all;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterConfigsResponse, IncrementalAlterConfigsRequest};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: IncrementalAlterConfigsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<AlterConfigsResponse, CloseReason> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        refuse_all(
            request
                .resources
                .into_iter()
                .map(|resource| (resource.resource_type, resource.resource_name)),
            &error,
        )
    }))
}
