//! Chooses nodes and shards for partitions, and bounds how many one request may add.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Proposal;
use crate::config::Overrides;
use crate::metadata::{Image, Partition, PartitionChange, Replica, Topic, TopicCreation};
use crate::protocol::ids::{BrokerId, NodeId, ShardId, Uuid};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::util::lists::repeated;

const MAX_PARTITIONS_PER_REQUEST: usize = 10_000;
/// The longest topic name, a dash and five digits make the longest name that a directory may have.
const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;

/// In order of how gladly a node is given a replica.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Presence {
    Live,
    Fenced,
    /// It is in `--peers`, and has never registered.
    Expected,
}

struct Candidate {
    replica: Replica,
    presence: Presence,
    /// The first node that has the same rack.
    rack: NodeId,
    /// How many partitions it is the preferred leader of, and how many it holds.
    leaders: usize,
    replicas: usize,
}

pub(super) struct Placement {
    shards: BTreeMap<BrokerId, Candidate>,
    node_count: usize,
    added: usize,
}

impl Placement {
    pub fn new(proposal: &Proposal<'_>) -> Self {
        let image = &proposal.draft;
        let mut racks = BTreeMap::new();
        let mut shards = BTreeMap::new();
        let mut add = |replica: Replica, presence, rack| {
            shards.insert(replica.broker(), Candidate { replica, presence, rack, leaders: 0, replicas: 0 });
        };
        for replica in image.replicas() {
            let node = &image.nodes[&replica.node];
            let rack = *racks.entry(&node.rack).or_insert(node.id);
            add(replica, if node.is_fenced { Presence::Fenced } else { Presence::Live }, rack);
        }
        let is_expected = |id: &&NodeId| !image.nodes.contains_key(id) && !image.was_unregistered(**id);
        let expected: Vec<_> = proposal.config.peers.keys().filter(is_expected).collect();
        expected.iter().for_each(|&&node| add(Replica { node, shard: ShardId(0) }, Presence::Expected, node));
        let mut placement = Self { shards, node_count: image.nodes.len() + expected.len(), added: 0 };
        for partition in image.topics.values().flat_map(|topic| &topic.partitions) {
            partition.target().enumerate().for_each(|(place, replica)| placement.count(replica, place == 0));
        }
        placement
    }

    /// The nodes that are registered or expected, up or not.
    pub fn node_count(&self) -> usize {
        self.node_count
    }

    fn count(&mut self, replica: &Replica, leads: bool) {
        if let Some(shard) = self.shards.get_mut(&replica.broker()) {
            shard.replicas += 1;
            shard.leaders += usize::from(leads);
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

    /// Places `count` more partitions of a topic, with their leaders even within the topic first, and
    /// then overall.
    pub fn spread(&mut self, existing: &[Partition], count: usize, factor: usize) -> Vec<Vec<Replica>> {
        let mut leaders: BinaryHeap<_> = (self.shards.iter())
            .map(|(&broker, shard)| {
                let of_topic = existing.iter().filter(|it| it.replicas[0].broker() == broker).count();
                Reverse((shard.presence, of_topic, shard.leaders, broker))
            })
            .collect();
        let next = || {
            let Reverse((presence, of_topic, load, broker)) = leaders.pop()?;
            leaders.push(Reverse((presence, of_topic + 1, load + 1, broker)));
            let mut replicas = vec![self.shards[&broker].replica];
            self.count(&replicas[0], true);
            self.extend(&mut replicas, factor);
            // The first follower takes over from a dead leader, so the followers take turns at being it.
            let followers = replicas.len() - 1;
            replicas[1..].rotate_left(load % followers.max(1));
            Some(replicas)
        };
        std::iter::from_fn(next).take(count).collect()
    }

    /// Adds followers, up to `factor` replicas: in the racks that have fewest, on the emptiest shards.
    pub fn extend(&mut self, replicas: &mut Vec<Replica>, factor: usize) {
        while replicas.len() < factor {
            let racks: Vec<_> =
                replicas.iter().filter_map(|it| Some(self.shards.get(&it.broker())?.rack)).collect();
            let free =
                self.shards.values().filter(|shard| replicas.iter().all(|it| it.node != shard.replica.node));
            let best = free.min_by_key(|shard| {
                let after_leader = shard.replica.node.0.wrapping_sub(replicas[0].node.0);
                let followers = shard.replicas - shard.leaders;
                (
                    shard.presence,
                    racks.iter().filter(|rack| **rack == shard.rack).count(),
                    followers,
                    after_leader,
                )
            });
            let Some(replica) = best.map(|shard| shard.replica) else { return };
            self.count(&replica, false);
            replicas.push(replica);
        }
    }
}

/// Checks the brokers that a client chose for one partition.
pub(super) fn chosen(image: &Image, brokers: &[BrokerId]) -> Result<Vec<Replica>, ApiError> {
    let refuse = |reason| ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason);
    let mut replicas = Vec::new();
    for &broker in brokers {
        let known = broker.split().filter(|_| image.has_broker(broker));
        let (node, shard) = known.ok_or_else(|| refuse(format!("there is no broker {broker}")))?;
        replicas.push(Replica { node, shard });
    }
    if let Some(node) = repeated(replicas.iter().map(|replica| replica.node)).first() {
        return Err(refuse(format!("two replicas of one partition would share node {node}")));
    }
    if replicas.is_empty() { Err(refuse("a partition needs a replica".to_owned())) } else { Ok(replicas) }
}

/// Like [`chosen`], for new partitions that should each have `factor` replicas.
pub(super) fn chosen_for_new<'a>(
    image: &Image,
    assignments: impl Iterator<Item = &'a Vec<BrokerId>>,
    factor: usize,
) -> Result<Vec<Vec<Replica>>, ApiError> {
    let checked = assignments.map(|brokers| {
        let replicas = chosen(image, brokers)?;
        let fault = if replicas.len() != factor {
            format!("every partition of the topic needs {factor} replica(s), not {}", replicas.len())
        } else if !replicas.iter().any(|replica| image.is_live(replica.node)) {
            "all the brokers of one partition are down".to_owned()
        } else {
            return Ok(replicas);
        };
        Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(fault))
    });
    checked.collect()
}

impl Proposal<'_> {
    pub(super) fn add_topic(&mut self, name: &str, overrides: &Overrides, homes: Vec<Vec<Replica>>) -> Uuid {
        let id = Uuid::generate(&mut self.random);
        self.add(TopicCreation::new(id, name, overrides));
        self.add_partitions(&self.draft.topics[name].clone(), homes);
        id
    }

    /// Adds partitions after the last of `topic`.
    pub(super) fn add_partitions(&mut self, topic: &Topic, homes: Vec<Vec<Replica>>) {
        let rules = self.rules(topic);
        for (index, replicas) in (topic.partitions.len() as u32..).zip(homes) {
            // Nothing is committed yet, so even a replica that is down has all of it, and may be eligible.
            let in_sync = replicas.iter().map(|replica| replica.node).collect();
            let mut partition = Partition { leader: NodeId::NONE, replicas, in_sync, ..Partition::default() };
            rules.settle(&mut partition, &self.draft);
            self.add(PartitionChange { topic_id: topic.id, index, partition });
        }
    }
}
