//! SyncGroup: answers once the leader's assignment is stored.

use super::{Call, Close, named_group};
use crate::env::Env;
use crate::group::Answer;
use crate::shard::Shard;
use crate::wire::{ErrorCode, SyncGroupRequest, SyncGroupResponse};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: SyncGroupRequest,
    call: &Call<'_, E>,
) -> Result<SyncGroupResponse, Close> {
    let synced = async {
        let host = named_group(shard, &request.group_id)?;
        host.run_ticketed(|groups, ticket, turn| groups.sync(&request, ticket, turn)).await
    };
    Ok(match call.wait(synced).await? {
        Ok(Answer::Sync(response)) => response,
        Ok(Answer::Join(_)) => unreachable!("a sync's ticket gets a sync's answer"),
        Err(code) => SyncGroupResponse { error_code: rejoin_if_loading(code), ..Default::default() },
    })
}

/// Clients do not expect to hear of loading here.
fn rejoin_if_loading(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS { ErrorCode::REBALANCE_IN_PROGRESS } else { code }
}
