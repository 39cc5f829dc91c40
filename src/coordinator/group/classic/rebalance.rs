//! Moves a classic group from one generation to the next, and removes the members that leave or time out.

use super::{ClassicGroup, Member, State};
use crate::coordinator::group::{DelayedResponse, OperationContext};
use crate::protocol::wire::{ErrorCode, LeavingMember};

/// The shortest rebalance timeout. With a timeout of zero, a group that waits for a static member would be due for a
/// tick again at once, and would keep the shard busy.
const MIN_REBALANCE_TIMEOUT_MS: i32 = 10;

impl ClassicGroup {
    /// Starts the join phase unless the group is in it already, and ends that phase if all members have joined.
    pub fn rebalance(&mut self, context: &mut OperationContext<'_>) {
        if self.state != State::PreparingRebalance {
            for member in self.members.values_mut() {
                member.must_sync = false;
                if let Some(waiter) = member.sync_waiter.take() {
                    context.respond(
                        waiter,
                        DelayedResponse::sync_error(ErrorCode::REBALANCE_IN_PROGRESS),
                    );
                    member.renew_session(context);
                }
            }
            self.transition_to(State::PreparingRebalance, context);
            self.start_rebalance_timeout(context);
        }
        self.try_complete_join(context);
    }

    /// Starts the timeout of the join or sync phase, which is the longest rebalance timeout of any member.
    fn start_rebalance_timeout(&mut self, context: &mut OperationContext<'_>) {
        let longest_ms = self
            .members
            .values()
            .map(|member| member.rebalance_timeout_ms)
            .max();
        let timeout_ms = longest_ms.unwrap_or(0).max(MIN_REBALANCE_TIMEOUT_MS);
        self.rebalance_deadline = Some(context.deadline_in(timeout_ms));
    }

    /// Ends the join phase if the group has no members, or if `group.initial.rebalance.delay.ms` is over, every member
    /// has joined, and `pending_members` is empty.
    fn try_complete_join(&mut self, context: &mut OperationContext<'_>) {
        let have_all_joined = || {
            self.initial_delay_deadline.is_none()
                && self.pending_members.is_empty()
                && self.members.values().all(|member| member.join_waiter.is_some())
        };
        if self.state == State::PreparingRebalance && (self.members.is_empty() || have_all_joined()) {
            self.complete_join(context);
        }
    }

    /// Ends the join phase, and starts the next generation. Dynamic members that have not joined are removed, while
    /// static members stay until their sessions expire. If only such absent static members are left, the join phase
    /// goes on instead.
    fn complete_join(&mut self, context: &mut OperationContext<'_>) {
        self.initial_delay_deadline = None;
        self.remove_members_if(context, |member, _| {
            member.join_waiter.is_none() && member.instance_id.is_none()
        });
        // The leader stays the same if it has joined. Otherwise, of the members that have joined, the one with the
        // lowest id takes over.
        let has_joined = |id: &&String| {
            self.members
                .get(*id)
                .is_some_and(|member| member.join_waiter.is_some())
        };
        let leader = self
            .leader
            .iter()
            .chain(self.members.keys())
            .find(has_joined)
            .cloned();
        // Only absent static members are left, so nobody can compute an assignment. Wait for one of them.
        if leader.is_none() && !self.members.is_empty() {
            return self.start_rebalance_timeout(context);
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.leader = leader;
        self.protocol = self.choose_protocol();
        if self.members.is_empty() {
            self.rebalance_deadline = None;
            self.transition_to(State::Empty, context);
            return self.store(context);
        }
        self.transition_to(State::CompletingRebalance, context);
        self.start_rebalance_timeout(context);
        if self.has_unstored_instance {
            self.store(context);
        }
        self.send_join_responses(context);
    }

    /// Responds to every waiting JoinGroup, and notes that each member must now send SyncGroup.
    fn send_join_responses(&mut self, context: &mut OperationContext<'_>) {
        let mut waiting = Vec::new();
        for (id, member) in &mut self.members {
            member.must_sync = true;
            if let Some(waiter) = member.join_waiter.take() {
                member.renew_session(context);
                waiting.push((waiter, id.clone()));
            }
        }
        for (waiter, id) in waiting {
            context.respond(waiter, DelayedResponse::Join(self.join_response(&id)));
        }
    }

    /// Returns whether every member supports `protocol`.
    pub(super) fn all_support(&self, protocol: &str) -> bool {
        self.members
            .values()
            .all(|member| member.metadata(Some(protocol)).is_some())
    }

    /// Chooses among the protocols that all members support. Each member votes for the one that it prefers, and a tie
    /// goes to the leader's preference.
    pub(super) fn choose_protocol(&self) -> Option<String> {
        let leader = self.leader.as_ref().and_then(|id| self.members.get(id));
        let tie_breaker = leader.or(self.members.values().next())?;
        let offered = tie_breaker.protocols.iter().map(|protocol| &protocol.name);
        let candidates: Vec<_> = offered.filter(|name| self.all_support(name)).collect();
        let mut votes = vec![0; candidates.len()];
        for member in self.members.values() {
            let position_of = |name: &String| candidates.iter().position(|candidate| *candidate == name);
            if let Some(choice) = member
                .protocols
                .iter()
                .find_map(|protocol| position_of(&protocol.name))
            {
                votes[choice] += 1;
            }
        }
        // `max_by_key` returns the last of equal elements, so search backwards to favour the first.
        let winner = (0..candidates.len())
            .rev()
            .max_by_key(|&position| votes[position])?;
        Some(candidates[winner].clone())
    }

    /// Removes and returns a member, and fails its waiting requests with `code`.
    pub(super) fn remove_member(
        &mut self,
        id: &str,
        code: ErrorCode,
        context: &mut OperationContext<'_>,
    ) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        if let Some(instance) = &member.instance_id {
            self.static_members.remove(instance);
        }
        self.leader.take_if(|leader| leader == id);
        member.fail_waiters(id, code, context);
        Some(member)
    }

    /// Removes the members that `should_remove` selects, and returns whether there were any.
    fn remove_members_if(
        &mut self,
        context: &mut OperationContext<'_>,
        should_remove: impl Fn(&mut Member, &mut OperationContext<'_>) -> bool,
    ) -> bool {
        let mut ids = Vec::new();
        for (id, member) in &mut self.members {
            if should_remove(member, context) {
                ids.push(id.clone());
            }
        }
        for id in &ids {
            self.remove_member(id, ErrorCode::UNKNOWN_MEMBER_ID, context);
        }
        !ids.is_empty()
    }

    /// Removes one member or pending member id that a LeaveGroup names.
    fn leave_one(
        &mut self,
        leaving: &LeavingMember,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let LeavingMember {
            member_id,
            group_instance_id,
            ..
        } = leaving;
        if self.pending_members.remove(member_id).is_some() {
            return Ok(());
        }
        // An admin client may name a static member by its instance id alone.
        let by_instance = group_instance_id.as_ref().filter(|_| member_id.is_empty());
        let id = by_instance
            .and_then(|instance| self.static_members.get(instance))
            .unwrap_or(member_id)
            .clone();
        self.member(&id, group_instance_id.as_deref())?;
        self.remove_member(&id, ErrorCode::UNKNOWN_MEMBER_ID, context);
        Ok(())
    }

    /// Handles LeaveGroup, and returns a result for each member that it names. The remaining members rebalance.
    pub fn leave(
        &mut self,
        leaving: &[LeavingMember],
        context: &mut OperationContext<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let members_before = self.members.len();
        let outcomes = leaving
            .iter()
            .map(|member| self.leave_one(member, context))
            .collect();
        if self.members.len() < members_before {
            self.rebalance(context)
        } else {
            self.try_complete_join(context)
        }
        outcomes
    }

    /// Acts on the deadlines that have passed, and schedules a tick for the next one.
    pub fn tick(&mut self, context: &mut OperationContext<'_>) {
        self.pending_members
            .retain(|_, expiry| !context.has_passed(*expiry));
        self.initial_delay_deadline
            .take_if(|end| context.has_passed(*end));
        let is_phase_over = self
            .rebalance_deadline
            .take_if(|end| context.has_passed(*end))
            .is_some();
        let was_preparing = self.state == State::PreparingRebalance;
        let lost_members = self.remove_members_if(context, |member, context| {
            let session_deadline = *member
                .session_deadline
                .get_or_insert_with(|| context.deadline_in(member.session_timeout_ms));
            let is_waiting = member.join_waiter.is_some() || member.sync_waiter.is_some();
            let has_session_expired = !is_waiting && context.has_passed(session_deadline);
            let has_missed_sync = is_phase_over && member.must_sync;
            has_session_expired || has_missed_sync
        });
        // A stable group without a leader must rebalance. It was either stored during a rebalance, or converted from
        // the consumer protocol.
        let has_no_leader = self.state == State::Stable && self.leader.is_none();
        if was_preparing && is_phase_over {
            self.complete_join(context);
        } else if lost_members || has_no_leader {
            self.rebalance(context);
        } else {
            self.try_complete_join(context);
        }
    }
}

impl Member {
    /// Fails the member's waiting JoinGroup and SyncGroup requests with `code`.
    pub fn fail_waiters(&mut self, id: &str, code: ErrorCode, context: &mut OperationContext<'_>) {
        if let Some(waiter) = self.join_waiter.take() {
            context.respond(waiter, DelayedResponse::join_error(code, id));
        }
        if let Some(waiter) = self.sync_waiter.take() {
            context.respond(waiter, DelayedResponse::sync_error(code));
        }
    }
}
