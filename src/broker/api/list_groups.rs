//! ListGroups: the groups that this shard coordinates. Tools ask every broker and add the lists up.

use std::collections::BTreeSet;

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{ListGroupsRequest, ListGroupsResponse, ListedGroup};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListGroupsRequest,
    call: &Call<'_, E>,
) -> Result<ListGroupsResponse, Close> {
    call.make_room(shard.coordinators.groups.measure_all(|coordinator| coordinator.list_bytes())).await?;
    let [states, types] = [request.states_filter, request.types_filter]
        .map(|filter| filter.iter().map(|word| word.trim().to_ascii_lowercase()).collect::<BTreeSet<_>>());
    let passes =
        |filter: &BTreeSet<_>, word: &str| filter.is_empty() || filter.contains(&word.to_ascii_lowercase());
    let is_wanted =
        |group: &ListedGroup| passes(&states, &group.group_state) && passes(&types, &group.group_type);
    Ok(
        match shard
            .coordinators
            .groups
            .gather(|coordinator| coordinator.list().filter(is_wanted).collect())
            .await
        {
            Ok(groups) => ListGroupsResponse { groups, ..Default::default() },
            Err(error_code) => ListGroupsResponse { error_code, ..Default::default() },
        },
    )
}
