//! EndTxn: stores the decision to commit or abort. The markers follow in the background.

use super::{Close, fenced_in};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{EndTxnRequest, EndTxnResponse, ErrorCode};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;
const FIRST_WITH_NEW_EPOCH: i16 = 5;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: EndTxnRequest,
    call: &Call<'_, E>,
) -> Result<EndTxnResponse, Close> {
    let producer = (request.producer_id, request.producer_epoch);
    let bumps = call.version >= FIRST_WITH_NEW_EPOCH;
    let next = match request.transactional_id.as_str() {
        "" => Err(ErrorCode::INVALID_REQUEST),
        id => {
            shard
                .coordinators
                .transactions
                .transact(&shard.producer_ids, id, |coordinator, turn| {
                    coordinator.end(id, producer, request.committed, bumps, turn)
                })
                .await
        }
    };
    let (producer_id, producer_epoch) = next.unwrap_or((ProducerId::NONE, -1));
    let error_code = fenced_in(call.version >= FIRST_WITH_PRODUCER_FENCED, next.err());
    Ok(EndTxnResponse { throttle_time_ms: 0, error_code, producer_id, producer_epoch })
}
