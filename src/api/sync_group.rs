//! SyncGroup: answers once the leader's assignment is stored.

use super::{Call, Close, named_group};
use crate::env::Env;
use crate::group::Answer;
use crate::shard::Shard;
use crate::wire::{ErrorCode, SyncGroupRequest, SyncGroupResponse};

const FIRST_WITH_PROTOCOL: i16 = 5;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: SyncGroupRequest,
    call: &Call<'_, E>,
) -> Result<SyncGroupResponse, Close> {
    let synced = async {
        let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
        if call.version >= FIRST_WITH_PROTOCOL && !names_protocol {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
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
