//! RestoreMetadata forwards one step of a restore to the controller.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::controller::{RestoreMetadataRequest, RestoreMetadataResponse, check_can_restore};
use crate::protocol::wire::ApiError;
use crate::runtime::env::Env;

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: RestoreMetadataRequest,
    context: &RequestContext<'_, E>,
) -> Result<RestoreMetadataResponse, CloseReason> {
    let forwarded = async {
        // A controller of the previous release could not decode the operation.
        check_can_restore(&shard.metadata.published_image())?;
        context.call_controller(&request).await
    };
    Ok(
        (forwarded.await).unwrap_or_else(|error: ApiError| RestoreMetadataResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        }),
    )
}
