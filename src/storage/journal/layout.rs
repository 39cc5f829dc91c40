//! The file names in a node's `journal` directory, and the small files that say which journal files are in use.

use std::path::{Path, PathBuf};

use super::format::LogId;
use crate::protocol::ids::ShardId;
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, replace_file, sync_dir};
use crate::storage::stored::{Magic, encode_checksummed};

pub const SHARD_COUNT_MAGIC: Magic = *b"RAUDALJS";
pub const MANIFEST_MAGIC: Magic = *b"RAUDALJM";
pub const INCARNATION_MAGIC: Magic = *b"RAUDALJI";
/// The largest size of a journal file.
pub const MAX_FILE_BYTES: u64 = 32 << 20;

structs! {
    /// The files of one shard's journal, in the order in which they are written.
    Manifest {
        /// Whether each group is synced, as under `--fsync always`. It is `false` if no file is listed.
        is_synced: bool,
        files: Vec<ListedFile>,
    }
    /// One file of a manifest. `number` is part of its name, and only its groups with this `generation` count.
    #[derive(Copy)]
    ListedFile { number: u64, size_bytes: u64, generation: u64 }
}

/// The path of a node's `journal` directory.
#[derive(Clone, Debug)]
pub struct JournalDir(PathBuf);

impl JournalDir {
    pub const NAME: &str = "journal";

    pub fn of(data_dir: &Path) -> Self {
        Self(data_dir.join(Self::NAME))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the path of the file that holds the number of manifests, so that a missing one is noticed.
    pub fn shard_count(&self) -> PathBuf {
        self.0.join("shards")
    }

    pub fn manifest(&self, shard: ShardId) -> PathBuf {
        self.0.join(format!("shard-{shard}.manifest"))
    }

    pub fn file(&self, shard: ShardId, file: &ListedFile) -> PathBuf {
        self.0.join(format!("shard-{shard}-{}.journal", file.number))
    }

    /// Returns the path of the file that holds a partition's latest [`LogId::incarnation`]. A partition whose
    /// incarnation is zero has no such file.
    pub fn incarnation(&self, log: LogId) -> PathBuf {
        self.0.join(format!(
            "partition-{}-{}.incarnation",
            log.topic_id, log.partition
        ))
    }

    /// Returns the path of the file that an operator creates to start a node whose journal is damaged or missing.
    pub fn loss_accepted(&self) -> PathBuf {
        self.0.with_file_name("accept-journal-loss")
    }

    /// Creates a journal directory with nothing to replay, for a data directory that has never had one.
    pub async fn create<D: Disk>(&self) -> Result<(), DiskError> {
        D::create_dir(&self.0).await.at("create", &self.0)?;
        replace_file::<D>(&self.shard_count(), encode_checksummed(SHARD_COUNT_MAGIC, &0u16)).await?;
        sync_dir::<D>(self.0.parent().unwrap_or(&self.0)).await
    }

    /// Returns the shards that have a manifest. A replay needs this if the file with the number of manifests is lost.
    pub(super) async fn shards_with_manifests<D: Disk>(&self) -> Result<Vec<ShardId>, DiskError> {
        let entries = D::list_dir(&self.0).await.at("list", &self.0)?;
        let number = |name: &str| {
            name.strip_prefix("shard-")?
                .strip_suffix(".manifest")?
                .parse()
                .ok()
        };
        Ok(entries
            .iter()
            .filter_map(|entry| number(&entry.name))
            .map(ShardId)
            .collect())
    }

    pub(super) async fn store_manifest<D: Disk>(
        &self,
        shard: ShardId,
        manifest: &Manifest,
    ) -> Result<(), DiskError> {
        replace_file::<D>(
            &self.manifest(shard),
            encode_checksummed(MANIFEST_MAGIC, manifest),
        )
        .await
    }
}
