//! Keeps one fetcher running for each broker that leads a partition that this shard follows.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::Replication;
use crate::broker::replicas::{Agenda, PartitionKey, Replica};
use crate::broker::state::Phase;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{Env, TaskGroup, race};

type Followed<E> = BTreeMap<PartitionKey, Rc<Replica<E>>>;

/// A leading broker, and what this shard takes from it.
pub(super) struct Source<E: Env> {
    pub leader: BrokerId,
    /// Empty once nothing is followed from there any more.
    pub replicas: RefCell<Followed<E>>,
    pub agenda: Rc<Agenda>,
}

impl<E: Env> Source<E> {
    fn set(&self, replicas: Followed<E>) {
        let before = self.replicas.replace(replicas);
        before.keys().chain(self.replicas.borrow().keys()).for_each(|key| self.agenda.add(*key));
        self.agenda.filled.notify();
    }

    pub fn is_over(&self) -> bool {
        self.replicas.borrow().is_empty()
    }
}

impl<E: Env> Replication<E> {
    /// Ends when the shard stops and every fetcher has ended, so that none is still changing a log.
    pub(super) async fn keep_fetching(self: &Rc<Self>) {
        let running = TaskGroup::default();
        // By broker and node epoch, so that a leader that has restarted gets a new connection at once.
        let mut sources = BTreeMap::<(BrokerId, u64), Rc<Source<E>>>::new();
        while !self.lifecycle.is_stopping() {
            let image = self.image();
            let settings = image.layers(self.config.node_id, &self.config.settings).settings();
            self.sending.set_rate(settings.leader_throttle_bytes);
            self.receiving.set_rate(settings.follower_throttle_bytes);

            let mut wanted = BTreeMap::<_, Followed<E>>::new();
            for replica in self.replicas.topics().replicas() {
                let state = replica.state();
                if let Some(leader) =
                    image.nodes.get(&state.leader).filter(|leader| leader.id != self.config.node_id)
                {
                    wanted
                        .entry((state.leader_broker(), leader.epoch))
                        .or_default()
                        .insert(replica.key, replica.clone());
                }
            }
            sources
                .extract_if(.., |key, _| !wanted.contains_key(key))
                .for_each(|(_, gone)| gone.set(Followed::new()));
            for (key, replicas) in wanted {
                let start = || {
                    let source = Rc::new(Source {
                        leader: key.0,
                        replicas: RefCell::default(),
                        agenda: Rc::default(),
                    });
                    let replication = self.clone();
                    let fetched = source.clone();
                    running.spawn::<E>(async move || replication.fetch_from(&fetched).await);
                    source
                };
                sources.entry(key).or_insert_with(start).set(replicas);
            }
            race(
                self.replicas.image_applied.until(|| self.has_other_image(&image)),
                self.lifecycle.reached(Phase::Stopping),
            )
            .await;
        }
        sources.values().for_each(|source| source.set(Followed::new()));
        running.until_all_ended().await;
    }
}
