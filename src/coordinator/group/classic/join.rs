//! JoinGroup in a classic group: who is let in, and whether that starts a rebalance.

use super::{Classic, Member, State};
use crate::coordinator::group::{Answer, Caller, Ticket, Turn};
use crate::protocol::wire::consumer_protocol::PROTOCOL_TYPE;
use crate::protocol::wire::{ErrorCode, GroupProtocol, JoinGroupRequest, JoinGroupResponse, JoinedMember};

pub const FIRST_WITH_MEMBER_ID_REQUIRED: i16 = 4;
const FIRST_WITH_SKIP_ASSIGNMENT: i16 = 9;
/// Choosing a protocol takes time in proportion to the square of this.
pub const MAX_PROTOCOLS: usize = 32;

pub fn protocols_bytes(protocols: &[GroupProtocol]) -> usize {
    protocols.iter().map(|it| size_of_val(it) + it.name.len() + it.metadata.0.len()).sum()
}

/// Version 0 has no rebalance timeout, and its session timeout serves as both.
pub fn rebalance_timeout_ms(given_ms: i32, session_timeout_ms: i32) -> i32 {
    if given_ms < 0 { session_timeout_ms } else { given_ms }
}

impl Member {
    fn joining(request: &JoinGroupRequest, caller: Caller<'_>) -> Self {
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

impl Classic {
    pub fn join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        if self.is_vacant() && !id.is_empty() {
            return Err(ErrorCode::UNKNOWN_MEMBER_ID);
        }
        let member = Member::joining(request, caller);
        let predecessor = instance_id.and_then(|instance| self.instances.get(instance)).cloned();
        self.check_protocols(request)?;
        self.check_room(id, predecessor.as_deref(), &member, turn)?;
        if id.is_empty() {
            let new_id = turn.new_member_id(instance_id.unwrap_or(caller.client_id));
            // A predecessor that has just left or timed out is still in the stored group.
            self.has_unstored_instance |= instance_id.is_some() && self.is_stored;
            if let Some(old_id) = predecessor {
                self.replace_static(&old_id, new_id, member, caller.version, ticket, turn);
            } else if instance_id.is_none() && caller.version >= FIRST_WITH_MEMBER_ID_REQUIRED {
                turn.answer(ticket, Answer::join_error(ErrorCode::MEMBER_ID_REQUIRED, &new_id));
                self.pending.insert(new_id, turn.deadline_in(request.session_timeout_ms));
            } else {
                self.add(new_id, member, &request.protocol_type, ticket, turn);
            }
        } else if instance_id.is_none() && self.pending.remove(id).is_some() {
            self.add(id.to_owned(), member, &request.protocol_type, ticket, turn);
        } else {
            self.rejoin(id, member, ticket, turn)?;
        }
        Ok(())
    }

    fn check_protocols(&self, request: &JoinGroupRequest) -> Result<(), ErrorCode> {
        let type_fits = match self.members.is_empty() {
            true => !request.protocol_type.is_empty(),
            false => request.protocol_type == self.protocol_type,
        };
        let fits = type_fits
            && request.protocols.len() <= MAX_PROTOCOLS
            && request.protocols.iter().any(|protocol| self.all_support(&protocol.name));
        fits.then_some(()).ok_or(ErrorCode::INCONSISTENT_GROUP_PROTOCOL)
    }

    fn check_room(
        &self,
        id: &str,
        predecessor: Option<&str>,
        member: &Member,
        turn: &Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let before = self.members.get(predecessor.unwrap_or(id));
        let limit = turn.settings.max_classic_members;
        let has_place = before.is_some()
            || self.members.len() < limit && (self.pending.len() < limit || self.pending.contains_key(id));
        let before_bytes = before.map_or(0, |before| before.bytes() - before.assignment.0.len());
        let has_room = turn.members_may_grow(before_bytes, member.bytes());
        (has_place && has_room).then_some(()).ok_or(ErrorCode::GROUP_MAX_SIZE_REACHED)
    }

    fn add(&mut self, id: String, member: Member, protocol_type: &str, ticket: Ticket, turn: &mut Turn<'_>) {
        protocol_type.clone_into(&mut self.protocol_type);
        self.leader.get_or_insert_with(|| id.clone());
        self.insert(id, Member { joining: Some(ticket), ..member });
        if self.state == State::Empty || self.gathering_until.is_some() {
            let delay_ms = turn.settings.initial_rebalance_delay_ms;
            self.gathering_until = (delay_ms > 0).then(|| turn.deadline_in(delay_ms));
        }
        self.rebalance(turn);
    }

    fn rejoin(
        &mut self,
        id: &str,
        update: Member,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let state = self.state;
        let is_leader = self.leader.as_deref() == Some(id);
        let member = self.member(id, update.instance_id.as_deref())?;
        // A leader that joins again wants to assign again. Anyone else may only have missed the answer.
        let only_missed_answer = member.protocols == update.protocols
            && (state == State::Completing || state == State::Stable && !is_leader);
        if only_missed_answer {
            member.renew_session(turn);
            turn.answer(ticket, Answer::Join(self.joined(id)));
            return Ok(());
        }
        member.protocols = update.protocols;
        (member.rebalance_timeout_ms, member.session_timeout_ms) =
            (update.rebalance_timeout_ms, update.session_timeout_ms);
        if let Some(earlier) = member.joining.replace(ticket) {
            turn.answer(earlier, Answer::join_error(ErrorCode::REBALANCE_IN_PROGRESS, id));
        }
        self.rebalance(turn);
        Ok(())
    }

    /// A static member has restarted. If nothing else has changed, it gets its partitions back at once.
    fn replace_static(
        &mut self,
        old_id: &str,
        id: String,
        mut member: Member,
        version: i16,
        ticket: Ticket,
        turn: &mut Turn<'_>,
    ) {
        let old_leader = self.leader.clone().unwrap_or_default();
        let owes_rebalance = self.owes_rebalance(old_id);
        let Some(old) = self.dismiss(old_id, ErrorCode::FENCED_INSTANCE_ID, turn) else { return };
        let topics = |member: &Member| {
            let subscription = member.subscription(self.protocol.as_deref());
            let topics = subscription.filter(|_| self.protocol_type == PROTOCOL_TYPE).map(|it| it.topics);
            topics.map(std::collections::BTreeSet::from_iter)
        };
        let reads_the_same = topics(&old) == topics(&member);
        (member.assignment, member.owes_sync) = (old.assignment, old.owes_sync);
        member.renew_session(turn);
        self.insert(id.clone(), member);
        if old_leader == old_id {
            self.leader = Some(id.clone());
        }
        // Between join and sync, the leader may already have assigned to the old id.
        if self.state == State::Stable
            && reads_the_same
            && !owes_rebalance
            && self.choose_protocol() == self.protocol
        {
            self.store(turn);
            let mut response = self.joined(&id);
            if version >= FIRST_WITH_SKIP_ASSIGNMENT {
                response.skip_assignment = response.leader == id;
            } else {
                // An older client can be kept from assigning only by not learning that it leads.
                (response.leader, response.members) = (old_leader, Vec::new());
            }
            turn.answer(ticket, Answer::Join(response));
        } else {
            self.members.entry(id).and_modify(|member| member.joining = Some(ticket));
            self.rebalance(turn);
        }
    }

    /// The answer for a member of the current generation. Only the leader hears of the others.
    pub(super) fn joined(&self, id: &str) -> JoinGroupResponse {
        let members = self.members.iter().map(|(id, member)| JoinedMember {
            member_id: id.clone(),
            group_instance_id: member.instance_id.clone(),
            metadata: member.metadata(self.protocol.as_deref()).cloned().unwrap_or_default(),
        });
        JoinGroupResponse {
            generation_id: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            leader: self.leader.clone().unwrap_or_default(),
            member_id: id.to_owned(),
            members: if self.leader.as_deref() == Some(id) { members.collect() } else { Vec::new() },
            ..Default::default()
        }
    }
}
