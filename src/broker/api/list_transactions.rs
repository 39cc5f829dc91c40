//! ListTransactions lists the transactional ids that this shard coordinates. Tools ask every broker and combine the
//! lists.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::transaction::{Filter, State};
use crate::protocol::wire::{ErrorCode, ListTransactionsRequest, ListTransactionsResponse};
use crate::runtime::env::Env;
use crate::util::pattern::{Alphabet, Pattern};

/// The transaction states that Kafka has and this broker never reports. If a filter names one, the response does not
/// list it in `unknown_state_filters`.
const UNUSED_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListTransactionsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListTransactionsResponse, CloseReason> {
    context
        .charge_memory(
            shard
                .coordinators
                .transactions
                .measure_all(|coordinator| coordinator.list_bytes()),
        )
        .await?;
    let ListTransactionsRequest {
        mut state_filters,
        producer_id_filters,
        duration_filter,
        transactional_id_pattern,
    } = request;
    let refuse = |error_code| {
        Ok(ListTransactionsResponse {
            error_code,
            ..Default::default()
        })
    };
    let pattern = transactional_id_pattern.filter(|text| !text.is_empty());
    let Ok(pattern) = pattern
        .map(|text| Pattern::compile(&text, Alphabet::Unicode))
        .transpose()
    else {
        return refuse(ErrorCode::INVALID_REGULAR_EXPRESSION);
    };
    let requested_states = State::ALL
        .into_iter()
        .filter(|state| state_filters.contains(&state.name()));
    let filter = Filter {
        states: (!state_filters.is_empty()).then(|| requested_states.collect()),
        producer_ids: (!producer_id_filters.is_empty()).then(|| producer_id_filters.into_iter().collect()),
        begun_before_ms: (duration_filter >= 0).then(|| E::wall_ms() - duration_filter),
        pattern,
    };
    let known = State::ALL.map(State::name);
    state_filters.retain(|name| !known.contains(name) && !UNUSED_STATES.contains(&name.as_str()));
    match shard
        .coordinators
        .transactions
        .gather(|coordinator| coordinator.list(&filter))
        .await
    {
        Ok(transaction_states) => Ok(ListTransactionsResponse {
            unknown_state_filters: state_filters,
            transaction_states,
            ..Default::default()
        }),
        Err(code) => refuse(code),
    }
}
