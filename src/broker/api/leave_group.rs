//! LeaveGroup: removes members without waiting for their sessions to run out.

use super::{Close, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{LeaveGroupRequest, LeaveGroupResponse, LeavingMember};
use crate::runtime::env::Env;

const FIRST_WITH_MANY_MEMBERS: i16 = 3;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: LeaveGroupRequest,
    call: &Call<'_, E>,
) -> Result<LeaveGroupResponse, Close> {
    let LeaveGroupRequest { group_id, member_id, members } = request;
    let is_single = call.version < FIRST_WITH_MANY_MEMBERS;
    let leaving = if is_single { vec![LeavingMember { member_id, ..Default::default() }] } else { members };
    let left = async {
        named_group(shard, &group_id)?.run(|groups, turn| groups.leave(&group_id, leaving, turn)).await
    };
    Ok(match left.await {
        Ok(members) if is_single => {
            LeaveGroupResponse { error_code: members[0].error_code, ..Default::default() }
        }
        Ok(members) => LeaveGroupResponse { members, ..Default::default() },
        Err(error_code) => LeaveGroupResponse { error_code, ..Default::default() },
    })
}
