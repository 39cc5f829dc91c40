//! One member of a consumer group, and the reconciliation of its current assignment with its target assignment.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::partitions::by_topic;
use crate::coordinator::group::classic::protocols_bytes;
use crate::coordinator::group::record::{
    ClassicMemberMetadata, CurrentAssignment, MemberMetadata, OwnedPartitions,
};
use crate::coordinator::group::{OVERHEAD_BYTES, OperationContext};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{ErrorCode, TopicPartitions};

/// The estimated memory of one partition in one of a member's sets.
pub const PARTITION_BYTES: usize = 48;

/// A set of partitions, each with the member epoch in which it was assigned.
type PartitionEpochs = BTreeMap<TopicIdPartition, i32>;

/// A member's reconciliation state, as in Kafka. The discriminants are stored in records, so they must not change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemberState {
    /// The member owns its whole target assignment for its epoch.
    #[default]
    Stable = 0,
    /// The member must revoke partitions before it gets the next epoch.
    UnrevokedPartitions = 1,
    /// The member waits for other members to release partitions of its target assignment.
    UnreleasedPartitions = 2,
}

#[derive(Default)]
pub struct Member {
    pub metadata: MemberMetadata,
    pub epoch: i32,
    /// The epoch before the current one. A member that missed the response with its new epoch still sends this one.
    pub previous_epoch: i32,
    pub state: MemberState,
    /// The partitions that the member may own now.
    pub assigned: PartitionEpochs,
    /// The partitions that the member must give up, and has not yet reported as revoked.
    pub revoking: PartitionEpochs,
    /// The partitions that the assignor wants the member to own.
    pub target: BTreeSet<TopicIdPartition>,
    /// The time at which the session expires. For a loaded member, this is `None` until [`Self::has_timed_out`] or a
    /// request from the member starts the session.
    session_deadline: Option<Instant>,
    /// The time by which the member must have revoked its partitions, or as a classic member have joined or synced.
    pub rebalance_deadline: Option<Instant>,
}

/// Returns an estimate of the memory that a list of topic names takes.
pub fn names_bytes(names: &[String]) -> usize {
    names.iter().map(|name| size_of_val(name) + name.len()).sum()
}

/// Converts partitions and their epochs to the form that a record stores.
fn to_stored(partitions: &PartitionEpochs) -> Vec<OwnedPartitions> {
    let mut epochs = partitions.values().copied();
    let topics = by_topic(partitions.keys())
        .into_iter()
        .map(|TopicPartitions { topic_id, partitions }| OwnedPartitions {
            topic_id,
            assignment_epochs: Some(epochs.by_ref().take(partitions.len()).collect()),
            partitions,
        });
    topics.collect()
}

/// Reads partitions and their epochs from a record. A partition that is stored without an epoch gets `default_epoch`.
fn from_stored(topics: &[OwnedPartitions], default_epoch: i32) -> PartitionEpochs {
    let mut partitions = PartitionEpochs::new();
    for topic in topics {
        let mut epochs = topic.assignment_epochs.iter().flatten().copied();
        for &index in &topic.partitions {
            let partition = TopicIdPartition {
                topic_id: topic.topic_id,
                index: PartitionIndex(index),
            };
            partitions.insert(partition, epochs.next().unwrap_or(default_epoch));
        }
    }
    partitions
}

impl MemberMetadata {
    /// Returns whether both have the same topics, regular expression and assignor.
    pub fn has_same_subscription(&self, other: &Self) -> bool {
        self.topics == other.topics && self.regex == other.regex && self.assignor == other.assignor
    }

    /// Returns an estimate of the memory that the metadata takes.
    pub fn bytes(&self) -> usize {
        let texts = [&self.instance_id, &self.rack_id, &self.regex]
            .into_iter()
            .flatten()
            .map(String::len);
        let protocols = self
            .classic
            .0
            .as_ref()
            .map_or(0, |classic| protocols_bytes(&classic.protocols));
        OVERHEAD_BYTES + self.client_id.len() + texts.sum::<usize>() + names_bytes(&self.topics) + protocols
    }
}

impl CurrentAssignment {
    /// Returns the assignment of a member that is in `epoch`, and that got all of its partitions in that epoch.
    pub fn assigned_in(
        epoch: i32,
        assigned: &BTreeSet<TopicIdPartition>,
        revoking: &BTreeSet<TopicIdPartition>,
    ) -> Self {
        let state = if revoking.is_empty() {
            MemberState::Stable
        } else {
            MemberState::UnrevokedPartitions
        } as i8;
        let in_epoch = |set: &BTreeSet<TopicIdPartition>| {
            to_stored(&set.iter().map(|&partition| (partition, epoch)).collect())
        };
        Self {
            epoch,
            previous_epoch: epoch,
            state,
            assigned: in_epoch(assigned),
            revoking: in_epoch(revoking),
        }
    }
}

impl Member {
    /// Returns an estimate of the memory that the member takes. An assigned partition counts twice, because the group
    /// also has it in `owner_counts`.
    pub fn bytes(&self) -> usize {
        self.metadata.bytes()
            + PARTITION_BYTES * (2 * self.assigned.len() + self.revoking.len() + self.target.len())
    }

    /// Returns the member's classic metadata, or `None` if it uses the consumer protocol.
    pub fn classic(&self) -> Option<&ClassicMemberMetadata> {
        self.metadata.classic.0.as_ref()
    }

    /// Returns the error that the member's protocol uses for a request with the wrong epoch.
    pub fn stale_epoch_error(&self) -> ErrorCode {
        if self.classic().is_some() {
            ErrorCode::ILLEGAL_GENERATION
        } else {
            ErrorCode::STALE_MEMBER_EPOCH
        }
    }

    /// Returns the partitions that no other member may get: those that are assigned, and those not yet revoked.
    pub fn owned_partitions(&self) -> impl Iterator<Item = TopicIdPartition> {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    /// Returns whether the member has owned `partition` without interruption since `epoch` or earlier.
    pub fn has_owned_since(&self, partition: TopicIdPartition, epoch: i32) -> bool {
        self.assigned
            .get(&partition)
            .or(self.revoking.get(&partition))
            .is_some_and(|since| *since <= epoch)
    }

    /// Sets the member's epochs, state and partitions from a record.
    pub fn restore(&mut self, current: &CurrentAssignment) {
        self.epoch = current.epoch;
        self.previous_epoch = current.previous_epoch;
        self.assigned = from_stored(&current.assigned, current.epoch.max(0));
        self.revoking = from_stored(&current.revoking, current.epoch.max(0));
        self.state = match current.state {
            0 => MemberState::Stable,
            1 => MemberState::UnrevokedPartitions,
            _ => MemberState::UnreleasedPartitions,
        };
    }

    /// Returns the assignment of a static member that has left temporarily, or has just come back. The member keeps its
    /// assigned partitions, which count as assigned in epoch 0, the epoch in which it joins again. It has none to
    /// revoke, because its old process has stopped reading.
    pub fn assignment_across_restart(&self, epoch: i32) -> CurrentAssignment {
        let partitions = self.assigned.keys().copied().collect();
        CurrentAssignment {
            epoch,
            previous_epoch: epoch.max(0),
            ..CurrentAssignment::assigned_in(0, &partitions, &BTreeSet::new())
        }
    }

    /// Returns the member's next assignment on the way to its target, or `None` if nothing can change yet.
    ///
    /// The member first revokes the partitions that are not in its target. It then moves to `target_epoch`, and gets
    /// each new partition as soon as `has_owner` says that no other member owns it. `owned` lists the partitions that
    /// the member reports owning. Without that list, it is assumed to have revoked nothing.
    pub fn next_assignment(
        &self,
        target_epoch: i32,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        has_owner: impl Fn(&TopicIdPartition) -> bool,
    ) -> Option<CurrentAssignment> {
        let still_owns = |partitions: &PartitionEpochs| {
            !partitions.is_empty()
                && owned.is_none_or(|owned| partitions.keys().any(|partition| owned.contains(partition)))
        };
        let is_reconciled = self.state == MemberState::Stable && self.epoch == target_epoch;
        if is_reconciled || still_owns(&self.revoking) {
            return None;
        }
        let (mut assigned, mut revoking): (PartitionEpochs, PartitionEpochs) = self
            .assigned
            .iter()
            .partition(|(partition, _)| self.target.contains(partition));
        let mut epoch = self.epoch;
        let mut state = MemberState::UnrevokedPartitions;
        if !still_owns(&revoking) {
            epoch = target_epoch;
            state = MemberState::Stable;
            revoking = PartitionEpochs::new();
            for partition in self
                .target
                .iter()
                .filter(|partition| !self.assigned.contains_key(partition))
            {
                if has_owner(partition) && !self.revoking.contains_key(partition) {
                    state = MemberState::UnreleasedPartitions;
                } else {
                    assigned.insert(*partition, epoch);
                }
            }
        }
        let is_same = epoch == self.epoch
            && state == self.state
            && assigned == self.assigned
            && revoking == self.revoking;
        let previous_epoch = if epoch == self.epoch {
            self.previous_epoch
        } else {
            self.epoch
        };
        (!is_same).then(|| CurrentAssignment {
            epoch,
            previous_epoch,
            state: state as i8,
            assigned: to_stored(&assigned),
            revoking: to_stored(&revoking),
        })
    }

    /// Restarts the session timeout. A classic member chooses its own, and the others use the group's setting.
    pub fn renew_session(&mut self, context: &mut OperationContext<'_>) {
        let timeout_ms = self
            .classic()
            .map_or(context.group_settings().consumer_session_timeout_ms, |classic| {
                classic.session_timeout_ms
            });
        self.session_deadline = Some(context.deadline_in(timeout_ms));
    }

    /// Starts the rebalance timeout, unless it is running already.
    pub fn start_rebalance_timeout(&mut self, context: &mut OperationContext<'_>) {
        self.rebalance_deadline
            .get_or_insert_with(|| context.deadline_in(self.metadata.rebalance_timeout_ms));
    }

    /// Returns whether the session timeout or the rebalance timeout has expired. If neither has, schedules a tick for
    /// them. For a member that was just loaded, this starts the timeouts.
    pub fn has_timed_out(&mut self, context: &mut OperationContext<'_>) -> bool {
        if self.session_deadline.is_none() {
            self.renew_session(context);
            if self.state == MemberState::UnrevokedPartitions {
                self.start_rebalance_timeout(context);
            }
        }
        [self.session_deadline, self.rebalance_deadline]
            .into_iter()
            .flatten()
            .any(|deadline| context.has_passed(deadline))
    }
}
