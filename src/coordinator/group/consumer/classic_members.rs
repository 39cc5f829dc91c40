//! Members that speak the classic protocol inside a consumer group, as they do while a group is rolled
//! from one protocol to the other. Their generation is their member epoch, and none of them leads.

use super::{Consumer, Member, Progress, named, numbered, subscriptions};
use crate::coordinator::group::classic::{
    FIRST_WITH_MEMBER_ID_REQUIRED, MAX_PROTOCOLS, rebalance_timeout_ms,
};
use crate::coordinator::group::record::{ClassicProfile, Profile, TaggedOption};
use crate::coordinator::group::{Answer, Caller, Turn};
use crate::metadata::Image;
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE, Subscription};
use crate::protocol::wire::{
    Bytes, ErrorCode, GroupProtocol, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeavingMember,
    SyncGroupRequest, SyncGroupResponse,
};

fn subscription(protocols: &[GroupProtocol]) -> Option<(Subscription, i16)> {
    consumer_protocol::decode(&protocols.first()?.metadata).ok()
}

impl Profile {
    /// The profile of a classic member, but for who it is.
    pub fn of_classic(subscription: Subscription, classic: ClassicProfile) -> Self {
        Self {
            rack_id: subscription.rack_id.filter(|rack| !rack.is_empty()),
            topics: subscriptions::sorted(subscription.topics),
            classic: TaggedOption(Some(classic)),
            ..Self::default()
        }
    }
}

impl Member {
    /// Its partitions, in the version that it subscribed with.
    pub fn classic_assignment(&self, image: &Image) -> Bytes {
        let version =
            self.classic().and_then(|it| subscription(&it.protocols)).map_or(0, |(_, version)| version);
        let assignment =
            Assignment { assigned_partitions: named(self.assigned.keys(), image), user_data: None };
        consumer_protocol::encode(&assignment, version)
    }
}

impl Consumer {
    pub fn all_classic_members_support(&self, protocol: &str) -> bool {
        let supports = |classic: &ClassicProfile| classic.protocols.iter().any(|it| it.name == protocol);
        self.members.values().filter_map(Member::classic).all(supports)
    }

    pub fn classic_join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        turn: &mut Turn<'_>,
    ) -> Result<Answer, ErrorCode> {
        let fits = request.protocol_type == PROTOCOL_TYPE
            && request.protocols.len() <= MAX_PROTOCOLS
            && request.protocols.iter().any(|protocol| self.all_classic_members_support(&protocol.name));
        let (subscription, _) = subscription(&request.protocols)
            .filter(|_| fits)
            .ok_or(ErrorCode::INCONSISTENT_GROUP_PROTOCOL)?;
        let is_new = request.member_id.is_empty();
        let instance_id = request.group_instance_id.as_deref();
        let id = if is_new {
            turn.new_member_id(instance_id.unwrap_or(caller.client_id))
        } else {
            request.member_id.clone()
        };
        let mut predecessor = None;
        match instance_id {
            None if is_new && caller.version >= FIRST_WITH_MEMBER_ID_REQUIRED => {
                return Ok(Answer::join_error(ErrorCode::MEMBER_ID_REQUIRED, &id));
            }
            None => {}
            Some(instance) if is_new => predecessor = self.instances.get(instance).cloned(),
            Some(_) => drop(self.member(&id, instance_id)?),
        }
        let owned = numbered(&subscription.owned_partitions, turn.image);
        let classic = ClassicProfile {
            session_timeout_ms: request.session_timeout_ms,
            protocols: request.protocols.clone(),
        };
        let profile = Profile {
            instance_id: request.group_instance_id.clone(),
            client_id: caller.client_id.to_owned(),
            client_host: caller.host(),
            rebalance_timeout_ms: rebalance_timeout_ms(
                request.rebalance_timeout_ms,
                request.session_timeout_ms,
            ),
            ..Profile::of_classic(subscription, classic)
        };
        self.admit(&id, predecessor, profile, turn)?;
        self.advance(&id, Some(&owned), turn);
        let member = self.members.get_mut(&id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        member.renew_session(turn);
        member.action_end = None;
        member.await_action(turn);
        Ok(Answer::Join(JoinGroupResponse {
            generation_id: member.epoch,
            protocol_type: Some(PROTOCOL_TYPE.to_owned()),
            protocol_name: request.protocols.first().map(|protocol| protocol.name.clone()),
            member_id: id,
            ..Default::default()
        }))
    }

    /// Finds a classic member in its generation, and takes the request as a sign of life.
    fn hear_from(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        turn: &mut Turn<'_>,
    ) -> Result<&mut Member, ErrorCode> {
        self.member(id, instance_id)?.classic().ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        let member = self
            .members
            .get_mut(id)
            .filter(|it| it.epoch == generation)
            .ok_or(ErrorCode::ILLEGAL_GENERATION)?;
        member.renew_session(turn);
        Ok(member)
    }

    pub fn classic_sync(
        &mut self,
        request: &SyncGroupRequest,
        turn: &mut Turn<'_>,
    ) -> Result<SyncGroupResponse, ErrorCode> {
        let target_epoch = self.target_epoch;
        let member = self.hear_from(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
            turn,
        )?;
        let protocol_name = member.classic().and_then(|it| it.protocols.first()).map(|it| it.name.clone());
        if request.protocol_type.as_ref().is_some_and(|given| given != PROTOCOL_TYPE)
            || request.protocol_name.is_some() && request.protocol_name != protocol_name
        {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
        // One that must revoke can learn what only from this answer.
        if member.epoch < target_epoch && member.progress != Progress::Revoking {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS);
        }
        member.action_end = None;
        let protocol_type = Some(PROTOCOL_TYPE.to_owned());
        let assignment = member.classic_assignment(turn.image);
        Ok(SyncGroupResponse { protocol_type, protocol_name, assignment, ..Default::default() })
    }

    /// Asks a member to join again whenever that would move it on.
    pub fn classic_heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        self.hear_from(id, instance_id, request.generation_id, turn)?;
        let member = self.member(id, instance_id)?;
        let mut missing = member.target.iter().filter(|partition| !member.assigned.contains_key(partition));
        let can_move = match member.progress {
            _ if member.epoch < self.epoch => true,
            Progress::Stable => false,
            Progress::Revoking => true,
            Progress::Waiting => !missing.any(|partition| self.holders.contains_key(partition)),
        };
        if !can_move {
            return Ok(());
        }
        self.members.entry(id.to_owned()).and_modify(|member| member.await_action(turn));
        Err(ErrorCode::REBALANCE_IN_PROGRESS)
    }

    /// Tools remove members of either protocol this way.
    pub fn classic_leave(
        &mut self,
        leaving: &[LeavingMember],
        turn: &mut Turn<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let mut ids = std::collections::BTreeSet::new();
        let outcomes = leaving.iter().map(|LeavingMember { member_id, group_instance_id, .. }| {
            let by_instance = group_instance_id.as_ref().filter(|_| member_id.is_empty());
            let id = by_instance.and_then(|instance| self.instances.get(instance)).unwrap_or(member_id);
            self.member(id, group_instance_id.as_deref())?;
            ids.insert(id.clone());
            Ok(())
        });
        let outcomes = outcomes.collect();
        self.fence(&Vec::from_iter(ids), turn);
        outcomes
    }
}
