//! Runs a coordinator for each partition of an internal topic that the shard leads.

mod coordinator_log;
mod groups;
mod runtime;
mod state_machine;
mod transactions;

pub use groups::GroupHost;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

pub use runtime::Host;
pub use state_machine::{Machine, Scene};

use super::replicas::OnlineReplica;
use super::state::Shard;
use crate::config::NodeConfig;
use crate::coordinator::group::partition_for;
use crate::metadata::Image;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use coordinator_log::CoordinatorLog;

/// What the coordinators of one kind on a shard share.
struct Shared<E: Env> {
    shard: Weak<Shard<E>>,
    config: Arc<NodeConfig>,
    image: RefCell<Arc<Image>>,
    used_bytes: Cell<usize>,
}

pub struct Coordinators<M: Machine, E: Env> {
    shared: Rc<Shared<E>>,
    /// By partition.
    hosts: RefCell<BTreeMap<usize, Rc<Host<M, E>>>>,
}

impl<M: Machine, E: Env> Coordinators<M, E> {
    pub fn new(shard: Weak<Shard<E>>, config: Arc<NodeConfig>) -> Self {
        Self {
            shared: Rc::new(Shared { shard, config, image: RefCell::default(), used_bytes: Cell::new(0) }),
            hosts: RefCell::default(),
        }
    }

    /// Loads and unloads coordinators, so that there is one for each of `led`.
    pub fn follow(&self, image: &Arc<Image>, led: BTreeMap<usize, (OnlineReplica<E>, LeaderEpoch)>) {
        let before = self.shared.image.replace(image.clone());
        let mut hosts = self.hosts.borrow_mut();
        let is_over = |index: &usize, host: &mut Rc<Host<M, E>>| {
            led.get(index).is_none_or(|(_, epoch)| *epoch != host.log.epoch)
        };
        hosts.extract_if(.., is_over).for_each(|(_, host)| host.resign());
        if !hosts.is_empty() && before.topics.values().any(|topic| image.topic_by_id(topic.id).is_none()) {
            hosts.values().for_each(|host| host.note_deleted_topics());
        }
        for (index, (leader, epoch)) in led {
            hosts
                .entry(index)
                .or_insert_with(|| Host::start(self.shared.clone(), CoordinatorLog::new(leader, epoch)));
        }
    }

    pub fn resign_all(&self) {
        self.hosts.take().into_values().for_each(|host| host.resign());
    }

    pub fn host_at(&self, partition: usize) -> Result<Rc<Host<M, E>>, ErrorCode> {
        self.hosts.borrow().get(&partition).cloned().ok_or(ErrorCode::NOT_COORDINATOR)
    }

    /// The partition that holds `key`, once the topic exists.
    pub fn partition_of(&self, key: &str) -> Option<usize> {
        self.shared
            .image
            .borrow()
            .topics
            .get(M::TOPIC)
            .map(|topic| partition_for(key, topic.partitions.len()))
    }

    pub fn host_of(&self, key: &str) -> Result<Rc<Host<M, E>>, ErrorCode> {
        self.host_at(self.partition_of(key).ok_or(ErrorCode::NOT_COORDINATOR)?)
    }

    pub fn hosts(&self) -> Vec<Rc<Host<M, E>>> {
        self.hosts.borrow().values().cloned().collect()
    }

    /// A size that the coordinator of `key` reports, or zero if it is not loaded here.
    pub fn measure(&self, key: &str, size: impl FnOnce(&M) -> usize) -> usize {
        self.host_of(key).ok().and_then(|host| host.peek(size)).unwrap_or(0)
    }

    /// The sum of a size over all the shard's coordinators.
    pub fn measure_all(&self, size: impl Fn(&M) -> usize) -> usize {
        self.hosts.borrow().values().filter_map(|host| host.peek(&size)).sum()
    }

    /// Joins the lists of all the shard's coordinators.
    pub async fn gather<T>(&self, list: impl Fn(&M) -> Vec<T>) -> Result<Vec<T>, ErrorCode> {
        let mut all = Vec::new();
        for host in self.hosts() {
            match host.run(|machine, _| list(machine)).await {
                Err(ErrorCode::NOT_COORDINATOR) => {}
                listed => all.extend(listed?),
            }
            E::yield_if_needed().await;
        }
        Ok(all)
    }

    /// Runs an operation on the coordinator of `key`. See [`Host::run`].
    pub async fn run<T>(
        &self,
        key: &str,
        operation: impl FnOnce(&mut M, &mut M::Turn<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.host_of(key)?.run(operation).await
    }
}
