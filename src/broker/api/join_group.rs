//! JoinGroup adds a member to a classic group. The response waits until the group's next generation has formed, which
//! may take minutes. SyncGroup waits for other members in the same way, so it uses this file's helper functions too.

use std::rc::Rc;

use super::find_coordinator::local_group_coordinator;
use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::group::{Coordinator, DelayedResponse, OperationContext, WaiterId};
use crate::protocol::wire::{ErrorCode, JoinGroupRequest, JoinGroupResponse};
use crate::runtime::env::Env;

pub(super) const FIRST_WITH_NULL_PROTOCOL: i16 = 7;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: JoinGroupRequest,
    context: &RequestContext<'_, E>,
) -> Result<JoinGroupResponse, CloseReason> {
    charge_for_response(
        context,
        &request.group_id,
        &request.member_id,
        request.group_instance_id.as_deref(),
    )
    .await?;
    let runtime = local_group_coordinator(shard, &request.group_id);
    let member_id = request.member_id.clone();
    let joined = run_rebalance_step(context, runtime, move |groups, waiter_id, operation_context| {
        groups.join_group(&request, context.caller(), waiter_id, operation_context)
    });
    let mut response = match joined.await? {
        Ok(DelayedResponse::Join(response)) => response,
        Ok(DelayedResponse::Sync(_)) => unreachable!("a join's waiter gets a join's response"),
        Err(error_code) => JoinGroupResponse {
            error_code,
            member_id,
            ..Default::default()
        },
    };
    if context.version < FIRST_WITH_NULL_PROTOCOL {
        response.protocol_name.get_or_insert_default();
    }
    Ok(response)
}

/// Charges a JoinGroup or SyncGroup request for the largest response that the member can get without waiting for the
/// other members.
pub(super) async fn charge_for_response<E: Env>(
    context: &RequestContext<'_, E>,
    group_id: &str,
    member_id: &str,
    instance_id: Option<&str>,
) -> Result<(), CloseReason> {
    let coordinators = &context.shard.coordinators.groups;
    let bytes = coordinators.measure(group_id, |groups| {
        groups.member_reply_bytes(group_id, member_id, instance_id)
    });
    context.charge_memory(bytes).await
}

/// Runs a JoinGroup or SyncGroup `operation` on the coordinator, and waits for its response. The outer error means that
/// the client has hung up, and the inner one is for the response.
///
/// The request's memory charge is released when the wait begins, because the coordinator has then copied what it needs,
/// and counts that towards its own memory. `operation` must therefore own its request, so that the request is freed
/// before the wait.
pub(super) async fn run_rebalance_step<E: Env>(
    context: &RequestContext<'_, E>,
    runtime: Result<Rc<GroupRuntime<E>>, ErrorCode>,
    operation: impl FnOnce(&mut Coordinator, WaiterId, &mut OperationContext<'_>),
) -> Result<Result<DelayedResponse, ErrorCode>, CloseReason> {
    let on_wait = || context.client.release_charge(context.shard);
    context
        .wait_unless_hung_up(async { runtime?.run_delayed(operation, on_wait).await })
        .await
}
