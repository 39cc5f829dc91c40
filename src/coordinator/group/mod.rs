//! The group coordinator for one partition of `__consumer_offsets`, as a state machine that does no I/O.
//!
//! An operation takes an [`OperationContext`], changes the state, adds the records that describe the change to the
//! context, and returns a reply. The reply may be sent only once those records are committed. Replaying the records, or
//! those that compaction has kept, rebuilds the same state, apart from what is never stored, such as deadlines and the
//! progress of a classic group's rebalance.

mod admin;
mod audit;
mod classic;
mod consumer;
mod context;
mod details;
mod expiry;
mod group_offsets;
mod membership;
mod migration;
mod offset_commit;
mod offset_delete;
mod offset_export;
mod offset_fetch;
mod offset_import;
mod offsets;
mod pending_offsets;
mod record;
mod reply_sizes;
mod share;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

pub use audit::OutsideCommit;
use classic::ClassicGroup;
use consumer::ConsumerGroup;
pub use consumer::check_heartbeat;
pub use context::{Caller, DelayedResponse, OperationContext, SideEffect, WaiterId};
pub use details::{GroupDescription, GroupDetails};
pub use group_offsets::{GroupOffsets, GroupOffsetsLimits, TopicOffsets, shortened, start_of_shortened};
pub use offset_commit::errors_if_all_partitions_unknown;
pub use offset_export::{ExportedGroup, OffsetsPage};
pub use offset_import::{ImportedGroup, ImportedPartition, OffsetImport};
pub use offsets::FIRST_OFFSETS_WITH_TOPIC_IDS;
use offsets::Offsets;
use pending_offsets::PendingOffsets;
use record::Change;
pub use record::Record;
pub use share::{
    ExportedShareGroup, PartitionStart, PartitionStatus, ShareTopicStarts, StateChange, StateChangeOutcome,
    check_share_heartbeat, removed_share_offsets,
};
use share::{ShareGroup, ShareTopics};

use crate::protocol::ids::ProducerId;

/// The most memory that the members of one group may take. This also limits the size of the group's records.
const MAX_MEMBERSHIP_BYTES: usize = 64 << 20;
/// The estimated memory of a group, a member or a similar entry, apart from its strings and partitions.
const OVERHEAD_BYTES: usize = 512;

/// A group's members, under the protocol that the group uses.
enum Membership {
    /// A classic group. A group that only stores offsets counts as an empty classic group.
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
    Share(ShareGroup),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(ClassicGroup::default())
    }
}

/// The members and the offsets that belong to one group id.
#[derive(Default)]
struct Group {
    membership: Membership,
    offsets: Offsets,
    pending_offsets: PendingOffsets,
    /// The partitions whose leaders hold state of a share group with this id, which may have been deleted since.
    share_topics: ShareTopics,
    /// The time at which [`Coordinator::tick`] next checks this group's deadlines. None of the group's deadlines is
    /// earlier.
    next_tick: Option<Instant>,
    /// The estimated memory of `membership`. It is cached because computing it visits every member.
    membership_bytes: usize,
    /// The amount that this group currently adds to the coordinator's `bytes`.
    counted_bytes: usize,
}

/// The groups of one partition. `raudal.group.memory.bytes` limits the memory of all of a shard's group coordinators
/// together.
#[derive(Default)]
pub struct Coordinator {
    groups: BTreeMap<Arc<str>, Group>,
    /// The time of each group's next tick, earliest first.
    ticks: BTreeSet<(Instant, Arc<str>)>,
    /// For each producer with an open transaction, the groups in which it has pending offsets.
    groups_by_producer: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    /// For each topic name, the groups that have committed offsets under it. Deleting a topic visits only these.
    groups_by_topic: BTreeMap<String, BTreeSet<Arc<str>>>,
    bytes: usize,
}

impl Coordinator {
    /// Returns an estimate of the memory that the groups take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the groups that exist for clients.
    fn existing_groups(&self) -> impl Iterator<Item = (&Arc<str>, &Group)> {
        self.groups.iter().filter(|(_, group)| !group.is_blank())
    }

    /// Applies a stored record during loading. The session timeouts of loaded members start at the next tick.
    pub fn replay(&mut self, record: &Record, timestamp_ms: i64, context: &mut OperationContext<'_>) {
        self.with_group(&record.group, context, |group, context| {
            group.replay(&record.change, timestamp_ms, context.producer_id);
            context.schedule_tick(context.now);
        });
    }

    /// Returns the time at which [`Self::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.ticks.first().map(|(deadline, _)| *deadline)
    }

    /// Acts on the deadlines that have passed in one group. Returns `false` if no group is due for a tick.
    pub fn tick(&mut self, context: &mut OperationContext<'_>) -> bool {
        let Some((_, id)) = self
            .ticks
            .first()
            .filter(|(deadline, _)| *deadline <= context.now)
            .cloned()
        else {
            return false;
        };
        self.ticks.pop_first();
        self.change_members(&id, context, |group, context| {
            group.next_tick = None;
            match &mut group.membership {
                Membership::Classic(classic) => classic.tick(context),
                Membership::Consumer(consumer) => consumer.tick(context),
                Membership::Share(share) => share.tick(context),
            }
            // After loading, this resumes the work that the previous coordinator has left.
            group.share_topics.request_sync(context);
        });
        true
    }

    /// Works like [`Self::with_group`], for an operation that may add, change or remove members.
    fn change_members<T>(
        &mut self,
        id: &str,
        context: &mut OperationContext<'_>,
        operation: impl FnOnce(&mut Group, &mut OperationContext<'_>) -> T,
    ) -> T {
        self.with_group(id, context, |group, context| {
            let reply = operation(group, context);
            group.after_member_changes(context);
            reply
        })
    }

    /// Runs `operation` on a group, and then updates the indexes, the group's next tick and the memory count.
    ///
    /// If the group does not exist, the operation gets a new one. A group for which [`Group::is_blank`] holds
    /// afterwards is removed, once no leader has state of it left.
    fn with_group<T>(
        &mut self,
        id: &str,
        context: &mut OperationContext<'_>,
        operation: impl FnOnce(&mut Group, &mut OperationContext<'_>) -> T,
    ) -> T {
        let id = self
            .groups
            .get_key_value(id)
            .map_or_else(|| id.into(), |(id, _)| id.clone());
        let group = self.groups.entry(id.clone()).or_default();
        context.select_group(
            id.clone(),
            MAX_MEMBERSHIP_BYTES.saturating_sub(group.membership_bytes),
        );
        let pending_bytes_before = group.pending_offsets.bytes();
        let reply = operation(group, context);
        if let Some(producer_id) = context.producer_id
            && group.pending_offsets.bytes() > pending_bytes_before
        {
            self.groups_by_producer
                .entry(producer_id)
                .or_default()
                .insert(id.clone());
        }
        for topic in std::mem::take(&mut group.offsets.unindexed_topics) {
            if group.offsets.by_topic.contains_key(&topic) {
                self.groups_by_topic.entry(topic).or_default().insert(id.clone());
            } else if let Some(ids) = self.groups_by_topic.get_mut(&topic) {
                ids.remove(&id);
                if ids.is_empty() {
                    self.groups_by_topic.remove(&topic);
                }
            }
        }

        let is_gone = group.is_blank() && group.share_topics.is_empty();
        let earliest_tick = [group.next_tick, context.next_tick].into_iter().flatten().min();
        let next_tick = if is_gone { None } else { earliest_tick };
        if next_tick != group.next_tick {
            if let Some(previous) = std::mem::replace(&mut group.next_tick, next_tick) {
                self.ticks.remove(&(previous, id.clone()));
            }
            if let Some(next_tick) = next_tick {
                self.ticks.insert((next_tick, id.clone()));
            }
        }

        self.bytes -= group.counted_bytes;
        if is_gone {
            self.groups.remove(&id);
        } else {
            let offsets_bytes =
                group.offsets.bytes() + group.pending_offsets.bytes() + group.share_topics.bytes();
            group.counted_bytes = OVERHEAD_BYTES + id.len() + group.membership_bytes + offsets_bytes;
            self.bytes += group.counted_bytes;
        }
        reply
    }
}

impl Group {
    /// Returns whether the group has neither members, metadata nor offsets. Such a group does not exist for clients.
    fn is_blank(&self) -> bool {
        self.offsets.is_empty()
            && self.pending_offsets.is_empty()
            && matches!(&self.membership, Membership::Classic(classic) if classic.is_blank())
    }

    fn has_members(&self) -> bool {
        match &self.membership {
            Membership::Classic(classic) => classic.state != classic::State::Empty,
            Membership::Consumer(consumer) => !consumer.members.is_empty(),
            Membership::Share(share) => !share.members.is_empty(),
        }
    }

    /// Returns the topics that the members subscribe to, or `None` if a classic group has a member that is not a
    /// consumer or whose subscription is malformed. It is also `None` for a share group, which commits no offsets.
    fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.membership {
            Membership::Classic(classic) => classic.subscribed_topics(),
            Membership::Consumer(consumer) => Some(
                consumer
                    .subscribed_topics()
                    .into_iter()
                    .map(str::to_owned)
                    .collect(),
            ),
            Membership::Share(_) => None,
        }
    }

    /// Converts the group to the classic protocol if only classic members remain, and recomputes the members' memory.
    fn after_member_changes(&mut self, context: &mut OperationContext<'_>) {
        self.downgrade_if_all_classic(context);
        self.membership_bytes = match &self.membership {
            Membership::Classic(classic) => classic.bytes(),
            Membership::Consumer(consumer) => consumer.bytes(),
            Membership::Share(share) => share.bytes(),
        };
    }

    /// Applies a change in memory, and queues its record.
    fn emit(&mut self, change: Change, context: &mut OperationContext<'_>) {
        self.replay(&change, context.wall_ms, context.producer_id);
        context.add_record(change);
    }

    /// Applies one record's change. Compaction may have removed any earlier record, so this must not rely on one.
    fn replay(&mut self, change: &Change, timestamp_ms: i64, producer_id: Option<ProducerId>) {
        let is_for_share_group = matches!(
            change,
            Change::ShareEpoch(_) | Change::ShareMember(..) | Change::ShareAssignment(..)
        );
        match (change, &mut self.membership) {
            (Change::Offset(topic, partition, value), _) => match producer_id.zip(value.as_ref()) {
                Some((producer_id, value)) => {
                    self.pending_offsets
                        .add(topic, *partition, producer_id, value.clone())
                }
                None => {
                    self.pending_offsets.supersede(topic, *partition);
                    self.offsets.set(topic, *partition, value.clone());
                }
            },
            (Change::ShareTopic(id, value), _) => self.share_topics.replay(*id, value.as_ref()),
            (Change::Classic(Some(value)), membership) => {
                *membership = Membership::Classic(ClassicGroup::restore(value, timestamp_ms));
            }
            (Change::Classic(None), Membership::Classic(_))
            | (Change::Epoch(None), Membership::Consumer(_))
            | (Change::ShareEpoch(None), Membership::Share(_)) => {
                self.membership = Membership::default();
            }
            (_, Membership::Share(share)) if is_for_share_group => share.replay(change),
            (_, Membership::Consumer(consumer)) if !is_for_share_group => {
                consumer.replay(change, timestamp_ms)
            }
            _ if change.is_tombstone() => {}
            // Any record of a share group or a consumer group may be the first one that compaction has kept.
            (_, membership) if is_for_share_group => {
                let mut share = ShareGroup::default();
                share.replay(change);
                *membership = Membership::Share(share);
            }
            (_, membership) => {
                let mut consumer = ConsumerGroup::default();
                consumer.replay(change, timestamp_ms);
                *membership = Membership::Consumer(consumer);
            }
        }
    }

    /// Removes the members and the group's metadata under any protocol, and keeps the offsets.
    fn clear_membership(&mut self, context: &mut OperationContext<'_>) {
        let tombstones = match &self.membership {
            Membership::Classic(classic) if classic.is_blank() => vec![],
            Membership::Classic(_) => vec![Change::Classic(None)],
            Membership::Consumer(consumer) => consumer.tombstones(),
            Membership::Share(share) => share.tombstones(),
        };
        for tombstone in tombstones {
            self.emit(tombstone, context);
        }
    }
}

#[cfg(test)]
mod tests;
