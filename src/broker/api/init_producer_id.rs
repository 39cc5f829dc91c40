//! InitProducerId gives an idempotent producer an id that has never been used. A transactional producer gets the next
//! epoch of its transactional id, which fences earlier producers with that id.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{ErrorCode, InitProducerIdRequest, InitProducerIdResponse};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 4;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: InitProducerIdRequest,
    context: &RequestContext<'_, E>,
) -> Result<InitProducerIdResponse, CloseReason> {
    let current_producer = (request.producer_id != ProducerId::NONE).then_some(ProducerIdAndEpoch::new(
        request.producer_id,
        request.producer_epoch,
    ));
    let has_both_or_neither = current_producer.is_some() == (request.producer_epoch != -1);
    let new_producer = match request.transactional_id.as_deref() {
        _ if !has_both_or_neither => Err(ErrorCode::INVALID_REQUEST),
        Some("") => Err(ErrorCode::INVALID_REQUEST),
        Some(id) => {
            shard
                .coordinators
                .transactions
                .transact(&shard.producer_ids, id, |coordinator, operation_context| {
                    coordinator.init_producer_id(
                        id,
                        request.transaction_timeout_ms,
                        current_producer,
                        operation_context,
                    )
                })
                .await
        }
        None => shard
            .producer_ids
            .allocate()
            .await
            .map(|id| ProducerIdAndEpoch::new(id, 0))
            .ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS),
    };
    let ProducerIdAndEpoch {
        id: producer_id,
        epoch: producer_epoch,
    } = new_producer.unwrap_or(ProducerIdAndEpoch::NONE);
    let error_code = producer_error_code(context.version >= FIRST_WITH_PRODUCER_FENCED, new_producer.err());
    Ok(InitProducerIdResponse {
        throttle_time_ms: 0,
        error_code,
        producer_id,
        producer_epoch,
    })
}

/// Returns the code that reports `error`, or success, to a transactional producer. A fenced producer whose request
/// version predates `PRODUCER_FENCED` gets `INVALID_PRODUCER_EPOCH` instead.
pub(super) fn producer_error_code(knows_producer_fenced: bool, error: Option<ErrorCode>) -> ErrorCode {
    match error {
        Some(ErrorCode::PRODUCER_FENCED) if !knows_producer_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        other => other.unwrap_or_default(),
    }
}
