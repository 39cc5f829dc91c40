//! CreateAcls: the controller decides, and the reply waits until every shard has applied that.

use super::{Close, check_acls_are_on};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{CreateAclsRequest, CreateAclsResponse, CreatedAcl};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: CreateAclsRequest,
    _call: &Call<'_, E>,
) -> Result<CreateAclsResponse, Close> {
    let decided = async {
        check_acls_are_on(shard)?;
        shard.controller.call(&request).await
    };
    Ok(decided.await.unwrap_or_else(|error| {
        let refused = CreatedAcl { error_code: error.code, error_message: Some(error.reason) };
        CreateAclsResponse { throttle_time_ms: 0, results: vec![refused; request.creations.len()] }
    }))
}
