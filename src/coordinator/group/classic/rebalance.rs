//! How a classic group gets from one generation to the next, and how members leave or time out.

use super::{Classic, Member, State};
use crate::coordinator::group::{Answer, Turn};
use crate::protocol::wire::{ErrorCode, LeavingMember};

impl Classic {
    /// Starts a rebalance unless one is gathering members, and ends it if nobody is missing.
    pub fn rebalance(&mut self, turn: &mut Turn<'_>) {
        if self.state != State::Preparing {
            for member in self.members.values_mut() {
                member.owes_sync = false;
                if let Some(ticket) = member.syncing.take() {
                    turn.answer(ticket, Answer::sync_error(ErrorCode::REBALANCE_IN_PROGRESS));
                    member.renew_session(turn);
                }
            }
            self.enter(State::Preparing, turn);
            self.start_phase(turn);
        }
        self.end_join_if_complete(turn);
    }

    fn start_phase(&mut self, turn: &mut Turn<'_>) {
        let longest_ms = self.members.values().map(|member| member.rebalance_timeout_ms).max();
        // A timeout of zero must not make the group's deadline come round without a pause.
        self.phase_end = Some(turn.deadline_in(longest_ms.unwrap_or(0).max(10)));
    }

    fn end_join_if_complete(&mut self, turn: &mut Turn<'_>) {
        let nobody_is_missing = || {
            self.gathering_until.is_none()
                && self.pending.is_empty()
                && self.members.values().all(|member| member.joining.is_some())
        };
        if self.state == State::Preparing && (self.members.is_empty() || nobody_is_missing()) {
            self.end_join(turn);
        }
    }

    /// Starts the next generation with those who have joined. Static members stay while their session lasts.
    fn end_join(&mut self, turn: &mut Turn<'_>) {
        self.gathering_until = None;
        self.dismiss_all(turn, |member, _| member.joining.is_none() && member.instance_id.is_none());
        let has_joined = |id: &&String| self.members.get(*id).is_some_and(|member| member.joining.is_some());
        let leader = self.leader.iter().chain(self.members.keys()).find(has_joined).cloned();
        if leader.is_none() && !self.members.is_empty() {
            return self.start_phase(turn);
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.leader = leader;
        self.protocol = self.choose_protocol();
        if self.members.is_empty() {
            self.phase_end = None;
            self.enter(State::Empty, turn);
            return self.store(turn);
        }
        self.enter(State::Completing, turn);
        self.start_phase(turn);
        if self.has_unstored_instance {
            self.store(turn);
        }
        let mut joined = Vec::new();
        for (id, member) in &mut self.members {
            member.owes_sync = true;
            if let Some(ticket) = member.joining.take() {
                member.renew_session(turn);
                joined.push((ticket, id.clone()));
            }
        }
        joined.into_iter().for_each(|(ticket, id)| turn.answer(ticket, Answer::Join(self.joined(&id))));
    }

    pub(super) fn all_support(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.metadata(Some(protocol)).is_some())
    }

    /// Of the protocols that all members have, the one that most of them prefer.
    pub(super) fn choose_protocol(&self) -> Option<String> {
        let first =
            self.leader.as_ref().and_then(|id| self.members.get(id)).or(self.members.values().next())?;
        let shared = first.protocols.iter().map(|it| &it.name).filter(|name| self.all_support(name));
        let mut votes: Vec<_> = shared.map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let choice =
                member.protocols.iter().find_map(|it| votes.iter().position(|vote| *vote.0 == it.name));
            choice.into_iter().for_each(|place| votes[place].1 += 1);
        }
        votes.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
    }

    /// Removes a member, and answers what it was waiting for with `code`.
    pub(super) fn dismiss(&mut self, id: &str, code: ErrorCode, turn: &mut Turn<'_>) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.instance_id.iter().for_each(|instance| drop(self.instances.remove(instance)));
        self.leader.take_if(|leader| leader == id);
        member.release(id, code, turn);
        Some(member)
    }

    /// Says whether anyone was removed.
    fn dismiss_all(
        &mut self,
        turn: &mut Turn<'_>,
        is_due: impl Fn(&mut Member, &mut Turn<'_>) -> bool,
    ) -> bool {
        let due = self.members.iter_mut().filter_map(|(id, member)| is_due(member, turn).then(|| id.clone()));
        let due: Vec<_> = due.collect();
        due.iter().for_each(|id| drop(self.dismiss(id, ErrorCode::UNKNOWN_MEMBER_ID, turn)));
        !due.is_empty()
    }

    pub fn leave(&mut self, leaving: &[LeavingMember], turn: &mut Turn<'_>) -> Vec<Result<(), ErrorCode>> {
        let members_before = self.members.len();
        let outcomes = leaving.iter().map(|LeavingMember { member_id, group_instance_id, .. }| {
            if self.pending.remove(member_id).is_some() {
                return Ok(());
            }
            // A tool removes a static member by its instance id alone.
            let by_instance = group_instance_id.as_ref().filter(|_| member_id.is_empty());
            let id =
                by_instance.and_then(|instance| self.instances.get(instance)).unwrap_or(member_id).clone();
            self.member(&id, group_instance_id.as_deref())?;
            self.dismiss(&id, ErrorCode::UNKNOWN_MEMBER_ID, turn);
            Ok(())
        });
        let outcomes = outcomes.collect();
        if self.members.len() < members_before {
            self.rebalance(turn)
        } else {
            self.end_join_if_complete(turn)
        }
        outcomes
    }

    pub fn tick(&mut self, turn: &mut Turn<'_>) {
        self.pending.retain(|_, lapse| !turn.has_passed(*lapse));
        self.gathering_until.take_if(|end| turn.has_passed(*end));
        let is_phase_over = self.phase_end.take_if(|end| turn.has_passed(*end)).is_some();
        let was_preparing = self.state == State::Preparing;
        let lost_members = self.dismiss_all(turn, |member, turn| {
            let session_end =
                *member.session_end.get_or_insert_with(|| turn.deadline_in(member.session_timeout_ms));
            let is_waiting = member.joining.is_some() || member.syncing.is_some();
            !is_waiting && turn.has_passed(session_end) || is_phase_over && member.owes_sync
        });
        // A group is stored without a leader when it owes a rebalance: in one, or coming from the consumer protocol.
        let has_no_leader = self.state == State::Stable && self.leader.is_none();
        if was_preparing && is_phase_over {
            self.end_join(turn);
        } else if lost_members || has_no_leader {
            self.rebalance(turn);
        } else {
            self.end_join_if_complete(turn);
        }
    }
}

impl Member {
    /// Answers the requests that it is waiting on with `code`.
    pub fn release(&mut self, id: &str, code: ErrorCode, turn: &mut Turn<'_>) {
        self.joining.take().into_iter().for_each(|ticket| turn.answer(ticket, Answer::join_error(code, id)));
        self.syncing.take().into_iter().for_each(|ticket| turn.answer(ticket, Answer::sync_error(code)));
    }
}
