//! Moves a group between the two protocols, with its offsets and its live members.

use std::collections::BTreeSet;

use super::classic::{self, Classic};
use super::consumer::{Consumer, Partition, by_topic, numbered};
use super::record::{
    Change, ClassicGroup, ClassicMember, ClassicProfile, Current, GroupEpoch, Profile, Target, TargetEpoch,
};
use super::{Group, Membership, Turn};
use crate::metadata::Image;
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};
use crate::protocol::wire::{ApiError, ErrorCode};

impl Group {
    /// Makes a classic group a consumer group, in which its members keep what they have.
    pub(super) fn upgrade(&mut self, turn: &mut Turn<'_>) -> Result<(), ApiError> {
        let Membership::Classic(classic) = &mut self.membership else { return Ok(()) };
        let changes = upgraded(classic, turn.image).ok_or_else(|| {
            ErrorCode::GROUP_ID_NOT_FOUND.because(
                "the group is a classic group whose members are not consumers, or whose assignor keeps data of its \
                 own; stop them before using the consumer protocol",
            )
        })?;
        if !changes.is_empty() {
            tracing::info!(group = ?turn.group_id(), "the group moves to the consumer protocol");
        }
        for (id, member) in &mut classic.members {
            member.release(id, ErrorCode::REBALANCE_IN_PROGRESS, turn);
        }
        self.clear_membership(turn);
        self.membership = Membership::Consumer(Consumer::default());
        changes.into_iter().for_each(|change| self.emit(change, turn));
        turn.wake_by(turn.now);
        Ok(())
    }

    /// Makes a consumer group whose last consumer-protocol member has gone a classic group again.
    pub(super) fn downgrade_if_all_classic(&mut self, turn: &mut Turn<'_>) {
        let Membership::Consumer(consumer) = &self.membership else { return };
        let Some((stored, protocols)) = downgraded(consumer, turn) else { return };
        tracing::info!(group = ?turn.group_id(), "the group moves to the classic protocol");
        self.clear_membership(turn);
        self.emit(Change::Classic(Some(stored)), turn);
        if let Membership::Classic(classic) = &mut self.membership {
            // The record has room only for the protocol in use.
            classic
                .members
                .values_mut()
                .zip(protocols)
                .for_each(|(member, all)| member.protocols = all.protocols);
            classic.tick(turn);
        }
    }
}

fn upgraded(classic: &Classic, image: &Image) -> Option<Vec<Change>> {
    if classic.members.is_empty() {
        return Some(Vec::new());
    }
    // Epoch 0 means joining, and a group in its first rebalance still has generation 0.
    let epoch = classic.generation.max(1);
    let mut changes = Vec::new();
    let shares: Vec<_> =
        classic.members.values().map(|member| assigned(member, image)).collect::<Option<_>>()?;
    let all_assigned: BTreeSet<_> = shares.iter().flatten().copied().collect();
    for ((id, member), assigned) in classic.members.iter().zip(&shares) {
        let subscription = member
            .subscription(classic.protocol.as_deref())
            .filter(|_| classic.protocol_type == PROTOCOL_TYPE)?;
        // A cooperative member may still read what it joined with and the leader gave to nobody.
        let revoking = &numbered(&subscription.owned_partitions, image) - &all_assigned;
        let spoken = ClassicProfile {
            session_timeout_ms: member.session_timeout_ms,
            protocols: member.protocols.clone(),
        };
        let profile = Profile {
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            ..Profile::of_classic(subscription, spoken)
        };
        changes.extend([
            Change::Profile(id.clone(), Some(profile)),
            Change::Target(id.clone(), Some(Target { topics: by_topic(assigned) })),
            Change::Current(id.clone(), Some(Current::holding(epoch, assigned, &revoking))),
        ]);
    }
    changes.push(Change::Epoch(Some(GroupEpoch { epoch, metadata_hash: 0 })));
    changes.push(Change::TargetEpoch(Some(TargetEpoch { epoch, timestamp_ms: 0 })));
    Some(changes)
}

fn assigned(member: &classic::Member, image: &Image) -> Option<BTreeSet<Partition>> {
    if member.assignment.0.is_empty() {
        return Some(BTreeSet::new());
    }
    let (assignment, _) = consumer_protocol::decode::<Assignment>(&member.assignment).ok()?;
    assignment
        .user_data
        .is_none_or(|data| data.0.is_empty())
        .then(|| numbered(&assignment.assigned_partitions, image))
}

/// The classic group, and each member's protocols. It has no leader, which makes it rebalance.
fn downgraded(consumer: &Consumer, turn: &Turn<'_>) -> Option<(ClassicGroup, Vec<ClassicProfile>)> {
    let spoken: Vec<_> = consumer.members.values().map(|member| member.classic()).collect::<Option<_>>()?;
    let protocol =
        &spoken.first()?.protocols.iter().find(|it| consumer.all_classic_members_support(&it.name))?.name;
    let members = consumer.members.iter().zip(&spoken).map(|((id, member), spoken)| ClassicMember {
        member_id: id.clone(),
        instance_id: member.profile.instance_id.clone(),
        client_id: member.profile.client_id.clone(),
        client_host: member.profile.client_host.clone(),
        rebalance_timeout_ms: member.profile.rebalance_timeout_ms,
        session_timeout_ms: spoken.session_timeout_ms,
        subscription: spoken
            .protocols
            .iter()
            .find(|it| it.name == *protocol)
            .map(|it| it.metadata.clone())
            .unwrap_or_default(),
        assignment: member.classic_assignment(turn.image),
    });
    let stored = ClassicGroup {
        protocol_type: PROTOCOL_TYPE.to_owned(),
        // The members that are up to date keep their generation, so they can still commit.
        generation: consumer.members.values().map(|member| member.epoch).max()?,
        protocol: Some(protocol.clone()),
        leader: None,
        state_ms: turn.wall_ms,
        members: members.collect(),
    };
    Some((stored, spoken.into_iter().cloned().collect()))
}
