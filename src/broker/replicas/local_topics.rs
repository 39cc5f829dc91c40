//! The table from topics to the replicas on this shard.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::online_replica::OnlineReplica;
use super::replica::{PartitionKey, Replica};
use crate::broker::state::Traffic;
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Uuid};
use crate::protocol::wire::{CurrentLeader, ErrorCode};
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// A topic as one shard sees it.
pub struct LocalTopic<E: Env> {
    pub topic: Arc<Topic>,
    pub(in crate::broker) broker_id: BrokerId,
    /// By partition. `None` where the shard has no replica.
    pub(in crate::broker) replicas: Vec<Option<Rc<Replica<E>>>>,
    /// Since the node started or the topic was created.
    pub traffic: Rc<Traffic>,
}

/// Why a shard does not serve a partition, and who does if that is the reason.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: ErrorCode,
    pub leader: CurrentLeader,
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Self {
        Self { code, leader: CurrentLeader::default() }
    }
}

impl Refusal {
    pub fn with_hint(code: ErrorCode, partition: &Partition) -> Self {
        let leader =
            CurrentLeader { leader_id: partition.leader_broker(), leader_epoch: partition.leader_epoch };
        if partition.has_leader() { Self { code, leader } } else { code.into() }
    }
}

impl<E: Env> LocalTopic<E> {
    pub fn replicas(&self) -> &[Option<Rc<Replica<E>>>] {
        &self.replicas
    }

    /// The shard's replica of a partition, for a client that believes in `epoch`.
    #[inline]
    pub fn replica(&self, index: i32, epoch: LeaderEpoch) -> Result<&Rc<Replica<E>>, Refusal> {
        let slot = self.replicas.get(index as usize).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let elsewhere =
            || Refusal::with_hint(ErrorCode::NOT_LEADER_OR_FOLLOWER, &self.topic.partitions[index as usize]);
        let replica = slot.as_ref().ok_or_else(elsewhere)?;
        let state = replica.state();
        match epoch {
            LeaderEpoch::NONE => Ok(replica),
            _ if epoch < state.leader_epoch => {
                Err(Refusal::with_hint(ErrorCode::FENCED_LEADER_EPOCH, &state))
            }
            _ if epoch > state.leader_epoch => Err(ErrorCode::UNKNOWN_LEADER_EPOCH.into()),
            _ => Ok(replica),
        }
    }

    /// The log of a partition that this shard leads or follows.
    pub fn any_log(&self, index: i32, epoch: LeaderEpoch) -> Result<Rc<Log<E>>, ErrorCode> {
        self.replica(index, epoch)
            .map_err(|refusal| refusal.code)?
            .log()
            .ok_or(ErrorCode::KAFKA_STORAGE_ERROR)
    }

    /// The log of a partition that this shard leads.
    #[inline]
    pub fn log(&self, index: i32, epoch: LeaderEpoch) -> Result<Rc<Log<E>>, Refusal> {
        self.leader(index, epoch).map(|leader| leader.log)
    }

    /// The replica of a partition that this shard leads, and is sure to lead still.
    #[inline]
    pub fn leader(&self, index: i32, epoch: LeaderEpoch) -> Result<OnlineReplica<E>, Refusal> {
        let replica = self.replica(index, epoch)?;
        if replica.state().leader_broker() != self.broker_id {
            return Err(Refusal::with_hint(ErrorCode::NOT_LEADER_OR_FOLLOWER, &replica.state()));
        }
        let leader = replica.online().ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
        if replica.has_lease() { Ok(leader) } else { Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into()) }
    }
}

/// Has an entry for every topic of the cluster.
pub struct LocalTopics<E: Env> {
    by_name: FxHashMap<Arc<str>, Rc<LocalTopic<E>>>,
    by_id: FxHashMap<Uuid, Rc<LocalTopic<E>>>,
    /// The image that this table matches. It may be ahead of the published image, which clients are told.
    pub applied_image: Arc<Image>,
}

impl<E: Env> Default for LocalTopics<E> {
    fn default() -> Self {
        Self { by_name: FxHashMap::default(), by_id: FxHashMap::default(), applied_image: Arc::default() }
    }
}

impl<E: Env> LocalTopics<E> {
    #[inline]
    pub fn named(&self, name: &str) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        self.by_name.get(name).cloned().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    #[inline]
    pub fn with_id(&self, id: Uuid) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        self.by_id.get(&id).cloned().ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
    }

    /// Looks up the log of one partition that this shard leads, by its topic's name.
    pub fn log(&self, name: &str, index: i32, epoch: LeaderEpoch) -> Result<Rc<Log<E>>, ErrorCode> {
        self.named(name)?.log(index, epoch).map_err(|refusal| refusal.code)
    }

    #[inline]
    pub fn replica(&self, (topic_id, index): PartitionKey) -> Option<Rc<Replica<E>>> {
        self.by_id.get(&topic_id)?.replicas.get(index as usize)?.clone()
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Rc<Replica<E>>> {
        self.hosted().flat_map(|hosted| hosted.replicas.iter().flatten())
    }

    pub fn logs(&self) -> impl Iterator<Item = Rc<Log<E>>> {
        self.replicas().filter_map(|replica| replica.log())
    }

    pub(in crate::broker) fn hosted(&self) -> impl Iterator<Item = &Rc<LocalTopic<E>>> {
        self.by_id.values()
    }

    pub(in crate::broker) fn insert(&mut self, hosted: LocalTopic<E>) {
        let hosted = Rc::new(hosted);
        self.by_name.insert(hosted.topic.name.clone(), hosted.clone());
        self.by_id.insert(hosted.topic.id, hosted);
    }

    pub(in crate::broker) fn remove(&mut self, topic: &Topic) {
        self.by_name.remove(&topic.name);
        self.by_id.remove(&topic.id);
    }
}
