//! DescribeCluster: lists every shard as a broker.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    DescribeClusterRequest, DescribeClusterResponse, DescribedBroker, Endpoint, ErrorCode,
};
use crate::runtime::env::Env;
use crate::security::acl::{CLUSTER_NAME, ResourceType};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeClusterRequest,
    &Call { door, rights, .. }: &Call<'_, E>,
) -> Result<DescribeClusterResponse, Close> {
    const BROKERS: i8 = 1;
    const CONTROLLERS: i8 = 2;
    if request.endpoint_type != BROKERS {
        let error_code = match request.endpoint_type {
            CONTROLLERS => ErrorCode::MISMATCHED_ENDPOINT_TYPE,
            _ => ErrorCode::UNSUPPORTED_ENDPOINT_TYPE,
        };
        let error_message = Some("this is a broker endpoint".to_owned());
        return Ok(DescribeClusterResponse { error_code, error_message, ..Default::default() });
    }
    let image = shard.metadata.published_image();
    let brokers = image.all_shards().filter_map(|replica| {
        let Endpoint { node_id, host, port, rack } = image.endpoint(replica.broker(), door)?;
        let is_fenced = !image.is_live(replica.node);
        let is_listed = !is_fenced || request.include_fenced_brokers || replica.node == shard.config.node_id;
        is_listed.then_some(DescribedBroker { broker_id: node_id, host, port, rack, is_fenced })
    });
    Ok(DescribeClusterResponse {
        cluster_id: image.cluster_id.to_string(),
        controller_id: image.admin_broker(shard.config.node_id, door),
        brokers: brokers.collect(),
        cluster_authorized_operations: rights.operations_if(
            request.include_cluster_authorized_operations,
            ResourceType::Cluster,
            CLUSTER_NAME,
        ),
        ..Default::default()
    })
}
