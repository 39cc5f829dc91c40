//! AlterPartitionReassignments: starts or cancels moves of replicas. It does not wait for them.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AlterPartitionReassignmentsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterPartitionReassignmentsResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        AlterPartitionReassignmentsResponse { error_code, error_message, ..Default::default() }
    }))
}
