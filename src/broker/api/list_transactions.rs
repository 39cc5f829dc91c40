//! ListTransactions: the transactional ids that this shard coordinates. Tools add the brokers' lists up.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::transaction::{Filter, State};
use crate::protocol::wire::{ErrorCode, ListTransactionsRequest, ListTransactionsResponse};
use crate::runtime::env::Env;
use crate::util::pattern;

/// Kafka's states that are never reported here.
const OTHER_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListTransactionsRequest,
    call: &Call<'_, E>,
) -> Result<ListTransactionsResponse, Close> {
    call.make_room(shard.coordinators.transactions.measure_all(|coordinator| coordinator.list_bytes()))
        .await?;
    let ListTransactionsRequest {
        mut state_filters,
        producer_id_filters,
        duration_filter,
        transactional_id_pattern,
    } = request;
    let refuse = |error_code| Ok(ListTransactionsResponse { error_code, ..Default::default() });
    let Ok(pattern) =
        transactional_id_pattern.filter(|it| !it.is_empty()).map(|it| pattern::compile(&it)).transpose()
    else {
        return refuse(ErrorCode::INVALID_REGULAR_EXPRESSION);
    };
    let named = State::ALL.into_iter().filter(|state| state_filters.contains(&state.name()));
    let filter = Filter {
        states: (!state_filters.is_empty()).then(|| named.collect()),
        producer_ids: (!producer_id_filters.is_empty()).then(|| producer_id_filters.into_iter().collect()),
        begun_before_ms: (duration_filter >= 0).then(|| E::wall_ms() - duration_filter),
        pattern,
    };
    let known = State::ALL.map(State::name);
    state_filters.retain(|name| !known.contains(name) && !OTHER_STATES.contains(&name.as_str()));
    match shard.coordinators.transactions.gather(|coordinator| coordinator.list(&filter)).await {
        Ok(transaction_states) => Ok(ListTransactionsResponse {
            unknown_state_filters: state_filters,
            transaction_states,
            ..Default::default()
        }),
        Err(code) => refuse(code),
    }
}
