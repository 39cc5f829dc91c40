//! JoinGroup in a classic group: decides whether a member may join, and whether its join starts a rebalance.

use std::collections::BTreeSet;

use super::{ClassicGroup, Member, State};
use crate::coordinator::group::{Caller, DelayedResponse, OperationContext, WaiterId};
use crate::protocol::wire::{ErrorCode, GroupProtocol, JoinGroupRequest, JoinGroupResponse, JoinedMember};

/// From this version of JoinGroup on, a new dynamic member first gets its id and must then join again with it.
pub const FIRST_WITH_MEMBER_ID_REQUIRED: i16 = 4;
/// From this version of JoinGroup on, the response can tell the leader not to compute an assignment.
const FIRST_WITH_SKIP_ASSIGNMENT: i16 = 9;
/// The most protocols that a member may offer. The time to choose a protocol grows with the square of this number.
pub const MAX_PROTOCOLS: usize = 32;

/// Returns an estimate of the memory that a member's protocols take.
pub fn protocols_bytes(protocols: &[GroupProtocol]) -> usize {
    protocols
        .iter()
        .map(|protocol| size_of_val(protocol) + protocol.name.len() + protocol.metadata.len())
        .sum()
}

/// Returns a member's rebalance timeout. JoinGroup version 0 has none, so its session timeout serves as both.
pub fn rebalance_timeout_ms(given_ms: i32, session_timeout_ms: i32) -> i32 {
    if given_ms < 0 {
        session_timeout_ms
    } else {
        given_ms
    }
}

impl Member {
    fn from_request(request: &JoinGroupRequest, caller: Caller<'_>) -> Self {
        Self {
            instance_id: request.group_instance_id.clone(),
            client_id: caller.client_id.to_owned(),
            client_host: caller.host(),
            rebalance_timeout_ms: rebalance_timeout_ms(
                request.rebalance_timeout_ms,
                request.session_timeout_ms,
            ),
            session_timeout_ms: request.session_timeout_ms,
            protocols: request.protocols.clone(),
            ..Self::default()
        }
    }
}

impl ClassicGroup {
    /// Handles JoinGroup. Unless this returns an error, `waiter` gets its response now or when the join phase ends. A
    /// waiting request fails earlier if its member is removed or sends another JoinGroup.
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        if self.is_blank() && !id.is_empty() {
            return Err(ErrorCode::UNKNOWN_MEMBER_ID);
        }
        let member = Member::from_request(request, caller);
        let predecessor = instance_id
            .and_then(|instance| self.static_members.get(instance))
            .cloned();
        self.check_protocols(request)?;
        self.check_size_limits(id, predecessor.as_deref(), &member, context)?;
        if id.is_empty() {
            let new_id = context.new_member_id(instance_id.unwrap_or(caller.client_id));
            // A static member's new id must be stored before the member learns it, even if there is no `predecessor`.
            // The stored group may still map the instance id to a member that has just left or timed out, and after a
            // coordinator restart that mapping would fence the new id.
            self.has_unstored_instance |= instance_id.is_some() && self.is_stored;
            if let Some(old_id) = predecessor {
                self.replace_static_member(&old_id, new_id, member, caller.version, waiter, context);
            } else if instance_id.is_none() && caller.version >= FIRST_WITH_MEMBER_ID_REQUIRED {
                context.respond(
                    waiter,
                    DelayedResponse::join_error(ErrorCode::MEMBER_ID_REQUIRED, &new_id),
                );
                self.pending_members
                    .insert(new_id, context.deadline_in(request.session_timeout_ms));
            } else {
                self.add_member(new_id, member, &request.protocol_type, waiter, context);
            }
        } else if instance_id.is_none() && self.pending_members.remove(id).is_some() {
            self.add_member(id.to_owned(), member, &request.protocol_type, waiter, context);
        } else {
            self.rejoin(id, member, waiter, context)?;
        }
        Ok(())
    }

    /// Checks that the member has the group's protocol type, and offers a protocol that all current members support.
    fn check_protocols(&self, request: &JoinGroupRequest) -> Result<(), ErrorCode> {
        let has_valid_type = if self.members.is_empty() {
            !request.protocol_type.is_empty()
        } else {
            request.protocol_type == self.protocol_type
        };
        let is_compatible = has_valid_type
            && request.protocols.len() <= MAX_PROTOCOLS
            && request
                .protocols
                .iter()
                .any(|protocol| self.all_support(&protocol.name));
        if is_compatible {
            Ok(())
        } else {
            Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL)
        }
    }

    /// Checks the limits on the number of members and on their memory. `predecessor` is the current member with the
    /// same instance id, which the joining member would replace.
    fn check_size_limits(
        &self,
        id: &str,
        predecessor: Option<&str>,
        member: &Member,
        context: &OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let existing = self.members.get(predecessor.unwrap_or(id));
        let limit = context.settings.max_classic_members;
        let may_be_pending = self.pending_members.len() < limit || self.pending_members.contains_key(id);
        let count_fits = existing.is_some() || (self.members.len() < limit && may_be_pending);
        let replaced_bytes = existing.map_or(0, |existing| existing.bytes() - existing.assignment.len());
        let memory_fits = context.members_may_grow(replaced_bytes, member.bytes());
        if count_fits && memory_fits {
            Ok(())
        } else {
            Err(ErrorCode::GROUP_MAX_SIZE_REACHED)
        }
    }

    /// Adds a new member and starts a rebalance. The first member of an empty group starts
    /// `group.initial.rebalance.delay.ms`, and each member that is added during that delay restarts it.
    fn add_member(
        &mut self,
        id: String,
        member: Member,
        protocol_type: &str,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) {
        protocol_type.clone_into(&mut self.protocol_type);
        self.leader.get_or_insert_with(|| id.clone());
        self.insert(
            id,
            Member {
                join_waiter: Some(waiter),
                ..member
            },
        );
        if self.state == State::Empty || self.initial_delay_deadline.is_some() {
            let delay_ms = context.settings.initial_rebalance_delay_ms;
            self.initial_delay_deadline = (delay_ms > 0).then(|| context.deadline_in(delay_ms));
        }
        self.rebalance(context);
    }

    /// Handles a JoinGroup from a current member, whose new protocols and timeouts are in `update`.
    fn rejoin(
        &mut self,
        id: &str,
        update: Member,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let state = self.state;
        let is_leader = self.leader.as_deref() == Some(id);
        let member = self.member(id, update.instance_id.as_deref())?;
        // After the join phase, a member that joins with unchanged protocols has probably missed its JoinGroup
        // response, so the response is sent again. The exception is the leader of a stable group, which joins in order
        // to compute a new assignment.
        let can_repeat_response =
            state == State::CompletingRebalance || (state == State::Stable && !is_leader);
        let only_missed_response = can_repeat_response && member.protocols == update.protocols;
        if only_missed_response {
            member.renew_session(context);
            context.respond(waiter, DelayedResponse::Join(self.join_response(id)));
            return Ok(());
        }
        member.protocols = update.protocols;
        member.rebalance_timeout_ms = update.rebalance_timeout_ms;
        member.session_timeout_ms = update.session_timeout_ms;
        if let Some(earlier) = member.join_waiter.replace(waiter) {
            context.respond(
                earlier,
                DelayedResponse::join_error(ErrorCode::REBALANCE_IN_PROGRESS, id),
            );
        }
        self.rebalance(context);
        Ok(())
    }

    /// Replaces a static member that has restarted under a new member id. The member gets its partitions back without a
    /// rebalance if the group is stable, the member's topics and the group's protocol stay the same, and
    /// [`Self::needs_follow_up_rebalance`] is false for the old id.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        id: String,
        mut member: Member,
        version: i16,
        waiter: WaiterId,
        context: &mut OperationContext<'_>,
    ) {
        let old_leader = self.leader.clone().unwrap_or_default();
        let needs_follow_up_rebalance = self.needs_follow_up_rebalance(old_id);
        let Some(old) = self.remove_member(old_id, ErrorCode::FENCED_INSTANCE_ID, context) else {
            return;
        };
        let has_same_topics = self.topics_of(&old) == self.topics_of(&member);
        member.assignment = old.assignment;
        member.must_sync = old.must_sync;
        member.renew_session(context);
        self.insert(id.clone(), member);
        if old_leader == old_id {
            self.leader = Some(id.clone());
        }
        // Only a stable group can skip the rebalance. In the sync phase, the leader may already have assigned
        // partitions to the old id, and the member would not get them under its new id.
        let keeps_assignment = self.state == State::Stable
            && has_same_topics
            && !needs_follow_up_rebalance
            && self.choose_protocol() == self.protocol;
        if !keeps_assignment {
            self.members
                .entry(id)
                .and_modify(|member| member.join_waiter = Some(waiter));
            self.rebalance(context);
            return;
        }
        self.store(context);
        let mut response = self.join_response(&id);
        if version >= FIRST_WITH_SKIP_ASSIGNMENT {
            response.skip_assignment = response.leader == id;
        } else {
            // An older client computes an assignment whenever the response names it as the leader, and a stable group
            // would ignore that assignment. So a restarted leader is told that its old id is the leader.
            response.leader = old_leader;
            response.members = Vec::new();
        }
        context.respond(waiter, DelayedResponse::Join(response));
    }

    /// Returns the topics that a member subscribes to, or `None` if it is not a consumer with a valid subscription.
    fn topics_of(&self, member: &Member) -> Option<BTreeSet<String>> {
        self.consumer_subscription(member)
            .map(|subscription| BTreeSet::from_iter(subscription.topics))
    }

    /// Builds the JoinGroup response for a member of the current generation. Only the leader gets the list of members.
    pub(super) fn join_response(&self, id: &str) -> JoinGroupResponse {
        let members = self.members.iter().map(|(id, member)| JoinedMember {
            member_id: id.clone(),
            group_instance_id: member.instance_id.clone(),
            metadata: member
                .metadata(self.protocol.as_deref())
                .cloned()
                .unwrap_or_default(),
        });
        JoinGroupResponse {
            generation_id: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            leader: self.leader.clone().unwrap_or_default(),
            member_id: id.to_owned(),
            members: if self.leader.as_deref() == Some(id) {
                members.collect()
            } else {
                Vec::new()
            },
            ..Default::default()
        }
    }
}
