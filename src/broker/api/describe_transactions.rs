//! DescribeTransactions: the state of transactional ids that this shard coordinates.

use super::{Close, distinct};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, DescribedTransaction, ErrorCode,
};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeTransactionsRequest,
    call: &Call<'_, E>,
) -> Result<DescribeTransactionsResponse, Close> {
    let mut transaction_states = Vec::new();
    for id in distinct(&request.transactional_ids, |id| id) {
        call.make_room(
            shard.coordinators.transactions.measure(id, |coordinator| coordinator.description_bytes(id)),
        )
        .await?;
        let described = match id.as_str() {
            "" => Err(ErrorCode::INVALID_REQUEST),
            id => shard
                .coordinators
                .transactions
                .run(id, |coordinator, _| coordinator.describe(id))
                .await
                .flatten(),
        };
        let refuse = |error_code| DescribedTransaction {
            error_code,
            transactional_id: id.clone(),
            ..Default::default()
        };
        transaction_states.push(described.unwrap_or_else(refuse));
        E::yield_if_needed().await;
    }
    Ok(DescribeTransactionsResponse { throttle_time_ms: 0, transaction_states })
}
