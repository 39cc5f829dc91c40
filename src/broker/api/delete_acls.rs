//! DeleteAcls removes the ACLs that match its filters. The request is forwarded to the controller, and is answered once
//! every shard of this node has applied the change.

use super::authorization::check_acls_enabled;
use crate::broker::session::{CloseReason, ELEMENT_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteAclsRequest, DeleteAclsResponse, DeletedAcls};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteAclsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteAclsResponse, CloseReason> {
    // The response lists the deleted ACLs, which may be all of them.
    let acl_count = shard.metadata.published_image().acls.len();
    context.charge_memory(acl_count * ELEMENT_BYTES).await?;
    let result = async {
        check_acls_enabled(shard)?;
        context.call_controller(&request).await
    };
    Ok(result.await.unwrap_or_else(|error| {
        let refused = DeletedAcls {
            error_code: error.code,
            error_message: Some(error.reason),
            matching_acls: vec![],
        };
        DeleteAclsResponse {
            throttle_time_ms: 0,
            filter_results: vec![refused; request.filters.len()],
        }
    }))
}
