//! SyncGroup gives a member of a classic group its assignment. The response waits until the group's leader has sent the
//! assignments and they are stored.

use super::find_coordinator::local_group_coordinator;
use super::join_group::{charge_for_response, run_rebalance_step};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::group::DelayedResponse;
use crate::protocol::wire::{ErrorCode, SyncGroupRequest, SyncGroupResponse};
use crate::runtime::env::Env;

const FIRST_WITH_PROTOCOL: i16 = 5;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: SyncGroupRequest,
    context: &RequestContext<'_, E>,
) -> Result<SyncGroupResponse, CloseReason> {
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    if context.version >= FIRST_WITH_PROTOCOL && !names_protocol {
        return Ok(SyncGroupResponse {
            error_code: ErrorCode::INCONSISTENT_GROUP_PROTOCOL,
            ..Default::default()
        });
    }
    charge_for_response(
        context,
        &request.group_id,
        &request.member_id,
        request.group_instance_id.as_deref(),
    )
    .await?;
    let runtime = local_group_coordinator(shard, &request.group_id);
    let synced = run_rebalance_step(context, runtime, move |groups, waiter_id, operation_context| {
        groups.sync_group(&request, waiter_id, operation_context)
    });
    Ok(match synced.await? {
        Ok(DelayedResponse::Sync(response)) => response,
        Ok(DelayedResponse::Join(_)) => unreachable!("a sync's waiter gets a sync's response"),
        Err(code) => SyncGroupResponse {
            error_code: rejoin_if_loading(code),
            ..Default::default()
        },
    })
}

/// Replaces COORDINATOR_LOAD_IN_PROGRESS, which clients do not expect from SyncGroup, with a code that makes them
/// rejoin.
fn rejoin_if_loading(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS {
        ErrorCode::REBALANCE_IN_PROGRESS
    } else {
        code
    }
}
