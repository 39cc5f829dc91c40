//! DescribeQuorum returns the voters and observers of the metadata log, as the controller sees them.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DescribeQuorumRequest, DescribeQuorumResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeQuorumRequest,
    _context: &RequestContext<'_, E>,
) -> Result<DescribeQuorumResponse, CloseReason> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        DescribeQuorumResponse {
            error_code,
            error_message,
            ..Default::default()
        }
    }))
}
