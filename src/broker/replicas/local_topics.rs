//! The table from topics to the replicas on this shard.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::online_replica::OnlineReplica;
use super::replica::Replica;
use crate::broker::state::Traffic;
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{BrokerId, LeaderEpoch, PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::{CurrentLeader, ErrorCode};
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// A topic's metadata, and this shard's replicas of its partitions.
pub struct LocalTopic<E: Env> {
    pub topic: Arc<Topic>,
    pub(in crate::broker) broker_id: BrokerId,
    /// A copy of [`Topic::is_being_restored`], which every produce and fetch checks.
    is_being_restored: bool,
    /// The replicas, indexed by partition. An entry is `None` if this shard has no replica of that partition.
    pub(in crate::broker) replicas: Vec<Option<Rc<Replica<E>>>>,
    /// The topic's traffic on this shard since the node started or the topic was created.
    pub traffic: Rc<Traffic>,
}

/// The reason that a shard does not serve a partition.
#[derive(Clone, Debug)]
pub struct PartitionLookupError {
    pub code: ErrorCode,
    /// The leader that the client should turn to (KIP-951). It has the default value if there is no hint.
    pub leader: CurrentLeader,
}

impl From<ErrorCode> for PartitionLookupError {
    fn from(code: ErrorCode) -> Self {
        Self {
            code,
            leader: CurrentLeader::default(),
        }
    }
}

impl PartitionLookupError {
    /// Creates an error that names the partition's current leader, if it has one.
    pub fn with_hint(code: ErrorCode, partition: &Partition) -> Self {
        let leader = CurrentLeader {
            leader_id: partition.leader_broker(),
            leader_epoch: partition.leader_epoch,
        };
        if partition.has_leader() {
            Self { code, leader }
        } else {
            code.into()
        }
    }
}

impl<E: Env> LocalTopic<E> {
    pub fn replicas(&self) -> &[Option<Rc<Replica<E>>>] {
        &self.replicas
    }

    /// Returns this shard's replica of a partition. `epoch` is the leader epoch that the client knows. It must be the
    /// replica's, or `LeaderEpoch::NONE` to skip the check.
    ///
    /// A topic that is being restored is refused with an error that clients retry, so that they wait for all of it.
    #[inline]
    pub fn replica(
        &self,
        index: PartitionIndex,
        epoch: LeaderEpoch,
    ) -> Result<&Rc<Replica<E>>, PartitionLookupError> {
        let slot = self
            .replicas
            .get(index.position())
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        if self.is_being_restored {
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into());
        }
        let not_on_this_shard = || {
            PartitionLookupError::with_hint(
                ErrorCode::NOT_LEADER_OR_FOLLOWER,
                &self.topic.partitions[index.position()],
            )
        };
        let replica = slot.as_ref().ok_or_else(not_on_this_shard)?;
        let state = replica.state();
        match epoch {
            LeaderEpoch::NONE => Ok(replica),
            _ if epoch < state.leader_epoch => Err(PartitionLookupError::with_hint(
                ErrorCode::FENCED_LEADER_EPOCH,
                &state,
            )),
            _ if epoch > state.leader_epoch => Err(ErrorCode::UNKNOWN_LEADER_EPOCH.into()),
            _ => Ok(replica),
        }
    }

    /// Returns the log of a partition that this shard leads or follows.
    pub fn leader_or_follower_log(
        &self,
        index: PartitionIndex,
        epoch: LeaderEpoch,
    ) -> Result<Rc<Log<E>>, ErrorCode> {
        self.replica(index, epoch)
            .map_err(|error| error.code)?
            .log()
            .ok_or(ErrorCode::KAFKA_STORAGE_ERROR)
    }

    /// Returns the log of a partition that this shard leads, with the checks of [`Self::leader`].
    #[inline]
    pub fn leader_log(
        &self,
        index: PartitionIndex,
        epoch: LeaderEpoch,
    ) -> Result<Rc<Log<E>>, PartitionLookupError> {
        self.leader(index, epoch).map(|leader| leader.log)
    }

    /// Returns the replica of a partition that this shard leads. Fails if its log is offline, or if
    /// [`Replica::has_lease`] is false, since another replica may then have become the leader.
    #[inline]
    pub fn leader(
        &self,
        index: PartitionIndex,
        epoch: LeaderEpoch,
    ) -> Result<OnlineReplica<E>, PartitionLookupError> {
        let replica = self.replica(index, epoch)?;
        if replica.state().leader_broker() != self.broker_id {
            return Err(PartitionLookupError::with_hint(
                ErrorCode::NOT_LEADER_OR_FOLLOWER,
                &replica.state(),
            ));
        }
        let leader = replica.online().ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
        if replica.has_lease() {
            Ok(leader)
        } else {
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into())
        }
    }
}

/// The table of topics, by name and by id. It has every topic of the cluster, even one with no replica on this shard,
/// so that a client can be told the leader.
pub struct LocalTopics<E: Env> {
    by_name: FxHashMap<Arc<str>, Rc<LocalTopic<E>>>,
    by_id: FxHashMap<Uuid, Rc<LocalTopic<E>>>,
    /// The metadata image that this table matches. It may be ahead of the published image, from which clients are
    /// answered.
    pub applied_image: Arc<Image>,
}

impl<E: Env> Default for LocalTopics<E> {
    fn default() -> Self {
        Self {
            by_name: FxHashMap::default(),
            by_id: FxHashMap::default(),
            applied_image: Arc::default(),
        }
    }
}

impl<E: Env> LocalTopics<E> {
    #[inline]
    pub fn named(&self, name: &str) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        self.by_name
            .get(name)
            .cloned()
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    #[inline]
    pub fn with_id(&self, id: Uuid) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        self.by_id.get(&id).cloned().ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
    }

    /// Looks up the log of one partition that this shard leads, by its topic's name.
    pub fn leader_log(
        &self,
        name: &str,
        index: PartitionIndex,
        epoch: LeaderEpoch,
    ) -> Result<Rc<Log<E>>, ErrorCode> {
        self.named(name)?
            .leader_log(index, epoch)
            .map_err(|error| error.code)
    }

    #[inline]
    pub fn replica(&self, key: TopicIdPartition) -> Option<Rc<Replica<E>>> {
        self.by_id
            .get(&key.topic_id)?
            .replicas
            .get(key.index.position())?
            .clone()
    }

    /// Returns all replicas on this shard, including those that are offline.
    pub fn replicas(&self) -> impl Iterator<Item = &Rc<Replica<E>>> {
        self.iter()
            .flat_map(|local_topic| local_topic.replicas.iter().flatten())
    }

    /// Returns the replicas that may have to act on the changes from `seen` to the applied image. These are the
    /// replicas of the partitions that have changed, or all of them if a node has started, stopped or been fenced.
    pub fn replicas_affected_since(&self, seen: &Image) -> Vec<Rc<Replica<E>>> {
        if self.applied_image.nodes != seen.nodes {
            return self.replicas().cloned().collect();
        }
        let changed = self.applied_image.partitions_changed_since(seen);
        changed.into_iter().filter_map(|key| self.replica(key)).collect()
    }

    /// Returns the logs that are online.
    pub fn logs(&self) -> impl Iterator<Item = Rc<Log<E>>> {
        self.replicas().filter_map(|replica| replica.log())
    }

    pub(in crate::broker) fn iter(&self) -> impl Iterator<Item = &Rc<LocalTopic<E>>> {
        self.by_id.values()
    }

    /// Stores a topic's new metadata, and replaces the replicas of the `changed` partitions. The other replicas stay in
    /// their list, which is copied only if a request is still using the topic's previous state.
    pub(super) fn update(
        &mut self,
        topic: &Arc<Topic>,
        broker_id: BrokerId,
        changed: impl Iterator<Item = (PartitionIndex, Option<Rc<Replica<E>>>)>,
    ) {
        self.by_name.remove(&topic.name);
        let (mut replicas, traffic) = match self.by_id.remove(&topic.id).map(Rc::try_unwrap) {
            Some(Ok(unused)) => (unused.replicas, unused.traffic),
            Some(Err(in_use)) => (in_use.replicas.clone(), in_use.traffic.clone()),
            None => Default::default(),
        };
        replicas.resize(topic.partitions.len(), None);
        for (index, replica) in changed {
            replicas[index.position()] = replica;
        }
        let local_topic = Rc::new(LocalTopic {
            topic: topic.clone(),
            broker_id,
            is_being_restored: topic.is_being_restored(),
            replicas,
            traffic,
        });
        self.by_name.insert(topic.name.clone(), local_topic.clone());
        self.by_id.insert(topic.id, local_topic);
    }

    pub(in crate::broker) fn remove(&mut self, topic: &Topic) {
        self.by_name.remove(&topic.name);
        self.by_id.remove(&topic.id);
        // A hash table never shrinks by itself, and going through one takes as long as its capacity is large.
        if self.by_id.len() < self.by_id.capacity() / 8 {
            self.by_name.shrink_to(2 * self.by_name.len());
            self.by_id.shrink_to(2 * self.by_id.len());
        }
    }
}
