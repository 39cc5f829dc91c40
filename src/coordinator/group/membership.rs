//! Takes each membership request to the protocol that its group runs.

use super::consumer::Consumer;
use super::{Answer, Caller, Coordinator, Group, Membership, Ticket, Turn};
use crate::protocol::wire::{
    ApiError, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, ErrorCode, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeavingMember, LeftMember, SyncGroupRequest, SyncGroupResponse,
    special_epoch,
};

impl Answer {
    pub(super) fn join_error(error_code: ErrorCode, member_id: &str) -> Self {
        Self::Join(JoinGroupResponse { error_code, member_id: member_id.to_owned(), ..Default::default() })
    }

    pub(super) fn sync_error(error_code: ErrorCode) -> Self {
        Self::Sync(SyncGroupResponse { error_code, ..Default::default() })
    }
}

impl Coordinator {
    /// The answer comes under `ticket`, in this turn or a later one.
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) {
        let joined = self
            .change_members(&request.group_id, turn, |group, turn| group.join(request, caller, ticket, turn));
        if let Err(code) = joined {
            turn.answer(ticket, Answer::join_error(code, &request.member_id));
        }
    }

    /// The answer comes under `ticket`, in this turn or a later one.
    pub fn sync(&mut self, request: &SyncGroupRequest, ticket: Ticket, turn: &mut Turn<'_>) {
        let synced =
            self.change_members(&request.group_id, turn, |group, turn| match &mut group.membership {
                Membership::Classic(classic) => classic.sync(request, ticket, turn),
                Membership::Consumer(consumer) => consumer
                    .classic_sync(request, turn)
                    .map(|response| turn.answer(ticket, Answer::Sync(response))),
            });
        if let Err(code) = synced {
            turn.answer(ticket, Answer::sync_error(code));
        }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest, turn: &mut Turn<'_>) -> Result<(), ErrorCode> {
        self.with_group(&request.group_id, turn, |group, turn| match &mut group.membership {
            Membership::Classic(classic) => classic.heartbeat(request, turn),
            Membership::Consumer(consumer) => consumer.classic_heartbeat(request, turn),
        })
    }

    pub fn leave(
        &mut self,
        group_id: &str,
        members: Vec<LeavingMember>,
        turn: &mut Turn<'_>,
    ) -> Vec<LeftMember> {
        let outcomes = self.change_members(group_id, turn, |group, turn| match &mut group.membership {
            Membership::Classic(classic) => classic.leave(&members, turn),
            Membership::Consumer(consumer) => consumer.classic_leave(&members, turn),
        });
        let left = members.into_iter().zip(outcomes).map(|(member, outcome)| LeftMember {
            member_id: member.member_id,
            group_instance_id: member.group_instance_id,
            error_code: outcome.err().unwrap_or_default(),
        });
        left.collect()
    }

    /// `request` has passed [`super::check_heartbeat`].
    pub fn consumer_heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
        caller: Caller<'_>,
        turn: &mut Turn<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        self.with_group(&request.group_id, turn, |group, turn| {
            let records_before = turn.effects.records.len();
            if request.member_epoch == special_epoch::JOIN
                && matches!(group.membership, Membership::Classic(_))
            {
                // A join that is bound to fail must not convert the group.
                Consumer::default().check_regex(request.subscribed_topic_regex.as_deref())?;
                group.upgrade(turn)?;
            }
            let Membership::Consumer(consumer) = &mut group.membership else {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND.because("there is no such consumer group"));
            };
            let response = consumer.heartbeat(request, caller, turn);
            if !consumer.is_stored {
                group.membership = Membership::default();
            }
            // Most heartbeats change nothing, and must not cost a look at every member.
            if turn.effects.records.len() > records_before {
                group.after_member_changes(turn);
            }
            response
        })
    }
}

impl Group {
    fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let allowed_ms = turn.settings.min_session_timeout_ms..=turn.settings.max_session_timeout_ms;
        if !allowed_ms.contains(&request.session_timeout_ms) {
            return Err(ErrorCode::INVALID_SESSION_TIMEOUT);
        }
        match &mut self.membership {
            Membership::Classic(classic) => classic.join(request, caller, ticket, turn),
            Membership::Consumer(consumer) if !consumer.members.is_empty() => {
                consumer.classic_join(request, caller, turn).map(|answer| turn.answer(ticket, answer))
            }
            Membership::Consumer(_) if !request.member_id.is_empty() => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Membership::Consumer(_) => {
                self.clear_membership(turn);
                self.join(request, caller, ticket, turn)
            }
        }
    }
}
