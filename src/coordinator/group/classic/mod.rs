//! A group that uses the classic protocol. In a rebalance all members send JoinGroup, the leader computes an
//! assignment, and all members send SyncGroup to get their part of it.
//!
//! As in Kafka, the group is stored when it becomes stable or empty. No assignment is sent out before that, so a
//! generation that is lost in a restart never owned any partitions. A group that has been stored is also stored again
//! before a static member learns a new member id. Otherwise a restart of the coordinator would map the instance id back
//! to the old id, and fence the new one.

mod join_group;
mod rebalance;
mod sync_group;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use join_group::{FIRST_WITH_MEMBER_ID_REQUIRED, MAX_PROTOCOLS, protocols_bytes, rebalance_timeout_ms};

use bytes::Bytes;

use super::record::{Change, StoredClassicGroup, StoredClassicMember};
use super::{OVERHEAD_BYTES, OperationContext, WaiterId};
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE, Subscription};
use crate::protocol::wire::{
    DescribedGroup, DescribedMember, ErrorCode, GroupProtocol, HeartbeatRequest, OffsetCommitRequest,
};

/// The state of a classic group, as in Kafka.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Empty,
    /// The join phase, in which the group waits for its members to send JoinGroup.
    PreparingRebalance,
    /// The sync phase, in which the group waits for the leader's assignment.
    CompletingRebalance,
    Stable,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::PreparingRebalance => "PreparingRebalance",
            Self::CompletingRebalance => "CompletingRebalance",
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
    /// The protocols that the member supports, in order of preference.
    pub protocols: Vec<GroupProtocol>,
    pub assignment: Bytes,
    /// The member's JoinGroup request, while it waits for its response. The session does not time out meanwhile.
    join_waiter: Option<WaiterId>,
    /// The member's SyncGroup request, while it waits for its response. The session does not time out meanwhile.
    sync_waiter: Option<WaiterId>,
    /// Whether the member has yet to send SyncGroup in the current generation.
    must_sync: bool,
    /// The time at which the session expires. For a loaded member, this is `None` until [`ClassicGroup::tick`] or a
    /// request from the member starts the session.
    session_deadline: Option<Instant>,
}

#[derive(Default)]
pub struct ClassicGroup {
    pub state: State,
    /// The time of the last change of `state`.
    pub state_changed_ms: i64,
    /// The members' protocol type, such as `consumer`. It is empty if the group has never had a member.
    pub protocol_type: String,
    /// The protocol that was chosen for the current generation. For consumers, this names an assignor.
    pub protocol: Option<String>,
    pub generation: i32,
    leader: Option<String>,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member, by instance id.
    static_members: BTreeMap<String, String>,
    /// The member ids that were sent with `MEMBER_ID_REQUIRED` and have not joined yet, each with its expiry time.
    pub pending_members: BTreeMap<String, Instant>,
    /// The end of the rebalance timeout, after which the group stops waiting for members to join or to sync.
    rebalance_deadline: Option<Instant>,
    /// The end of `group.initial.rebalance.delay.ms`, during which a group that was empty waits for more members.
    initial_delay_deadline: Option<Instant>,
    /// Whether the log has a record of this group.
    is_stored: bool,
    /// Whether a static member has been given a new member id since the group was last stored. This is false for a
    /// group that has never been stored.
    has_unstored_instance: bool,
}

impl Member {
    /// Returns an estimate of the memory that the member takes. An instance id counts twice, because the group also
    /// indexes it.
    fn bytes(&self) -> usize {
        let texts = self.client_id.len() + self.instance_id.as_ref().map_or(0, |id| 2 * id.len());
        OVERHEAD_BYTES + texts + protocols_bytes(&self.protocols) + self.assignment.len()
    }

    /// Returns the metadata that the member sent for `protocol`, if it supports that protocol.
    fn metadata(&self, protocol: Option<&str>) -> Option<&Bytes> {
        self.protocols
            .iter()
            .find(|offered| Some(offered.name.as_str()) == protocol)
            .map(|offered| &offered.metadata)
    }

    /// Decodes a consumer's subscription from its metadata for `protocol`, or else for its first protocol.
    pub fn subscription(&self, protocol: Option<&str>) -> Option<Subscription> {
        let metadata = self
            .metadata(protocol)
            .or(self.protocols.first().map(|offered| &offered.metadata))?;
        consumer_protocol::decode(metadata)
            .ok()
            .map(|(subscription, _)| subscription)
    }

    fn renew_session(&mut self, context: &mut OperationContext<'_>) {
        self.session_deadline = Some(context.deadline_in(self.session_timeout_ms));
    }
}

impl ClassicGroup {
    /// Returns whether the group has no state, in memory or in the log.
    pub fn is_blank(&self) -> bool {
        !self.is_stored && self.state == State::Empty && self.pending_members.is_empty()
    }

    /// Returns an estimate of the memory that the members take.
    pub fn bytes(&self) -> usize {
        let members = self.members.values().map(Member::bytes).sum::<usize>();
        self.protocol_type.len() + members + self.pending_members.len() * OVERHEAD_BYTES
    }

    /// Returns the size of a member's largest JoinGroup or SyncGroup response. For the leader, whose JoinGroup response
    /// lists all members, this is `all_bytes`, their total size. For any other member it is the size of its assignment.
    pub fn reply_bytes(&self, id: &str, instance_id: Option<&str>, all_bytes: usize) -> usize {
        let id = instance_id
            .and_then(|instance| self.static_members.get(instance))
            .map_or(id, String::as_str);
        let own_bytes = self.members.get(id).map_or(0, |member| member.assignment.len());
        if self.leader.as_deref() == Some(id) {
            all_bytes
        } else {
            own_bytes
        }
    }

    /// Rebuilds a group from its record, which was written at `timestamp_ms`.
    pub fn restore(stored: &StoredClassicGroup, timestamp_ms: i64) -> Self {
        let mut group = Self {
            state: if stored.members.is_empty() {
                State::Empty
            } else {
                State::Stable
            },
            state_changed_ms: if stored.state_changed_ms == -1 {
                timestamp_ms
            } else {
                stored.state_changed_ms
            },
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
                protocols: vec![GroupProtocol {
                    name,
                    metadata: stored.subscription,
                }],
                assignment: stored.assignment,
                ..Member::default()
            };
            group.insert(stored.member_id, member);
        }
        group
    }

    /// Queues a record of the whole group.
    fn store(&mut self, context: &mut OperationContext<'_>) {
        let members = self.members.iter().map(|(id, member)| StoredClassicMember {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            session_timeout_ms: member.session_timeout_ms,
            subscription: member
                .metadata(self.protocol.as_deref())
                .cloned()
                .unwrap_or_default(),
            assignment: member.assignment.clone(),
        });
        context.add_record(Change::Classic(Some(StoredClassicGroup {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            // During a rebalance, store no leader. When a coordinator loads such a group, `tick` finds it stable but
            // without a leader, and starts the rebalance again.
            leader: self.leader.clone().filter(|_| self.state == State::Stable),
            state_changed_ms: self.state_changed_ms,
            members: members.collect(),
        })));
        self.is_stored = true;
        self.has_unstored_instance = false;
    }

    /// Adds a member, and indexes its instance id if it is static.
    fn insert(&mut self, id: String, member: Member) {
        self.static_members
            .extend(member.instance_id.clone().map(|instance| (instance, id.clone())));
        self.members.insert(id, member);
    }

    fn transition_to(&mut self, state: State, context: &OperationContext<'_>) {
        self.state = state;
        self.state_changed_ms = context.wall_ms;
    }

    /// Looks up a member. If the request has an instance id, that must belong to the same member.
    fn member(&mut self, id: &str, instance_id: Option<&str>) -> Result<&mut Member, ErrorCode> {
        match instance_id.map(|instance| self.static_members.get(instance)) {
            Some(None) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FENCED_INSTANCE_ID),
            _ => self.members.get_mut(id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID),
        }
    }

    /// Looks up a member, checks that its request is for the current generation, and renews its session.
    fn validate_and_renew(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        context: &mut OperationContext<'_>,
    ) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.generation;
        let member = self.member(id, instance_id)?;
        if !is_current {
            return Err(ErrorCode::ILLEGAL_GENERATION);
        }
        member.renew_session(context);
        Ok(member)
    }

    /// Returns `REBALANCE_IN_PROGRESS` if the group is in `state`.
    fn fail_if_in_state(&self, state: State) -> Result<(), ErrorCode> {
        if self.state == state {
            Err(ErrorCode::REBALANCE_IN_PROGRESS)
        } else {
            Ok(())
        }
    }

    /// Renews a member's session. During the join phase, the error tells the member to join again.
    pub fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        self.validate_and_renew(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
            context,
        )?;
        self.fail_if_in_state(State::PreparingRebalance)
    }

    /// Checks that a member may commit offsets, and renews its session. A commit outside a transaction is allowed in
    /// the join phase, but not in the sync phase, when the member has the new generation and does not yet know its
    /// partitions.
    pub fn check_committer(
        &mut self,
        request: &OffsetCommitRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id_or_member_epoch;
        self.validate_and_renew(&request.member_id, instance_id, generation, context)?;
        // A transactional producer commits on behalf of its consumer, and cannot tell whether that consumer is in the
        // sync phase, so its commit is accepted in any phase.
        if context.producer_id.is_some() {
            return Ok(());
        }
        self.fail_if_in_state(State::CompletingRebalance)
    }

    /// Decodes a member's subscription. Returns `None` if that is malformed, or if the members are not consumers.
    pub fn consumer_subscription(&self, member: &Member) -> Option<Subscription> {
        if self.protocol_type != PROTOCOL_TYPE {
            return None;
        }
        member.subscription(self.protocol.as_deref())
    }

    /// Returns the topics that the members subscribe to, or `None` unless every member is a consumer with a valid
    /// subscription.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            topics.extend(self.consumer_subscription(member)?.topics);
        }
        Some(topics)
    }

    /// Returns the topic name and index of every partition that is assigned to some member.
    fn assigned_partitions(&self) -> BTreeSet<(String, i32)> {
        let mut assigned = BTreeSet::new();
        for member in self.members.values() {
            let Ok((assignment, _)) = consumer_protocol::decode::<Assignment>(&member.assignment) else {
                continue;
            };
            for named in assignment.assigned_partitions {
                assigned.extend(named.partitions.iter().map(|&index| (named.topic.clone(), index)));
            }
        }
        assigned
    }

    /// Returns whether a consumer joined with partitions that the leader then assigned to nobody. A cooperative
    /// assignor does that to move partitions, and relies on the member to start another rebalance once it has revoked
    /// them.
    fn needs_follow_up_rebalance(&self, id: &str) -> bool {
        let Some(subscription) = self
            .members
            .get(id)
            .and_then(|member| self.consumer_subscription(member))
        else {
            return false;
        };
        let assigned = std::cell::LazyCell::new(|| self.assigned_partitions());
        subscription.owned_partitions.iter().any(|owned| {
            owned
                .partitions
                .iter()
                .any(|&index| !assigned.contains(&(owned.topic.clone(), index)))
        })
    }

    /// Describes the group for DescribeGroups. The protocol and the members' metadata are shown only while it is
    /// stable.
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
