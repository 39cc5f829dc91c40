//! CreateAcls adds ACLs. The request is forwarded to the controller, and is answered once every shard of this node has
//! applied the change.

use super::authorization::check_acls_enabled;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{CreateAclsRequest, CreateAclsResponse, CreatedAcl};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: CreateAclsRequest,
    context: &RequestContext<'_, E>,
) -> Result<CreateAclsResponse, CloseReason> {
    let result = async {
        check_acls_enabled(shard)?;
        context.call_controller(&request).await
    };
    Ok(result.await.unwrap_or_else(|error| {
        let refused = CreatedAcl {
            error_code: error.code,
            error_message: Some(error.reason),
        };
        CreateAclsResponse {
            throttle_time_ms: 0,
            results: vec![refused; request.creations.len()],
        }
    }))
}
