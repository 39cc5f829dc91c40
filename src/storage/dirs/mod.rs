//! A node's data directories: which of them are online, how full they are, and which one holds each replica.
//!
//! `survey.rs` examines and locks the directories before the shards start. All shards then share one [`DataDirs`]. They
//! take its lock only to open, move or remove a log and to note the free space, never to append or read.

mod placement;
mod survey;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use placement::{Home, Placement};
pub use survey::{HOLDS_METADATA_KEY, lock_all, lock_for_tool, survey};

use crate::config::{DirUsage, NodeConfig};
use crate::protocol::ids::Uuid;

/// The position of a directory in [`NodeConfig::replica_dirs`]. It may differ in the next run, so it is never stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DirIndex(pub usize);

/// One data directory that holds replicas.
pub struct DataDir {
    pub index: DirIndex,
    pub path: PathBuf,
    given_path: PathBuf,
    pub usage: DirUsage,
    pub holds_metadata: bool,
    /// The id by which the inventory names the directory. The one with the metadata has `Uuid::NONE`.
    id: OnceLock<Uuid>,
    /// Why the directory is offline. It stays so until the node restarts.
    failure: OnceLock<String>,
}

impl DataDir {
    /// Returns the directory's id, once the start of the node has read it.
    pub fn id(&self) -> Option<Uuid> {
        self.id.get().copied()
    }

    pub fn set_id(&self, id: Uuid) {
        self.id.get_or_init(|| id);
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn is_online(&self) -> bool {
        self.failure().is_none()
    }

    /// Takes the directory offline, and logs why. Each shard then gives up its replicas there.
    pub fn fail(&self, reason: impl ToString) {
        if self.failure.set(reason.to_string()).is_ok() {
            tracing::error!(
                "the data directory {} is offline until a restart: {}",
                self.path.display(),
                reason.to_string()
            );
        }
    }
}

/// The data directories that hold a node's replicas.
pub struct DataDirs {
    dirs: Vec<DataDir>,
    has_several: bool,
    placement: Mutex<Placement>,
}

impl DataDirs {
    pub fn new(config: &NodeConfig) -> Self {
        let dirs = config
            .replica_dirs()
            .into_iter()
            .enumerate()
            .map(|(index, given)| {
                let dir = DataDir {
                    index: DirIndex(index),
                    holds_metadata: given.path == config.data_dir,
                    path: given.path,
                    given_path: given.given_path,
                    usage: given.usage,
                    id: OnceLock::new(),
                    failure: OnceLock::new(),
                };
                given.failure.inspect(|reason| dir.fail(reason));
                dir
            });
        let dirs: Vec<_> = dirs.collect();
        let has_several = config.all_dirs().len() > 1;
        Self {
            placement: Placement::new(dirs.len(), has_several, config.settings.disk_reserve_bytes).into(),
            has_several,
            dirs,
        }
    }

    /// Returns whether the node has more than one data directory, counting one that holds only the metadata.
    pub fn has_several(&self) -> bool {
        self.has_several
    }

    pub fn all(&self) -> &[DataDir] {
        &self.dirs
    }

    pub fn online(&self) -> impl Iterator<Item = &DataDir> {
        self.dirs.iter().filter(|dir| dir.is_online())
    }

    pub fn get(&self, index: DirIndex) -> &DataDir {
        &self.dirs[index.0]
    }

    /// Returns the directory with this path, spelt as in the configuration or as DescribeLogDirs reports it.
    pub fn find(&self, path: &Path) -> Option<&DataDir> {
        (self.dirs.iter()).find(|dir| dir.path == path || dir.given_path == path)
    }

    /// Returns the online directory with this id.
    pub fn with_id(&self, id: Uuid) -> Option<&DataDir> {
        self.online().find(|dir| dir.id() == Some(id))
    }

    /// Locks the placement. The guard must not be held across an await.
    pub fn placement(&self) -> MutexGuard<'_, Placement> {
        self.placement.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
