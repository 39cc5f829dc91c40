//! A shard's coordinators of one kind: starts and stops them as leadership changes, and finds the one for a key.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::coordinator_log::CoordinatorLog;
use super::runtime::{CoordinatorRuntime, PerformSideEffects, SharedState};
use super::supervisor::Supervisor;
use crate::broker::replicas::LocalTopics;
use crate::config::NodeConfig;
use crate::coordinator::state_machine::partition_for;
use crate::metadata::TopicChange;
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;

pub struct CoordinatorSet<M: PerformSideEffects, E: Env> {
    pub(super) shared: Rc<SharedState<M>>,
    by_partition: RefCell<BTreeMap<PartitionIndex, Rc<Supervisor<M, E>>>>,
    is_shut_down: Cell<bool>,
}

impl<M: PerformSideEffects, E: Env> CoordinatorSet<M, E> {
    pub(super) fn new(config: Arc<NodeConfig>) -> Self {
        Self {
            shared: Rc::new(SharedState::new(config)),
            by_partition: RefCell::default(),
            is_shut_down: Cell::new(false),
        }
    }

    /// Starts and stops coordinators, so that there is one for each partition of the internal topic that the shard
    /// leads with an online log. A new leader epoch gets a new coordinator.
    pub(super) fn follow_leadership(&self, topics: &LocalTopics<E>) {
        let image = &topics.applied_image;
        let previous_image = self.shared.image.replace(image.clone());
        let led = self.led_logs(topics);
        let mut running = self.by_partition.borrow_mut();
        let deposed = running.extract_if(.., |index, it| {
            led.get(index)
                .is_none_or(|log| log.epoch != it.runtime().log.epoch)
        });
        deposed.for_each(|(_, it)| it.stop());
        if !running.is_empty() {
            for change in image.topic_changes_since(&previous_image) {
                if let TopicChange::Deleted(topic) = change {
                    running
                        .values()
                        .for_each(|it| it.runtime().note_deleted_topic(&topic.name));
                }
            }
        }
        for (index, log) in led {
            running
                .entry(index)
                .or_insert_with(|| Supervisor::start(self.shared.clone(), log));
        }
    }

    /// Returns the open logs of the topic's partitions that the shard leads, by partition.
    fn led_logs(&self, topics: &LocalTopics<E>) -> BTreeMap<PartitionIndex, CoordinatorLog<E>> {
        let topic = topics.named(M::TOPIC).ok().filter(|_| !self.is_shut_down.get());
        let replicas = topic
            .iter()
            .flat_map(|topic| PartitionIndex::enumerate(topic.replicas()));
        replicas
            .filter_map(|(index, replica)| Some((index, CoordinatorLog::of(replica.as_ref()?)?)))
            .collect()
    }

    pub(super) fn shut_down(&self) {
        self.is_shut_down.set(true);
        self.by_partition.take().into_values().for_each(|it| it.stop());
    }

    pub(super) fn fail_waiters_without_lease(&self) {
        self.runtimes()
            .iter()
            .for_each(|runtime| runtime.fail_waiters_without_lease());
    }

    /// Returns the coordinator of a partition, or `NOT_COORDINATOR` if the shard does not lead it.
    pub fn runtime_at(&self, partition: PartitionIndex) -> Result<Rc<CoordinatorRuntime<M, E>>, ErrorCode> {
        self.by_partition
            .borrow()
            .get(&partition)
            .map(|it| it.runtime())
            .ok_or(ErrorCode::NOT_COORDINATOR)
    }

    /// Returns the partition that holds `key`, or `None` if the internal topic does not exist yet.
    pub fn partition_of(&self, key: &str) -> Option<PartitionIndex> {
        let image = self.shared.image.borrow();
        image
            .topics
            .get(M::TOPIC)
            .map(|topic| partition_for(key, topic.partitions.len()))
    }

    /// Returns the coordinator of `key`, or `NOT_COORDINATOR` if that is not on this shard.
    pub fn runtime_for(&self, key: &str) -> Result<Rc<CoordinatorRuntime<M, E>>, ErrorCode> {
        self.runtime_at(self.partition_of(key).ok_or(ErrorCode::NOT_COORDINATOR)?)
    }

    pub fn runtimes(&self) -> Vec<Rc<CoordinatorRuntime<M, E>>> {
        self.by_partition
            .borrow()
            .values()
            .map(|it| it.runtime())
            .collect()
    }

    /// Calls `size` on the state machine that holds `key`. Returns zero if that is not loaded on this shard.
    pub fn measure(&self, key: &str, size: impl FnOnce(&M) -> usize) -> usize {
        self.runtime_for(key)
            .ok()
            .and_then(|runtime| runtime.peek(size))
            .unwrap_or(0)
    }

    /// Returns the sum of `size` over all loaded state machines.
    pub fn measure_all(&self, size: impl Fn(&M) -> usize) -> usize {
        self.by_partition
            .borrow()
            .values()
            .filter_map(|it| it.runtime().peek(&size))
            .sum()
    }

    /// Runs `list` on every coordinator and joins the results. A coordinator that answers `NOT_COORDINATOR` is skipped.
    /// Any other error, such as `COORDINATOR_LOAD_IN_PROGRESS`, fails the whole call.
    pub async fn gather<T>(&self, list: impl Fn(&M) -> Vec<T>) -> Result<Vec<T>, ErrorCode> {
        let mut all = Vec::new();
        for runtime in self.runtimes() {
            match runtime.run(|state_machine, _| list(state_machine)).await {
                Err(ErrorCode::NOT_COORDINATOR) => {}
                listed => all.extend(listed?),
            }
            E::yield_if_needed().await;
        }
        Ok(all)
    }

    /// Runs an operation on the coordinator of `key`. See [`CoordinatorRuntime::run`].
    pub async fn run<T>(
        &self,
        key: &str,
        operation: impl FnOnce(&mut M, &mut M::Context<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.runtime_for(key)?.run(operation).await
    }
}
