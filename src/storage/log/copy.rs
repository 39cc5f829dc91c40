//! Copies a log's files to another data directory while the log is in use.
//!
//! The copy is made in rounds. Each round takes a checkpoint, and copies what the segments have gained since the round
//! before. The last round runs once the log is closed, and also copies the files that are changed in place.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::directory::{FUTURE_SUFFIX, remove_later, set_aside, tagged_path};
use super::replace::remove_if_present;
use super::segment::{ALL_EXTENSIONS, LOG, parse_segment_name};
use super::{Log, LogError, Storage};
use crate::protocol::ids::Offset;
use crate::runtime::env::{At, DirEntry, Disk, DiskError, File, Open, sync_dir};

/// The most bytes that one step copies.
const STEP_BYTES: usize = 1 << 20;
/// The copy is synced after this many bytes, so that no single sync holds up the destination's journal for long.
const SYNC_BYTES: u64 = 8 << 20;

/// Tells a file from the one that compaction has since put in its place.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileVersion {
    fingerprint: u64,
    generation: u32,
}

/// The part of a file that the copy has.
#[derive(Clone, Copy)]
struct CopiedPart {
    version: FileVersion,
    len_bytes: u64,
}

/// The file that is being copied.
struct OpenPair<D: Disk> {
    name: String,
    from: D::File,
    to: D::File,
    copied: CopiedPart,
    until_byte: u64,
}

/// A copy in progress, which Kafka calls a future log. Dropping it removes its files.
pub struct LogCopy<D: Disk> {
    source: Rc<Log<D>>,
    destination: Rc<Storage<D>>,
    /// The path that the log will have.
    final_dir: PathBuf,
    /// The path of the copy until it is complete.
    dir: PathBuf,
    copied: BTreeMap<String, CopiedPart>,
    /// The files that this round has yet to copy.
    due: VecDeque<DirEntry>,
    current: Option<OpenPair<D>>,
    /// The log end offset when this round began.
    round_end: Offset,
    copied_below: Offset,
    /// The bytes that the shard had repaired when the copy began.
    repaired_bytes: u64,
}

impl<D: Disk> LogCopy<D> {
    /// Begins an empty copy of `source`, which is to become the directory `final_dir` of `destination`.
    pub async fn begin(
        source: Rc<Log<D>>,
        destination: Rc<Storage<D>>,
        final_dir: PathBuf,
    ) -> Result<Self, DiskError> {
        let dir = tagged_path::<D>(&final_dir, FUTURE_SUFFIX);
        let repaired_bytes = source.storage.damage_stats.repaired_bytes.get();
        D::create_dir(&dir).await.at("create", &dir)?;
        Ok(Self {
            source,
            destination,
            final_dir,
            dir,
            copied: BTreeMap::new(),
            due: VecDeque::new(),
            current: None,
            round_end: Offset(0),
            copied_below: Offset(0),
            repaired_bytes,
        })
    }

    /// Returns an offset below which the copy has all records.
    pub fn copied_below(&self) -> Offset {
        self.copied_below
    }

    /// Returns how many bytes of segments have been copied.
    pub fn size_bytes(&self) -> u64 {
        let current = self.current.as_ref().map(|pair| (&pair.name, &pair.copied));
        let earlier = self
            .copied
            .iter()
            .filter(|(name, _)| current.is_none_or(|(open, _)| open != *name));
        let is_segment = |name: &str| parse_segment_name(name).is_some_and(|(_, extension)| extension == LOG);
        earlier
            .chain(current)
            .filter(|(name, _)| is_segment(name))
            .map(|(_, part)| part.len_bytes)
            .sum()
    }

    /// Returns whether a repair may have overwritten bytes that were already copied, so that the copy is of no use.
    pub fn is_outdated(&self) -> bool {
        self.source.storage.damage_stats.repaired_bytes.get() != self.repaired_bytes
    }

    /// Begins a round on the open log. It covers the segments, and the indexes of those that have rolled. Such files are
    /// only appended to or replaced as a whole.
    pub async fn begin_round(&mut self) -> Result<(), LogError> {
        let log = self.source.clone();
        self.round_end = log.end_offset();
        let active_base = log.segments.at(self.round_end).base;
        log.checkpoint()
            .await
            .inspect_err(|error| log.fail_unless_full(error))?;
        let is_only_appended_to = |name: &str| {
            parse_segment_name(name).is_some_and(|(base, extension)| {
                extension == LOG || (base < active_base && ALL_EXTENSIONS.contains(&extension))
            })
        };
        Ok(self.list_files(is_only_appended_to).await?)
    }

    /// Makes the wanted files of the log due, and removes the copies of files that the log no longer has.
    async fn list_files(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<(), DiskError> {
        let mut entries = D::list_dir(&self.source.dir).await.at("list", &self.source.dir)?;
        entries.retain(|entry| entry.size_bytes.is_some() && is_wanted(&entry.name));
        entries.sort_by(|left, right| left.name.cmp(&right.name));
        let is_gone = |name: &&String| entries.binary_search_by(|entry| entry.name.cmp(name)).is_err();
        for name in Vec::from_iter(self.copied.keys().filter(is_gone).cloned()) {
            self.copied.remove(&name);
            remove_if_present::<D>(&self.dir.join(name)).await?;
        }
        self.due = entries.into();
        Ok(())
    }

    /// Copies up to `max_bytes`, and returns how many. It returns 0 only at the end of the round, when all that has been
    /// copied is synced.
    pub async fn step(&mut self, max_bytes: usize) -> Result<usize, DiskError> {
        loop {
            if let Some(mut pair) = self.current.take() {
                let len = self.copy_some(&mut pair, max_bytes.clamp(1, STEP_BYTES)).await?;
                if len > 0 {
                    self.current = Some(pair);
                    return Ok(len);
                }
                pair.to.sync().await.at("sync", &self.dir.join(&pair.name))?;
                self.copied.insert(pair.name, pair.copied);
            }
            let Some(entry) = self.due.pop_front() else {
                self.copied_below = self.round_end;
                return Ok(0);
            };
            self.current = match self.open_pair(entry).await {
                // Retention or compaction has removed the file since it was listed.
                Err(error) if error.source.kind() == ErrorKind::NotFound && self.source.is_online() => None,
                opened => opened?,
            };
        }
    }

    /// Opens a file and its copy, unless the copy is up to date.
    async fn open_pair(&mut self, entry: DirEntry) -> Result<Option<OpenPair<D>>, DiskError> {
        let from_path = self.source.dir.join(&entry.name);
        let to_path = self.dir.join(&entry.name);
        let base = parse_segment_name(&entry.name).map(|(base, _)| base);
        self.copied_below = self
            .copied_below
            .max(base.unwrap_or_default().min(self.round_end));
        let segments = &self.source.segments;
        let generation_at = |base: Offset| segments.at(base).summary.get().generation;
        // The version is read before the file is opened. If the file is replaced in between, the next round copies it
        // again.
        let version = FileVersion {
            generation: base.map_or(0, generation_at),
            fingerprint: D::fingerprint(&from_path).await.at("open", &from_path)?,
        };
        let until_byte = entry.size_bytes.unwrap_or(0);
        let known = self.copied.get(&entry.name).copied();
        let kept = known.filter(|known| known.version == version && known.len_bytes <= until_byte);
        if kept.is_some_and(|kept| kept.len_bytes == until_byte) {
            return Ok(None);
        }
        let how = kept.map_or(Open::Replace, |_| Open::Existing);
        Ok(Some(OpenPair {
            from: D::open(&from_path, Open::Existing).await.at("open", &from_path)?,
            to: D::open(&to_path, how).await.at("create", &to_path)?,
            copied: kept.unwrap_or(CopiedPart {
                version,
                len_bytes: 0,
            }),
            name: entry.name,
            until_byte,
        }))
    }

    /// Copies the next bytes of a file, and returns how many.
    async fn copy_some(&self, pair: &mut OpenPair<D>, max_bytes: usize) -> Result<usize, DiskError> {
        let position = pair.copied.len_bytes;
        let wanted = (pair.until_byte - position).min(max_bytes as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let mut bytes = Vec::new();
        let read = pair.from.read(position, wanted, &mut bytes).await;
        let len = read.at("read", &self.source.dir.join(&pair.name))?;
        let to_path = self.dir.join(&pair.name);
        self.destination.disk_budget.take(len as u64);
        pair.to
            .write(position, bytes.into())
            .await
            .at("write", &to_path)?;
        pair.copied.len_bytes += len as u64;
        if position / SYNC_BYTES != pair.copied.len_bytes / SYNC_BYTES {
            pair.to.sync().await.at("sync", &to_path)?;
        }
        Ok(len)
    }

    /// Copies the rest of the log, which must be closed, and durably gives the copy its final name.
    pub async fn finish(mut self) -> Result<(), DiskError> {
        self.list_files(|_| true).await?;
        while self.step(STEP_BYTES).await? > 0 {}
        sync_dir::<D>(&self.dir).await?;
        if D::list_dir(&self.final_dir).await.is_ok() {
            set_aside::<D>(&self.final_dir, "is in the way of the replica that moves here").await?;
        }
        D::rename(&self.dir, &self.final_dir)
            .await
            .at("rename", &self.dir)?;
        sync_dir::<D>(self.final_dir.parent().unwrap_or(Path::new("/"))).await
    }
}

impl<D: Disk> Drop for LogCopy<D> {
    fn drop(&mut self) {
        // After `finish`, there is no such directory any more.
        remove_later::<D>(vec![self.dir.clone()]);
    }
}
