//! At a node's start, writes what the journals of its last run hold into the segments, and then empties them.
//!
//! It runs before any shard opens a log, because that run may have had other shards. Each log's own recovery then
//! checks the batches as if the node had written them before it stopped.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, stream};

use super::format::{Entry, LogId};
use super::layout::*;
use super::reader::{JournalDamage, JournalReader, parse_incarnation, parse_small_file};
use crate::protocol::ids::{Offset, ShardId, Uuid};
use crate::protocol::wire::Wire;
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file, sync_dir};
use crate::storage::log::replace::remove_if_present;
use crate::storage::log::restore::Restoration;
use crate::storage::stored::{Magic, seal};

const MAX_SMALL_FILE_BYTES: usize = 16 << 20;
const LOGS_AT_ONCE: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot replay the journal: {0}")]
    Disk(#[from] DiskError),
    #[error(
        "{damage}; the journal may hold the only copy of acknowledged records. Restore the file, or create {} to start without what cannot be read",
        loss_accepted.display()
    )]
    Damaged { damage: JournalDamage, loss_accepted: PathBuf },
    #[error(
        "cannot replay the journal: {error}; it may hold the only copy of acknowledged records. Mend the fault, or create {} to start without this partition's last records",
        loss_accepted.display()
    )]
    Partition { error: DiskError, loss_accepted: PathBuf },
}

struct Replay<'a, D: Disk> {
    dir: JournalDir,
    partition_dir: &'a dyn Fn(Uuid, u32) -> Option<PathBuf>,
    is_loss_accepted: bool,
    /// How many more logs may keep a segment open between two of the journal's files.
    spare_files: usize,
    /// One for each log that has entries. `None` if they are void.
    logs: BTreeMap<LogId, Option<Restoration<D>>>,
}

/// Leaves empty journals for `shard_count` shards. `partition_dir` gives the directory of a partition of a topic,
/// unless the topic has been deleted or the node has no replica of the partition.
///
/// It gives the logs that have entries but no directory to put them in, each with the offset that it had reached.
pub async fn replay<D: Disk>(
    data_dir: &Path,
    shard_count: u16,
    max_open_files: usize,
    partition_dir: &dyn Fn(Uuid, u32) -> Option<PathBuf>,
) -> Result<Vec<(LogId, Offset)>, ReplayError> {
    let dir = JournalDir::of(data_dir);
    let is_loss_accepted = read_file::<D>(&dir.loss_accepted(), MAX_SMALL_FILE_BYTES).await?.is_some();
    let spare_files = max_open_files.saturating_sub(LOGS_AT_ONCE);
    let mut replay = Replay::<D> { dir, partition_dir, is_loss_accepted, spare_files, logs: BTreeMap::new() };
    if is_loss_accepted {
        D::create_dir(replay.dir.path()).await.at("create", replay.dir.path())?;
        sync_dir::<D>(data_dir).await?;
    }
    let old_count: Option<u16> = replay.load(&replay.dir.shard_count(), SHARD_COUNT_MAGIC).await?;
    let mut empty_shards = Vec::new();
    let old_shards = match old_count {
        Some(count) => (0..count).map(ShardId).collect(),
        None => replay.dir.shards_with_manifests::<D>().await?,
    };
    for shard in old_shards {
        match replay.load::<Manifest>(&replay.dir.manifest(shard), MANIFEST_MAGIC).await? {
            Some(manifest) if manifest.files.is_empty() => empty_shards.push(shard),
            Some(manifest) => replay.replay_shard(shard, &manifest).await?,
            None => {}
        }
    }
    let missing = replay.logs.iter().filter_map(|(&id, log)| Some((id, log.as_ref()?.end_of_missing_log()?)));
    let missing = missing.collect();
    replay.finish_logs().await?;

    for shard in (0..shard_count).map(ShardId).filter(|shard| !empty_shards.contains(shard)) {
        replay.dir.store_manifest::<D>(shard, &Manifest::default()).await?;
    }
    if old_count != Some(shard_count) {
        replace_file::<D>(&replay.dir.shard_count(), seal(SHARD_COUNT_MAGIC, &shard_count)).await?;
    }
    replay.remove_leftovers(shard_count).await?;
    if is_loss_accepted {
        remove_if_present::<D>(&replay.dir.loss_accepted()).await?;
        sync_dir::<D>(data_dir).await?;
    }
    Ok(missing)
}

impl<D: Disk> Replay<'_, D> {
    fn tolerate(&self, damage: JournalDamage) -> Result<(), ReplayError> {
        if !self.is_loss_accepted {
            return Err(ReplayError::Damaged { damage, loss_accepted: self.dir.loss_accepted() });
        }
        tracing::error!("{damage}; the loss was accepted, so acknowledged records may be missing");
        Ok(())
    }

    /// Passes over a partition whose files cannot be written, if the loss has been accepted.
    fn tolerate_in_partition(&self, error: DiskError) -> Result<(), ReplayError> {
        if !self.is_loss_accepted {
            return Err(ReplayError::Partition { error, loss_accepted: self.dir.loss_accepted() });
        }
        tracing::error!("{error}; the loss was accepted, so acknowledged records may be missing");
        Ok(())
    }

    /// `None` if the file is missing. One that cannot be read counts as damaged and empty.
    async fn read(&self, path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, ReplayError> {
        read_file::<D>(path, max_bytes).await.or_else(|error| {
            self.tolerate(JournalDamage::unreadable(path, &error.source)).map(|()| Some(Vec::new()))
        })
    }

    /// `None` if the file is lost, and that has been accepted.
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
        if let Some(place) = reader.torn_at() {
            let path = place.path.display();
            let byte = place.byte;
            tracing::warn!("ignoring the end of a journal that was never synced, from byte {byte} of {path}");
        }
        reader.damage().cloned().map_or(Ok(()), |damage| self.tolerate(damage))
    }

    async fn write_entries(&mut self, entries: Vec<Entry<'_>>, is_synced: bool) -> Result<(), ReplayError> {
        let mut by_log = BTreeMap::<_, Vec<_>>::new();
        entries.into_iter().for_each(|entry| by_log.entry(entry.header.log).or_default().push(entry));
        for (log, entries) in by_log {
            if !self.logs.contains_key(&log) {
                let restoration = self.begin_log(log, is_synced).await?;
                self.logs.insert(log, restoration);
            }
            if let Err(error) = self.write_to_log(log, &entries).await {
                self.tolerate_in_partition(error)?;
                self.logs.insert(log, None);
            }
            D::yield_if_needed().await;
        }
        Ok(())
    }

    async fn write_to_log(&mut self, log: LogId, entries: &[Entry<'_>]) -> Result<(), DiskError> {
        let Some(Some(restoration)) = self.logs.get_mut(&log) else { return Ok(()) };
        let had_open_file = restoration.has_open_file();
        restoration.write(entries).await?;
        if restoration.has_open_file() && !had_open_file {
            match self.spare_files.checked_sub(1) {
                Some(fewer) => self.spare_files = fewer,
                None => restoration.close_file().await?,
            }
        }
        Ok(())
    }

    async fn begin_log(&self, log: LogId, is_synced: bool) -> Result<Option<Restoration<D>>, ReplayError> {
        let Some(partition_dir) = (self.partition_dir)(log.topic_id, log.partition) else { return Ok(None) };
        let path = self.dir.incarnation(log);
        let latest = parse_incarnation(&path, self.read(&path, MAX_SMALL_FILE_BYTES).await?, log);
        #[cfg(test)]
        let latest = if crate::testing::sim::Bug::ReplaysTruncatedData.is_planted() {
            Ok(log.incarnation)
        } else {
            latest
        };
        match latest {
            Ok(latest) if latest == log.incarnation => {
                let begun = Restoration::begin(partition_dir, log.topic_id, is_synced).await;
                begun.map(Some).or_else(|error| self.tolerate_in_partition(error).map(|()| None))
            }
            Ok(_) => Ok(None),
            Err(damage) => self.tolerate(damage).map(|()| None),
        }
    }

    async fn finish_logs(&mut self) -> Result<(), ReplayError> {
        let restored: Vec<_> =
            std::mem::take(&mut self.logs).into_values().flatten().filter(Restoration::has_written).collect();
        let partitions = restored.len();
        let bytes = restored.iter().map(Restoration::written_bytes).sum::<u64>();
        // After an accepted loss a log may have a gap, which its recovery must cut and not report as damage.
        let is_complete = !self.is_loss_accepted;
        let finishing = stream::iter(restored).map(|restoration| restoration.finish(is_complete));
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

    /// The new run's logs start with incarnation zero, so no file that names another may come back in a power cut.
    async fn remove_leftovers(&self, shard_count: u16) -> Result<(), DiskError> {
        let dir = self.dir.path();
        let manifests = (0..shard_count).map(|shard| self.dir.manifest(ShardId(shard)));
        let needed: Vec<_> = manifests.chain([self.dir.shard_count()]).collect();
        // After `kill -9`, a manifest that no longer lists these files may be only in the page cache.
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
