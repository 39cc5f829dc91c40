//! InitProducerId: gives an idempotent producer an id that has never been used.

use super::{Call, Close};
use crate::env::Env;
use crate::ids::ProducerId;
use crate::shard::Shard;
use crate::wire::{ErrorCode, InitProducerIdRequest, InitProducerIdResponse};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: InitProducerIdRequest,
    _call: &Call<'_, E>,
) -> Result<InitProducerIdResponse, Close> {
    let is_half_given = (request.producer_id == ProducerId::NONE) != (request.producer_epoch == -1);
    let error_code = match request.transactional_id.as_deref() {
        _ if is_half_given => ErrorCode::INVALID_REQUEST,
        Some("") => ErrorCode::INVALID_REQUEST,
        Some(_) => ErrorCode::COORDINATOR_NOT_AVAILABLE,
        None => match shard.next_producer_id().await {
            Some(producer_id) => return Ok(InitProducerIdResponse { producer_id, ..Default::default() }),
            None => ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        },
    };
    Ok(InitProducerIdResponse { error_code, producer_epoch: -1, ..Default::default() })
}
