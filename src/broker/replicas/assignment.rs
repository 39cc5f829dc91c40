//! Makes a shard's replicas match a metadata image. It closes or deletes the logs that leave the shard, and opens those
//! that arrive.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, future, stream};

use super::local_topics::LocalTopic;
use super::opening::LogToOpen;
use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, Topic, TopicChange};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::runtime::env::Env;
use crate::storage::SharedSync;
use crate::storage::log::{InventoryEntry, Log, LogError, partition_dir, remove_partition_dirs};

/// How many logs a serving shard opens at once, closes at once for a move, and syncs at once in its periodic flush.
/// This leaves most of the kernel's workers to the partitions that are in use.
pub(in crate::broker) const LOGS_AT_ONCE: usize = 8;
/// How many logs a starting shard opens at once. Their directories are read together, which makes a start much cheaper.
const OPENS_AT_START: usize = 32;

/// A log that is moving between shards, and that its previous shard failed to close cleanly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnclosedLog {
    key: TopicIdPartition,
    /// If the log has lost records, the inventory entry that says how far it had reached. If this is `None`, the log
    /// has failed in another way, and the new shard starts with the replica offline.
    lost: Option<InventoryEntry>,
}

impl<E: Env> ReplicaManager<E> {
    /// Closes the logs that `image` moves to another shard of this node, and deletes those that leave the node. Returns
    /// the moving logs that could not be closed cleanly.
    pub(in crate::broker) async fn close_replicas(&self, image: &Image) -> Vec<UnclosedLog> {
        let before = self.applied_image();
        let node = self.config.node_id;
        let mut moving = Vec::new();
        let dirs = &self.disks.dirs;
        let mut dirs_to_remove = BTreeMap::<_, Vec<_>>::new();
        for change in image.topic_changes_since(&before) {
            let Ok(local_topic) = self.topics().with_id(change.topic().id) else {
                continue;
            };
            let topic = image.topic_by_id(local_topic.topic.id);
            if topic.is_none() {
                self.topics.borrow_mut().remove(&local_topic.topic);
            }
            for replica in (change.partitions().into_iter())
                .filter_map(|index| local_topic.replicas.get(index.position())?.as_ref())
                .filter(|replica| replica.is_assigned_here())
            {
                let index = replica.key.index;
                match topic.map(|topic| &topic.partitions[index.position()]) {
                    Some(partition) if partition.broker_on(node) == self.broker_id => {}
                    Some(partition) if partition.has_replica_on(node) => {
                        moving.push((replica.clone(), partition))
                    }
                    partition => {
                        if let Some(log) = replica.leave(partition).await {
                            self.abandon(&log, partition.is_none()).await;
                        }
                        self.storage.inventory.remove(replica.key);
                        if let Some(home) = dirs.online_home(replica.key) {
                            let dir = partition_dir(&home.path, &local_topic.topic.name, index);
                            dirs_to_remove.entry(&home.path).or_default().push(dir);
                        }
                        dirs.placement().forget(replica.key);
                    }
                }
            }
        }
        for (data_dir, partition_dirs) in dirs_to_remove {
            remove_partition_dirs::<E>(data_dir, partition_dirs).await;
        }
        self.close_moving(&moving).await
    }

    /// Closes the logs that move to another shard, each given with its partition's new metadata. Returns those that
    /// could not be closed cleanly.
    async fn close_moving(&self, moving: &[(Rc<Replica<E>>, &Partition)]) -> Vec<UnclosedLog> {
        let closing = moving.iter().map(async |(replica, partition)| {
            if close(replica, partition).await == CloseOutcome::Cleanly {
                self.storage.inventory.remove(replica.key);
                return None;
            }
            let lost = self
                .storage
                .inventory
                .get(replica.key)
                .filter(|_| replica.is_lost());
            Some(UnclosedLog {
                key: replica.key,
                lost,
            })
        });
        let unclosed: Vec<_> = stream::iter(closing).buffered(LOGS_AT_ONCE).collect().await;
        unclosed.into_iter().flatten().collect()
    }

    /// Stops all work on a log whose directory is about to be removed. If the topic still exists, this also voids the
    /// log's journal entries, so that a replay after a crash does not bring the log back. A replay skips a deleted
    /// topic's entries anyway.
    async fn abandon(&self, log: &Log<E>, is_topic_deleted: bool) {
        log.abandon().await;
        let journal = &log.storage().journal;
        let forgotten = match is_topic_deleted {
            true => journal.forget_deleted(log.id()).await,
            false if log.has_used_journal() => journal.void_entries_of(log.id()).await.map(drop),
            false => Ok(()),
        };
        // A failure here is harmless, because the entries are voided before the partition is opened here again.
        forgotten.unwrap_or_else(|error| tracing::error!("{error}"));
    }

    /// Opens the logs that `image` newly assigns to this shard, and gives the replicas whose metadata has changed their
    /// roles and their settings. `unclosed_logs` are those that their previous shard failed to close cleanly.
    pub(in crate::broker) async fn open_replicas(&self, image: &Arc<Image>, unclosed_logs: &[UnclosedLog]) {
        let applied_image = self.applied_image();
        let defaults = image
            .layers(self.config.node_id, &self.config.settings)
            .settings();
        let changed = self.partitions_to_update(&applied_image, image);
        let local_topics: Vec<_> = (changed.iter())
            .map(|(topic, _)| self.topics().with_id(topic.id).ok())
            .collect();
        let partitions = changed
            .iter()
            .zip(&local_topics)
            .flat_map(|((topic, indexes), before)| {
                let settings = topic.log_settings(&defaults);
                indexes.iter().map(move |&index| {
                    self.replica_for(topic, index, settings, before.as_deref(), unclosed_logs)
                })
            });
        let at_once = if self.lifecycle.is_starting() {
            OPENS_AT_START
        } else {
            LOGS_AT_ONCE
        };
        let mut replicas = stream::iter(partitions)
            .buffered(at_once)
            .collect::<Vec<_>>()
            .await
            .into_iter();
        // `LocalTopics::update` would have to copy the list of replicas of each topic that is still referred to here.
        drop(local_topics);
        // The inventory must name a log's directory before the log takes records. Otherwise the loss of that disk right
        // after a crash would leave no sign of the log, and it would start empty.
        if self.disks.has_unstored_home.take()
            && let Err(error) = self.storage.inventory.store::<E>().await
        {
            tracing::error!("{error}; that is tried again");
        }
        let mut topics = self.topics.borrow_mut();
        for (topic, indexes) in changed {
            // A log that a move or a repair has opened again meanwhile got the settings of the previous image.
            let settings = topic.log_settings(&defaults);
            let reconfigured = replicas.by_ref().inspect(|replica| {
                if let Some(log) = replica.as_ref().and_then(|replica| replica.log()) {
                    log.reconfigure(settings);
                }
            });
            topics.update(topic, self.broker_id, indexes.into_iter().zip(reconfigured));
        }
        topics.applied_image = image.clone();
        drop(topics);
        self.notify_leadership_change();
        self.image_applied.notify();
    }

    /// Returns the topics of `image` that are new or have changed since `before`, each with the partitions whose state
    /// or settings have changed.
    fn partitions_to_update<'a>(
        &self,
        before: &'a Image,
        image: &'a Image,
    ) -> Vec<(&'a Arc<Topic>, Vec<PartitionIndex>)> {
        let whole = |topic: &'a Arc<Topic>| (topic, topic.indexes().collect());
        let have_defaults_changed = [None, Some(self.config.node_id)]
            .iter()
            .any(|&scope| image.broker_overrides(scope) != before.broker_overrides(scope));
        if have_defaults_changed {
            return image.topics.values().map(whole).collect();
        }
        let changes = image.topic_changes_since(before).into_iter();
        let to_update = changes.filter_map(|change| match change {
            TopicChange::Altered { before, after }
                if before.overrides == after.overrides && before.restore == after.restore =>
            {
                Some((after, change.partitions()))
            }
            TopicChange::Created(topic) | TopicChange::Altered { after: topic, .. } => Some(whole(topic)),
            TopicChange::Deleted(_) => None,
        });
        to_update.collect()
    }

    /// Returns this shard's replica of a partition with its role applied, or `None` if the partition has no replica
    /// here. `before` is the topic as of the previous image. An existing replica is kept, unless it has no log and can
    /// be copied again from the leader. Even then it is kept if only the settings have changed, because a fetcher looks
    /// for a new replica only when the partition's state changes.
    async fn replica_for(
        &self,
        topic: &Topic,
        index: PartitionIndex,
        settings: TopicSettings,
        before: Option<&LocalTopic<E>>,
        unclosed_logs: &[UnclosedLog],
    ) -> Option<Rc<Replica<E>>> {
        let partition = &topic.partitions[index.position()];
        let key = topic.key(index);
        if partition.broker_on(self.config.node_id) != self.broker_id {
            return None;
        }
        let may_have_been_open = before.is_some_and(|before| index.position() < before.replicas.len());
        let unclosed = unclosed_logs.iter().find(|unclosed| unclosed.key == key);
        if let Some(entry) = unclosed.and_then(|unclosed| unclosed.lost) {
            self.storage.inventory.insert(entry);
        }
        let replica = match before.and_then(|before| before.replicas.get(index.position())?.clone()) {
            Some(replica) if replica.is_open_or_opening() || !self.can_copy_again(partition) => replica,
            Some(replica) if *replica.state() == *partition => replica,
            // The previous shard failed to close this log, so the replica starts offline. The log is opened at a
            // restart, or at a later change to the partition if `can_copy_again` then holds.
            None if unclosed.is_some_and(|unclosed| unclosed.lost.is_none()) => {
                Replica::new(key, self.broker_id, self.lease.clone(), None)
            }
            old => {
                old.as_ref().inspect(|old| old.damage.remove_replaced_dir::<E>());
                let is_lost = old.is_some_and(|old| old.is_lost() || old.damage.awaits_empty_log.get());
                let to_open = LogToOpen {
                    topic,
                    index,
                    settings,
                    may_have_been_open,
                    is_lost,
                };
                Box::pin(self.open_replica(to_open)).await
            }
        };
        if partition.has_just_accepted_loss() && partition.leader == self.config.node_id {
            replica.note_accepted_loss(partition, &self.storage);
        }
        self.meters
            .record_partition_change(self.broker_id, &replica.state(), partition);
        replica.assign(partition).await;
        replica.log().inspect(|log| log.reconfigure(settings));
        E::yield_if_needed().await;
        Some(replica)
    }

    /// Syncs and closes every log and then the journals, when the shard stops. Returns the outcome for each log, and one
    /// more failure if the inventory could not be stored. `shared_syncs` has an entry for each data directory.
    pub async fn close_logs(&self, shared_syncs: &[Option<SharedSync<E>>]) -> Vec<CloseOutcome> {
        let replicas: Vec<_> = self.topics().replicas().cloned().collect();
        let mut closed = Vec::new();
        let mut logs = vec![Vec::new(); shared_syncs.len()];
        for replica in replicas {
            match replica.leave(None).await {
                Some(log) => logs[log.storage().dir.0].push(log),
                None => closed.push(CloseOutcome::Failed),
            }
        }
        let closing = logs
            .into_iter()
            .zip(shared_syncs)
            .map(async |(logs, shared_sync)| {
                let were_online: Vec<_> = logs.iter().map(|log| log.is_online()).collect();
                let results = Log::close_all(logs, shared_sync.as_ref()).await;
                let outcomes = results.into_iter().zip(were_online);
                outcomes.map(|(result, was_online)| CloseOutcome::of(result, was_online))
            });
        closed.extend(future::join_all(closing).await.into_iter().flatten());
        if let Err(error) = self.storage.inventory.store::<E>().await {
            tracing::error!("{error}");
            closed.push(CloseOutcome::Failed);
        }
        for storage in &self.disks.storages {
            if let Err(error) = storage.journal.close().await {
                tracing::error!("{error}; the next start replays the journal");
            }
        }
        closed
    }
}

/// The outcome of closing a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseOutcome {
    /// The log was synced and closed.
    Cleanly,
    /// The replica had no log, or its log was already offline. `close_logs` also uses this for a failure to store the
    /// inventory.
    Failed,
    /// Closing failed, so acknowledged records may not be on the disk.
    Unsynced,
}

impl CloseOutcome {
    /// Classifies the result of closing a log, and logs any error.
    fn of(result: Result<(), LogError>, was_online: bool) -> Self {
        match result {
            Ok(()) if was_online => Self::Cleanly,
            Ok(()) => Self::Failed,
            Err(error) => {
                tracing::error!("{error}");
                Self::Unsynced
            }
        }
    }
}

/// Takes a replica off the shard and closes its log. `new_state` is the partition's new metadata.
async fn close<E: Env>(replica: &Replica<E>, new_state: &Partition) -> CloseOutcome {
    let Some(log) = replica.leave(Some(new_state)).await else {
        return CloseOutcome::Failed;
    };
    let was_online = log.is_online();
    CloseOutcome::of(log.close().await, was_online)
}
