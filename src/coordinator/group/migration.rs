//! Converts a group between the classic and the consumer protocol. The group keeps its offsets and its members.

use std::collections::BTreeSet;

use super::classic::{self, ClassicGroup};
use super::consumer::{ConsumerGroup, by_topic, with_topic_ids};
use super::record::{
    Change, ClassicMemberMetadata, CurrentAssignment, GroupEpoch, MemberMetadata, StoredClassicGroup,
    StoredClassicMember, TargetAssignment, TargetEpoch,
};
use super::{Group, Membership, OperationContext};
use crate::metadata::Image;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};
use crate::protocol::wire::{ApiError, ErrorCode};

impl Group {
    /// Converts a classic group to a consumer group, in which each member keeps its partitions.
    pub(super) fn upgrade(&mut self, context: &mut OperationContext<'_>) -> Result<(), ApiError> {
        let Membership::Classic(classic) = &mut self.membership else {
            return Ok(());
        };
        let changes = upgrade_records(classic, context.image).ok_or_else(|| {
            ErrorCode::GROUP_ID_NOT_FOUND.because(
                "the group is a classic group whose members are not consumers, or whose assignor keeps data of its \
                 own; stop them before using the consumer protocol",
            )
        })?;
        if !changes.is_empty() {
            tracing::info!(group = ?context.group_id(), "the group moves to the consumer protocol");
        }
        for (id, member) in &mut classic.members {
            member.fail_waiters(id, ErrorCode::REBALANCE_IN_PROGRESS, context);
        }
        self.clear_membership(context);
        self.membership = Membership::Consumer(ConsumerGroup::default());
        for change in changes {
            self.emit(change, context);
        }
        // The members' session timeouts start at the next tick.
        context.schedule_tick(context.now);
        Ok(())
    }

    /// Converts a consumer group back to a classic group if it has members, all of them use the classic protocol, and
    /// they have an assignor in common.
    pub(super) fn downgrade_if_all_classic(&mut self, context: &mut OperationContext<'_>) {
        let Membership::Consumer(consumer) = &self.membership else {
            return;
        };
        let Some(Downgrade {
            stored,
            classic_metadata,
        }) = plan_downgrade(consumer, context)
        else {
            return;
        };
        tracing::info!(group = ?context.group_id(), "the group moves to the classic protocol");
        self.clear_membership(context);
        self.emit(Change::Classic(Some(stored)), context);
        if let Membership::Classic(classic) = &mut self.membership {
            // The record stores only the protocol in use, but the next rebalance chooses among all that the members
            // support.
            for (member, metadata) in classic.members.values_mut().zip(classic_metadata) {
                member.protocols = metadata.protocols;
            }
            classic.tick(context);
        }
    }
}

/// Returns the records that describe `classic` as a consumer group. Returns `None` if the group cannot be converted,
/// because its members are not consumers or their assignments cannot be carried over.
fn upgrade_records(classic: &ClassicGroup, image: &Image) -> Option<Vec<Change>> {
    if classic.members.is_empty() {
        return Some(Vec::new());
    }
    // The generation becomes the epoch. A group in its first rebalance still has generation 0 and gets epoch 1, because
    // epoch 0 means that a member is joining.
    let epoch = classic.generation.max(1);
    let mut changes = Vec::new();
    let assignments: Vec<_> = classic
        .members
        .values()
        .map(|member| decode_assignment(member, image))
        .collect::<Option<_>>()?;
    let all_assigned: BTreeSet<_> = assignments.iter().flatten().copied().collect();
    for ((id, member), assigned) in classic.members.iter().zip(&assignments) {
        let subscription = classic.consumer_subscription(member)?;
        // A cooperative member may still be reading partitions that it owned when it joined, and that the leader then
        // assigned to nobody. The member remains their owner until it has revoked them.
        let revoking = &with_topic_ids(&subscription.owned_partitions, image) - &all_assigned;
        let classic_metadata = ClassicMemberMetadata {
            session_timeout_ms: member.session_timeout_ms,
            protocols: member.protocols.clone(),
        };
        let metadata = MemberMetadata {
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            ..MemberMetadata::from_classic(subscription, classic_metadata)
        };
        changes.extend([
            Change::MemberMetadata(id.clone(), Some(metadata)),
            Change::TargetAssignment(
                id.clone(),
                Some(TargetAssignment {
                    topics: by_topic(assigned),
                }),
            ),
            Change::CurrentAssignment(
                id.clone(),
                Some(CurrentAssignment::assigned_in(epoch, assigned, &revoking)),
            ),
        ]);
    }
    changes.push(Change::Epoch(Some(GroupEpoch {
        epoch,
        metadata_hash: 0,
    })));
    changes.push(Change::TargetEpoch(Some(TargetEpoch {
        epoch,
        timestamp_ms: 0,
    })));
    Some(changes)
}

/// Decodes the partitions that the leader assigned to a member. Returns `None` if the assignment is malformed, or if it
/// has user data, which the broker's assignors could not keep up to date.
fn decode_assignment(member: &classic::Member, image: &Image) -> Option<BTreeSet<TopicIdPartition>> {
    if member.assignment.is_empty() {
        return Some(BTreeSet::new());
    }
    let (assignment, _) = consumer_protocol::decode::<Assignment>(&member.assignment).ok()?;
    let has_user_data = assignment.user_data.is_some_and(|data| !data.is_empty());
    (!has_user_data).then(|| with_topic_ids(&assignment.assigned_partitions, image))
}

/// A consumer group in the form of a classic group.
struct Downgrade {
    /// The record of the classic group. It names no leader, which makes [`ClassicGroup::tick`] start a rebalance.
    stored: StoredClassicGroup,
    /// Each member's full list of protocols, in the order of the member ids.
    classic_metadata: Vec<ClassicMemberMetadata>,
}

/// Returns `consumer` as a classic group. Returns `None` if it has no members, if any member uses the consumer
/// protocol, or if the members have no classic protocol in common.
fn plan_downgrade(consumer: &ConsumerGroup, context: &OperationContext<'_>) -> Option<Downgrade> {
    let classic_metadata: Vec<_> = consumer
        .members
        .values()
        .map(|member| member.classic())
        .collect::<Option<_>>()?;
    let candidates = &classic_metadata.first()?.protocols;
    let protocol = &candidates
        .iter()
        .find(|candidate| consumer.all_classic_members_support(&candidate.name))?
        .name;
    let members = consumer
        .members
        .iter()
        .zip(&classic_metadata)
        .map(|((id, member), classic_metadata)| StoredClassicMember {
            member_id: id.clone(),
            instance_id: member.metadata.instance_id.clone(),
            client_id: member.metadata.client_id.clone(),
            client_host: member.metadata.client_host.clone(),
            rebalance_timeout_ms: member.metadata.rebalance_timeout_ms,
            session_timeout_ms: classic_metadata.session_timeout_ms,
            subscription: classic_metadata
                .protocols
                .iter()
                .find(|offered| offered.name == *protocol)
                .map(|offered| offered.metadata.clone())
                .unwrap_or_default(),
            assignment: member.classic_assignment(context.image),
        });
    let stored = StoredClassicGroup {
        protocol_type: PROTOCOL_TYPE.to_owned(),
        // With the highest member epoch as the generation, the members that are up to date can still commit.
        generation: consumer.members.values().map(|member| member.epoch).max()?,
        protocol: Some(protocol.clone()),
        leader: None,
        state_changed_ms: context.wall_ms,
        members: members.collect(),
    };
    Some(Downgrade {
        stored,
        classic_metadata: classic_metadata.into_iter().cloned().collect(),
    })
}
