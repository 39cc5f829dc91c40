//! One shard's view of the node's data directories.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::runtime::env::{Disk, DiskError, Signal};
use crate::storage::dirs::{DataDir, DataDirs};
use crate::storage::log::Storage;

/// How far the copy of a replica that is moving to another data directory has come.
#[derive(Clone, Copy)]
pub struct MoveProgress {
    pub key: TopicIdPartition,
    pub size_bytes: u64,
    pub copied_below: Offset,
}

/// The node's data directories, and this shard's storage in each of them.
pub struct ShardDisks<D: Disk> {
    pub dirs: Arc<DataDirs>,
    /// The storages, in the order of the directories.
    pub storages: Vec<Rc<Storage<D>>>,
    /// The move that `DirMover` is working on.
    pub move_progress: Cell<Option<MoveProgress>>,
    /// Wakes `DirMover` when a move has been asked for.
    pub move_requested: Signal,
    /// Whether the inventory names a replica's directory for the first time, and has not been stored since.
    pub(super) has_unstored_home: Cell<bool>,
}

impl<D: Disk> ShardDisks<D> {
    pub fn new(dirs: Arc<DataDirs>, storages: Vec<Rc<Storage<D>>>) -> Self {
        Self {
            dirs,
            storages,
            move_progress: Cell::new(None),
            move_requested: Signal::default(),
            has_unstored_home: Cell::new(false),
        }
    }

    pub fn storage_in(&self, dir: &DataDir) -> &Rc<Storage<D>> {
        &self.storages[dir.index.0]
    }

    /// Returns the storages in the directories that are online.
    pub fn online(&self) -> impl Iterator<Item = &Rc<Storage<D>>> {
        self.dirs.online().map(|dir| self.storage_in(dir))
    }

    /// Makes the shard's inventory durable.
    pub async fn store_inventory(&self) -> Result<(), DiskError> {
        self.storages[0].store_inventory().await
    }

    /// Copies a replica's directory and move from the node's placement into the shard's inventory.
    pub fn update_inventory(&self, key: TopicIdPartition) {
        let home = self.dirs.online_home(key).and_then(DataDir::id);
        let destination = self.dirs.placement().move_of(key);
        self.storages[0].inventory.update(key, |entry| {
            entry.directory = home.unwrap_or(entry.directory);
            entry.moves_to = destination.and_then(|dir| self.dirs.get(dir).id());
        });
    }
}
