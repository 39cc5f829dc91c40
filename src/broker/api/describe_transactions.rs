//! DescribeTransactions returns the state of transactional ids that this shard coordinates.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, DescribedTransaction, ErrorCode,
};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeTransactionsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeTransactionsResponse, CloseReason> {
    let mut transaction_states = Vec::new();
    for id in distinct(&request.transactional_ids, |id| id) {
        let coordinators = &shard.coordinators.transactions;
        context
            .charge_memory(coordinators.measure(id, |coordinator| coordinator.description_bytes(id)))
            .await?;
        let described = if id.is_empty() {
            Err(ErrorCode::INVALID_REQUEST)
        } else {
            coordinators
                .run(id, |coordinator, _| coordinator.describe(id))
                .await
                .flatten()
        };
        let refuse = |error_code| DescribedTransaction {
            error_code,
            transactional_id: id.clone(),
            ..Default::default()
        };
        transaction_states.push(described.unwrap_or_else(refuse));
        E::yield_if_needed().await;
    }
    Ok(DescribeTransactionsResponse {
        throttle_time_ms: 0,
        transaction_states,
    })
}
