//! LeaveGroup removes members from a classic group at once, without waiting for their sessions to time out.

use super::find_coordinator::local_group_coordinator;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{LeaveGroupRequest, LeaveGroupResponse, LeavingMember};
use crate::runtime::env::Env;

const FIRST_WITH_MANY_MEMBERS: i16 = 3;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: LeaveGroupRequest,
    context: &RequestContext<'_, E>,
) -> Result<LeaveGroupResponse, CloseReason> {
    let LeaveGroupRequest {
        group_id,
        member_id,
        members,
    } = request;
    let is_single = context.version < FIRST_WITH_MANY_MEMBERS;
    let leaving = if is_single {
        vec![LeavingMember {
            member_id,
            ..Default::default()
        }]
    } else {
        members
    };
    let left = async {
        local_group_coordinator(shard, &group_id)?
            .run(|groups, operation_context| groups.leave_group(&group_id, leaving, operation_context))
            .await
    };
    Ok(match left.await {
        Ok(members) if is_single => LeaveGroupResponse {
            error_code: members[0].error_code,
            ..Default::default()
        },
        Ok(members) => LeaveGroupResponse {
            members,
            ..Default::default()
        },
        Err(error_code) => LeaveGroupResponse {
            error_code,
            ..Default::default()
        },
    })
}
