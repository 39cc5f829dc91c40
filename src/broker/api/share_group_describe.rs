//! ShareGroupDescribe lists the members of share groups, with their assignments.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, DescribedShareGroup, ShareGroupDescribeRequest, ShareGroupDescribeResponse,
};
use crate::runtime::env::Env;
use crate::security::acl::ResourceType;
use crate::util::lists::distinct;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ShareGroupDescribeRequest,
    context: &RequestContext<'_, E>,
) -> Result<ShareGroupDescribeResponse, CloseReason> {
    let mut response = ShareGroupDescribeResponse::default();
    for id in distinct(&request.group_ids, |id| id) {
        let bytes = (shard.coordinators.groups).measure(id, |groups| groups.description_bytes(id));
        context.charge_memory(bytes).await?;
        let mut group = describe(shard, id)
            .await
            .unwrap_or_else(|error| DescribedShareGroup {
                error_code: error.code,
                error_message: Some(error.reason),
                ..Default::default()
            });
        let wants_operations = request.include_authorized_operations && !group.error_code.is_error();
        group.authorized_operations =
            (context.authorizer).authorized_operations(wants_operations, ResourceType::Group, id);
        group.group_id = id.clone();
        response.groups.push(group);
        E::yield_if_needed().await;
    }
    Ok(response)
}

async fn describe<E: Env>(shard: &Shard<E>, id: &str) -> Result<DescribedShareGroup, ApiError> {
    local_group_coordinator(shard, id)?
        .run(|groups, context| groups.describe_share(id, context.image))
        .await?
}
