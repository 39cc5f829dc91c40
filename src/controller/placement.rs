//! Chooses shards for partitions, and bounds how many one request may add.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::{Proposal, repeated};
use crate::ids::{BrokerId, LeaderEpoch, Uuid};
use crate::metadata::{Image, Partition, PartitionChange, Replica};
use crate::wire::{ApiError, ErrorCode};

const MAX_PARTITIONS_PER_REQUEST: usize = 10_000;
/// The longest topic name, a dash and five digits make the longest name that a directory may have.
const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;

pub(super) struct Placement {
    /// How many partitions each shard leads.
    load: BTreeMap<BrokerId, (Replica, usize)>,
    added: usize,
}

impl Placement {
    /// Starts from shards that lead nothing.
    pub fn empty(shards: impl Iterator<Item = Replica>) -> Self {
        Self { load: shards.map(|replica| (replica.broker(), (replica, 0))).collect(), added: 0 }
    }

    pub fn new(image: &Image) -> Self {
        let mut placement = Self::empty(image.replicas());
        for partition in image.topics.values().flat_map(|topic| &topic.partitions) {
            placement.count(partition.leader_broker());
        }
        placement
    }

    fn count(&mut self, leader: BrokerId) {
        if let Some((_, load)) = self.load.get_mut(&leader) {
            *load += 1;
        }
    }

    /// Checks that a topic with `existing` partitions may gain `count` more.
    pub fn admit(&mut self, proposal: &Proposal<'_>, existing: usize, count: usize) -> Result<(), ApiError> {
        let limit = proposal.settings.max_partitions;
        let fault = if self.added + count > MAX_PARTITIONS_PER_REQUEST {
            format!("one request may add at most {MAX_PARTITIONS_PER_REQUEST} partitions")
        } else if existing + count > MAX_PARTITIONS_PER_TOPIC {
            format!("a topic may have at most {MAX_PARTITIONS_PER_TOPIC} partitions")
        } else if proposal.draft.partition_count + count > limit {
            format!("this would exceed the {limit} partitions that raudal.max.partitions allows")
        } else {
            self.added += count;
            return Ok(());
        };
        Err(ErrorCode::POLICY_VIOLATION.because(fault))
    }

    /// Places `count` more partitions of a topic: evenly within the topic first, and then overall.
    pub fn spread(&mut self, existing: &[Partition], count: usize) -> Vec<Replica> {
        let mut shards: BinaryHeap<_> = (self.load.iter())
            .map(|(&broker, (_, load))| {
                let of_topic =
                    existing.iter().filter(|partition| partition.leader_broker() == broker).count();
                Reverse((of_topic, *load, broker))
            })
            .collect();
        let next = || {
            let Reverse((of_topic, load, broker)) = shards.pop()?;
            shards.push(Reverse((of_topic + 1, load + 1, broker)));
            self.count(broker);
            Some(self.load[&broker].0.clone())
        };
        std::iter::from_fn(next).take(count).collect()
    }

    /// Checks the brokers that a client chose for one partition.
    pub fn chosen(&self, brokers: &[BrokerId]) -> Result<Replica, ApiError> {
        let refuse = |reason| ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason);
        let mut replicas = Vec::new();
        for broker in brokers {
            let known =
                self.load.get(broker).ok_or_else(|| refuse(format!("there is no broker {broker}")))?;
            replicas.push(known.0.clone());
        }
        if let Some(node) = repeated(replicas.iter().map(|replica| replica.node)).first() {
            return Err(refuse(format!("two replicas of one partition would share node {node}")));
        }
        replicas.into_iter().next().ok_or_else(|| refuse("a partition needs a replica".to_owned()))
    }
}

impl Proposal<'_> {
    pub(super) fn add_partitions(&mut self, topic_id: Uuid, first_index: usize, homes: Vec<Replica>) {
        for (index, home) in (first_index as u32..).zip(homes) {
            let (leader, leader_epoch) = (home.node, LeaderEpoch(0));
            let partition = Partition { leader, leader_epoch, replicas: vec![home], in_sync: vec![leader] };
            self.add(PartitionChange { topic_id, index, partition });
        }
    }
}
