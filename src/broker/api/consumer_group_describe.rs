//! ConsumerGroupDescribe lists the members of consumer-protocol groups (KIP-848), with their current and target
//! assignments.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DescribedConsumerGroup,
};
use crate::runtime::env::Env;
use crate::security::acl::ResourceType;
use crate::util::lists::distinct;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ConsumerGroupDescribeRequest,
    context: &RequestContext<'_, E>,
) -> Result<ConsumerGroupDescribeResponse, CloseReason> {
    context.client.offset_resets.note_description();
    let mut groups = Vec::new();
    for id in distinct(&request.group_ids, |id| id) {
        context
            .charge_memory(
                shard
                    .coordinators
                    .groups
                    .measure(id, |groups| groups.description_bytes(id)),
            )
            .await?;
        let authorized_operations = context.authorizer.authorized_operations(
            request.include_authorized_operations,
            ResourceType::Group,
            id,
        );
        let described = async {
            local_group_coordinator(shard, id)?
                .run(|groups, operation_context| groups.describe_consumer(id, operation_context.image))
                .await?
        };
        let described = match described.await {
            Ok(described) => DescribedConsumerGroup {
                authorized_operations,
                ..described
            },
            Err(error) => {
                let (error_code, error_message) = ApiError::parts(Some(error));
                DescribedConsumerGroup {
                    error_code,
                    error_message,
                    ..Default::default()
                }
            }
        };
        groups.push(DescribedConsumerGroup {
            group_id: id.clone(),
            ..described
        });
        E::yield_if_needed().await;
    }
    Ok(ConsumerGroupDescribeResponse {
        throttle_time_ms: 0,
        groups,
    })
}
