//! Owns a shard's replicas, like Kafka's `ReplicaManager`. `assignment.rs` and `opening.rs` open and close them.

use std::cell::{Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::activity::ActivityTracker;
use super::local_topics::LocalTopics;
use super::node_lease::Lease;
use super::replica::Replica;
use super::shard_disks::ShardDisks;
use crate::broker::state::{Counter, Lifecycle, Meters};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::protocol::ids::{BrokerId, ShardId};
use crate::runtime::env::{Env, Signal};
use crate::storage::log::{Log, Storage};

/// Lets the coordinators, which are built on replicas, follow the leadership of those replicas.
pub trait LeadershipListener<E: Env> {
    /// Handles a possible change in the replicas' roles. It is called after each metadata image, and when `LogRepairer`
    /// closes or reopens a log.
    fn on_leadership_change(&self, topics: &LocalTopics<E>);

    /// Handles an expired lease. It is called repeatedly while the node has no lease from the voters.
    fn on_lease_expired(&self);
}

/// The replicas of one shard, with the parts of the shard that they need.
pub struct ReplicaManager<E: Env> {
    pub(super) shard_id: ShardId,
    pub(super) broker_id: BrokerId,
    pub(super) config: Arc<NodeConfig>,
    pub disks: ShardDisks<E>,
    /// The first of the storages in `disks`, for the fields that they all share.
    pub(super) storage: Rc<Storage<E>>,
    pub(super) lifecycle: Rc<Lifecycle>,
    pub(super) meters: Rc<Meters>,
    pub(super) listener: Rc<dyn LeadershipListener<E>>,
    pub(super) topics: RefCell<LocalTopics<E>>,
    /// The signal that the replicas have applied another metadata image.
    pub image_applied: Signal,
    /// The node's lease, which all its shards share.
    pub lease: Arc<Lease>,
    /// A counter that rises each time `run_lease_watcher` finds the lease expired. A consumer's fetch that is waiting
    /// for records (`api/fetch/wait.rs`) then looks its partitions up again, which checks the lease.
    pub lease_expirations: Counter,
    pub activity: ActivityTracker<E>,
}

impl<E: Env> ReplicaManager<E> {
    pub fn new(
        shard_id: ShardId,
        config: Arc<NodeConfig>,
        disks: ShardDisks<E>,
        lease: Arc<Lease>,
        lifecycle: Rc<Lifecycle>,
        meters: Rc<Meters>,
        listener: Rc<dyn LeadershipListener<E>>,
    ) -> Self {
        Self {
            shard_id,
            broker_id: BrokerId::of(config.node_id, shard_id),
            config,
            storage: disks.storages[0].clone(),
            disks,
            lifecycle,
            meters,
            listener,
            topics: RefCell::default(),
            image_applied: Signal::default(),
            lease,
            lease_expirations: Counter::default(),
            activity: ActivityTracker::default(),
        }
    }

    #[inline]
    pub fn topics(&self) -> Ref<'_, LocalTopics<E>> {
        self.topics.borrow()
    }

    /// Returns the metadata image that the replicas act on. It may be ahead of the published image, from which clients
    /// are answered.
    pub fn applied_image(&self) -> Arc<Image> {
        self.topics().applied_image.clone()
    }

    /// Returns a snapshot of the open logs, for a loop that awaits while the topics may change.
    pub(super) fn logs(&self) -> Vec<Rc<Log<E>>> {
        self.topics().logs().collect()
    }

    /// Gives a log that has been opened again its topic's current settings, which may have changed meanwhile.
    pub(super) fn reconfigure(&self, replica: &Replica<E>) {
        let image = self.applied_image();
        if let Some((log, topic)) = replica.log().zip(image.topic_by_id(replica.key.topic_id)) {
            let defaults = image
                .layers(self.config.node_id, &self.config.settings)
                .settings();
            log.reconfigure(topic.log_settings(&defaults));
        }
    }

    pub(super) fn notify_leadership_change(&self) {
        self.listener.on_leadership_change(&self.topics());
    }
}
