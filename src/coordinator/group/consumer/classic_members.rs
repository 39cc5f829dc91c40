//! Serves the members of a consumer group that still use the classic protocol, as some do during a rolling migration.
//! Such a member's generation is its member epoch. None of them is the leader, because the broker computes the
//! assignment.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{ConsumerGroup, Member, MemberState, subscriptions, with_topic_ids, with_topic_names};
use crate::coordinator::group::classic::{
    FIRST_WITH_MEMBER_ID_REQUIRED, MAX_PROTOCOLS, rebalance_timeout_ms,
};
use crate::coordinator::group::record::{ClassicMemberMetadata, MemberMetadata, TaggedOption};
use crate::coordinator::group::{Caller, DelayedResponse, OperationContext};
use crate::metadata::Image;
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE, Subscription};
use crate::protocol::wire::{
    ErrorCode, GroupProtocol, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeavingMember,
    SyncGroupRequest, SyncGroupResponse,
};

/// Decodes the subscription in a member's first protocol, and returns it with its version.
fn subscription(protocols: &[GroupProtocol]) -> Option<(Subscription, i16)> {
    consumer_protocol::decode(&protocols.first()?.metadata).ok()
}

impl MemberMetadata {
    /// Builds a classic member's metadata from its subscription. The caller fills in the instance id, the client and
    /// the rebalance timeout.
    pub fn from_classic(subscription: Subscription, classic: ClassicMemberMetadata) -> Self {
        Self {
            rack_id: subscription.rack_id.filter(|rack| !rack.is_empty()),
            topics: subscriptions::sorted(subscription.topics),
            classic: TaggedOption(Some(classic)),
            ..Self::default()
        }
    }
}

impl Member {
    /// Encodes the member's assigned partitions for the classic protocol, in the version of its subscription.
    pub fn classic_assignment(&self, image: &Image) -> Bytes {
        let version = self
            .classic()
            .and_then(|classic| subscription(&classic.protocols))
            .map_or(0, |(_, version)| version);
        let assignment = Assignment {
            assigned_partitions: with_topic_names(self.assigned.keys(), image),
            user_data: None,
        };
        consumer_protocol::encode(&assignment, version)
    }
}

impl ConsumerGroup {
    /// Returns whether every member that uses the classic protocol supports `protocol`.
    pub fn all_classic_members_support(&self, protocol: &str) -> bool {
        let supports = |classic: &ClassicMemberMetadata| {
            classic.protocols.iter().any(|offered| offered.name == protocol)
        };
        self.members.values().filter_map(Member::classic).all(supports)
    }

    /// Handles a classic member's JoinGroup. The response never waits, because the members of a consumer group
    /// reconcile independently.
    pub fn classic_join(
        &mut self,
        request: &JoinGroupRequest,
        caller: Caller<'_>,
        context: &mut OperationContext<'_>,
    ) -> Result<DelayedResponse, ErrorCode> {
        let is_compatible = request.protocol_type == PROTOCOL_TYPE
            && request.protocols.len() <= MAX_PROTOCOLS
            && request
                .protocols
                .iter()
                .any(|protocol| self.all_classic_members_support(&protocol.name));
        if !is_compatible {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
        let (subscription, _) =
            subscription(&request.protocols).ok_or(ErrorCode::INCONSISTENT_GROUP_PROTOCOL)?;
        let is_new = request.member_id.is_empty();
        let instance_id = request.group_instance_id.as_deref();
        let id = if is_new {
            context.new_member_id(instance_id.unwrap_or(caller.client_id))
        } else {
            request.member_id.clone()
        };
        let predecessor = match instance_id {
            None if is_new && caller.version >= FIRST_WITH_MEMBER_ID_REQUIRED => {
                return Ok(DelayedResponse::join_error(ErrorCode::MEMBER_ID_REQUIRED, &id));
            }
            None => None,
            Some(instance) if is_new => self.static_members.get(instance).cloned(),
            Some(_) => {
                self.member(&id, instance_id)?;
                None
            }
        };
        let owned = with_topic_ids(&subscription.owned_partitions, context.image);
        let classic = ClassicMemberMetadata {
            session_timeout_ms: request.session_timeout_ms,
            protocols: request.protocols.clone(),
        };
        let metadata = MemberMetadata {
            instance_id: request.group_instance_id.clone(),
            client_id: caller.client_id.to_owned(),
            client_host: caller.host(),
            rebalance_timeout_ms: rebalance_timeout_ms(
                request.rebalance_timeout_ms,
                request.session_timeout_ms,
            ),
            ..MemberMetadata::from_classic(subscription, classic)
        };
        self.add_or_update_member(&id, predecessor, metadata, context)?;
        self.reconcile(&id, Some(&owned), context);
        let member = self.members.get_mut(&id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        member.renew_session(context);
        // The member now has a whole rebalance timeout in which to send SyncGroup.
        member.rebalance_deadline = None;
        member.start_rebalance_timeout(context);
        Ok(DelayedResponse::Join(JoinGroupResponse {
            generation_id: member.epoch,
            protocol_type: Some(PROTOCOL_TYPE.to_owned()),
            protocol_name: request.protocols.first().map(|protocol| protocol.name.clone()),
            member_id: id,
            ..Default::default()
        }))
    }

    /// Looks up a classic member, checks that its request is for its current generation, and renews its session.
    fn validate_and_renew(
        &mut self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
        context: &mut OperationContext<'_>,
    ) -> Result<&mut Member, ErrorCode> {
        self.member(id, instance_id)?
            .classic()
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        let member = self
            .members
            .get_mut(id)
            .filter(|member| member.epoch == generation)
            .ok_or(ErrorCode::ILLEGAL_GENERATION)?;
        member.renew_session(context);
        Ok(member)
    }

    /// Handles a classic member's SyncGroup, and returns the partitions that it may own now.
    pub fn classic_sync(
        &mut self,
        request: &SyncGroupRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<SyncGroupResponse, ErrorCode> {
        let target_epoch = self.target_epoch;
        let member = self.validate_and_renew(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
            context,
        )?;
        let protocol = member.classic().and_then(|classic| classic.protocols.first());
        let protocol_name = protocol.map(|protocol| protocol.name.clone());
        let has_other_type = request
            .protocol_type
            .as_ref()
            .is_some_and(|given| given != PROTOCOL_TYPE);
        let has_other_protocol = request.protocol_name.is_some() && request.protocol_name != protocol_name;
        if has_other_type || has_other_protocol {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
        }
        // A member with an old epoch must join again, unless it has partitions to revoke. Only this response can tell
        // it which ones those are.
        if member.epoch < target_epoch && member.state != MemberState::UnrevokedPartitions {
            return Err(ErrorCode::REBALANCE_IN_PROGRESS);
        }
        member.rebalance_deadline = None;
        let protocol_type = Some(PROTOCOL_TYPE.to_owned());
        let assignment = member.classic_assignment(context.image);
        Ok(SyncGroupResponse {
            protocol_type,
            protocol_name,
            assignment,
            ..Default::default()
        })
    }

    /// Handles a classic member's Heartbeat. Returns `REBALANCE_IN_PROGRESS`, which makes the member join again, if its
    /// epoch is behind the group's, if it has partitions to revoke, or if all the partitions that it waits for have
    /// been released.
    pub fn classic_heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let id = request.member_id.as_str();
        let instance_id = request.group_instance_id.as_deref();
        self.validate_and_renew(id, instance_id, request.generation_id, context)?;
        let member = self.member(id, instance_id)?;
        let mut missing = member
            .target
            .iter()
            .filter(|partition| !member.assigned.contains_key(partition));
        let can_move = match member.state {
            _ if member.epoch < self.epoch => true,
            MemberState::Stable => false,
            MemberState::UnrevokedPartitions => true,
            MemberState::UnreleasedPartitions => {
                !missing.any(|partition| self.owner_counts.contains_key(partition))
            }
        };
        if !can_move {
            return Ok(());
        }
        self.members
            .entry(id.to_owned())
            .and_modify(|member| member.start_rebalance_timeout(context));
        Err(ErrorCode::REBALANCE_IN_PROGRESS)
    }

    /// Handles LeaveGroup, and returns a result for each member that it names. Admin clients use this request to remove
    /// members of either protocol.
    pub fn classic_leave(
        &mut self,
        leaving: &[LeavingMember],
        context: &mut OperationContext<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let mut ids = BTreeSet::new();
        let outcomes = leaving.iter().map(
            |LeavingMember {
                 member_id,
                 group_instance_id,
                 ..
             }| {
                let by_instance = group_instance_id.as_ref().filter(|_| member_id.is_empty());
                let id = by_instance
                    .and_then(|instance| self.static_members.get(instance))
                    .unwrap_or(member_id);
                self.member(id, group_instance_id.as_deref())?;
                ids.insert(id.clone());
                Ok(())
            },
        );
        let outcomes = outcomes.collect();
        self.fence(&Vec::from_iter(ids), context);
        outcomes
    }
}
