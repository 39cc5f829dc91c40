//! The directory that holds a shard's downloaded parts, and how much of its disk they may take.
//!
//! Nothing in it is synced or survives a restart, so a crash cannot leave anything there that would be served.

use std::path::PathBuf;

use crate::config::NodeConfig;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::runtime::env::{At, Disk, DiskError};
use crate::storage::log::usable_bytes;

/// The directory that holds one directory for each shard, named after its broker id.
const CACHE_DIR: &str = "remote-cache";
/// The caches of a node take at most their own size plus the usable free space, divided by this.
const FREE_SPACE_DIVISOR: u64 = 4;

pub(super) struct CacheDir {
    parent: PathBuf,
    path: PathBuf,
    node_id: NodeId,
    shard: ShardId,
    shard_count: usize,
    max_bytes: u64,
    reserved_bytes: u64,
}

impl CacheDir {
    pub fn new(config: &NodeConfig, shard: ShardId) -> Self {
        let parent = (config.remote_cache_dir.as_ref())
            .unwrap_or(&config.data_dir)
            .join(CACHE_DIR);
        Self {
            path: parent.join(BrokerId::of(config.node_id, shard).to_string()),
            parent,
            node_id: config.node_id,
            shard,
            shard_count: config.advertised.values().map(Vec::len).fold(1, usize::max),
            max_bytes: config.settings.remote_cache_bytes,
            reserved_bytes: config.settings.disk_reserve_bytes,
        }
    }

    /// Returns the path for a new part.
    pub fn new_path<D: Disk>(&self) -> PathBuf {
        self.path.join(format!("{:016x}.part", D::random()))
    }

    /// Removes what earlier runs have left. The shards divide up the directories of those that the node no longer has.
    pub async fn clear<D: Disk>(&self) -> Result<(), DiskError> {
        D::create_dir(&self.parent).await.at("create", &self.parent)?;
        for entry in D::list_dir(&self.parent).await.at("list", &self.parent)? {
            if let Some((node_id, shard)) = entry.name.parse().ok().and_then(|id| BrokerId(id).split())
                && node_id == self.node_id
                && usize::from(shard.0) % self.shard_count == usize::from(self.shard.0)
            {
                let path = self.parent.join(&entry.name);
                D::remove_dir_all(&path).await.at("remove", &path)?;
            }
        }
        Ok(())
    }

    /// Creates the directory if it is missing, and returns the size that the cache may have now. That size falls to
    /// zero as the logs fill the disk, so the cache never makes the node refuse producers.
    pub async fn limit_bytes<D: Disk>(&self, used_bytes: u64) -> Result<u64, DiskError> {
        D::create_dir(&self.path).await.at("create", &self.path)?;
        let space = D::space(&self.path).await.at("measure", &self.path)?;
        let share_bytes = usable_bytes(space, self.reserved_bytes) / self.shard_count as u64;
        Ok(self
            .max_bytes
            .min((used_bytes + share_bytes) / FREE_SPACE_DIVISOR))
    }
}
