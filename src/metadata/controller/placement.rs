//! Chooses the nodes and shards for new replicas, checks the assignments that clients give, and limits how many
//! partitions may be added.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Proposal;
use super::cordons::check_not_cordoned;
use crate::config::Overrides;
use crate::metadata::{
    Image, Partition, PartitionChange, Partitions, Replica, ShardLoad, Topic, TopicCreation,
};
use crate::protocol::ids::{BrokerId, NodeId, PartitionIndex, ShardId, Uuid};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::util::lists::repeated;

const MAX_PARTITIONS_PER_REQUEST: usize = 10_000;
/// A partition's directory is named after its topic and its index. After the longest topic name, of 249 bytes, and a
/// hyphen, only five digits fit into the 255 bytes of a file name.
const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;

/// The state of a node, in the order in which nodes are preferred for a new replica.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeState {
    Live,
    Fenced,
    /// The node is listed in `--peers`, but has never registered.
    Expected,
    /// The node gets no new replica. It matters only for the racks of the replicas that it has.
    Cordoned,
}

/// A shard on which replicas can be placed, with its current load.
struct Candidate {
    replica: Replica,
    node_state: NodeState,
    /// The shard's rack, which is identified by the first node in that rack.
    rack: NodeId,
    load: ShardLoad,
}

/// Orders the shards for leading a new partition. The fields are compared from the top, and the lowest rank wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LeaderRank {
    node_state: NodeState,
    /// The number of partitions of the same topic whose preferred leader is this shard.
    topic_leaders: usize,
    /// The number of partitions of all topics whose preferred leader is this shard.
    all_leaders: usize,
    broker: BrokerId,
}

/// Orders the shards for following a partition. The fields are compared from the top, and the lowest rank wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FollowerRank {
    node_state: NodeState,
    /// The number of replicas that the partition already has in this shard's rack.
    replicas_in_rack: usize,
    /// The number of follower replicas on this shard.
    followers: usize,
    /// How far the node's id comes after the leader's. This breaks ties differently for each leader.
    distance_from_leader: u16,
}

/// Places the new replicas of one operation, and keeps count of each shard's load as it goes.
pub(super) struct Placement {
    shards: BTreeMap<BrokerId, Candidate>,
    node_count: usize,
    /// The number of partitions that the operation has added so far.
    added: usize,
}

impl Placement {
    pub fn new(proposal: &Proposal<'_>) -> Self {
        let image = &proposal.draft;
        let mut racks = BTreeMap::new();
        let mut shards = BTreeMap::new();
        let mut add = |replica: Replica, node_state, rack| {
            shards.insert(
                replica.broker(),
                Candidate {
                    replica,
                    node_state,
                    rack,
                    load: image.shard_loads.of(replica.broker()),
                },
            );
        };
        for replica in image.all_shards() {
            let node = &image.nodes[&replica.node];
            let rack = *racks.entry(&node.rack).or_insert(node.id);
            add(
                replica,
                if node.is_cordoned {
                    NodeState::Cordoned
                } else if node.is_fenced {
                    NodeState::Fenced
                } else {
                    NodeState::Live
                },
                rack,
            );
        }
        let is_expected = |id: &&NodeId| !image.nodes.contains_key(id) && !image.was_unregistered(**id);
        // The peers of a node that is only a controller are most likely no brokers either.
        let peers = proposal.config.peers.keys();
        let expected: Vec<_> = peers
            .filter(|_| !proposal.config.is_controller_only)
            .filter(is_expected)
            .collect();
        for &&node in &expected {
            add(
                Replica {
                    node,
                    shard: ShardId(0),
                },
                NodeState::Expected,
                node,
            );
        }
        Self {
            shards,
            node_count: image.nodes.values().filter(|node| node.takes_replicas()).count() + expected.len(),
            added: 0,
        }
    }

    /// Returns the number of nodes that may get replicas, which includes those that are down or have yet to register.
    pub fn node_count(&self) -> usize {
        self.node_count
    }

    fn count_replica(&mut self, replica: &Replica, is_leader: bool) {
        if let Some(shard) = self.shards.get_mut(&replica.broker()) {
            shard.load.replicas += 1;
            shard.load.leaders += usize::from(is_leader);
        }
    }

    /// Checks that a topic with `existing` partitions may gain `count` more, and counts those against the request's
    /// limit.
    pub fn reserve_partitions(
        &mut self,
        proposal: &Proposal<'_>,
        existing: usize,
        count: usize,
    ) -> Result<(), ApiError> {
        let limit = proposal.settings.max_partitions;
        let reason = if self.added + count > MAX_PARTITIONS_PER_REQUEST {
            format!("one request may add at most {MAX_PARTITIONS_PER_REQUEST} partitions")
        } else if existing + count > MAX_PARTITIONS_PER_TOPIC {
            format!("a topic may have at most {MAX_PARTITIONS_PER_TOPIC} partitions")
        } else if proposal.draft.partition_count + count > limit {
            format!("this would exceed the {limit} partitions that raudal.max.partitions allows")
        } else {
            self.added += count;
            return Ok(());
        };
        Err(ErrorCode::POLICY_VIOLATION.because(reason))
    }

    /// Returns the replicas for `count` more partitions of a topic that has the `existing` ones. The leaders are spread
    /// evenly within the topic first, and then over the whole cluster.
    pub fn place_partitions(
        &mut self,
        existing: &Partitions,
        count: usize,
        factor: usize,
    ) -> Vec<Vec<Replica>> {
        let mut topic_leaders = BTreeMap::<BrokerId, usize>::new();
        for partition in existing {
            *topic_leaders.entry(partition.replicas[0].broker()).or_default() += 1;
        }
        let mut leaders: BinaryHeap<_> = (self.shards.iter())
            .filter(|(_, shard)| shard.node_state != NodeState::Cordoned)
            .map(|(&broker, shard)| {
                Reverse(LeaderRank {
                    node_state: shard.node_state,
                    topic_leaders: topic_leaders.get(&broker).copied().unwrap_or(0),
                    all_leaders: shard.load.leaders,
                    broker,
                })
            })
            .collect();
        let place_next = || {
            let Reverse(leader) = leaders.pop()?;
            leaders.push(Reverse(LeaderRank {
                topic_leaders: leader.topic_leaders + 1,
                all_leaders: leader.all_leaders + 1,
                ..leader
            }));
            let mut replicas = vec![self.shards[&leader.broker].replica];
            self.count_replica(&replicas[0], true);
            self.add_followers(&mut replicas, factor);
            // When the leader fails, the first follower in the list is the first choice to take over. Rotating the
            // followers spreads a failed leader's partitions over several nodes.
            let followers = replicas.len() - 1;
            replicas[1..].rotate_left(leader.all_leaders % followers.max(1));
            Some(replicas)
        };
        std::iter::from_fn(place_next).take(count).collect()
    }

    /// Adds followers to `replicas` until there are `factor` replicas, or until every node has one.
    pub fn add_followers(&mut self, replicas: &mut Vec<Replica>, factor: usize) {
        while replicas.len() < factor {
            let Some(follower) = self.best_follower(replicas) else {
                return;
            };
            self.count_replica(&follower, false);
            replicas.push(follower);
        }
    }

    /// Returns the shard with the lowest [`FollowerRank`] among the nodes that have none of `replicas`.
    fn best_follower(&self, replicas: &[Replica]) -> Option<Replica> {
        let used_racks: Vec<_> = replicas
            .iter()
            .filter_map(|replica| Some(self.shards.get(&replica.broker())?.rack))
            .collect();
        let is_on_unused_node =
            |shard: &&Candidate| replicas.iter().all(|replica| replica.node != shard.replica.node);
        let best = self
            .shards
            .values()
            .filter(|shard| shard.node_state != NodeState::Cordoned)
            .filter(is_on_unused_node)
            .min_by_key(|shard| FollowerRank {
                node_state: shard.node_state,
                replicas_in_rack: used_racks.iter().filter(|rack| **rack == shard.rack).count(),
                followers: shard.load.replicas - shard.load.leaders,
                distance_from_leader: shard.replica.node.0.wrapping_sub(replicas[0].node.0),
            });
        best.map(|shard| shard.replica)
    }
}

/// Checks the brokers that a client has assigned to one partition, and returns them as replicas.
pub(super) fn check_assignment(image: &Image, brokers: &[BrokerId]) -> Result<Vec<Replica>, ApiError> {
    let refuse = |reason| ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason);
    let mut replicas = Vec::new();
    for &broker in brokers {
        let known = broker.split().filter(|_| image.has_broker(broker));
        let (node, shard) = known.ok_or_else(|| refuse(format!("there is no broker {broker}")))?;
        replicas.push(Replica { node, shard });
    }
    if let Some(node) = repeated(replicas.iter().map(|replica| replica.node)).first() {
        return Err(refuse(format!(
            "two replicas of one partition would share node {node}"
        )));
    }
    if replicas.is_empty() {
        Err(refuse("a partition needs a replica".to_owned()))
    } else {
        Ok(replicas)
    }
}

/// Calls [`check_assignment`] for each new partition. Each must also have `factor` replicas, of which at least one is
/// live and none is cordoned.
pub(super) fn check_new_assignments<'a>(
    image: &Image,
    assignments: impl Iterator<Item = &'a Vec<BrokerId>>,
    factor: usize,
) -> Result<Vec<Vec<Replica>>, ApiError> {
    let checked = assignments.map(|brokers| {
        let replicas = check_assignment(image, brokers)?;
        check_not_cordoned(image, replicas.iter())?;
        let reason = if replicas.len() != factor {
            format!(
                "every partition of the topic needs {factor} replica(s), not {}",
                replicas.len()
            )
        } else if !replicas.iter().any(|replica| image.is_live(replica.node)) {
            "all the brokers of one partition are down".to_owned()
        } else {
            return Ok(replicas);
        };
        Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason))
    });
    checked.collect()
}

impl Proposal<'_> {
    /// Adds the records that create a topic with one partition for each of `assignments`. Returns the topic's id.
    pub(super) fn add_topic(
        &mut self,
        name: &str,
        overrides: &Overrides,
        assignments: Vec<Vec<Replica>>,
    ) -> Uuid {
        let id = Uuid::generate(&mut self.random);
        self.add(TopicCreation::new(id, name, overrides));
        self.add_partitions(&self.draft.topics[name].clone(), assignments);
        id
    }

    /// Adds one partition for each of `assignments`, after the last partition of `topic`.
    pub(super) fn add_partitions(&mut self, topic: &Topic, assignments: Vec<Vec<Replica>>) {
        let settings = self.replication_settings(topic);
        for (index, replicas) in (topic.partitions.len()..)
            .map(PartitionIndex::at)
            .zip(assignments)
        {
            // A new partition has no records, so even a replica that is down lacks nothing. Every replica therefore
            // starts in the ISR, and reconciling moves those that are down out of it.
            let isr = replicas.iter().map(|replica| replica.node).collect();
            let mut partition = Partition {
                leader: NodeId::NONE,
                replicas,
                isr,
                ..Partition::default()
            };
            settings.reconcile(&mut partition, &self.draft);
            self.add(PartitionChange {
                topic_id: topic.id,
                index,
                partition,
            });
        }
    }
}
