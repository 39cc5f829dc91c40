//! DeleteAcls: the controller decides, and the reply waits until every shard has applied that.

use super::{Close, check_acls_are_on};
use crate::broker::session::{Call, ELEMENT_BYTES};
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteAclsRequest, DeleteAclsResponse, DeletedAcls};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteAclsRequest,
    call: &Call<'_, E>,
) -> Result<DeleteAclsResponse, Close> {
    let acls = shard.metadata.published_image().acls.len();
    call.make_room(acls * ELEMENT_BYTES).await?;
    let decided = async {
        check_acls_are_on(shard)?;
        shard.controller.call(&request).await
    };
    Ok(decided.await.unwrap_or_else(|error| {
        let refused =
            DeletedAcls { error_code: error.code, error_message: Some(error.reason), matching_acls: vec![] };
        DeleteAclsResponse { throttle_time_ms: 0, filter_results: vec![refused; request.filters.len()] }
    }))
}
