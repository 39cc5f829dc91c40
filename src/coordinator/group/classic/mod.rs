//! A group that runs the classic protocol: all members join, one of them assigns, and all sync.
//!
//! As in Kafka, it is stored when it becomes stable or empty. No assignment is handed out before that, so
//! a generation that a restart forgets never owned anything. It is also stored before a static member learns
//! a new id, since after a restart its instance would otherwise belong to the old id, and fence the new one.

mod join;
mod rebalance;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use join::{FIRST_WITH_MEMBER_ID_REQUIRED, MAX_PROTOCOLS, protocols_bytes, rebalance_timeout_ms};

use super::record::{Change, ClassicGroup, ClassicMember};
use super::{OVERHEAD_BYTES, Ticket, Turn};
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE, Subscription};
use crate::protocol::wire::{
    Bytes, DescribedGroup, DescribedMember, ErrorCode, GroupProtocol, HeartbeatRequest, OffsetCommitRequest,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Empty,
    /// Waits for the members to join.
    Preparing,
    /// Waits for the leader's assignment.
    Completing,
    Stable,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Preparing => "PreparingRebalance",
            Self::Completing => "CompletingRebalance",
            Self::Stable => "Stable",
        }
    }
}

#[derive(Default)]
pub struct Member {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    /// In order of preference.
    pub protocols: Vec<GroupProtocol>,
    pub assignment: Bytes,
    /// The requests that it is waiting on. Its session does not run out meanwhile.
    joining: Option<Ticket>,
    syncing: Option<Ticket>,
    owes_sync: bool,
    /// `None` until the first tick after it was loaded.
    session_end: Option<Instant>,
}

#[derive(Default)]
pub struct Classic {
    pub state: State,
    /// When the state last changed.
    pub state_ms: i64,
    /// Empty if the group never had a member.
    pub protocol_type: String,
    pub protocol: Option<String>,
    pub generation: i32,
    leader: Option<String>,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member.
    instances: BTreeMap<String, String>,
    /// The ids that were handed out and have not been used yet, with when they lapse.
    pub pending: BTreeMap<String, Instant>,
    /// When the members that have not joined, or not synced, are given up on.
    phase_end: Option<Instant>,
    /// A new group waits until no member has arrived for a while.
    gathering_until: Option<Instant>,
    is_stored: bool,
    /// A static member has an id that the stored group does not know.
    has_unstored_instance: bool,
}

impl Member {
    fn bytes(&self) -> usize {
        let texts = self.client_id.len() + self.instance_id.as_ref().map_or(0, |id| 2 * id.len());
        OVERHEAD_BYTES + texts + protocols_bytes(&self.protocols) + self.assignment.0.len()
    }

    fn metadata(&self, protocol: Option<&str>) -> Option<&Bytes> {
        self.protocols.iter().find(|it| Some(it.name.as_str()) == protocol).map(|it| &it.metadata)
    }

    /// What a consumer has subscribed to, under `protocol` or else under its first.
    pub fn subscription(&self, protocol: Option<&str>) -> Option<Subscription> {
        let metadata = self.metadata(protocol).or(self.protocols.first().map(|it| &it.metadata))?;
        consumer_protocol::decode(metadata).ok().map(|(subscription, _)| subscription)
    }

    fn renew_session(&mut self, turn: &mut Turn<'_>) {
        self.session_end = Some(turn.deadline_in(self.session_timeout_ms));
    }
}

impl Classic {
    pub fn is_vacant(&self) -> bool {
        !self.is_stored && self.state == State::Empty && self.pending.is_empty()
    }

    pub fn bytes(&self) -> usize {
        let members = self.members.values().map(Member::bytes).sum::<usize>();
        self.protocol_type.len() + members + self.pending.len() * OVERHEAD_BYTES
    }

    /// The size of a member's assignment, or `all_bytes` for the leader.
    pub fn reply_bytes(&self, id: &str, instance_id: Option<&str>, all_bytes: usize) -> usize {
        let id = instance_id.and_then(|instance| self.instances.get(instance)).map_or(id, String::as_str);
        let own_bytes = self.members.get(id).map_or(0, |member| member.assignment.0.len());
        if self.leader.as_deref() == Some(id) { all_bytes } else { own_bytes }
    }

    pub fn restore(stored: &ClassicGroup, timestamp_ms: i64) -> Self {
        let mut group = Self {
            state: if stored.members.is_empty() { State::Empty } else { State::Stable },
            state_ms: if stored.state_ms == -1 { timestamp_ms } else { stored.state_ms },
            protocol_type: stored.protocol_type.clone(),
            protocol: stored.protocol.clone(),
            generation: stored.generation,
            leader: stored.leader.clone(),
            is_stored: true,
            ..Self::default()
        };
        for stored in stored.members.iter().cloned() {
            let name = group.protocol.clone().unwrap_or_default();
            let member = Member {
                instance_id: stored.instance_id,
                client_id: stored.client_id,
                client_host: stored.client_host,
                rebalance_timeout_ms: rebalance_timeout_ms(
                    stored.rebalance_timeout_ms,
                    stored.session_timeout_ms,
                ),
                session_timeout_ms: stored.session_timeout_ms,
                protocols: vec![GroupProtocol { name, metadata: stored.subscription }],
                assignment: stored.assignment,
                ..Member::default()
            };
            group.insert(stored.member_id, member);
        }
        group
    }

    fn store(&mut self, turn: &mut Turn<'_>) {
        let members = self.members.iter().map(|(id, member)| ClassicMember {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            session_timeout_ms: member.session_timeout_ms,
            subscription: member.metadata(self.protocol.as_deref()).cloned().unwrap_or_default(),
            assignment: member.assignment.clone(),
        });
        turn.record(Change::Classic(Some(ClassicGroup {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            // A group that is loaded without a leader starts a rebalance, which one in a rebalance must.
            leader: self.leader.clone().filter(|_| self.state == State::Stable),
            state_ms: self.state_ms,
            members: members.collect(),
        })));
        (self.is_stored, self.has_unstored_instance) = (true, false);
    }

    fn insert(&mut self, id: String, member: Member) {
        self.instances.extend(member.instance_id.clone().map(|instance| (instance, id.clone())));
        self.members.insert(id, member);
    }

    fn enter(&mut self, state: State, turn: &Turn<'_>) {
        (self.state, self.state_ms) = (state, turn.wall_ms);
    }

    fn member(&mut self, id: &str, instance_id: Option<&str>) -> Result<&mut Member, ErrorCode> {
        match instance_id.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FENCED_INSTANCE_ID),
            _ => self.members.get_mut(id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID),
        }
    }

    /// Finds a member of the current generation, and takes the request as a sign of life.
    fn hear_from(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        turn: &mut Turn<'_>,
    ) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        let member = self.member(id, instance_id)?;
        is_current.then_some(()).ok_or(ErrorCode::ILLEGAL_GENERATION)?;
        member.renew_session(turn);
        Ok(member)
    }

    fn unless_in(&self, state: State) -> Result<(), ErrorCode> {
        if self.state == state { Err(ErrorCode::REBALANCE_IN_PROGRESS) } else { Ok(()) }
    }

    pub fn heartbeat(&mut self, request: &HeartbeatRequest, turn: &mut Turn<'_>) -> Result<(), ErrorCode> {
        self.hear_from(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
            turn,
        )?;
        self.unless_in(State::Preparing)
    }

    /// A member may commit until it has joined again, but not between that and getting its partitions.
    pub fn check_committer(
        &mut self,
        request: &OffsetCommitRequest,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id_or_member_epoch;
        self.hear_from(&request.member_id, instance_id, generation, turn)?;
        // A producer commits beside its consumer, and does not know when that is between the two.
        turn.producer_id.map_or_else(|| self.unless_in(State::Completing), |_| Ok(()))
    }

    /// `None` unless every member is a consumer whose subscription can be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            let subscription = member.subscription(self.protocol.as_deref());
            topics.extend(subscription.filter(|_| self.protocol_type == PROTOCOL_TYPE)?.topics);
        }
        Some(topics)
    }

    /// The partitions that are assigned to anyone, by topic name.
    fn assigned(&self) -> BTreeSet<(String, i32)> {
        let assignments = self
            .members
            .values()
            .filter_map(|it| consumer_protocol::decode::<Assignment>(&it.assignment).ok());
        let topics = assignments.flat_map(|(assignment, _)| assignment.assigned_partitions);
        topics.flat_map(|it| it.partitions.into_iter().map(move |index| (it.topic.clone(), index))).collect()
    }

    /// Whether a consumer joined with partitions that then went to nobody. A cooperative assignor does that
    /// to move them, and counts on the member to start another rebalance once it has let go.
    fn owes_rebalance(&self, id: &str) -> bool {
        let subscription = self.members.get(id).and_then(|it| it.subscription(self.protocol.as_deref()));
        let owned =
            subscription.filter(|_| self.protocol_type == PROTOCOL_TYPE).unwrap_or_default().owned_partitions;
        let assigned = std::cell::LazyCell::new(|| self.assigned());
        owned
            .iter()
            .any(|it| it.partitions.iter().any(|&index| !assigned.contains(&(it.topic.clone(), index))))
    }

    pub fn describe(&self) -> DescribedGroup {
        let protocol = self.protocol.as_deref().filter(|_| self.state == State::Stable);
        let members = self.members.iter().map(|(id, member)| DescribedMember {
            member_id: id.clone(),
            group_instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            member_metadata: member.metadata(protocol).cloned().unwrap_or_default(),
            member_assignment: member.assignment.clone(),
        });
        DescribedGroup {
            group_state: self.state.name().to_owned(),
            protocol_type: self.protocol_type.clone(),
            protocol_data: protocol.unwrap_or_default().to_owned(),
            members: members.collect(),
            ..Default::default()
        }
    }
}
