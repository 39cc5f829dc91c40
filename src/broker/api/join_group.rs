//! JoinGroup: answers once the group's next generation has formed.

use super::rebalancing::{make_room_for_reply, take_part};
use super::{Close, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::group::Answer;
use crate::protocol::wire::{JoinGroupRequest, JoinGroupResponse};
use crate::runtime::env::Env;

pub const FIRST_WITH_NULL_PROTOCOL: i16 = 7;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: JoinGroupRequest,
    call: &Call<'_, E>,
) -> Result<JoinGroupResponse, Close> {
    make_room_for_reply(call, &request.group_id, &request.member_id, request.group_instance_id.as_deref())
        .await?;
    let host = named_group(shard, &request.group_id);
    let member_id = request.member_id.clone();
    let joined =
        take_part(call, host, move |groups, ticket, turn| groups.join(&request, call.caller(), ticket, turn));
    let mut response = match joined.await? {
        Ok(Answer::Join(response)) => response,
        Ok(Answer::Sync(_)) => unreachable!("a join's ticket gets a join's answer"),
        Err(error_code) => JoinGroupResponse { error_code, member_id, ..Default::default() },
    };
    if call.version < FIRST_WITH_NULL_PROTOCOL {
        response.protocol_name.get_or_insert_default();
    }
    Ok(response)
}
