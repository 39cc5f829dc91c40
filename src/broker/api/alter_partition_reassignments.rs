//! AlterPartitionReassignments asks the controller to start or cancel reassignments. The response does not wait for the
//! replicas to move.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterPartitionReassignmentsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<AlterPartitionReassignmentsResponse, CloseReason> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        AlterPartitionReassignmentsResponse {
            error_code,
            error_message,
            ..Default::default()
        }
    }))
}
