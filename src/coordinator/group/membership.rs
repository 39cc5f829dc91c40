//! Dispatches each membership request to the code for its group's protocol: classic, consumer or share.

use super::consumer::ConsumerGroup;
use super::record::{Change, StoredClassicGroup};
use super::share::{ShareGroup, ShareTopics};
use super::{Caller, Coordinator, DelayedResponse, Group, Membership, OperationContext, WaiterId};
use crate::protocol::wire::{
    ApiError, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, ErrorCode, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeavingMember, LeftMember, SyncGroupRequest, SyncGroupResponse,
    special_epoch,
};

impl DelayedResponse {
    pub(super) fn join_error(error_code: ErrorCode, member_id: &str) -> Self {
        Self::Join(JoinGroupResponse {
            error_code,
            member_id: member_id.to_owned(),
            ..Default::default()
        })
    }

    pub(super) fn sync_error(error_code: ErrorCode) -> Self {
        Self::Sync(SyncGroupResponse {
            error_code,
            ..Default::default()
        })
    }
}

impl Coordinator {
    /// Handles JoinGroup. The response goes to `waiter`, from this operation or from a later one.
    pub fn join_group(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) {
        let joined = self.change_members(&request.group_id, context, |group, context| {
            group.join(request, caller, waiter, context)
        });
        if let Err(code) = joined {
            context.respond(waiter, DelayedResponse::join_error(code, &request.member_id));
        }
    }

    /// Handles SyncGroup. The response goes to `waiter`, from this operation or from a later one.
    pub fn sync_group(
        &mut self,
        request: &SyncGroupRequest,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) {
        let synced = self.change_members(&request.group_id, context, |group, context| {
            match &mut group.membership {
                Membership::Classic(classic) => classic.sync(request, waiter, context),
                Membership::Consumer(consumer) => consumer
                    .classic_sync(request, context)
                    .map(|response| context.respond(waiter, DelayedResponse::Sync(response))),
                Membership::Share(_) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            }
        });
        if let Err(code) = synced {
            context.respond(waiter, DelayedResponse::sync_error(code));
        }
    }

    /// Handles the classic protocol's Heartbeat.
    pub fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        self.with_group(&request.group_id, context, |group, context| {
            match &mut group.membership {
                Membership::Classic(classic) => classic.heartbeat(request, context),
                Membership::Consumer(consumer) => consumer.classic_heartbeat(request, context),
                Membership::Share(_) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            }
        })
    }

    /// Handles LeaveGroup, and returns a result for each member that it names.
    pub fn leave_group(
        &mut self,
        group_id: &str,
        members: Vec<LeavingMember>,
        context: &mut OperationContext<'_>,
    ) -> Vec<LeftMember> {
        let outcomes = self.change_members(group_id, context, |group, context| match &mut group.membership {
            Membership::Classic(classic) => classic.leave(&members, context),
            Membership::Consumer(consumer) => consumer.classic_leave(&members, context),
            Membership::Share(_) => vec![Err(ErrorCode::UNKNOWN_MEMBER_ID); members.len()],
        });
        let left = members
            .into_iter()
            .zip(outcomes)
            .map(|(member, outcome)| LeftMember {
                member_id: member.member_id,
                group_instance_id: member.group_instance_id,
                error_code: outcome.err().unwrap_or_default(),
            });
        left.collect()
    }

    /// Handles ConsumerGroupHeartbeat. A join converts a classic group to the consumer protocol. The request must have
    /// passed [`super::check_heartbeat`].
    pub fn consumer_heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
        caller: Caller<'_>,
        context: &mut OperationContext<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        self.with_group(&request.group_id, context, |group, context| {
            let records_before = context.records.len();
            if request.member_epoch == special_epoch::JOIN
                && matches!(group.membership, Membership::Classic(_))
            {
                // A join with an invalid regular expression will be refused, so it must not convert the group first.
                ConsumerGroup::default().check_regex(request.subscribed_topic_regex.as_deref())?;
                group.upgrade(context)?;
            }
            let Membership::Consumer(consumer) = &mut group.membership else {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND.because("there is no such consumer group"));
            };
            let response = consumer.heartbeat(request, caller, context);
            // If the join that created the consumer group was refused, the log has no record of that group, so drop it
            // from memory too.
            if !consumer.is_stored {
                group.membership = Membership::default();
                if context.records.len() > records_before {
                    group.store_as_empty(context);
                }
            }
            // `after_member_changes` visits every member, so skip it for the many heartbeats that change nothing.
            if context.records.len() > records_before {
                group.after_member_changes(context);
            }
            response
        })
    }

    /// Runs `operation` on a share group. With `may_create`, an unused id gets a new group, which is kept only if the
    /// operation succeeds. A group of another type never becomes a share group.
    pub(super) fn with_share_group<T>(
        &mut self,
        id: &str,
        may_create: bool,
        context: &mut OperationContext<'_>,
        operation: impl FnOnce(
            &mut ShareGroup,
            &mut ShareTopics,
            &mut OperationContext<'_>,
        ) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        // A node of an earlier release would skip the group's records if it became the coordinator.
        if !context.image.has_share_groups() {
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(
                "share groups work only once every node of the cluster has been upgraded and has run",
            ));
        }
        self.with_group(id, context, |group, context| {
            let records_before = context.records.len();
            let is_new = group.is_blank();
            if is_new && may_create {
                group.membership = Membership::Share(ShareGroup::default());
            }
            let Membership::Share(share) = &mut group.membership else {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND.because(match is_new {
                    true => "there is no such group",
                    false => "the group is not a share group",
                }));
            };
            let result = operation(share, &mut group.share_topics, context);
            if is_new && result.is_err() {
                group.membership = Membership::default();
            }
            if context.records.len() > records_before {
                group.after_member_changes(context);
            }
            result
        })
    }
}

impl Group {
    /// Passes a JoinGroup to the group's protocol. If a new member joins a consumer group that has no members, the
    /// group first becomes a classic group.
    fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let allowed_ms = context.settings.min_session_timeout_ms..=context.settings.max_session_timeout_ms;
        if !allowed_ms.contains(&request.session_timeout_ms) {
            return Err(ErrorCode::INVALID_SESSION_TIMEOUT);
        }
        match &mut self.membership {
            Membership::Classic(classic) => classic.join(request, caller, waiter, context),
            Membership::Share(_) => Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
            Membership::Consumer(consumer) if !consumer.members.is_empty() => consumer
                .classic_join(request, caller, context)
                .map(|response| context.respond(waiter, response)),
            Membership::Consumer(_) if !request.member_id.is_empty() => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Membership::Consumer(_) => {
                self.clear_membership(context);
                self.store_as_empty(context);
                self.join(request, caller, waiter, context)
            }
        }
    }

    /// Stores an empty classic group after a change of protocol has removed the group's records. Those said when the
    /// group became empty. If the join that caused the change never completes, the offsets' retention would otherwise
    /// count from their commit, and they could expire at once.
    fn store_as_empty(&mut self, context: &mut OperationContext<'_>) {
        if !self.offsets.is_empty() {
            let stored = StoredClassicGroup {
                state_changed_ms: context.wall_ms,
                ..Default::default()
            };
            self.emit(Change::Classic(Some(stored)), context);
        }
    }
}
