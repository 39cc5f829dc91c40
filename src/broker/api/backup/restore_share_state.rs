//! RestoreShareState tells the leader of a partition that is being restored which records a share group is done with.

use super::{RestoreShareStateRequest, RestoreShareStateResponse};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::ApiError;
use crate::runtime::env::Env;

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: RestoreShareStateRequest,
    _context: &RequestContext<'_, E>,
) -> Result<RestoreShareStateResponse, CloseReason> {
    let restored = (shard.shares).restore(&request.group_id, request.partition, request.state);
    let (error_code, error_message) = ApiError::parts(restored.await.err());
    Ok(RestoreShareStateResponse {
        error_code,
        error_message,
    })
}
