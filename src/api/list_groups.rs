//! ListGroups: the groups that this shard coordinates. Tools ask every broker and add the lists up.

use std::collections::BTreeSet;

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{ErrorCode, ListGroupsRequest, ListGroupsResponse, ListedGroup};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListGroupsRequest,
    _call: &Call<'_, E>,
) -> Result<ListGroupsResponse, Close> {
    let [states, types] = [request.states_filter, request.types_filter]
        .map(|filter| filter.iter().map(|word| word.trim().to_ascii_lowercase()).collect::<BTreeSet<_>>());
    let passes =
        |filter: &BTreeSet<_>, word: &str| filter.is_empty() || filter.contains(&word.to_ascii_lowercase());
    let is_wanted =
        |group: &ListedGroup| passes(&states, &group.group_state) && passes(&types, &group.group_type);
    let mut groups = Vec::new();
    for host in shard.groups.all() {
        match host.run(|coordinator, _| coordinator.list().filter(is_wanted).collect::<Vec<_>>()).await {
            Ok(listed) => groups.extend(listed),
            Err(ErrorCode::NOT_COORDINATOR) => {}
            Err(error_code) => return Ok(ListGroupsResponse { error_code, ..Default::default() }),
        }
        E::yield_if_needed().await;
    }
    Ok(ListGroupsResponse { groups, ..Default::default() })
}
