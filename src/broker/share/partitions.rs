//! Holds a shard's [`SharePartition`]s, keeps them in step with its leadership, and sees to the consequences of each
//! change to one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::partition::SharePartition;
use super::sessions::ShareSessions;
use crate::broker::replicas::{PartitionLookupError, ReplicaManager, Role};
use crate::broker::state::Lifecycle;
use crate::config::{NodeConfig, OffsetReset};
use crate::coordinator::share::{Deliveries, DeliveryRules};
use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::{Env, Signal};

/// The settings of a group that its fetches and acknowledgements need.
#[derive(Clone, Copy)]
pub struct ShareSettings {
    pub rules: DeliveryRules,
    pub reads_committed: bool,
    pub offset_reset: OffsetReset,
}

impl ShareSettings {
    pub fn lock_duration_ms(&self) -> i32 {
        self.rules.lock_duration.as_millis() as i32
    }
}

type ByGroup<E> = BTreeMap<Rc<str>, Rc<SharePartition<E>>>;

pub struct SharePartitions<E: Env> {
    config: Arc<NodeConfig>,
    pub(super) lifecycle: Rc<Lifecycle>,
    pub(super) replicas: Rc<ReplicaManager<E>>,
    /// Every stored group of each partition that the shard leads. A partition whose log is offline has no groups here,
    /// and is listed so that they are loaded once the log is back.
    loaded: RefCell<BTreeMap<TopicIdPartition, ByGroup<E>>>,
    pub sessions: RefCell<ShareSessions>,
    /// No lock expires before this.
    pub(super) next_expiry: Cell<Option<Instant>>,
    /// The partitions that need a task to write their dead letters.
    pub(super) with_new_dead_letters: RefCell<Vec<Rc<SharePartition<E>>>>,
    /// Notified when one of the last two fields has changed.
    pub(super) has_work: Signal,
}

impl<E: Env> SharePartitions<E> {
    pub fn new(config: Arc<NodeConfig>, lifecycle: Rc<Lifecycle>, replicas: Rc<ReplicaManager<E>>) -> Self {
        Self {
            sessions: ShareSessions::new(config.settings.max_share_sessions).into(),
            config,
            lifecycle,
            replicas,
            loaded: RefCell::default(),
            next_expiry: Cell::new(None),
            with_new_dead_letters: RefCell::default(),
            has_work: Signal::default(),
        }
    }

    pub fn settings_of(&self, group: &str) -> ShareSettings {
        let topics = self.replicas.topics();
        let settings = topics.applied_image.group_settings(group, &self.config.settings);
        ShareSettings {
            rules: DeliveryRules {
                lock_duration: Duration::from_millis(settings.record_lock_duration_ms as u64),
                delivery_count_limit: settings.delivery_count_limit as u8,
                max_record_locks: settings.max_record_locks,
                allows_renewal: settings.allows_renewal,
                has_dead_letter_topic: settings.dead_letter_topic.is_some(),
            },
            reads_committed: settings.reads_committed,
            offset_reset: settings.offset_reset,
        }
    }

    /// Returns a group's state in a partition that this shard leads, or `None` if the group's coordinator has not given
    /// it that partition.
    pub fn find(
        &self,
        group: &str,
        key: TopicIdPartition,
    ) -> Result<Option<Rc<SharePartition<E>>>, PartitionLookupError> {
        let topic = self.replicas.topics().with_id(key.topic_id)?;
        topic.leader(key.index, LeaderEpoch::NONE)?;
        Ok(self.get_or_load(key, group))
    }

    pub(super) fn get_or_load(&self, key: TopicIdPartition, group: &str) -> Option<Rc<SharePartition<E>>> {
        self.get(key, group).or_else(|| {
            // Reloading visits all of the partition's groups, which a request for an unknown one must not cause.
            self.replicas.topics().replica(key)?.log()?.share_state(group)?;
            self.reload(key);
            self.get(key, group)
        })
    }

    pub(super) fn get(&self, key: TopicIdPartition, group: &str) -> Option<Rc<SharePartition<E>>> {
        let loaded = self.loaded.borrow();
        loaded.get(&key)?.get(group).filter(|it| it.is_current()).cloned()
    }

    /// Drops the partition's states that are no longer current, and loads those that are missing. They are loaded before
    /// any consumer asks, since they may have dead letters to write, and the metrics show their backlog.
    pub(super) fn reload(&self, key: TopicIdPartition) {
        let mut loaded = self.loaded.borrow_mut();
        let mut groups = loaded.remove(&key).unwrap_or_default();
        groups.retain(|_, partition| partition.is_current());
        let Some(replica) = self
            .replicas
            .topics()
            .replica(key)
            .filter(|replica| replica.leads())
        else {
            return;
        };
        // A log that has just been reopened has no role yet.
        let log = replica
            .log()
            .filter(|_| replica.leadership.role() != Role::Follower);
        for stored in log.iter().flat_map(|log| log.share_states()) {
            if !groups.contains_key(stored.group_id.as_str())
                && let Some(leader) = replica.online()
                && let Some(partition) = SharePartition::load(leader, &stored.group_id).map(Rc::new)
            {
                self.schedule_work(&partition);
                groups.insert(partition.group.clone(), partition);
            }
        }
        if !groups.is_empty() || log.is_none() {
            loaded.insert(key, groups);
        }
    }

    /// Reloads the partitions whose log has closed or opened.
    pub(super) fn reload_outdated(&self) {
        let is_outdated =
            |groups: &ByGroup<E>| groups.is_empty() || groups.values().any(|it| !it.is_current());
        let outdated: Vec<_> = (self.loaded.borrow().iter())
            .filter_map(|(key, groups)| is_outdated(groups).then_some(*key))
            .collect();
        outdated.into_iter().for_each(|key| self.reload(key));
    }

    pub(super) fn all(&self) -> Vec<Rc<SharePartition<E>>> {
        let loaded = self.loaded.borrow();
        let all = loaded.values().flat_map(BTreeMap::values);
        all.filter(|partition| partition.is_current()).cloned().collect()
    }

    /// Changes a partition's deliveries, and stores them. That is not committed yet when this returns.
    pub fn update<T>(
        &self,
        partition: &Rc<SharePartition<E>>,
        change: impl FnOnce(&mut Deliveries) -> T,
    ) -> Result<T, ApiError> {
        if !partition.is_current() {
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into());
        }
        let mut deliveries = partition.deliveries.borrow_mut();
        let delivered_before = deliveries.counts.delivered;
        let result = change(&mut deliveries);
        let has_delivered = deliveries.counts.delivered > delivered_before;
        drop(deliveries);
        // An acquisition leaves nothing new to acquire, and the first fetch is the one that has made it.
        if !has_delivered {
            partition.fetches.wake_first();
        }
        self.schedule_work(partition);
        partition.store().map(|()| result)
    }

    /// Gives a group that has not read the partition yet its start offset.
    pub fn start(&self, partition: &Rc<SharePartition<E>>, offset: Offset) -> Result<(), ApiError> {
        partition.is_started.set(true);
        self.update(partition, |deliveries| {
            *deliveries = Deliveries::starting_at(offset)
        })
    }

    /// Tells the tasks in `tasks.rs` of the partition's locks and dead letters.
    pub(super) fn schedule_work(&self, partition: &Rc<SharePartition<E>>) {
        if let Some(expiry) = partition.deliveries.borrow().next_expiry()
            && self.next_expiry.get().is_none_or(|next| expiry < next)
        {
            self.next_expiry.set(Some(expiry));
            self.has_work.notify();
        }
        if partition.has_dead_letters() && !partition.has_dead_letter_writer.replace(true) {
            self.with_new_dead_letters.borrow_mut().push(partition.clone());
            self.has_work.notify();
        }
    }
}
