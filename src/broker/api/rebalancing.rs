//! What JoinGroup and SyncGroup share: a wait for the group's other members, which may take minutes.

use std::rc::Rc;

use super::Close;
use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::Call;
use crate::coordinator::group::{Answer, Coordinator, Ticket, Turn};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;

/// Charges the request for the largest answer that the member can get without waiting for the others.
pub async fn make_room_for_reply<E: Env>(
    call: &Call<'_, E>,
    group: &str,
    member: &str,
    instance: Option<&str>,
) -> Result<(), Close> {
    let bytes = call
        .shard
        .coordinators
        .groups
        .measure(group, |groups| groups.member_reply_bytes(group, member, instance));
    call.make_room(bytes).await
}

/// Runs `operation`, which must own its request so that the wait does not hold that. The request's charge ends
/// when the wait begins, because from then on the group pays for the member.
pub async fn take_part<E: Env>(
    call: &Call<'_, E>,
    runtime: Result<Rc<GroupRuntime<E>>, ErrorCode>,
    operation: impl FnOnce(&mut Coordinator, Ticket, &mut Turn<'_>),
) -> Result<Result<Answer, ErrorCode>, Close> {
    call.wait(async { runtime?.run_ticketed(operation, || call.peer.end_charge(call.shard)).await }).await
}
