//! Writes a journal's entries into the files of one partition during the replay at start-up (`journal/replay.rs`),
//! while the partition's log is not open.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, stream};

use super::checkpoint::{CHECKPOINT_FILE, CHECKPOINT_MAGIC, Checkpoint};
use super::directory::{IDENTITY_FILE, LogDir};
use super::durability::{SYNC_MARK_FILE, SYNC_MARK_MAGIC, sync_mark_change};
use super::share_file::{SHARE_STATE_FILE, ShareFile};
use super::{LOG, LogError, Position, parse_segment_name, segment_path};
use crate::protocol::ids::{Offset, Uuid};
use crate::runtime::env::{At, Disk, DiskError, File, FileChange, Open, sync_dir};
use crate::storage::SharedSync;
use crate::storage::journal::Entry;
use crate::storage::share_state::ShareVersion;
use crate::storage::stored::{decode_checksummed, encode_checksummed};

/// The files in a partition's directory that record how far its segments are synced.
pub const SYNC_RECORDS: [&str; 2] = [SYNC_MARK_FILE, CHECKPOINT_FILE];

/// Returns the position in the content of one of the [`SYNC_RECORDS`], or the log's very start if it is unreadable. The
/// journal's entries up to there must not be written again, because retention or compaction may have replaced their
/// segments since.
pub fn recorded_sync(bytes: &[u8]) -> Position {
    let of_checkpoint =
        || decode_checksummed::<Checkpoint>(CHECKPOINT_MAGIC, bytes).map(|checkpoint| checkpoint.end);
    decode_checksummed(SYNC_MARK_MAGIC, bytes)
        .or_else(|_| of_checkpoint())
        .unwrap_or_default()
}

/// A log's share state during a replay.
enum ReplayedShareState {
    /// The journal has had no change of it so far.
    Unread,
    /// The file is damaged. It is left as it is, and recovery reports it.
    Damaged,
    Changed(ShareFile),
}

/// Restores one partition's segments and share state from journal entries.
pub(in crate::storage) struct LogRestorer<D: Disk> {
    dir: PathBuf,
    topic_id: Uuid,
    /// Whether the journal was synced, as under `--fsync always`. If so, the segments must be synced before the journal
    /// is emptied.
    is_synced: bool,
    /// Whether the directory is missing or empty. A power cut can take a directory that was never synced, and the
    /// journal then has the log from its start.
    is_dir_missing: bool,
    /// The base offsets of the segments that exist.
    segments: BTreeSet<Offset>,
    /// The entries up to this position are skipped, because the segments already have them.
    already_synced: Position,
    /// The segment that was written last. It stays open until it is synced, because a write error could otherwise go
    /// unnoticed.
    unsynced: Option<(PathBuf, D::File)>,
    written_bytes: u64,
    /// The journal shows that the log had no gap up to this position.
    complete_to: Position,
    share: ReplayedShareState,
}

impl<D: Disk> LogRestorer<D> {
    /// Looks at the partition's directory, and prepares to write entries into it.
    pub async fn begin(dir: PathBuf, topic_id: Uuid, is_synced: bool) -> Result<Self, DiskError> {
        let found = LogDir::read::<D>(&dir).await?;
        let mut restorer = Self {
            dir: dir.clone(),
            topic_id,
            is_synced,
            is_dir_missing: found.entries().is_empty(),
            segments: BTreeSet::new(),
            already_synced: Position::default(),
            unsynced: None,
            written_bytes: 0,
            complete_to: Position::default(),
            share: ReplayedShareState::Unread,
        };
        if !restorer.is_dir_missing {
            restorer.claim(found).await?;
        }
        Ok(restorer)
    }

    /// Finds the segments and how far they are synced. It first creates the directory or its identity file if that is
    /// missing.
    async fn claim(&mut self, mut found: LogDir<'_>) -> Result<(), DiskError> {
        found.create_or_claim::<D>(self.topic_id, Offset(0)).await?;
        let segments = found
            .entries()
            .iter()
            .filter_map(|entry| parse_segment_name(&entry.name));
        self.segments = segments
            .filter(|(_, extension)| *extension == LOG)
            .map(|(base, _)| base)
            .collect();
        for name in SYNC_RECORDS {
            self.already_synced = self
                .already_synced
                .max(recorded_sync(&found.file::<D>(name).await?));
        }
        Ok(())
    }

    /// Returns whether there is anything for [`Self::finish`] to sync or to record.
    pub fn has_written(&self) -> bool {
        !self.is_dir_missing && (self.written_bytes > 0 || self.complete_to > self.already_synced)
    }

    /// Returns the offset that the journal shows the log to have reached, if its directory is missing and could not be
    /// restored.
    pub fn end_of_missing_log(&self) -> Option<Offset> {
        self.is_dir_missing.then_some(self.complete_to.offset)
    }

    pub fn has_open_file(&self) -> bool {
        self.unsynced.is_some()
    }

    /// Syncs and closes the segment that was written last.
    pub async fn close_file(&mut self) -> Result<(), DiskError> {
        match self.unsynced.take() {
            Some((path, file)) => file.sync().await.at("sync", &path),
            None => Ok(()),
        }
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// Takes the log's next entries, which must be in the journal's order.
    pub async fn write(&mut self, entries: &[Entry<'_>]) -> Result<(), DiskError> {
        let (share_changes, batches): (Vec<Entry<'_>>, Vec<Entry<'_>>) =
            entries.iter().partition(|entry| entry.header.is_share_change);
        self.write_batches(&batches).await?;
        if !share_changes.is_empty() && matches!(self.share, ReplayedShareState::Unread) {
            self.share = match ShareFile::read::<D>(&self.dir.join(SHARE_STATE_FILE)).await {
                Ok(file) => ReplayedShareState::Changed(file.unwrap_or_default()),
                Err(LogError::Disk(error)) if !error.has_lost_bytes() => return Err(error),
                Err(_) => ReplayedShareState::Damaged,
            };
        }
        if let ReplayedShareState::Changed(file) = &mut self.share {
            share_changes.iter().for_each(|entry| file.replay(entry.content));
        }
        Ok(())
    }

    /// Durably stores the share state, if the journal had changes of it. `is_complete` is as for [`Self::finish`].
    pub async fn store_share_state(&mut self, is_complete: bool) -> Result<(), DiskError> {
        let ReplayedShareState::Changed(mut file) =
            std::mem::replace(&mut self.share, ReplayedShareState::Unread)
        else {
            return Ok(());
        };
        if self.is_dir_missing && self.complete_to > Position::default() {
            // The log has lost records with its directory, which the partition reports when it is opened.
            return Ok(());
        } else if self.is_dir_missing {
            self.create_missing_dir().await?;
        }
        if !(is_complete && self.is_synced) {
            // A gap between the changes is then no sign of a lost file.
            file.reached = ShareVersion::NONE;
        }
        sync_file::<D>(&self.dir.join(IDENTITY_FILE)).await?;
        sync_dir::<D>(self.dir.parent().unwrap_or(&self.dir)).await?;
        file.store::<D>(&self.dir).await
    }

    async fn create_missing_dir(&mut self) -> Result<(), DiskError> {
        self.is_dir_missing = false;
        let dir = self.dir.clone();
        self.claim(LogDir::read::<D>(&dir).await?).await
    }

    /// Writes the batches of those `entries` that lie beyond the synced part of the log.
    async fn write_batches(&mut self, entries: &[Entry<'_>]) -> Result<(), DiskError> {
        let starts_log = |first: &Entry<'_>| (first.header.end.segment, first.start_byte()) == (Offset(0), 0);
        if let Some(last) = entries
            .iter()
            .rfind(|entry| entry.header.follows_durable && self.is_synced)
        {
            self.complete_to = self.complete_to.max(last.header.end);
        }
        if self.is_dir_missing {
            // A power cut explains the missing directory only if the journal has the log from its start. Otherwise
            // somebody has removed it, which the partition reports when it is opened.
            if !entries.first().is_some_and(starts_log) {
                return Ok(());
            }
            self.create_missing_dir().await?;
        }
        let needed = &entries[entries.partition_point(|entry| entry.header.end <= self.already_synced)..];
        let are_adjacent = |one: &Entry<'_>, next: &Entry<'_>| {
            (one.header.end.segment, one.header.end.byte) == (next.header.end.segment, next.start_byte())
        };
        for run in needed.chunk_by(are_adjacent) {
            self.write_run(run).await?;
        }
        Ok(())
    }

    /// Writes entries that are adjacent in one segment, with one write.
    async fn write_run(&mut self, run: &[Entry<'_>]) -> Result<(), DiskError> {
        let base = run[0].header.end.segment;
        // If the log's first segments are lost, creating a later one would make that loss look like retention.
        if base != Offset(0) && self.segments.range(..=base).next().is_none() {
            return Ok(());
        }
        if base != Offset(0) && !self.segments.contains(&base) {
            // Make the earlier segments' names durable first. If a power cut took only those files, recovery would
            // assume that retention had deleted them.
            sync_dir::<D>(&self.dir).await?;
        }
        let path = segment_path(&self.dir, base, LOG);
        let bytes = run.iter().map(|entry| entry.content).collect::<Vec<_>>().concat();
        self.written_bytes += bytes.len() as u64;
        let file = match self.unsynced.take_if(|(open, _)| *open == path) {
            Some((_, file)) => file,
            None => {
                self.close_file().await?;
                D::open(&path, Open::Create).await.at("open", &path)?
            }
        };
        file.write(run[0].start_byte(), bytes.into())
            .await
            .at("write", &path)?;
        self.segments.insert(base);
        self.unsynced = self.is_synced.then_some((path, file));
        Ok(())
    }

    /// Makes the segments as durable as the journal was. If the journal was synced and `is_complete`, it also moves the
    /// sync mark, so that recovery treats anything missing before the mark as damage. `is_complete` is false if the
    /// operator has accepted the loss of journal entries.
    pub async fn finish(mut self, is_complete: bool) -> Result<(), DiskError> {
        if !self.is_synced {
            return Ok(());
        }
        self.close_file().await?;
        sync_file::<D>(&self.dir.join(IDENTITY_FILE)).await?;
        sync_dir::<D>(&self.dir).await?;
        sync_dir::<D>(self.dir.parent().unwrap_or(&self.dir)).await?;
        if self.moves_sync_mark(is_complete) {
            let path = self.dir.join(SYNC_MARK_FILE);
            let mark = D::open(&path, Open::Create).await.at("open", &path)?;
            mark.write(0, encode_checksummed(SYNC_MARK_MAGIC, &self.complete_to).into())
                .await
                .at("write", &path)?;
        }
        Ok(())
    }

    fn moves_sync_mark(&self, is_complete: bool) -> bool {
        is_complete && self.complete_to > self.already_synced
    }

    /// Does the work of [`Self::finish`] for many logs with one sync. Returns the logs that must still be finished by
    /// themselves.
    pub async fn finish_together(
        mut logs: Vec<Self>,
        is_complete: bool,
        shared_sync: &SharedSync<D>,
    ) -> Vec<Self> {
        logs.retain(|log| log.is_synced);
        if !shared_sync.is_worthwhile_for(logs.len()) {
            return logs;
        }
        let with_files = |(number, log): (usize, &Self)| {
            let segment = log.unsynced.as_ref().map(|(path, _)| path.clone());
            let paths = segment.into_iter().chain([log.dir.join(IDENTITY_FILE)]);
            (number, paths.map(FileChange::Include).collect())
        };
        let included = shared_sync
            .change_files(stream::iter(logs.iter().enumerate().map(with_files)))
            .await;
        if !shared_sync.sync().await {
            return logs;
        }
        let marks = stream::iter(included).map(|number| {
            let log = &logs[number];
            let mark = log
                .moves_sync_mark(is_complete)
                .then(|| sync_mark_change(&log.dir, log.complete_to));
            (number, Vec::from_iter(mark))
        });
        let finished = BTreeSet::from_iter(shared_sync.change_files(marks).await);
        (0..)
            .zip(logs)
            .filter(|(number, _)| !finished.contains(number))
            .map(|(_, log)| log)
            .collect()
    }
}

/// Opens the file at `path` and syncs it.
pub(in crate::storage) async fn sync_file<D: Disk>(path: &Path) -> Result<(), DiskError> {
    async { D::open(path, Open::Existing).await?.sync().await }
        .await
        .at("sync", path)
}
