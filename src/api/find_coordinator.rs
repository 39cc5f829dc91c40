//! FindCoordinator: no shard coordinates groups or transactions.

use super::Close;
use crate::env::Env;
use crate::ids::BrokerId;
use crate::shard::Shard;
use crate::wire::{Coordinator, ErrorCode, FindCoordinatorRequest, FindCoordinatorResponse};

pub async fn answer<E: Env>(
    _shard: &Shard<E>,
    request: FindCoordinatorRequest,
    _version: i16,
) -> Result<FindCoordinatorResponse, Close> {
    let (node_id, port, error_code) = (BrokerId::NONE, -1, ErrorCode::COORDINATOR_NOT_AVAILABLE);
    let reason =
        || Some("Raudal has no consumer groups or transactions; assign partitions instead".to_owned());
    let refuse =
        |key| Coordinator { key, node_id, host: String::new(), port, error_code, error_message: None };
    let mut coordinators: Vec<_> = request.coordinator_keys.into_iter().map(refuse).collect();
    // A key may take one byte, so a reason for each would let a small request ask for a huge reply.
    if let Some(first) = coordinators.first_mut() {
        first.error_message = reason();
    }
    Ok(FindCoordinatorResponse {
        error_code,
        error_message: reason(),
        node_id,
        port,
        coordinators,
        ..Default::default()
    })
}
