//! Makes the shard's replicas match the metadata: closes and deletes some logs, and opens others.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::{Hosted, PartitionKey, Replica, Shard};
use crate::config::TopicSettings;
use crate::env::Env;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::{Log, LogError, LogId, partition_dir, remove_partition_dirs, set_aside};
use crate::metadata::{Image, OFFSETS_TOPIC, Partition, TRANSACTIONS_TOPIC, Topic};

/// How many logs are opened, synced or closed at once.
pub(super) const LOGS_AT_ONCE: usize = 8;

impl<E: Env> Shard<E> {
    /// Closes the logs that move to another shard, and deletes those that leave the node. It gives the
    /// ones that could not be closed whole, which their new shard must not open.
    pub(super) async fn release(&self, image: &Image) -> Vec<PartitionKey> {
        let is_changed = |hosted: &&Rc<Hosted<E>>| {
            image.topic_by_id(hosted.topic.id).is_none_or(|now| !Arc::ptr_eq(now, &hosted.topic))
        };
        let changed: Vec<_> = self.topics().hosted().filter(is_changed).cloned().collect();
        let (node, mut moving, mut dirs) = (self.config.node_id, Vec::new(), Vec::new());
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
                        dirs.push(partition_dir(&self.config.data_dir, &hosted.topic.name, index));
                    }
                }
            }
        }
        if !dirs.is_empty() {
            remove_partition_dirs::<E>(&self.config.data_dir, dirs).await;
        }
        let closing = moving
            .iter()
            .map(async |(replica, partition)| (replica.key, close(replica, Some(partition)).await));
        let closed: Vec<_> = stream::iter(closing).buffered(LOGS_AT_ONCE).collect().await;
        closed.into_iter().filter(|(_, how)| *how != Closed::Whole).map(|(key, _)| key).collect()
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
    pub(super) async fn host(&self, image: &Arc<Image>, broken: &[PartitionKey]) {
        let (before, node) = (self.topics().image.clone(), self.config.node_id);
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
            topics.insert(Hosted { topic: Arc::clone(topic), broker_id: self.broker_id, replicas, traffic });
        }
        topics.image = image.clone();
        drop(topics);
        self.coordinate(image);
        self.topics_changed.notify();
    }

    async fn replica_for(
        &self,
        topic: &Topic,
        index: usize,
        settings: TopicSettings,
        before: Option<&Hosted<E>>,
        broken: &[PartitionKey],
    ) -> Option<Rc<Replica<E>>> {
        let (partition, key) = (&topic.partitions[index], (topic.id, index as u32));
        if partition.broker_on(self.config.node_id) != self.broker_id {
            return None;
        }
        let replica = match before.and_then(|before| before.replicas.get(index)?.clone()) {
            Some(replica) if replica.has_opened() || !self.can_refill(partition) => replica,
            None if broken.contains(&key) => Replica::new(key, self.broker_id, None),
            _ => {
                let may_have_been_open = before.is_some_and(|before| index < before.replicas.len());
                let log = Box::pin(self.open(topic, index, settings, may_have_been_open)).await;
                Replica::new(key, self.broker_id, log)
            }
        };
        self.meters.note_change(self.broker_id, &replica.state(), partition);
        replica.assign(partition).await;
        replica.log().inspect(|log| log.reconfigure(settings));
        E::yield_if_needed().await;
        Some(replica)
    }

    /// Whether nothing rests on this node's copy, and a leader can send it all again.
    fn can_refill(&self, partition: &Partition) -> bool {
        partition.has_leader() && !partition.is_trusted(self.config.node_id)
    }

    /// If the partition `may_have_been_open` on some shard since the node started, a journal may still have its entries.
    async fn open(
        &self,
        topic: &Topic,
        index: usize,
        settings: TopicSettings,
        may_have_been_open: bool,
    ) -> Option<Rc<Log<E>>> {
        let (name, partition) = (&topic.name, &topic.partitions[index]);
        let dir = partition_dir(&self.config.data_dir, name, index);
        let open = async || {
            let mut id = LogId::first(topic.id, index as u32);
            if may_have_been_open {
                id = self.storage.journal.void_entries_of(id).await?;
            }
            Log::open(&self.storage, dir.clone(), id, settings).await
        };
        let opened = match open().await {
            Err(damage @ LogError::Damaged { .. }) if self.can_refill(partition) => {
                async {
                    set_aside::<E>(&dir, &format!("will be copied from its leader again, since {damage}"))
                        .await?;
                    open().await
                }
                .await
            }
            // It may date from an earlier assignment, and tombstones have not waited for it since.
            Ok(log)
                if settings.compacts
                    && !log.is_new
                    && partition.is_filling(self.config.node_id)
                    && self.can_refill(partition) =>
            {
                log.restart_at(Offset(0)).await
            }
            opened => opened,
        };
        let report = |error: &_| {
            tracing::error!(
                "{error}; partition {name}-{index} is offline, and its segments are left as they are"
            )
        };
        let log = opened.inspect_err(report).ok()?;
        if log.is_new && partition.replicas.len() == 1 && partition.leader_epoch > LeaderEpoch(0) {
            tracing::error!(
                "the directory of partition {name}-{index} is missing, so it starts empty; unless a power cut came \
                 before its first sync, records are lost"
            );
        }
        Some(log)
    }

    /// Runs a coordinator for each partition of an internal topic that the shard leads.
    fn coordinate(&self, image: &Arc<Image>) {
        let led = |topic| {
            let hosted = self.topics().named(topic).ok().filter(|_| !self.is_stopping());
            let replicas = hosted
                .iter()
                .flat_map(|hosted| hosted.replicas.iter().flatten())
                .filter(|replica| replica.leads());
            replicas
                .filter_map(|replica| {
                    Some((replica.key.1 as usize, (replica.online()?, replica.state().leader_epoch)))
                })
                .collect()
        };
        self.groups.follow(image, led(OFFSETS_TOPIC));
        self.transactions.follow(image, led(TRANSACTIONS_TOPIC));
    }

    /// The logs as they are now, for a loop that awaits while the table may change.
    pub(super) fn logs(&self) -> Vec<Rc<Log<E>>> {
        self.topics().logs().collect()
    }

    /// Syncs and closes every log and then the journal, and says how that went for each log.
    pub async fn close_logs(&self) -> Vec<Closed> {
        let replicas: Vec<_> = self.topics().replicas().cloned().collect();
        let closing = stream::iter(replicas.iter().map(|replica| close(replica, None)));
        let closed = closing.buffer_unordered(LOGS_AT_ONCE).collect().await;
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
