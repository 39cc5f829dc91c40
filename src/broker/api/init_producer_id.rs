//! InitProducerId: gives an idempotent producer an id that has never been used, and a transactional one
//! the next epoch of its own.

use super::{Close, fenced_in};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ErrorCode, InitProducerIdRequest, InitProducerIdResponse};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 4;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: InitProducerIdRequest,
    call: &Call<'_, E>,
) -> Result<InitProducerIdResponse, Close> {
    let has =
        (request.producer_id != ProducerId::NONE).then_some((request.producer_id, request.producer_epoch));
    let given = match request.transactional_id.as_deref() {
        _ if has.is_some() == (request.producer_epoch == -1) => Err(ErrorCode::INVALID_REQUEST),
        Some("") => Err(ErrorCode::INVALID_REQUEST),
        Some(id) => {
            shard
                .coordinators
                .transactions
                .transact(&shard.producer_ids, id, |coordinator, turn| {
                    coordinator.init(id, request.transaction_timeout_ms, has, turn)
                })
                .await
        }
        None => shard
            .producer_ids
            .allocate()
            .await
            .map(|id| (id, 0))
            .ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS),
    };
    let (producer_id, producer_epoch) = given.unwrap_or((ProducerId::NONE, -1));
    let error_code = fenced_in(call.version >= FIRST_WITH_PRODUCER_FENCED, given.err());
    Ok(InitProducerIdResponse { throttle_time_ms: 0, error_code, producer_id, producer_epoch })
}
