//! One member of a consumer group, and the steps by which it reaches its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::coordinator::group::classic::protocols_bytes;
use crate::coordinator::group::record::{ClassicProfile, Current, HeldTopic, Profile};
use crate::coordinator::group::{OVERHEAD_BYTES, Turn};
use crate::metadata::Image;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::consumer_protocol::NamedPartitions;
use crate::protocol::wire::{ErrorCode, TopicPartitions};

/// What one partition in one of a member's sets is taken to cost.
const PARTITION_BYTES: usize = 48;

pub type Partition = (Uuid, i32);
/// Partitions, each with the epoch in which the member got it.
type Held = BTreeMap<Partition, i32>;

/// The discriminants are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Stable = 0,
    /// Must give up partitions before it gets the next epoch.
    Revoking = 1,
    /// Waits for others to give up partitions.
    Waiting = 2,
}

#[derive(Default)]
pub struct Member {
    pub profile: Profile,
    pub epoch: i32,
    pub previous_epoch: i32,
    pub progress: Progress,
    pub assigned: Held,
    pub revoking: Held,
    pub target: BTreeSet<Partition>,
    /// `None` until the first tick after it was loaded.
    session_end: Option<Instant>,
    /// By when it must have revoked, or as a classic member have joined or synced.
    pub action_end: Option<Instant>,
}

pub fn flatten(topics: &[TopicPartitions]) -> BTreeSet<Partition> {
    topics.iter().flat_map(|topic| topic.partitions.iter().map(|&index| (topic.topic_id, index))).collect()
}

/// `partitions` come in order.
pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a Partition>) -> Vec<TopicPartitions> {
    let mut topics: Vec<TopicPartitions> = Vec::new();
    for &(topic_id, index) in partitions {
        match topics.last_mut().filter(|last| last.topic_id == topic_id) {
            Some(last) => last.partitions.push(index),
            None => topics.push(TopicPartitions { topic_id, partitions: vec![index] }),
        }
    }
    topics
}

/// Partitions as the classic protocol gives them. Those of deleted topics drop out, here and in [`numbered`].
pub fn named<'a>(partitions: impl IntoIterator<Item = &'a Partition>, image: &Image) -> Vec<NamedPartitions> {
    let named = by_topic(partitions).into_iter().filter_map(|TopicPartitions { topic_id, partitions }| {
        Some(NamedPartitions { topic: image.topic_by_id(topic_id)?.name.to_string(), partitions })
    });
    named.collect()
}

pub fn numbered(topics: &[NamedPartitions], image: &Image) -> BTreeSet<Partition> {
    let known =
        topics.iter().filter_map(|it| Some((image.topics.get(it.topic.as_str())?.id, &it.partitions)));
    known.flat_map(|(id, partitions)| partitions.iter().map(move |&index| (id, index))).collect()
}

pub fn names_bytes(names: &[String]) -> usize {
    names.iter().map(|name| size_of_val(name) + name.len()).sum()
}

fn stored(held: &Held) -> Vec<HeldTopic> {
    let mut epochs = held.values().copied();
    let topics =
        by_topic(held.keys()).into_iter().map(|TopicPartitions { topic_id, partitions }| HeldTopic {
            topic_id,
            since_epochs: Some(epochs.by_ref().take(partitions.len()).collect()),
            partitions,
        });
    topics.collect()
}

impl Profile {
    pub fn bytes(&self) -> usize {
        let texts = [&self.instance_id, &self.rack_id, &self.regex].into_iter().flatten().map(String::len);
        let protocols = self.classic.0.as_ref().map_or(0, |classic| protocols_bytes(&classic.protocols));
        OVERHEAD_BYTES + self.client_id.len() + texts.sum::<usize>() + names_bytes(&self.topics) + protocols
    }
}

impl Current {
    /// A member that has been given its partitions in `epoch`.
    pub fn holding(epoch: i32, assigned: &BTreeSet<Partition>, revoking: &BTreeSet<Partition>) -> Self {
        let state = if revoking.is_empty() { Progress::Stable } else { Progress::Revoking } as i8;
        let [assigned, revoking] = [assigned, revoking]
            .map(|set| stored(&set.iter().map(|&partition| (partition, epoch)).collect()));
        Self { epoch, previous_epoch: epoch, state, assigned, revoking }
    }
}

impl Member {
    pub fn bytes(&self) -> usize {
        self.profile.bytes()
            + PARTITION_BYTES * (2 * self.assigned.len() + self.revoking.len() + self.target.len())
    }

    pub fn classic(&self) -> Option<&ClassicProfile> {
        self.profile.classic.0.as_ref()
    }

    pub fn stale_epoch_error(&self) -> ErrorCode {
        if self.classic().is_some() { ErrorCode::ILLEGAL_GENERATION } else { ErrorCode::STALE_MEMBER_EPOCH }
    }

    /// What nobody else may be given.
    pub fn held(&self) -> impl Iterator<Item = Partition> {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    pub fn has_held_since(&self, partition: Partition, epoch: i32) -> bool {
        self.assigned.get(&partition).or(self.revoking.get(&partition)).is_some_and(|since| *since <= epoch)
    }

    pub fn restore(&mut self, current: &Current) {
        let held = |topics: &[HeldTopic]| {
            let partitions = topics.iter().flat_map(|topic| {
                let epochs = topic
                    .since_epochs
                    .iter()
                    .flatten()
                    .copied()
                    .chain(std::iter::repeat(current.epoch.max(0)));
                topic.partitions.iter().map(|&index| (topic.topic_id, index)).zip(epochs)
            });
            partitions.collect()
        };
        (self.epoch, self.previous_epoch) = (current.epoch, current.previous_epoch);
        (self.assigned, self.revoking) = (held(&current.assigned), held(&current.revoking));
        self.progress = match current.state {
            0 => Progress::Stable,
            1 => Progress::Revoking,
            _ => Progress::Waiting,
        };
    }

    /// The state of a static member that is away, or that has just come back under a new member id. Its
    /// process has ended, so it has nothing left to revoke.
    pub fn parked(&self, epoch: i32) -> Current {
        let partitions = self.assigned.keys().copied().collect();
        Current { epoch, previous_epoch: epoch.max(0), ..Current::holding(0, &partitions, &BTreeSet::new()) }
    }

    /// The member's next state on its way to its target, if it can take a step. `owned` is what it says
    /// that it still reads.
    pub fn step(
        &self,
        target_epoch: i32,
        owned: Option<&BTreeSet<Partition>>,
        is_held: impl Fn(&Partition) -> bool,
    ) -> Option<Current> {
        let still_reads = |held: &Held| {
            !held.is_empty()
                && owned.is_none_or(|owned| held.keys().any(|partition| owned.contains(partition)))
        };
        if self.progress == Progress::Stable && self.epoch == target_epoch || still_reads(&self.revoking) {
            return None;
        }
        let (mut assigned, mut revoking): (Held, Held) =
            self.assigned.iter().partition(|(partition, _)| self.target.contains(partition));
        let mut epoch = self.epoch;
        let mut progress = Progress::Revoking;
        if !still_reads(&revoking) {
            (epoch, progress, revoking) = (target_epoch, Progress::Stable, Held::new());
            for partition in self.target.iter().filter(|partition| !self.assigned.contains_key(partition)) {
                if is_held(partition) && !self.revoking.contains_key(partition) {
                    progress = Progress::Waiting;
                } else {
                    assigned.insert(*partition, epoch);
                }
            }
        }
        let is_same = (epoch, progress, &assigned, &revoking)
            == (self.epoch, self.progress, &self.assigned, &self.revoking);
        // The previous epoch lets in a member that missed the reply with its new one.
        let previous_epoch = if epoch == self.epoch { self.previous_epoch } else { self.epoch };
        (!is_same).then(|| Current {
            epoch,
            previous_epoch,
            state: progress as i8,
            assigned: stored(&assigned),
            revoking: stored(&revoking),
        })
    }

    pub fn renew_session(&mut self, turn: &mut Turn<'_>) {
        let timeout_ms =
            self.classic().map_or(turn.settings.consumer_session_timeout_ms, |it| it.session_timeout_ms);
        self.session_end = Some(turn.deadline_in(timeout_ms));
    }

    /// Starts the rebalance timeout, unless it is running.
    pub fn await_action(&mut self, turn: &mut Turn<'_>) {
        self.action_end.get_or_insert_with(|| turn.deadline_in(self.profile.rebalance_timeout_ms));
    }

    pub fn is_overdue(&mut self, turn: &mut Turn<'_>) -> bool {
        if self.session_end.is_none() {
            self.renew_session(turn);
            if self.progress == Progress::Revoking {
                self.await_action(turn);
            }
        }
        [self.session_end, self.action_end].into_iter().flatten().any(|deadline| turn.has_passed(deadline))
    }
}
