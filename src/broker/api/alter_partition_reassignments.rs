//! AlterPartitionReassignments asks the controller to start or cancel reassignments. The response does not wait for the
//! replicas to move.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    request: AlterPartitionReassignmentsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterPartitionReassignmentsResponse, CloseReason> {
    Ok(context.call_controller(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        AlterPartitionReassignmentsResponse {
            error_code,
            error_message,
            ..Default::default()
        }
    }))
}
