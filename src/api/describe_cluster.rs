//! DescribeCluster: lists every shard as a broker.

use super::{CLUSTER_OPERATIONS, Call, Close, operations_if};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{DescribeClusterRequest, DescribeClusterResponse, DescribedBroker, Endpoint, ErrorCode};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeClusterRequest,
    _call: &Call<'_, E>,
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
    let image = shard.image();
    let describe = |Endpoint { node_id, host, port, rack }| DescribedBroker {
        broker_id: node_id,
        host,
        port,
        rack,
        is_fenced: false,
    };
    Ok(DescribeClusterResponse {
        cluster_id: image.cluster_id.to_string(),
        controller_id: image.controller(),
        brokers: image.endpoints().map(describe).collect(),
        cluster_authorized_operations: operations_if(
            request.include_cluster_authorized_operations,
            CLUSTER_OPERATIONS,
        ),
        ..Default::default()
    })
}
