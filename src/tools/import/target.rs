//! The data directory that an import fills. A marker file, [`UNFINISHED_IMPORT`], keeps any node from serving the
//! directory until everything is on disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::plan::Plan;
use super::source::{Source, list};
use super::{ImportError, Report, Result, damaged};
use crate::config::{Fsync, NodeConfig};
use crate::metadata::raft::Quorum;
use crate::protocol::ids::{NodeId, PartitionIndex};
use crate::runtime::env::At;
use crate::runtime::io_mode;
use crate::runtime::linux::Linux;
use crate::storage;
use crate::storage::journal::{JournalDir, LogId};
use crate::storage::lock::UNFINISHED_IMPORT;
use crate::storage::log::{Log, Storage, parse_dir_name, partition_dir};

/// A directory that holds only these still counts as empty.
const IGNORED_NAMES: [&str; 2] = [".lock", "lost+found"];
/// How many logs are indexed at once.
const LOGS_AT_ONCE: usize = 8;
const OPEN_FILES: usize = 64;

pub struct Target {
    pub dir: PathBuf,
    lock: File,
}

/// Returns whether an import creates a file or directory of this name, and so may remove it.
fn is_written_by_import(name: &str) -> bool {
    parse_dir_name(name).is_some()
        || ["metadata", JournalDir::NAME].contains(&name)
        || name.starts_with("meta.properties")
}

impl Target {
    /// Checks that `dir` is outside Kafka's directories, and that it is missing, empty, or holds only what an
    /// interrupted import left.
    pub fn check(dir: &Path, source: &Source) -> Result<()> {
        let absolute = std::path::absolute(dir).at("find", dir)?;
        let existing = absolute
            .ancestors()
            .find_map(|dir| dir.canonicalize().ok())
            .unwrap_or_default();
        let refuse = |reason| Err(ImportError::Refused(format!("{} {reason}", dir.display())));
        if let Some(kafka_dir) = source.enclosing_dir(&existing) {
            return refuse(format!(
                "is inside Kafka's {}; choose a --data-dir outside it",
                kafka_dir.display()
            ));
        }
        let entries = if dir.exists() { list(dir)? } else { return Ok(()) };
        let is_left_over = |name: &str| {
            entries.contains_key(UNFINISHED_IMPORT)
                && (is_written_by_import(name) || name == UNFINISHED_IMPORT)
        };
        match entries
            .keys()
            .find(|name| !IGNORED_NAMES.contains(&name.as_str()) && !is_left_over(name))
        {
            Some(name) => refuse(format!(
                "is not empty, since it holds {name}; choose a new --data-dir"
            )),
            None => Ok(()),
        }
    }

    /// Locks the directory, marks it as an unfinished import, and removes what an earlier attempt left.
    pub fn claim(dir: &Path, source: &Source, report: &mut Report) -> Result<Self> {
        let (dir, lock) = storage::lock::lock(dir)?;
        // The check is repeated under the lock, because a node may have used the directory since the first one.
        Self::check(&dir, source)?;
        if fs::metadata(&dir).at("read", &dir)?.uid() != rustix::process::geteuid().as_raw() {
            report.warn(
                "the directory belongs to another user than its new files; run chown -R",
                dir.display(),
            );
        }
        let marker = dir.join(UNFINISHED_IMPORT);
        let target = Self { dir, lock };
        File::create(&marker).at("create", &marker)?;
        target.sync_dir()?;
        target.clear()?;
        Ok(target)
    }

    /// Indexes the segments that have been written, writes the metadata of a one-node cluster, syncs everything, and
    /// removes the marker.
    pub fn finish(&self, plan: Plan, node: NodeId, report: &Report) -> Result<()> {
        let dir = self.dir.clone();
        let progress = report.progress.clone();
        io_mode::run_tool(async move || {
            let storage = Storage::<Linux>::new(
                &NodeConfig {
                    open_files_per_shard: OPEN_FILES,
                    fsync: Fsync::Interval,
                    ..Default::default()
                },
                None,
            );
            let partitions = plan
                .all_topics()
                .flat_map(|topic| (0..topic.partitions.len()).map(move |index| (topic, index)));
            let indexing = stream::iter(partitions).map(async |(topic, index)| {
                let log = Log::open(
                    &storage,
                    partition_dir(&dir, &topic.name, PartitionIndex::at(index)),
                    LogId::first(topic.id, PartitionIndex::at(index)),
                    topic.settings,
                )
                .await?;
                let offsets = &topic.partitions[index].offsets;
                // Nothing has been synced yet, so the recovery in `Log::open` takes any damage for a torn tail and
                // silently truncates the log there. The only sign of such a truncation is a lower end offset.
                if log.end_offset() != offsets.end {
                    log.abandon().await;
                    return Err(damaged(log.dir(), "it does not read back as it was written"));
                }
                log.raise_start(offsets.start);
                progress.iter().for_each(|bar| bar.inc(log.size_bytes()));
                Ok(log.close().await?)
            });
            indexing
                .buffer_unordered(LOGS_AT_ONCE)
                .try_collect::<()>()
                .await?;
            Ok::<_, ImportError>(Quorum::<Linux>::found(&dir, node, plan.records(node)).await?)
        })??;
        // Closing an empty log syncs nothing, so the whole file system is synced before the marker is removed.
        rustix::fs::syncfs(&self.lock)
            .map_err(io::Error::from)
            .at("sync", &self.dir)?;
        self.remove_marker()
    }

    /// Removes everything that the import has written.
    pub fn abandon(&self) -> Result<()> {
        self.clear()?;
        self.remove_marker()
    }

    fn clear(&self) -> Result<()> {
        for (_, path) in list(&self.dir)?
            .iter()
            .filter(|(name, _)| is_written_by_import(name))
        {
            let removed = if path.is_dir() {
                fs::remove_dir_all(path)
            } else {
                fs::remove_file(path)
            };
            removed.at("remove", path)?;
        }
        self.sync_dir()
    }

    fn remove_marker(&self) -> Result<()> {
        let marker = self.dir.join(UNFINISHED_IMPORT);
        fs::remove_file(&marker).at("remove", &marker)?;
        self.sync_dir()
    }

    fn sync_dir(&self) -> Result<()> {
        Ok(File::open(&self.dir)
            .and_then(|dir| dir.sync_all())
            .at("sync", &self.dir)?)
    }
}
