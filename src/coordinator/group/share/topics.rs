//! The partitions in which a share group has state, and the changes of that state which their leaders have yet to make.
//!
//! A change is stored here first, and is then sent to the partition's leader until the leader has committed it. So it
//! outlasts an offline partition and a change of coordinator. A partition is assigned only while no change is pending.
//!
//! A change carries a *state epoch*, and a leader refuses one whose epoch is below that of its state. So a delayed change
//! cannot undo a later one. Epochs follow the wall clock, so that they also rise across the deletion of a group.

use std::collections::{BTreeMap, BTreeSet};

use crate::coordinator::group::record::{Change, StoredSharePartition, StoredShareTopic};
use crate::coordinator::group::{Coordinator, OVERHEAD_BYTES, OperationContext};
use crate::metadata::{Image, Topic};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::storage::share_state::ShareStateError;

/// The estimated memory of one partition's entry.
const ENTRY_BYTES: usize = 64;
/// Leaves space for many epochs within a millisecond, so that the epochs do not run ahead of the clock.
const EPOCHS_PER_MS: i64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionStatus {
    /// The leader must replace the group's state with one that starts at this offset. With `Offset::NONE`, it starts
    /// where `share.auto.offset.reset` says.
    Initializing(Offset),
    /// The leader has the group's state.
    Initialized,
    /// The leader must delete the group's state.
    Deleting,
}

/// What a partition's leader must do for the group. For a partition that is `Initialized`, that is to confirm that the
/// state still exists, since a new leader may have lost it together with its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateChange {
    pub partition: TopicIdPartition,
    pub leader_epoch: LeaderEpoch,
    pub status: PartitionStatus,
    pub state_epoch: i64,
}

/// A leader's answer to a [`StateChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateChangeOutcome {
    Committed,
    /// The leader has a state of this higher epoch, and has kept it.
    Fenced {
        state_epoch: i64,
    },
    /// The partition has no room for the state of another group. The change stays pending.
    Full,
}

struct Entry {
    status: PartitionStatus,
    /// The leader epoch in which the leader last confirmed the state. It is not stored.
    confirmed_in: LeaderEpoch,
    /// Whether the leader's last answer was [`StateChangeOutcome::Full`]. It is not stored.
    is_full: bool,
}

impl From<PartitionStatus> for Entry {
    fn from(status: PartitionStatus) -> Self {
        Self {
            status,
            confirmed_in: LeaderEpoch::NONE,
            is_full: false,
        }
    }
}

#[derive(Default)]
struct ShareTopic {
    /// The epoch of all the topic's pending changes.
    state_epoch: i64,
    /// The number of partitions that the topic had when the group began to read it.
    first_partition_count: usize,
    partitions: BTreeMap<PartitionIndex, Entry>,
}

impl ShareTopic {
    fn raise_epoch_above(&mut self, epoch: i64, context: &OperationContext<'_>) {
        let next = epoch.max(self.state_epoch).saturating_add(1);
        self.state_epoch = next.max(context.wall_ms.saturating_mul(EPOCHS_PER_MS));
    }

    fn restore(stored: &StoredShareTopic) -> Self {
        let partitions = stored.partitions.iter().map(|partition| {
            let status = match partition.status {
                0 => PartitionStatus::Initializing(partition.start_offset),
                1 => PartitionStatus::Initialized,
                _ => PartitionStatus::Deleting,
            };
            (partition.index, status.into())
        });
        Self {
            state_epoch: stored.state_epoch,
            first_partition_count: stored.first_partition_count.max(0) as usize,
            partitions: partitions.collect(),
        }
    }

    fn to_stored(&self) -> StoredShareTopic {
        let partitions = self.partitions.iter().map(|(&index, entry)| {
            let (status, start_offset) = match entry.status {
                PartitionStatus::Initializing(start) => (0, start),
                PartitionStatus::Initialized => (1, Offset::NONE),
                PartitionStatus::Deleting => (2, Offset::NONE),
            };
            StoredSharePartition {
                index,
                status,
                start_offset,
            }
        });
        StoredShareTopic {
            state_epoch: self.state_epoch,
            first_partition_count: self.first_partition_count as i32,
            partitions: partitions.collect(),
        }
    }
}

/// The topics of one share group. They outlast the group until the leaders have deleted its state.
#[derive(Default)]
pub struct ShareTopics {
    by_id: BTreeMap<Uuid, ShareTopic>,
    /// Rises with every stored change.
    version: u64,
    /// Whether a task is sending the changes to the leaders.
    is_syncing: bool,
    /// How many rounds of changes that task has begun since it last had something new to send.
    rounds: u32,
}

impl ShareTopics {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Returns an estimate of the memory that the topics take.
    pub fn bytes(&self) -> usize {
        let bytes_of = |topic: &ShareTopic| OVERHEAD_BYTES + ENTRY_BYTES * topic.partitions.len();
        self.by_id.values().map(bytes_of).sum()
    }

    /// Returns how much more memory it takes to have state in all the partitions of `topic`.
    pub fn bytes_to_track(&self, topic: &Topic) -> usize {
        match self.by_id.get(&topic.id) {
            Some(known) => ENTRY_BYTES * topic.partitions.len().saturating_sub(known.partitions.len()),
            None => OVERHEAD_BYTES + ENTRY_BYTES * topic.partitions.len(),
        }
    }

    pub fn replay(&mut self, id: Uuid, stored: Option<&StoredShareTopic>) {
        match stored {
            Some(stored) => self.by_id.insert(id, ShareTopic::restore(stored)),
            None => self.by_id.remove(&id),
        };
    }

    /// Queues the record of a topic that has changed in memory. A topic without partitions is removed.
    fn store(&mut self, id: Uuid, context: &mut OperationContext<'_>) {
        let topic = self.by_id.get(&id).filter(|topic| !topic.partitions.is_empty());
        let stored = topic.map(ShareTopic::to_stored);
        if stored.is_none() {
            self.by_id.remove(&id);
        }
        self.version += 1;
        context.add_record(Change::ShareTopic(id, stored));
    }

    pub fn ids(&self) -> Vec<Uuid> {
        self.by_id.keys().copied().collect()
    }

    /// Returns the partitions of a topic in which the group has state, or is about to.
    pub fn partitions(&self, id: Uuid) -> impl Iterator<Item = (PartitionIndex, PartitionStatus)> {
        let entries = self
            .by_id
            .get(&id)
            .into_iter()
            .flat_map(|topic| &topic.partitions);
        entries
            .map(|(&index, entry)| (index, entry.status))
            .filter(|(_, status)| *status != PartitionStatus::Deleting)
    }

    pub fn status(&self, partition: TopicIdPartition) -> Option<PartitionStatus> {
        let topic = self.by_id.get(&partition.topic_id)?;
        Some(topic.partitions.get(&partition.index)?.status)
    }

    /// Returns the partitions of a topic that may be assigned.
    pub fn initialized(&self, topic_id: Uuid) -> impl Iterator<Item = TopicIdPartition> {
        self.partitions(topic_id)
            .filter(|(_, status)| *status == PartitionStatus::Initialized)
            .map(move |(index, _)| TopicIdPartition { topic_id, index })
    }

    /// Returns whether more partitions are likely to become assignable in a moment. They are not if their leaders have
    /// failed to answer several times.
    pub fn expects_partitions(&self) -> bool {
        const MAX_HOPEFUL_ROUNDS: u32 = 10;
        self.rounds < MAX_HOPEFUL_ROUNDS && self.has_pending_changes()
    }

    pub fn has_pending_changes(&self) -> bool {
        let mut entries = self.by_id.values().flat_map(|topic| topic.partitions.values());
        self.is_syncing && entries.any(|entry| entry.status != PartitionStatus::Initialized && !entry.is_full)
    }

    /// Returns the partitions of a topic whose leaders have no room for the group's state.
    pub fn full_partitions(&self, id: Uuid) -> impl Iterator<Item = PartitionIndex> {
        let topic = self.by_id.get(&id).filter(|_| self.is_syncing);
        let entries = topic.into_iter().flat_map(|topic| &topic.partitions);
        entries.filter_map(|(&index, entry)| entry.is_full.then_some(index))
    }

    /// Gives partitions of `topic` a new state, each with its start offset.
    pub fn initialize(
        &mut self,
        topic: &Topic,
        starts: &[(PartitionIndex, Offset)],
        context: &mut OperationContext<'_>,
    ) {
        if starts.is_empty() {
            return;
        }
        let first_partition_count = self.first_partition_count(topic);
        let known = self.by_id.entry(topic.id).or_default();
        known.first_partition_count = first_partition_count;
        for &(index, start) in starts {
            known
                .partitions
                .insert(index, PartitionStatus::Initializing(start).into());
        }
        known.raise_epoch_above(0, context);
        self.rounds = 0;
        self.store(topic.id, context);
    }

    pub(super) fn first_partition_count(&self, topic: &Topic) -> usize {
        match self.partitions(topic.id).next() {
            Some(_) => self.by_id[&topic.id].first_partition_count,
            None => topic.partitions.len(),
        }
    }

    /// Initializes the partitions of a subscribed topic in which the group has no state. One that was added after the
    /// group began to read the topic starts at its first record, since producers may have been quicker than the group.
    pub fn track(&mut self, topic: &Topic, context: &mut OperationContext<'_>) {
        let first_added = PartitionIndex::at(self.first_partition_count(topic));
        let starts: Vec<_> = topic
            .indexes()
            .filter(|&index| {
                matches!(
                    self.status(topic.key(index)),
                    None | Some(PartitionStatus::Deleting)
                )
            })
            .map(|index| {
                (
                    index,
                    if index < first_added {
                        Offset::NONE
                    } else {
                        Offset(0)
                    },
                )
            })
            .collect();
        self.initialize(topic, &starts, context);
    }

    /// Deletes the group's state in a topic. Returns `false` if it has none.
    pub fn delete(&mut self, id: Uuid, context: &mut OperationContext<'_>) -> bool {
        let has_state = self.partitions(id).next().is_some();
        if let Some(topic) = self.by_id.get_mut(&id).filter(|_| has_state) {
            for entry in topic.partitions.values_mut() {
                *entry = PartitionStatus::Deleting.into();
            }
            topic.raise_epoch_above(0, context);
            self.store(id, context);
        }
        has_state
    }

    /// Removes the topics that no longer exist. Their state has gone with their logs.
    pub fn forget_deleted(&mut self, context: &mut OperationContext<'_>) {
        for id in self.ids() {
            if context.image.topic_by_id(id).is_none() {
                self.by_id.remove(&id);
                self.store(id, context);
            }
        }
    }

    /// Returns what the leaders have yet to do.
    fn changes<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = StateChange> + 'a {
        let topics = (self.by_id.iter()).filter_map(|(id, known)| Some((image.topic_by_id(*id)?, known)));
        topics.flat_map(|(topic, known)| {
            known.partitions.iter().filter_map(move |(&index, entry)| {
                let partition = topic.partition(index)?;
                let needs_confirming = partition.has_leader() && entry.confirmed_in != partition.leader_epoch;
                (entry.status != PartitionStatus::Initialized || needs_confirming).then_some(StateChange {
                    partition: topic.key(index),
                    leader_epoch: partition.leader_epoch,
                    status: entry.status,
                    state_epoch: known.state_epoch,
                })
            })
        })
    }

    /// Asks for a task that sends the changes to the leaders, if there are any and no such task is running.
    pub fn request_sync(&mut self, context: &mut OperationContext<'_>) {
        if !self.is_syncing && self.changes(context.image).next().is_some() {
            self.is_syncing = true;
            context.start_share_sync();
        }
    }

    /// Applies a leader's answer, unless the partition's status has changed since the request. Returns whether the topic
    /// must be stored.
    fn complete(
        &mut self,
        change: StateChange,
        outcome: StateChangeOutcome,
        context: &OperationContext<'_>,
    ) -> bool {
        let index = change.partition.index;
        let is_current = self.status(change.partition) == Some(change.status);
        let Some(topic) = self
            .by_id
            .get_mut(&change.partition.topic_id)
            .filter(|_| is_current)
        else {
            return false;
        };
        match (change.status, outcome) {
            // The first such answer is followed by a record, because that wakes the requests which wait for the change.
            (_, StateChangeOutcome::Full) => {
                let entry = topic.partitions.get_mut(&index);
                return entry.is_some_and(|entry| !std::mem::replace(&mut entry.is_full, true));
            }
            // The state is left from a coordinator whose clock was ahead or whose log is lost, so it must be replaced.
            (PartitionStatus::Initializing(_), StateChangeOutcome::Fenced { state_epoch }) => {
                topic.raise_epoch_above(state_epoch, context);
            }
            (PartitionStatus::Deleting, _) => _ = topic.partitions.remove(&index),
            _ => {
                let entry = Entry {
                    status: PartitionStatus::Initialized,
                    confirmed_in: change.leader_epoch,
                    is_full: false,
                };
                topic.partitions.insert(index, entry);
            }
        }
        change.status != PartitionStatus::Initialized
    }
}

/// Explains to a client why its group cannot have one of [`ShareTopics::full_partitions`].
pub(super) fn no_room_in(topic: &str, index: PartitionIndex) -> String {
    let limit = ShareStateError::Full;
    format!(
        "{topic}-{index} has no room for this group, because {limit}; delete the groups that no longer read it"
    )
}

impl Coordinator {
    /// Takes the leaders' answers to one round of a group's changes, and returns the next round. The caller must send
    /// that only once the coordinator's records are committed. An empty round ends the caller's task.
    pub fn next_share_changes(
        &mut self,
        group_id: &str,
        answers: Vec<(StateChange, StateChangeOutcome)>,
        context: &mut OperationContext<'_>,
    ) -> Vec<StateChange> {
        self.with_group(group_id, context, |group, context| {
            let topics = &mut group.share_topics;
            let mut changed = BTreeSet::new();
            for (change, outcome) in answers {
                if topics.complete(change, outcome, context) {
                    changed.insert(change.partition.topic_id);
                }
            }
            changed.into_iter().for_each(|id| topics.store(id, context));
            topics.forget_deleted(context);
            let changes: Vec<_> = topics.changes(context.image).collect();
            topics.is_syncing = !changes.is_empty();
            topics.rounds = topics.rounds.saturating_add(1);
            changes
        })
    }

    /// Returns whether some leader has yet to create or to delete the group's state.
    pub fn has_pending_share_changes(&self, group_id: &str) -> bool {
        (self.groups.get(group_id)).is_some_and(|group| group.share_topics.has_pending_changes())
    }
}
