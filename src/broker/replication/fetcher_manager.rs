//! Keeps one fetcher running for each broker that leads a partition that this shard follows.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::Replication;
use super::fetcher::run_fetcher;
use crate::broker::replicas::{DirtyPartitions, Replica};
use crate::broker::state::Phase;
use crate::metadata::Image;
use crate::protocol::ids::{BrokerId, NodeEpoch, TopicIdPartition};
use crate::runtime::env::{Env, TaskGroup, race};

type ReplicasByKey<E> = BTreeMap<TopicIdPartition, Rc<Replica<E>>>;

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
    pub replicas: RefCell<ReplicasByKey<E>>,
    /// The partitions for which the fetcher may have to send or withdraw a replica fetch.
    pub dirty: Rc<DirtyPartitions>,
}

impl<E: Env> FetcherAssignment<E> {
    /// Replaces the replicas, and has the fetcher look at both the old and the new ones.
    fn set_replicas(&self, replicas: ReplicasByKey<E>) {
        let previous = self.replicas.replace(replicas);
        previous
            .keys()
            .chain(self.replicas.borrow().keys())
            .for_each(|key| self.dirty.add(*key));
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
        let mut assignments = BTreeMap::<FetcherKey, Rc<FetcherAssignment<E>>>::new();
        while !self.lifecycle.is_stopping() {
            let image = self.image();
            let settings = image
                .layers(self.config.node_id, &self.config.settings)
                .settings();
            self.leader_throttle.set_rate(settings.leader_throttle_bytes);
            self.follower_throttle.set_rate(settings.follower_throttle_bytes);

            let wanted = self.followers_by_leader(&image);
            for (_, unwanted) in assignments.extract_if(.., |key, _| !wanted.contains_key(key)) {
                unwanted.set_replicas(ReplicasByKey::new());
            }
            for (key, replicas) in wanted {
                let assignment = assignments
                    .entry(key)
                    .or_insert_with(|| self.spawn_fetcher(key.leader, &tasks));
                assignment.set_replicas(replicas);
            }
            race(
                self.replicas
                    .image_applied
                    .until(|| self.has_image_changed(&image)),
                self.lifecycle.reached(Phase::Stopping),
            )
            .await;
        }
        assignments
            .values()
            .for_each(|assignment| assignment.set_replicas(ReplicasByKey::new()));
        tasks.until_all_ended().await;
    }

    /// Groups the shard's replicas by their leader, leaving out those with no leader on another node.
    fn followers_by_leader(&self, image: &Image) -> BTreeMap<FetcherKey, ReplicasByKey<E>> {
        let mut followers = BTreeMap::<_, ReplicasByKey<E>>::new();
        for replica in self.replicas.topics().replicas() {
            let state = replica.state();
            if let Some(node) = image
                .nodes
                .get(&state.leader)
                .filter(|node| node.id != self.config.node_id)
            {
                let key = FetcherKey {
                    leader: state.leader_broker(),
                    node_epoch: node.epoch,
                };
                followers
                    .entry(key)
                    .or_default()
                    .insert(replica.key, replica.clone());
            }
        }
        followers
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
