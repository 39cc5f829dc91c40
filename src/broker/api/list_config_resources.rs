//! ListConfigResources lists the topics and brokers, and the groups that have settings of their own.

use std::collections::BTreeSet;

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::resource_type::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC};
use crate::protocol::wire::{
    ErrorCode, ListConfigResourcesRequest, ListConfigResourcesResponse, ListedResource,
};
use crate::runtime::env::Env;

const ALL_TYPES: [i8; 5] = [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListConfigResourcesRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListConfigResourcesResponse, CloseReason> {
    let types: BTreeSet<_> = match &request.resource_types[..] {
        [] if context.version == 0 => [CLIENT_METRICS].into(),
        [] => ALL_TYPES.into(),
        named => named.iter().copied().collect(),
    };
    let mut response = ListConfigResourcesResponse::default();
    if !types.iter().all(|kind| ALL_TYPES.contains(kind)) {
        response.error_code = ErrorCode::UNSUPPORTED_VERSION;
        return Ok(response);
    }
    let image = shard.metadata.published_image();
    let live_shards = image.all_shards().filter(|shard| image.is_live(shard.node));
    let brokers: Vec<_> = live_shards.map(|shard| shard.broker().to_string()).collect();
    for resource_type in types {
        let names: Vec<&str> = match resource_type {
            TOPIC => image.topics.keys().map(|name| &**name).collect(),
            GROUP => image.group_overrides.keys().map(|id| &**id).collect(),
            BROKER | BROKER_LOGGER => brokers.iter().map(String::as_str).collect(),
            _ => Vec::new(),
        };
        // Each name is held both in the response and in its encoding.
        let bytes = names
            .iter()
            .map(|name| size_of::<ListedResource>() + 2 * name.len());
        context.charge_memory(bytes.sum()).await?;
        response
            .config_resources
            .extend(names.into_iter().map(|name| ListedResource {
                resource_name: name.to_owned(),
                resource_type,
            }));
    }
    Ok(response)
}
