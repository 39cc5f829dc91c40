//! ConsumerGroupDescribe: the members of consumer-protocol groups, with what they have and should have.

use super::{Close, distinct, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DescribedConsumerGroup,
};
use crate::runtime::env::Env;
use crate::security::acl::ResourceType;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ConsumerGroupDescribeRequest,
    call: &Call<'_, E>,
) -> Result<ConsumerGroupDescribeResponse, Close> {
    let mut groups = Vec::new();
    for id in distinct(&request.group_ids, |id| id) {
        call.make_room(shard.coordinators.groups.measure(id, |groups| groups.description_bytes(id))).await?;
        let authorized_operations =
            call.rights.operations_if(request.include_authorized_operations, ResourceType::Group, id);
        let described = async {
            named_group(shard, id)?.run(|groups, turn| groups.describe_consumer(id, turn.image)).await?
        };
        let described = match described.await {
            Ok(described) => DescribedConsumerGroup { authorized_operations, ..described },
            Err(error) => {
                let (error_code, error_message) = ApiError::parts(Some(error));
                DescribedConsumerGroup { error_code, error_message, ..Default::default() }
            }
        };
        groups.push(DescribedConsumerGroup { group_id: id.clone(), ..described });
        E::yield_if_needed().await;
    }
    Ok(ConsumerGroupDescribeResponse { throttle_time_ms: 0, groups })
}
