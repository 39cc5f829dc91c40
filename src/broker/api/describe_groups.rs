//! DescribeGroups returns the state and the members of classic groups.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiError, DescribeGroupsRequest, DescribeGroupsResponse, DescribedGroup};
use crate::runtime::env::Env;
use crate::security::acl::ResourceType;
use crate::util::lists::distinct;

/// Older versions report a group that does not exist as `Dead`, without an error.
const FIRST_WITH_NOT_FOUND: i16 = 6;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeGroupsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeGroupsResponse, CloseReason> {
    context.client.offset_resets.note_description();
    let mut groups = Vec::new();
    for id in distinct(&request.groups, |id| id) {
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
        let described = match shard
            .coordinators
            .groups
            .run(id, |groups, _| groups.describe_classic(id))
            .await
        {
            Ok(Ok(described)) => DescribedGroup {
                authorized_operations,
                ..described
            },
            Ok(Err(not_found)) => {
                let (error_code, error_message) =
                    ApiError::parts((context.version >= FIRST_WITH_NOT_FOUND).then_some(not_found));
                let dead = DescribedGroup {
                    error_code,
                    error_message,
                    group_state: "Dead".to_owned(),
                    ..Default::default()
                };
                if error_code.is_error() {
                    dead
                } else {
                    DescribedGroup {
                        authorized_operations,
                        ..dead
                    }
                }
            }
            Err(error_code) => DescribedGroup {
                error_code,
                ..Default::default()
            },
        };
        groups.push(DescribedGroup {
            group_id: id.clone(),
            ..described
        });
        E::yield_if_needed().await;
    }
    Ok(DescribeGroupsResponse {
        throttle_time_ms: 0,
        groups,
    })
}
