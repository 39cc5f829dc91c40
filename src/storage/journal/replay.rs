//! At a node's start, writes the entries of the last run's journals into the segments, and then empties the journals.
//!
//! The replay runs before any shard opens a log. The last run may have had a different number of shards, so a log's
//! entries can be in any shard's journal. Each log's own recovery then verifies the batches as if the node had written
//! them before it stopped.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, stream};

use super::format::{Entry, LogId};
use super::layout::*;
use super::reader::{JournalDamage, JournalReader, parse_incarnation, parse_small_file};
use crate::protocol::ids::{Offset, ShardId, TopicIdPartition};
use crate::protocol::wire::Wire;
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file, sync_dir};
use crate::storage::SharedSync;
use crate::storage::log::replace::remove_if_present;
use crate::storage::log::restore::LogRestorer;
use crate::storage::stored::{Magic, encode_checksummed};
use crate::util::fault_point::fault_point;

const MAX_SMALL_FILE_BYTES: usize = 16 << 20;
/// How many logs are synced concurrently at the end of a replay.
const LOGS_AT_ONCE: usize = 8;

/// The reason why a replay has failed, which keeps the node from starting.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot replay the journal: {0}")]
    Disk(#[from] DiskError),
    #[error(
        "{damage}; the journal may hold the only copy of acknowledged records. Restore the file, or create {} to start without what cannot be read",
        loss_accepted.display()
    )]
    Damaged {
        damage: JournalDamage,
        loss_accepted: PathBuf,
    },
    #[error(
        "cannot replay the journal: {error}; it may hold the only copy of acknowledged records. Fix the fault, or create {} to start without this partition's last records",
        loss_accepted.display()
    )]
    Partition {
        error: DiskError,
        loss_accepted: PathBuf,
    },
}

struct Replay<'a, D: Disk> {
    dir: JournalDir,
    partition_dir: &'a dyn Fn(TopicIdPartition) -> Option<PathBuf>,
    /// Whether the operator has created the file [`JournalDir::loss_accepted`], which lets the replay go on past
    /// damage.
    is_loss_accepted: bool,
    /// How many more logs may keep a segment open from one journal file to the next.
    spare_files: usize,
    /// The restorer of each log that has entries, or `None` if its entries are skipped.
    logs: BTreeMap<LogId, Option<LogRestorer<D>>>,
}

/// Replays all journals, and leaves empty ones for `shard_count` shards. `partition_dir` returns the directory of a
/// partition, or `None` if its topic has been deleted or the node has no replica of it.
///
/// Returns the logs that have entries but whose directories are lost, each with the offset that it had reached.
pub async fn replay<D: Disk>(
    data_dir: &Path,
    shard_count: u16,
    max_open_files: usize,
    shared_sync: Option<SharedSync<D>>,
    partition_dir: &dyn Fn(TopicIdPartition) -> Option<PathBuf>,
) -> Result<Vec<(LogId, Offset)>, ReplayError> {
    let dir = JournalDir::of(data_dir);
    let is_loss_accepted = read_file::<D>(&dir.loss_accepted(), MAX_SMALL_FILE_BYTES)
        .await?
        .is_some();
    let spare_files = max_open_files.saturating_sub(LOGS_AT_ONCE);
    let mut replay = Replay::<D> {
        dir,
        partition_dir,
        is_loss_accepted,
        spare_files,
        logs: BTreeMap::new(),
    };
    if is_loss_accepted {
        D::create_dir(replay.dir.path())
            .await
            .at("create", replay.dir.path())?;
        sync_dir::<D>(data_dir).await?;
    }
    let old_count: Option<u16> = replay.load(&replay.dir.shard_count(), SHARD_COUNT_MAGIC).await?;
    let empty_shards = replay.replay_shards(old_count).await?;
    replay.store_share_states().await?;
    let missing = replay
        .logs
        .iter()
        .filter_map(|(&id, log)| Some((id, log.as_ref()?.end_of_missing_log()?)));
    let missing = missing.collect();
    replay.finish_logs(shared_sync).await?;

    for shard in (0..shard_count)
        .map(ShardId)
        .filter(|shard| !empty_shards.contains(shard))
    {
        replay
            .dir
            .store_manifest::<D>(shard, &Manifest::default())
            .await?;
    }
    if old_count != Some(shard_count) {
        replace_file::<D>(
            &replay.dir.shard_count(),
            encode_checksummed(SHARD_COUNT_MAGIC, &shard_count),
        )
        .await?;
    }
    replay.remove_leftovers(shard_count).await?;
    if is_loss_accepted {
        remove_if_present::<D>(&replay.dir.loss_accepted()).await?;
        sync_dir::<D>(data_dir).await?;
    }
    Ok(missing)
}

impl<D: Disk> Replay<'_, D> {
    /// Replays the journals of the last run's `old_count` shards, or every journal with a manifest if that number is
    /// lost. Returns the shards whose manifests were already empty.
    async fn replay_shards(&mut self, old_count: Option<u16>) -> Result<Vec<ShardId>, ReplayError> {
        let old_shards = match old_count {
            Some(count) => (0..count).map(ShardId).collect(),
            None => self.dir.shards_with_manifests::<D>().await?,
        };
        let mut empty_shards = Vec::new();
        for shard in old_shards {
            match self
                .load::<Manifest>(&self.dir.manifest(shard), MANIFEST_MAGIC)
                .await?
            {
                Some(manifest) if manifest.files.is_empty() => empty_shards.push(shard),
                Some(manifest) => self.replay_shard(shard, &manifest).await?,
                None => {}
            }
        }
        Ok(empty_shards)
    }

    /// Logs damage to the journal if the loss has been accepted, and fails otherwise.
    fn tolerate(&self, damage: JournalDamage) -> Result<(), ReplayError> {
        if !self.is_loss_accepted {
            return Err(ReplayError::Damaged {
                damage,
                loss_accepted: self.dir.loss_accepted(),
            });
        }
        tracing::error!("{damage}; the loss was accepted, so acknowledged records may be missing");
        Ok(())
    }

    /// Logs that a partition's files cannot be written if the loss has been accepted, and fails otherwise.
    fn tolerate_in_partition(&self, error: DiskError) -> Result<(), ReplayError> {
        if !self.is_loss_accepted {
            return Err(ReplayError::Partition {
                error,
                loss_accepted: self.dir.loss_accepted(),
            });
        }
        tracing::error!("{error}; the loss was accepted, so acknowledged records may be missing");
        Ok(())
    }

    /// Returns a file's content, or `None` if it is missing. An unreadable file is damage, and counts as empty if the
    /// loss has been accepted.
    async fn read(&self, path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, ReplayError> {
        read_file::<D>(path, max_bytes).await.or_else(|error| {
            self.tolerate(JournalDamage::unreadable(path, &error.source))
                .map(|()| Some(Vec::new()))
        })
    }

    /// Decodes a manifest or the file with the number of shards. Returns `None` if the file is missing or damaged and
    /// the loss has been accepted.
    async fn load<T: Wire>(&self, path: &Path, magic: Magic) -> Result<Option<T>, ReplayError> {
        match parse_small_file(path, magic, self.read(path, MAX_SMALL_FILE_BYTES).await?) {
            Ok(value) => Ok(Some(value)),
            Err(damage) => self.tolerate(damage).map(|()| None),
        }
    }

    async fn replay_shard(&mut self, shard: ShardId, manifest: &Manifest) -> Result<(), ReplayError> {
        let mut reader = JournalReader::new(manifest, self.is_loss_accepted);
        for listed in &manifest.files {
            let path = self.dir.file(shard, listed);
            let bytes = self.read(&path, MAX_FILE_BYTES as usize).await?;
            let entries = reader.read(&path, listed, bytes.as_deref());
            if reader.damage().is_some() && !self.is_loss_accepted {
                break;
            }
            self.write_entries(entries, manifest.is_synced).await?;
        }
        if let Some(position) = reader.torn_at() {
            let path = position.path.display();
            let byte = position.byte;
            tracing::warn!("ignoring the end of a journal that was never synced, from byte {byte} of {path}");
        }
        reader
            .damage()
            .cloned()
            .map_or(Ok(()), |damage| self.tolerate(damage))
    }

    /// Writes the entries of one journal file into their logs' segments.
    async fn write_entries(&mut self, entries: Vec<Entry<'_>>, is_synced: bool) -> Result<(), ReplayError> {
        let mut by_log = BTreeMap::<_, Vec<_>>::new();
        entries
            .into_iter()
            .for_each(|entry| by_log.entry(entry.header.log).or_default().push(entry));
        for (log, entries) in by_log {
            if !self.logs.contains_key(&log) {
                let restorer = self.begin_log(log, is_synced).await?;
                self.logs.insert(log, restorer);
            }
            if let Err(error) = self.write_to_log(log, &entries).await {
                self.tolerate_in_partition(error)?;
                self.logs.insert(log, None);
            }
            D::yield_if_needed().await;
        }
        Ok(())
    }

    /// Writes one log's entries. Its segment stays open for later entries if the limit on open files allows that.
    async fn write_to_log(&mut self, log: LogId, entries: &[Entry<'_>]) -> Result<(), DiskError> {
        let Some(Some(restorer)) = self.logs.get_mut(&log) else {
            return Ok(());
        };
        let had_open_file = restorer.has_open_file();
        restorer.write(entries).await?;
        if restorer.has_open_file() && !had_open_file {
            match self.spare_files.checked_sub(1) {
                Some(fewer) => self.spare_files = fewer,
                None => restorer.close_file().await?,
            }
        }
        Ok(())
    }

    /// Returns a restorer for `log`. Returns `None` if its entries have an outdated incarnation, if the node no longer
    /// has the partition, or after an error if the loss has been accepted.
    async fn begin_log(&self, log: LogId, is_synced: bool) -> Result<Option<LogRestorer<D>>, ReplayError> {
        let Some(partition_dir) = (self.partition_dir)(log.key()) else {
            return Ok(None);
        };
        let path = self.dir.incarnation(log);
        let latest = parse_incarnation(&path, self.read(&path, MAX_SMALL_FILE_BYTES).await?, log);
        let latest = if fault_point!(ReplaysTruncatedData) {
            Ok(log.incarnation)
        } else {
            latest
        };
        match latest {
            Ok(latest) if latest == log.incarnation => {
                let begun = LogRestorer::begin(partition_dir, log.topic_id, is_synced).await;
                begun
                    .map(Some)
                    .or_else(|error| self.tolerate_in_partition(error).map(|()| None))
            }
            Ok(_) => Ok(None),
            Err(damage) => self.tolerate(damage).map(|()| None),
        }
    }

    /// Stores the share states that the journals had changes of.
    async fn store_share_states(&mut self) -> Result<(), ReplayError> {
        let is_complete = !self.is_loss_accepted;
        let restorers = stream::iter(self.logs.values_mut().flatten());
        let storing = restorers.map(|restorer| restorer.store_share_state(is_complete));
        let outcomes: Vec<_> = storing.buffer_unordered(LOGS_AT_ONCE).collect().await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .try_for_each(|error| self.tolerate_in_partition(error))
    }

    /// Syncs the logs that were restored from a synced journal, and advances their *sync marks*, the files that record
    /// how far each log is known to be on the disk.
    async fn finish_logs(&mut self, shared_sync: Option<SharedSync<D>>) -> Result<(), ReplayError> {
        let mut restored: Vec<_> = std::mem::take(&mut self.logs)
            .into_values()
            .flatten()
            .filter(LogRestorer::has_written)
            .collect();
        let partitions = restored.len();
        let bytes = restored.iter().map(LogRestorer::written_bytes).sum::<u64>();
        // After an accepted loss a log may have a gap. Its sync mark must then stay behind, so that recovery truncates
        // at the gap and does not report damage.
        let is_complete = !self.is_loss_accepted;
        if let Some(shared_sync) = &shared_sync {
            restored = LogRestorer::finish_together(restored, is_complete, shared_sync).await;
        }
        let finishing = stream::iter(restored).map(|restorer| restorer.finish(is_complete));
        let outcomes: Vec<_> = finishing.buffer_unordered(LOGS_AT_ONCE).collect().await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .try_for_each(|error| self.tolerate_in_partition(error))?;
        if partitions > 0 {
            tracing::info!(partitions, bytes, "replayed the journal");
        }
        Ok(())
    }

    /// Durably removes every file but the new manifests and their count. The new run's logs start with incarnation
    /// zero, so a power cut must not bring back a file that names another incarnation.
    async fn remove_leftovers(&self, shard_count: u16) -> Result<(), DiskError> {
        let dir = self.dir.path();
        let manifests = (0..shard_count).map(|shard| self.dir.manifest(ShardId(shard)));
        let needed: Vec<_> = manifests.chain([self.dir.shard_count()]).collect();
        // After `kill -9`, a manifest that no longer lists some journal files may be only in the page cache. If those
        // files were removed first, a power cut could bring back the older manifest, and the next replay would report
        // them as missing.
        sync_dir::<D>(dir).await?;
        for entry in D::list_dir(dir).await.at("list", dir)? {
            let path = dir.join(&entry.name);
            if entry.size_bytes.is_some() && !needed.contains(&path) {
                remove_if_present::<D>(&path).await?;
            }
        }
        sync_dir::<D>(dir).await
    }
}
