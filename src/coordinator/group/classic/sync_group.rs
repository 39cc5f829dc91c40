//! SyncGroup in a classic group: stores the leader's assignment, and sends each member its part.

use bytes::Bytes;

use super::{ClassicGroup, State};
use crate::coordinator::group::{DelayedResponse, OperationContext, WaiterId};
use crate::protocol::wire::{ErrorCode, SyncGroupRequest, SyncGroupResponse};

impl ClassicGroup {
    /// Handles SyncGroup. Unless this returns an error, `waiter` gets its response once the leader has sent the
    /// assignment, or an error if another rebalance starts first or the member sends another SyncGroup.
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        self.validate_and_renew(id, instance_id, request.generation_id, context)?;
        let has_other_type = request
            .protocol_type
            .as_ref()
            .is_some_and(|given| *given != self.protocol_type);
        let has_other_protocol = request.protocol_name.is_some() && request.protocol_name != self.protocol;
        if has_other_type || has_other_protocol {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
        self.fail_if_in_state(State::PreparingRebalance)?;
        if self.state == State::CompletingRebalance && self.leader.as_deref() == Some(id) {
            self.store_assignment(request, context)?;
        }
        let member = self.member(id, instance_id)?;
        member.must_sync = false;
        if let Some(earlier) = member.sync_waiter.replace(waiter) {
            context.respond(
                earlier,
                DelayedResponse::sync_error(ErrorCode::REBALANCE_IN_PROGRESS),
            );
        }
        if self.state == State::Stable {
            self.send_assignments(context);
        }
        Ok(())
    }

    /// Stores the leader's assignment, which makes the group stable. An assignment that exceeds the memory limits is
    /// refused, and the group rebalances again.
    fn store_assignment(
        &mut self,
        request: &SyncGroupRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let before_bytes = self.members.values().map(|member| member.assignment.len()).sum();
        let after_bytes = request
            .assignments
            .iter()
            .map(|given| given.assignment.len())
            .sum();
        if !context.members_may_grow(before_bytes, after_bytes) {
            self.rebalance(context);
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED);
        }
        self.members
            .values_mut()
            .for_each(|member| member.assignment = Bytes::default());
        for given in &request.assignments {
            if let Some(member) = self.members.get_mut(&given.member_id) {
                member.assignment = given.assignment.clone();
            }
        }
        self.transition_to(State::Stable, context);
        self.store(context);
        Ok(())
    }

    /// Responds to every waiting SyncGroup with that member's assignment.
    fn send_assignments(&mut self, context: &mut OperationContext<'_>) {
        for member in self.members.values_mut() {
            let Some(waiter) = member.sync_waiter.take() else {
                continue;
            };
            member.renew_session(context);
            let response = SyncGroupResponse {
                protocol_type: Some(self.protocol_type.clone()),
                protocol_name: self.protocol.clone(),
                assignment: member.assignment.clone(),
                ..Default::default()
            };
            context.respond(waiter, DelayedResponse::Sync(response));
        }
    }
}
