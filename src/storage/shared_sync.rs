//! Makes the files of many logs durable with one sync of their whole file system, in place of several syncs for each.
//!
//! A shared sync only saves time. Its failure does not say which file has lost data, and may concern another program's
//! file. So a caller that cannot use it, or for which any step fails, syncs each log by itself as usual. The caller
//! must therefore keep every file open whose unsynced bytes it could not write again.

use std::path::Path;

use futures_util::{Stream, StreamExt, future, stream};

use crate::config::NodeConfig;
use crate::runtime::env::{Disk, FileChange, FileSystem, temporary_path_of};

/// The most logs whose files are changed in one request to the disk.
const LOGS_PER_REQUEST: usize = 32;
/// The most requests in progress, which is one for each of a shard's helper threads.
const REQUESTS_AT_ONCE: usize = 2;

/// The file system of the data directory.
pub struct SharedSync<D: Disk> {
    file_system: D::FileSystem,
    min_logs: usize,
}

impl<D: Disk> SharedSync<D> {
    /// Returns `None` if the file system cannot be synced as a whole. This must be called before the logs are written,
    /// because [`Self::sync`] reports only the failures from now on.
    pub async fn open(config: &NodeConfig) -> Option<Self> {
        Self::open_dir(config, &config.data_dir).await
    }

    /// Does what [`Self::open`] does, for any of the node's data directories.
    pub async fn open_dir(config: &NodeConfig, data_dir: &Path) -> Option<Self> {
        Some(Self {
            file_system: D::open_file_system(data_dir).await?,
            min_logs: config.shared_sync_min_logs,
        })
    }

    /// Adapts the threshold for a caller that has only one shard's logs. A sync covers those of the other shards too.
    pub fn for_one_of(self, shard_count: usize) -> Self {
        Self {
            min_logs: self.min_logs.div_ceil(shard_count),
            ..self
        }
    }

    /// Returns whether there are enough logs to justify a shared sync, which also waits for other programs' writes.
    pub(super) fn is_worthwhile_for(&self, log_count: usize) -> bool {
        log_count >= self.min_logs
    }

    /// Makes each log's changes, and returns the logs for which all of them have succeeded. Errors are dropped, because
    /// the caller then deals with each of the other logs by itself, and reports what fails there.
    pub(super) async fn change_files<T>(&self, logs: impl Stream<Item = (T, Vec<FileChange>)>) -> Vec<T> {
        let change_chunk = |chunk: Vec<(T, Vec<FileChange>)>| {
            let (logs, lists): (Vec<_>, Vec<_>) = chunk.into_iter().unzip();
            future::join(future::ready(logs), self.file_system.change_files(lists))
        };
        logs.chunks(LOGS_PER_REQUEST)
            .map(change_chunk)
            .buffer_unordered(REQUESTS_AT_ONCE)
            .flat_map(|(logs, outcomes)| stream::iter(logs.into_iter().zip(outcomes)))
            .filter_map(|(log, outcome)| future::ready(outcome.is_ok().then_some(log)))
            .collect()
            .await
    }

    /// Renames the temporary file of `path` into place, and returns whether that succeeded.
    #[must_use]
    pub(super) async fn rename_into_place(&self, path: &Path) -> bool {
        self.file_system
            .rename(&temporary_path_of(path), path)
            .await
            .is_ok()
    }

    /// Syncs the file system, and returns whether that succeeded.
    #[must_use]
    pub(super) async fn sync(&self) -> bool {
        let synced = self.file_system.sync().await;
        if let Err(error) = &synced {
            tracing::warn!(
                "cannot sync the data directory's file system: {error}; each partition is synced by itself"
            );
        }
        synced.is_ok()
    }
}
