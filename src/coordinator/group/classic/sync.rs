//! SyncGroup in a classic group: the leader's assignment is stored, and then handed out.

use super::{Classic, State};
use crate::coordinator::group::{Answer, Ticket, Turn};
use crate::protocol::wire::{Bytes, ErrorCode, SyncGroupRequest, SyncGroupResponse};

impl Classic {
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        self.hear_from(id, instance_id, request.generation_id, turn)?;
        if request.protocol_type.as_ref().is_some_and(|given| *given != self.protocol_type)
            || request.protocol_name.is_some() && request.protocol_name != self.protocol
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
        self.unless_in(State::Preparing)?;
        if self.state == State::Completing && self.leader.as_deref() == Some(id) {
            self.assign(request, turn)?;
        }
        let member = self.member(id, instance_id)?;
        member.owes_sync = false;
        if let Some(earlier) = member.syncing.replace(ticket) {
            turn.answer(earlier, Answer::sync_error(ErrorCode::REBALANCE_IN_PROGRESS));
        }
        if self.state == State::Stable {
            self.hand_out(turn);
        }
        Ok(())
    }

    fn assign(&mut self, request: &SyncGroupRequest, turn: &mut Turn<'_>) -> Result<(), ErrorCode> {
        let before_bytes = self.members.values().map(|member| member.assignment.0.len()).sum();
        let after_bytes = request.assignments.iter().map(|it| it.assignment.0.len()).sum();
        if !turn.members_may_grow(before_bytes, after_bytes) {
            self.rebalance(turn);
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED);
        }
        self.members.values_mut().for_each(|member| member.assignment = Bytes::default());
        for given in &request.assignments {
            if let Some(member) = self.members.get_mut(&given.member_id) {
                member.assignment = given.assignment.clone();
            }
        }
        self.enter(State::Stable, turn);
        self.store(turn);
        Ok(())
    }

    fn hand_out(&mut self, turn: &mut Turn<'_>) {
        for member in self.members.values_mut() {
            let Some(ticket) = member.syncing.take() else { continue };
            member.renew_session(turn);
            let response = SyncGroupResponse {
                protocol_type: Some(self.protocol_type.clone()),
                protocol_name: self.protocol.clone(),
                assignment: member.assignment.clone(),
                ..Default::default()
            };
            turn.answer(ticket, Answer::Sync(response));
        }
    }
}
