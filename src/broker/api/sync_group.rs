//! SyncGroup: answers once the leader's assignment is stored.

use super::rebalancing::{make_room_for_reply, take_part};
use super::{Close, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::group::Answer;
use crate::protocol::wire::{ErrorCode, SyncGroupRequest, SyncGroupResponse};
use crate::runtime::env::Env;

const FIRST_WITH_PROTOCOL: i16 = 5;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: SyncGroupRequest,
    call: &Call<'_, E>,
) -> Result<SyncGroupResponse, Close> {
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    if call.version >= FIRST_WITH_PROTOCOL && !names_protocol {
        return Ok(SyncGroupResponse {
            error_code: ErrorCode::INCONSISTENT_GROUP_PROTOCOL,
            ..Default::default()
        });
    }
    make_room_for_reply(call, &request.group_id, &request.member_id, request.group_instance_id.as_deref())
        .await?;
    let host = named_group(shard, &request.group_id);
    let synced = take_part(call, host, move |groups, ticket, turn| groups.sync(&request, ticket, turn));
    Ok(match synced.await? {
        Ok(Answer::Sync(response)) => response,
        Ok(Answer::Join(_)) => unreachable!("a sync's ticket gets a sync's answer"),
        Err(code) => SyncGroupResponse { error_code: rejoin_if_loading(code), ..Default::default() },
    })
}

/// Clients do not expect to hear of loading here.
fn rejoin_if_loading(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS { ErrorCode::REBALANCE_IN_PROGRESS } else { code }
}
