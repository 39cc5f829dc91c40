//! EndTxn stores the decision to commit or abort a transaction. The markers are written to its partitions afterwards,
//! in the background.

use super::init_producer_id::producer_error_code;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::{EndTxnRequest, EndTxnResponse, ErrorCode};
use crate::runtime::env::Env;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;
/// From this version on, ending a transaction bumps the producer's epoch, and the response carries the new one.
const FIRST_WITH_NEW_EPOCH: i16 = 5;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: EndTxnRequest,
    context: &RequestContext<'_, E>,
) -> Result<EndTxnResponse, CloseReason> {
    let producer = ProducerIdAndEpoch::new(request.producer_id, request.producer_epoch);
    let bumps_epoch = context.version >= FIRST_WITH_NEW_EPOCH;
    let next_producer = match request.transactional_id.as_str() {
        "" => Err(ErrorCode::INVALID_REQUEST),
        id => {
            let coordinators = &shard.coordinators.transactions;
            if request.committed {
                coordinators.wait_for_commit_hold(id).await;
            }
            coordinators
                .transact(&shard.producer_ids, id, |coordinator, operation_context| {
                    coordinator.end_transaction(
                        id,
                        producer,
                        request.committed,
                        bumps_epoch,
                        operation_context,
                    )
                })
                .await
        }
    };
    let ProducerIdAndEpoch {
        id: producer_id,
        epoch: producer_epoch,
    } = next_producer.unwrap_or(ProducerIdAndEpoch::NONE);
    let error_code = producer_error_code(context.version >= FIRST_WITH_PRODUCER_FENCED, next_producer.err());
    Ok(EndTxnResponse {
        throttle_time_ms: 0,
        error_code,
        producer_id,
        producer_epoch,
    })
}
