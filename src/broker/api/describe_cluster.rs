//! DescribeCluster returns the cluster's id and its brokers. Each shard is a broker. The shards of other nodes that are
//! fenced are listed only if the request asks for them.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    DescribeClusterRequest, DescribeClusterResponse, DescribedBroker, Endpoint, ErrorCode,
};
use crate::runtime::env::Env;
use crate::security::acl::{CLUSTER_NAME, ResourceType};

// The values of the request's `endpoint_type`.
const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeClusterRequest,
    &RequestContext {
        listener, authorizer, ..
    }: &RequestContext<'_, E>,
) -> Result<DescribeClusterResponse, CloseReason> {
    if request.endpoint_type != BROKERS {
        let error_code = match request.endpoint_type {
            CONTROLLERS => ErrorCode::MISMATCHED_ENDPOINT_TYPE,
            _ => ErrorCode::UNSUPPORTED_ENDPOINT_TYPE,
        };
        let error_message = Some("this is a broker endpoint".to_owned());
        return Ok(DescribeClusterResponse {
            error_code,
            error_message,
            ..Default::default()
        });
    }
    let image = shard.metadata.published_image();
    let brokers = image.all_shards().filter_map(|listed_shard| {
        let Endpoint {
            node_id,
            host,
            port,
            rack,
        } = image.endpoint(listed_shard.broker(), listener)?;
        let is_fenced = !image.is_live(listed_shard.node);
        let is_listed =
            !is_fenced || request.include_fenced_brokers || listed_shard.node == shard.config.node_id;
        is_listed.then_some(DescribedBroker {
            broker_id: node_id,
            host,
            port,
            rack,
            is_fenced,
            is_cordoned: image.nodes[&listed_shard.node].is_cordoned,
        })
    });
    Ok(DescribeClusterResponse {
        cluster_id: image.reported_cluster_id(),
        controller_id: image.admin_broker(shard.config.node_id, listener),
        brokers: brokers.collect(),
        cluster_authorized_operations: authorizer.authorized_operations(
            request.include_cluster_authorized_operations,
            ResourceType::Cluster,
            CLUSTER_NAME,
        ),
        ..Default::default()
    })
}
