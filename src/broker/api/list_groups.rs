//! ListGroups lists the groups that this shard coordinates. Tools ask every broker and combine the lists.

use std::collections::BTreeSet;

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{ListGroupsRequest, ListGroupsResponse, ListedGroup};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListGroupsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListGroupsResponse, CloseReason> {
    context
        .charge_memory(
            shard
                .coordinators
                .groups
                .measure_all(|coordinator| coordinator.list_bytes()),
        )
        .await?;
    let states = normalize(&request.states_filter);
    let types = normalize(&request.types_filter);
    let is_selected = |group: &ListedGroup| {
        matches_filter(&states, &group.group_state) && matches_filter(&types, &group.group_type)
    };
    let listed = shard
        .coordinators
        .groups
        .gather(|coordinator| coordinator.list().filter(is_selected).collect())
        .await;
    Ok(match listed {
        Ok(groups) => ListGroupsResponse {
            groups,
            ..Default::default()
        },
        Err(error_code) => ListGroupsResponse {
            error_code,
            ..Default::default()
        },
    })
}

/// Trims a filter's values and makes them lower case, because they match regardless of case.
fn normalize(filter: &[String]) -> BTreeSet<String> {
    filter
        .iter()
        .map(|value| value.trim().to_ascii_lowercase())
        .collect()
}

/// Returns whether a normalized filter contains `value`. An empty filter matches everything.
fn matches_filter(filter: &BTreeSet<String>, value: &str) -> bool {
    filter.is_empty() || filter.contains(&value.to_ascii_lowercase())
}
