//! Makes the shard's replicas match the metadata: closes and deletes some logs, and opens others.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::local_topics::LocalTopic;
use super::replica::{PartitionKey, Replica};
use super::replica_manager::ReplicaManager;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, Topic};
use crate::runtime::env::Env;
use crate::storage::log::{InventoryEntry, Log, partition_dir, remove_partition_dirs};

/// How many logs are opened, synced or closed at once.
pub(in crate::broker) const LOGS_AT_ONCE: usize = 8;

/// A log that its previous shard could not close whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnclosedLog {
    key: PartitionKey,
    /// The inventory's entry, if the log has lost records. Any other log stays offline until a restart.
    lost: Option<InventoryEntry>,
}

impl<E: Env> ReplicaManager<E> {
    /// Closes the logs that move to another shard, and deletes those that leave the node. It gives the
    /// ones that could not be closed whole.
    pub(in crate::broker) async fn close_replicas(&self, image: &Image) -> Vec<UnclosedLog> {
        let is_changed = |hosted: &&Rc<LocalTopic<E>>| {
            image.topic_by_id(hosted.topic.id).is_none_or(|now| !Arc::ptr_eq(now, &hosted.topic))
        };
        let changed: Vec<_> = self.topics().hosted().filter(is_changed).cloned().collect();
        let node = self.config.node_id;
        let mut moving = Vec::new();
        let mut dirs = Vec::new();
        for hosted in changed {
            let topic = image.topic_by_id(hosted.topic.id);
            if topic.is_none() {
                self.topics.borrow_mut().remove(&hosted.topic);
            }
            for replica in hosted.replicas.iter().flatten().filter(|replica| replica.is_here()) {
                let index = replica.key.1 as usize;
                match topic.map(|topic| &topic.partitions[index]) {
                    Some(partition) if partition.broker_on(node) == self.broker_id => {}
                    Some(partition) if partition.has_replica_on(node) => {
                        moving.push((replica.clone(), partition))
                    }
                    partition => {
                        if let Some(log) = replica.leave(partition).await {
                            self.give_up(&log, partition.is_none()).await;
                        }
                        self.storage.inventory.remove(replica.key);
                        dirs.push(partition_dir(&self.config.data_dir, &hosted.topic.name, index));
                    }
                }
            }
        }
        if !dirs.is_empty() {
            remove_partition_dirs::<E>(&self.config.data_dir, dirs).await;
        }
        let closing = moving.iter().map(async |(replica, partition)| {
            if close(replica, Some(partition)).await == Closed::Whole {
                self.storage.inventory.remove(replica.key);
                return None;
            }
            let lost = self.storage.inventory.get(replica.key).filter(|_| replica.is_lost());
            Some(UnclosedLog { key: replica.key, lost })
        });
        let unclosed: Vec<_> = stream::iter(closing).buffered(LOGS_AT_ONCE).collect().await;
        unclosed.into_iter().flatten().collect()
    }

    /// Stops all work on a log whose directory is about to be removed, and keeps a replay from bringing it back.
    async fn give_up(&self, log: &Log<E>, is_topic_deleted: bool) {
        log.abandon().await;
        let journal = &self.storage.journal;
        let forgotten = match is_topic_deleted {
            true => journal.forget_deleted(log.id()).await,
            false if log.has_used_journal() => journal.void_entries_of(log.id()).await.map(drop),
            false => Ok(()),
        };
        // The entries stay harmless after a failure: they are voided before the partition is opened here again.
        forgotten.unwrap_or_else(|error| tracing::error!("{error}"));
    }

    /// Opens the logs that `image` puts on this shard, but for `broken`, and gives every replica its role.
    pub(in crate::broker) async fn open_replicas(&self, image: &Arc<Image>, broken: &[UnclosedLog]) {
        let before = self.applied_image();
        let node = self.config.node_id;
        let have_defaults_changed =
            [None, Some(node)].iter().any(|&of| image.broker_overrides(of) != before.broker_overrides(of));
        let defaults = image.layers(node, &self.config.settings).settings();
        let mut changed = Vec::new();
        for topic in image.topics.values() {
            let before = self.topics().with_id(topic.id).ok();
            if have_defaults_changed
                || before.as_ref().is_none_or(|before| !Arc::ptr_eq(&before.topic, topic))
            {
                changed.push((topic, before));
            }
        }
        let partitions = changed.iter().flat_map(|(topic, before)| {
            let settings = TopicSettings::new(&defaults, &topic.overrides);
            (0..topic.partitions.len())
                .map(move |index| self.replica_for(topic, index, settings, before.as_deref(), broken))
        });
        let mut replicas =
            stream::iter(partitions).buffered(LOGS_AT_ONCE).collect::<Vec<_>>().await.into_iter();
        let mut topics = self.topics.borrow_mut();
        for (topic, before) in &changed {
            let replicas = replicas.by_ref().take(topic.partitions.len()).collect();
            let traffic = before.as_ref().map_or_else(Rc::default, |before| before.traffic.clone());
            topics.insert(LocalTopic {
                topic: Arc::clone(topic),
                broker_id: self.broker_id,
                replicas,
                traffic,
            });
        }
        topics.applied_image = image.clone();
        drop(topics);
        self.notify_leadership_change();
        self.image_applied.notify();
    }

    async fn replica_for(
        &self,
        topic: &Topic,
        index: usize,
        settings: TopicSettings,
        before: Option<&LocalTopic<E>>,
        broken: &[UnclosedLog],
    ) -> Option<Rc<Replica<E>>> {
        let partition = &topic.partitions[index];
        let key = (topic.id, index as u32);
        if partition.broker_on(self.config.node_id) != self.broker_id {
            return None;
        }
        let may_have_been_open = before.is_some_and(|before| index < before.replicas.len());
        let unclosed = broken.iter().find(|unclosed| unclosed.key == key);
        if let Some(held) = unclosed.and_then(|unclosed| unclosed.lost) {
            self.storage.inventory.insert(held);
        }
        let replica = match before.and_then(|before| before.replicas.get(index)?.clone()) {
            Some(replica) if replica.is_open_or_opening() || !self.can_refill(partition) => replica,
            None if unclosed.is_some_and(|unclosed| unclosed.lost.is_none()) => {
                Replica::new(key, self.broker_id, self.lease.clone(), None)
            }
            old => {
                old.as_ref().inspect(|old| old.health.remove_replaced_dir::<E>());
                let is_lost = old.is_some_and(|old| old.is_lost());
                Box::pin(self.open_replica((topic, index), settings, may_have_been_open, is_lost)).await
            }
        };
        if partition.has_just_accepted_loss() && partition.leader == self.config.node_id {
            replica.note_accepted_loss(partition, &self.storage);
        }
        self.meters.record_partition_change(self.broker_id, &replica.state(), partition);
        replica.assign(partition).await;
        replica.log().inspect(|log| log.reconfigure(settings));
        E::yield_if_needed().await;
        Some(replica)
    }

    /// Syncs and closes every log and then the journal, and says how that went for each log.
    pub async fn close_logs(&self) -> Vec<Closed> {
        let replicas: Vec<_> = self.topics().replicas().cloned().collect();
        let closing = stream::iter(replicas.iter().map(|replica| close(replica, None)));
        let mut closed: Vec<_> = closing.buffer_unordered(LOGS_AT_ONCE).collect().await;
        if let Err(error) = self.storage.inventory.store::<E>().await {
            tracing::error!("{error}");
            closed.push(Closed::Failed);
        }
        if let Err(error) = self.storage.journal.close().await {
            tracing::error!("{error}; the next start replays the journal");
        }
        closed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    Whole,
    /// It was offline already.
    Failed,
    /// Records that had been acknowledged may not be on the disk.
    Unsynced,
}

async fn close<E: Env>(replica: &Replica<E>, successor: Option<&Partition>) -> Closed {
    let Some(log) = replica.leave(successor).await else { return Closed::Failed };
    let was_online = log.is_online();
    match log.close().await {
        Ok(()) if was_online => Closed::Whole,
        Ok(()) => Closed::Failed,
        Err(error) => {
            tracing::error!("{error}");
            Closed::Unsynced
        }
    }
}
