//! Records how far each of a shard's logs has been synced, in a file outside the logs' own directories.
//!
//! A directory that has been emptied, cut short or replaced by an old copy looks intact by itself. Only the inventory
//! shows that records are missing from it. The shard's `Flusher` stores the inventory every `--fsync-interval-ms`, so
//! the file may lag behind a log. It never lists records that the log has not had.
//!
//! The inventory is kept with the metadata, and also names each log's data directory. So it shows which logs were on a
//! disk that is gone.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::directory::LogDir;
use super::replace::remove_if_present;
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, ShardId, TopicIdPartition, Uuid};
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, Lock, read_file, replace_file, temporary_path_of};
use crate::storage::journal::LogId;
use crate::storage::share_state::ShareVersion;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

pub const INVENTORY_DIR: &str = "metadata";
pub const INVENTORY_PREFIX: &str = "inventory-";
pub const INVENTORY_MAGIC: Magic = *b"RAUDALIN";
const MAX_FILE_BYTES: usize = 256 << 20;

structs! {
    /// What one log is known to hold.
    #[derive(Copy, Eq)]
    InventoryEntry {
        topic_id: Uuid,
        partition: PartitionIndex,
        /// The partition's leader epoch when the shard took over the log. Every move between shards raises the epoch,
        /// so it identifies the latest entry if several shards have one.
        opened_in: LeaderEpoch,
        /// The base offset of the first segment, as of the last checkpoint.
        first_segment: Offset,
        /// The log start offset that DeleteRecords asked for, as of the last checkpoint.
        start: Offset,
        /// The offset below which everything has been synced.
        end: Offset,
        /// The leader epoch of the batch before `end`, or `NONE` if that is unknown.
        last_epoch: LeaderEpoch = LeaderEpoch::NONE,
    } + {
        /// The id of the data directory that holds the log, or `Uuid::NONE` for the one with the metadata.
        0 => directory: Uuid [0..],
        /// The data directory to which AlterReplicaLogDirs is moving the log.
        1 => moves_to: Option<Uuid> [0..],
        /// The version of the share state that the log's `share.state` has reached.
        2 => share_version: ShareVersion [0..],
    }
}

impl InventoryEntry {
    pub fn key(&self) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: self.topic_id,
            index: self.partition,
        }
    }

    /// Records that the log had reached `end`, as the journal, the sync mark or the controller has shown.
    pub fn raise_end(&mut self, end: Offset) {
        if end > self.end {
            self.end = end;
            self.last_epoch = LeaderEpoch::NONE;
        }
    }

    /// Resets the entry to that of an empty log.
    pub fn clear(&mut self) {
        let Self {
            topic_id,
            partition,
            opened_in,
            directory,
            moves_to,
            ..
        } = *self;
        *self = Self {
            topic_id,
            partition,
            opened_in,
            directory,
            moves_to,
            ..Self::default()
        };
    }
}

/// Returns the latest of the entries for each partition.
pub fn latest_inventory_entries(
    entries: impl IntoIterator<Item = InventoryEntry>,
) -> BTreeMap<TopicIdPartition, InventoryEntry> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|entry| entry.opened_in);
    entries.into_iter().map(|entry| (entry.key(), entry)).collect()
}

fn path_of(data_dir: &Path, shard: ShardId) -> PathBuf {
    data_dir
        .join(INVENTORY_DIR)
        .join(format!("{INVENTORY_PREFIX}{}", shard.0))
}

/// Reads the inventories of all shards of the last run, and returns each partition's latest entry. If this run has
/// fewer shards, the files of the missing ones are merged into shard 0's.
pub async fn load_inventories<D: Disk>(
    data_dir: &Path,
    shard_count: u16,
) -> Result<BTreeMap<TopicIdPartition, InventoryEntry>, DiskError> {
    let dir = data_dir.join(INVENTORY_DIR);
    let mut entries = Vec::new();
    let mut surplus = Vec::new();
    for entry in D::list_dir(&dir).await.at("list", &dir)? {
        let Some(Ok(shard)) = entry.name.strip_prefix(INVENTORY_PREFIX).map(str::parse::<u16>) else {
            continue;
        };
        let path = dir.join(&entry.name);
        let bytes = read_file::<D>(&path, MAX_FILE_BYTES).await?.unwrap_or_default();
        match decode_checksummed::<Vec<InventoryEntry>>(INVENTORY_MAGIC, &bytes) {
            Ok(stored) => entries.extend(stored),
            Err(_) => tracing::warn!("{} is damaged, so it is ignored", path.display()),
        }
        if shard >= shard_count {
            surplus.push(path);
        }
    }
    let latest = latest_inventory_entries(entries);
    if !surplus.is_empty() {
        let bytes = encode_checksummed(INVENTORY_MAGIC, &Vec::from_iter(latest.values().copied()));
        replace_file::<D>(&path_of(data_dir, ShardId(0)), bytes).await?;
    }
    for path in surplus {
        remove_if_present::<D>(&path).await?;
    }
    Ok(latest)
}

/// Adds the log ends that only a journal has shown, because the logs' directories were missing when it was replayed.
pub fn add_journal_ends(
    entries: &mut BTreeMap<TopicIdPartition, InventoryEntry>,
    ends: impl IntoIterator<Item = (LogId, Offset)>,
) {
    for (log, end) in ends {
        let unlisted = InventoryEntry {
            topic_id: log.topic_id,
            partition: log.partition,
            ..InventoryEntry::default()
        };
        entries.entry(log.key()).or_insert(unlisted).raise_end(end);
    }
}

/// Writes the first inventory for a data directory of data format 1, which has no inventory. Each of `logs` whose
/// directory is missing, has no segments or belongs to another topic is assumed to have lost records. How many is
/// unknown, so it is listed with the lowest end that shows a loss, offset 1.
pub async fn list_missing_logs<D: Disk>(
    data_dir: &Path,
    logs: Vec<(TopicIdPartition, PathBuf)>,
) -> Result<(), DiskError> {
    let mut missing = Vec::new();
    for (
        TopicIdPartition {
            topic_id,
            index: partition,
        },
        dir,
    ) in logs
    {
        let found = LogDir::read::<D>(&dir).await?;
        if found.find_mismatch::<D>(topic_id).await?.is_some() {
            missing.push(InventoryEntry {
                topic_id,
                partition,
                end: Offset(1),
                ..InventoryEntry::default()
            });
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    replace_file::<D>(
        &path_of(data_dir, ShardId(0)),
        encode_checksummed(INVENTORY_MAGIC, &missing),
    )
    .await
}

/// One shard's inventory. It has at most one entry for each partition that has been on the shard in this run.
pub struct Inventory {
    path: PathBuf,
    logs: RefCell<BTreeMap<TopicIdPartition, InventoryEntry>>,
    /// Counts the changes to `logs`.
    changes: Cell<u64>,
    /// The value of `changes` that the file reflects.
    stored_changes: Cell<u64>,
    /// Whether a store that has not succeeded may have replaced the file all the same.
    is_file_in_doubt: Cell<bool>,
    /// Held while the file is replaced.
    storing: Lock,
}

impl Inventory {
    pub(super) fn new(data_dir: &Path, shard: ShardId) -> Self {
        Self {
            path: path_of(data_dir, shard),
            logs: RefCell::default(),
            changes: Cell::new(0),
            stored_changes: Cell::new(0),
            is_file_in_doubt: Cell::new(false),
            storing: Lock::default(),
        }
    }

    pub fn get(&self, key: TopicIdPartition) -> Option<InventoryEntry> {
        self.logs.borrow().get(&key).copied()
    }

    pub fn insert(&self, entry: InventoryEntry) {
        if self.logs.borrow_mut().insert(entry.key(), entry) != Some(entry) {
            self.changes.update(|count| count + 1);
        }
    }

    pub fn remove(&self, key: TopicIdPartition) {
        if self.logs.borrow_mut().remove(&key).is_some() {
            self.changes.update(|count| count + 1);
        }
    }

    /// Makes the next [`Self::store`] replace the file, because the last run's file may list logs that have left the
    /// shard since.
    pub fn note_restart(&self) {
        self.changes.update(|count| count + 1);
    }

    /// Changes a log's entry if it has one. A log that `raudal log import` has opened has none.
    pub fn update(&self, key: TopicIdPartition, change: impl FnOnce(&mut InventoryEntry)) {
        if let Some(entry) = self.logs.borrow_mut().get_mut(&key) {
            let before = *entry;
            change(entry);
            self.changes.update(|count| count + u64::from(*entry != before));
        }
    }

    /// Returns whether the file may have changes that no successful [`Self::store`] has covered.
    pub fn is_file_in_doubt(&self) -> bool {
        self.is_file_in_doubt.get()
    }

    /// Makes the changes so far durable. Callers that arrive during a write share the next one.
    pub async fn store<D: Disk>(&self) -> Result<(), DiskError> {
        let wanted = self.changes.get();
        let _storing = self.storing.acquire().await;
        if self.stored_changes.get() < wanted {
            let changes = self.changes.get();
            let logs = Vec::from_iter(self.logs.borrow().values().copied());
            let was_in_doubt = self.is_file_in_doubt.replace(true);
            if let Err(error) =
                replace_file::<D>(&self.path, encode_checksummed(INVENTORY_MAGIC, &logs)).await
            {
                let is_before_rename = error.path == temporary_path_of(&self.path)
                    && (error.action != "rename" || error.is_full());
                self.is_file_in_doubt.set(was_in_doubt || !is_before_rename);
                return Err(error);
            }
            self.is_file_in_doubt.set(false);
            self.stored_changes.set(changes);
        }
        Ok(())
    }
}
