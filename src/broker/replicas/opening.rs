//! Opens a replica's log, and decides what to do if the log turns out to have lost records.

use std::cell::Cell;
use std::rc::Rc;

use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, TopicIdPartition};
use crate::runtime::env::Env;
use crate::storage::dirs::{DataDir, Home};
use crate::storage::journal::LogId;
use crate::storage::log::{
    InventoryEntry, Log, LogError, ReplacedDir, partition_dir, segment_bytes_in, set_aside,
};

/// The log of a partition that is to be opened on this shard, and what is known of its past.
#[derive(Clone, Copy)]
pub(super) struct LogToOpen<'a> {
    pub topic: &'a Topic,
    pub index: PartitionIndex,
    pub settings: TopicSettings,
    /// Whether some shard may have had the log open since the node started. That shard's journal may still have entries
    /// for the log, and `Journal::void_entries_of` must first make sure that they are never replayed.
    pub may_have_been_open: bool,
    /// Whether the log is already known to have lost records. Its files are then not read, and it is copied again.
    pub is_lost: bool,
}

impl<E: Env> ReplicaManager<E> {
    /// Loads the previous run's inventory entries for the logs that `image` assigns to this shard. The inventory is a
    /// file that records how far each log had reached, so a log that turns out shorter when it is opened has lost
    /// records. This is called at most once, when the node starts.
    pub(in crate::broker) fn load_inventory(&self, image: &Image, entries: &[InventoryEntry]) {
        let is_assigned_here = |entry: &&InventoryEntry| {
            let topic = image.topic_by_id(entry.topic_id);
            let partition = topic.and_then(|topic| topic.partition(entry.partition));
            partition.is_some_and(|partition| partition.broker_on(self.config.node_id) == self.broker_id)
        };
        self.storage.inventory.note_restart();
        entries
            .iter()
            .filter(is_assigned_here)
            .for_each(|entry| self.storage.inventory.insert(*entry));
    }

    /// Returns whether this node's copy may be discarded and copied again from the leader. That needs a leader, and
    /// this replica must be in neither the ISR nor the ELR. A copy that once had every committed record is kept until
    /// the leader has opened its own log, which may turn out to have lost even more.
    pub(in crate::broker) fn can_copy_again(&self, partition: &Partition) -> bool {
        let node = self.config.node_id;
        let was_complete = partition.last_known_elr.contains(&node) || partition.has_lost_log_on(node);
        partition.has_leader() && !partition.is_electable(node) && !was_complete
    }

    /// Opens a log and returns its replica. If the log cannot be opened, this logs why and the replica is offline.
    pub(super) async fn open_replica(&self, to_open: LogToOpen<'_>) -> Rc<Replica<E>> {
        let LogToOpen {
            topic,
            index,
            may_have_been_open,
            ..
        } = to_open;
        let name = &topic.name;
        let partition = &topic.partitions[index.position()];
        let key = topic.key(index);
        let dirs = &self.disks.dirs;
        let is_gone = dirs.is_home_gone(key);
        let to_open = LogToOpen {
            is_lost: to_open.is_lost || is_gone,
            ..to_open
        };
        let replaced_dir = Cell::new(None);
        let home = match is_gone && !self.can_copy_again(partition) {
            true => None,
            false => self.choose_home(to_open, &replaced_dir).await,
        };
        let Some(home) = home else {
            return self.replica_without_home(to_open);
        };
        let old_entry = self.enter_in_inventory(key, partition);
        let opened = self.open_log(to_open, home, &replaced_dir).await;
        let replica = Replica::new(
            key,
            self.broker_id,
            self.lease.clone(),
            opened.as_ref().ok().cloned(),
        );
        let replaced_dir = replaced_dir.take();
        let starts_empty = to_open.is_lost || replaced_dir.is_some();
        replica.damage.replaced_dir.set(replaced_dir);
        match opened {
            // The directory was missing. Without an inventory entry, nothing shows whether the log had records.
            Ok(log)
                if log.is_new && old_entry.is_none() && !may_have_been_open && had_sole_leader(partition) =>
            {
                tracing::error!(
                    "the directory of partition {name}-{index} is missing, so it starts empty; unless a power cut came \
                     before its first sync, records are lost"
                );
            }
            Ok(_) => {}
            Err(error) if error.is_damage() => {
                tracing::error!(
                    "{error}; this replica of {name}-{index} is offline, and its files are left as they are. If no \
                     other replica takes over, put the files back and restart the node, or run \
                     `raudal cluster accept-loss {name} {index}`"
                );
                let dir = partition_dir(&home.path, name, index);
                replica.note_lost(&self.storage, segment_bytes_in::<E>(&dir).await);
            }
            Err(error) if starts_empty => {
                tracing::error!(
                    "{error}; this replica of {name}-{index} cannot be copied from its leader yet"
                );
                replica.damage.awaits_empty_log.set(true);
            }
            Err(error) => {
                tracing::error!(
                    "{error}; partition {name}-{index} is offline, and its segments are left as they are"
                );
            }
        }
        replica
    }

    /// Returns the data directory in which to open a log. A log that is new, or that is copied again and cannot stay
    /// where it was, gets the best one. Files that it leaves behind are put in `replaced_dir`.
    async fn choose_home(
        &self,
        to_open: LogToOpen<'_>,
        replaced_dir: &Cell<Option<ReplacedDir>>,
    ) -> Option<&DataDir> {
        let LogToOpen { topic, index, .. } = to_open;
        let key = topic.key(index);
        let dirs = &self.disks.dirs;
        let Some(old) = dirs.online_home(key) else {
            return dirs.place(key, &topic.name);
        };
        let is_short_of_space = dirs.placement().is_short_of_space(old.index);
        let may_discard = to_open.is_lost && !topic.partitions[index.position()].has_just_accepted_loss();
        if may_discard
            && is_short_of_space
            && let Some((roomiest, _)) = dirs.roomiest_besides(old.index)
            && let Ok(replaced) = ReplacedDir::take::<E>(&partition_dir(&old.path, &topic.name, index)).await
        {
            replaced_dir.set(replaced);
            // A replay skips these entries, since the inventory is about to name another directory.
            self.disks
                .storage_in(old)
                .journal
                .release_entries_of(LogId::first(topic.id, index));
            dirs.placement().set_home(key, Home::In(roomiest));
            return Some(dirs.get(roomiest));
        }
        Some(old)
    }

    /// Returns an offline replica for a log whose data directory is gone and that may not be copied again yet, or for
    /// which no directory is online.
    fn replica_without_home(
        &self,
        LogToOpen {
            topic,
            index,
            is_lost,
            ..
        }: LogToOpen<'_>,
    ) -> Rc<Replica<E>> {
        let name = &topic.name;
        let replica = Replica::new(topic.key(index), self.broker_id, self.lease.clone(), None);
        if is_lost && !self.can_copy_again(&topic.partitions[index.position()]) {
            tracing::error!(
                "the data directory of this replica of {name}-{index} is offline, replaced or left out. If no other \
                 replica takes over, restart the node with that directory, or run \
                 `raudal cluster accept-loss {name} {index}`"
            );
            replica.note_lost(&self.storage, 0);
        } else {
            tracing::error!("this replica of {name}-{index} is offline, since no data directory is online");
        }
        replica
    }

    /// Records in the inventory that the log is being opened, and returns its previous entry. The entry also takes in
    /// any loss that the controller has recorded, in case the inventory's own file is gone.
    pub(super) fn enter_in_inventory(
        &self,
        key: TopicIdPartition,
        partition: &Partition,
    ) -> Option<InventoryEntry> {
        let before = self.storage.inventory.get(key);
        let TopicIdPartition { topic_id, index } = key;
        let mut entry = InventoryEntry {
            topic_id,
            partition: index,
            opened_in: partition.leader_epoch,
            ..before.unwrap_or_default()
        };
        let lost_here = partition
            .lost_logs
            .iter()
            .filter(|lost| lost.node == self.config.node_id);
        lost_here.for_each(|lost| entry.raise_end(lost.end));
        self.storage.inventory.insert(entry);
        self.disks.update_inventory(key);
        self.disks.has_unstored_home.set(self.disks.dirs.has_several());
        before
    }

    /// Opens a log. If its files cannot be trusted and the leader can replace them, this returns an empty log. Files
    /// that must stay until the new copy is in the ISR are put in `replaced_dir`.
    async fn open_log(
        &self,
        to_open: LogToOpen<'_>,
        home: &DataDir,
        replaced_dir: &Cell<Option<ReplacedDir>>,
    ) -> Result<Rc<Log<E>>, LogError> {
        let LogToOpen {
            topic,
            index,
            settings,
            may_have_been_open,
            is_lost,
        } = to_open;
        let partition = &topic.partitions[index.position()];
        let first_id = LogId::first(topic.id, index);
        let dir = partition_dir(&home.path, &topic.name, index);
        let storage = self.disks.storage_in(home);
        let open = async || {
            let id = match may_have_been_open {
                true => storage.journal.void_entries_of(first_id).await?,
                false => first_id,
            };
            Log::open(storage, dir.clone(), id, settings).await
        };
        let start_empty = async |why: String| {
            // Move the files away before clearing their inventory entry. In the other order, a crash in between would
            // leave files that look like a complete log.
            let why = format!("will be copied from its leader again{why}");
            if partition.has_just_accepted_loss() {
                // The leader was elected by accepting a loss, so these files may hold records that it lacks. They are
                // renamed and left for the operator to remove.
                set_aside::<E>(&dir, &why).await?;
            } else {
                tracing::warn!("{} {why}", dir.display());
                if let Some(replaced) = ReplacedDir::take::<E>(&dir).await? {
                    replaced_dir.set(Some(replaced));
                }
            }
            self.storage
                .inventory
                .update(first_id.key(), InventoryEntry::clear);
            self.disks.store_inventory().await?;
            open().await
        };
        if is_lost {
            return start_empty(String::new()).await;
        }
        match open().await {
            Err(error) if error.is_damage() && self.can_copy_again(partition) => {
                start_empty(format!(", since {error}")).await
            }
            // This compacted log may be left over from an earlier assignment. The leader may since have removed
            // tombstones that this copy never saw, so reusing it could bring deleted keys back. Copy it again from the
            // leader.
            Ok(log)
                if settings.compacts
                    && !log.is_new
                    && partition.is_new_replica_catching_up(self.config.node_id)
                    && self.can_copy_again(partition) =>
            {
                log.restart_at(Offset(0)).await
            }
            opened => opened,
        }
    }
}

/// Returns whether the partition has a single replica that has led before, so that its directory should exist.
fn had_sole_leader(partition: &Partition) -> bool {
    partition.replicas.len() == 1 && partition.has_leader() && partition.leader_epoch > LeaderEpoch(0)
}
