//! Keeps one fetcher running for each broker that leads a partition that this shard follows.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::Replication;
use super::fetcher::run_fetcher;
use crate::broker::replicas::{DirtyPartitions, Replica};
use crate::broker::state::Phase;
use crate::metadata::Image;
use crate::protocol::ids::{BrokerId, NodeEpoch, TopicIdPartition};
use crate::runtime::env::{Env, TaskGroup, race};

type Assignments<E> = BTreeMap<FetcherKey, Rc<FetcherAssignment<E>>>;

/// One run of a leading broker. A leader that has restarted has a new node epoch, and so gets a new connection at once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FetcherKey {
    leader: BrokerId,
    node_epoch: NodeEpoch,
}

/// The partitions that one fetcher copies, which all have the same leading broker.
pub(super) struct FetcherAssignment<E: Env> {
    pub leader: BrokerId,
    /// The replicas that follow `leader`. The fetcher ends when none is left.
    pub replicas: RefCell<BTreeMap<TopicIdPartition, Rc<Replica<E>>>>,
    /// The partitions for which the fetcher may have to send or withdraw a replica fetch.
    pub dirty: Rc<DirtyPartitions>,
}

impl<E: Env> FetcherAssignment<E> {
    fn insert(&self, replica: Rc<Replica<E>>) {
        self.dirty.add(replica.key);
        self.replicas.borrow_mut().insert(replica.key, replica);
    }

    fn remove(&self, key: TopicIdPartition) {
        if self.replicas.borrow_mut().remove(&key).is_some() {
            self.dirty.add(key);
            self.dirty.added.notify();
        }
    }

    /// Removes all replicas, which ends the fetcher.
    fn clear(&self) {
        self.replicas.take();
        self.dirty.added.notify();
    }

    pub fn is_empty(&self) -> bool {
        self.replicas.borrow().is_empty()
    }

    pub async fn until_empty(&self) {
        self.dirty.added.until(|| self.is_empty()).await;
    }
}

impl<E: Env> Replication<E> {
    /// Starts and stops fetchers as the metadata changes. Once the shard begins to stop, this waits for every fetcher
    /// to end, so that none is still changing a log when the logs are closed.
    pub(super) async fn run_fetchers(self: &Rc<Self>) {
        let tasks = TaskGroup::default();
        let mut assignments = Assignments::new();
        let mut image = Arc::<Image>::default();
        while !self.lifecycle.is_stopping() {
            let previous = std::mem::replace(&mut image, self.image());
            let settings = image
                .layers(self.config.node_id, &self.config.settings)
                .settings();
            self.leader_throttle.set_rate(settings.leader_throttle_bytes);
            self.follower_throttle.set_rate(settings.follower_throttle_bytes);
            self.reassign(&mut assignments, &previous, &image, &tasks);
            drop(previous);
            race(
                self.replicas
                    .image_applied
                    .until(|| self.has_image_changed(&image)),
                self.lifecycle.reached(Phase::Stopping),
            )
            .await;
        }
        assignments.values().for_each(|assignment| assignment.clear());
        tasks.until_all_ended().await;
    }

    /// Moves the replicas that are affected by the change from `previous` to `image` to their leaders' fetchers.
    /// `image` must be the applied image.
    fn reassign(
        self: &Rc<Self>,
        assignments: &mut Assignments<E>,
        previous: &Image,
        image: &Image,
        tasks: &TaskGroup,
    ) {
        let affected = self.replicas.topics().replicas_affected_since(previous);
        // The changed partitions include those that have left the shard, and so have no replica here any more.
        let changed = image.partitions_changed_since(previous).into_iter();
        for key in changed.chain(affected.iter().map(|replica| replica.key)) {
            let old_fetcher = self.fetcher_for(key, previous);
            if let Some(assignment) = old_fetcher.and_then(|fetcher| assignments.get(&fetcher)) {
                assignment.remove(key);
            }
        }
        for replica in affected {
            if let Some(fetcher) = self.fetcher_for(replica.key, image) {
                assignments
                    .entry(fetcher)
                    .or_insert_with(|| self.spawn_fetcher(fetcher.leader, tasks))
                    .insert(replica);
            }
        }
        assignments.retain(|_, assignment| !assignment.is_empty());
    }

    /// Returns the fetcher that copies a partition as of `image`, or `None` unless another node leads the partition.
    fn fetcher_for(&self, key: TopicIdPartition, image: &Image) -> Option<FetcherKey> {
        let partition = image.partition(key)?;
        let node = image.nodes.get(&partition.leader)?;
        (node.id != self.config.node_id).then(|| FetcherKey {
            leader: partition.leader_broker(),
            node_epoch: node.epoch,
        })
    }

    /// Starts a fetcher. The caller must fill the returned assignment before it yields, or the fetcher ends at once.
    fn spawn_fetcher(self: &Rc<Self>, leader: BrokerId, tasks: &TaskGroup) -> Rc<FetcherAssignment<E>> {
        let assignment = Rc::new(FetcherAssignment {
            leader,
            replicas: RefCell::default(),
            dirty: Rc::default(),
        });
        let replication = self.clone();
        let task_assignment = assignment.clone();
        tasks.spawn::<E>(async move || run_fetcher(&replication, &task_assignment).await);
        assignment
    }
}
