//! Closes logs, so that all of their batches are on the disk and the next start has nothing to scan.
//!
//! By itself, a log needs up to nine syncs for that. When a shard stops with many logs, they share two instead:
//!
//! 1. Each log writes its last batches, its index entries, and its checkpoint under a temporary name.
//! 2. A [`SharedSync`] makes all of that durable.
//! 3. Each log moves its sync mark, and renames its checkpoint into place.
//! 4. A second shared sync makes that durable.
//!
//! So a sync mark or a checkpoint still never reaches the disk before the bytes that it describes. A log takes note of
//! these steps only after the last one. If any step fails, the log therefore still closes by itself in the usual way.

use std::rc::Rc;

use futures_util::{StreamExt, future, stream};

use super::checkpoint::{CHECKPOINT_FILE, CHECKPOINT_MAGIC, EPOCHS_FILE};
use super::durability::sync_mark_change;
use super::{Log, LogError, Position, State};
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, FileChange, Open, temporary_path_of};
use crate::storage::SharedSync;
use crate::storage::epochs::LeaderEpochs;
use crate::storage::stored::encode_checksummed;

/// The most logs that [`Log::close_all`] writes, syncs or renames at once. No client waits for the disk by then, so
/// this is as many as the kernel has workers for a shard.
const CLOSES_AT_ONCE: usize = 32;

/// A log's last checkpoint, whose files are written under temporary names.
struct StagedCheckpoint<'a, D: Disk> {
    log: &'a Log<D>,
    end: Position,
    start: Offset,
    /// The new content of the leader epochs file, if that is replaced too.
    epochs: Option<LeaderEpochs>,
}

impl<D: Disk> Log<D> {
    /// Writes and syncs everything, and stores a checkpoint, so that the next start has nothing to scan.
    pub async fn close(&self) -> Result<(), LogError> {
        let was_online = self.begin_close();
        self.finish_close(was_online).await
    }

    /// Closes a shard's logs like [`Self::close`], but with shared syncs where that is possible and worthwhile. Returns
    /// the outcomes in the order of `logs`.
    pub async fn close_all(
        logs: Vec<Rc<Self>>,
        shared_sync: Option<&SharedSync<D>>,
    ) -> Vec<Result<(), LogError>> {
        let were_online: Vec<_> = logs.iter().map(|log| log.begin_close()).collect();
        if let Some(shared_sync) = shared_sync {
            checkpoint_together(&logs, shared_sync).await;
        }
        // Each log is dropped as soon as it is closed, which frees its descriptors for the others.
        stream::iter(logs.into_iter().zip(were_online))
            .map(async |(log, was_online)| log.finish_close(was_online).await)
            .buffered(CLOSES_AT_ONCE)
            .collect()
            .await
    }

    /// Refuses further appends, and lets the writer task write the accepted ones. Returns whether the log is online.
    fn begin_close(&self) -> bool {
        if self.is_online() {
            self.enter(State::Closing);
        }
        self.is_online()
    }

    async fn finish_close(&self, was_online: bool) -> Result<(), LogError> {
        if !was_online {
            // A failure that took the log offline has been logged already. The caller must still learn whether that
            // failure left acknowledged records unsynced.
            return self.check_acknowledged_are_synced();
        }
        let closed = async {
            self.finish_writing().await?;
            self.checkpoint().await?;
            self.store_share_file().await
        };
        let closed = closed.await;
        self.enter(State::Offline);
        closed
    }

    /// Waits until the segments have all accepted batches, and releases the space that was preallocated for more.
    async fn finish_writing(&self) -> Result<(), LogError> {
        self.wait_for_tasks().await;
        self.check_online()?;
        self.release_reservation().await
    }

    /// Gets the log ready for [`StagedCheckpoint::capture`]. A failure takes it offline.
    async fn prepare_for_shared_sync(&self) {
        let prepared = async {
            self.finish_writing().await?;
            // The shared sync does not report a failure from before this run, as a sync of the file itself may.
            if self.durability.has_unsynced_from_earlier_run() {
                self.sync().await?;
            }
            Ok(())
        };
        prepared.await.unwrap_or_else(|error| self.fail(&error));
    }

    /// Returns whether a sync of this log's own files has failed, after waiting for any that is in progress. The journal
    /// and the limit on open files may cause such a sync at any time.
    async fn has_failed_sync(&self) -> bool {
        self.durability.wait_for_syncs().await;
        self.storage.files.wait_for_closing_sync().await;
        !self.is_online()
            || self
                .segments
                .all()
                .iter()
                .any(|segment| segment.has_failed_sync())
    }
}

/// Brings the checkpoints of closing logs up to date in the steps that the top of this file lists, as far as it can.
async fn checkpoint_together<D: Disk>(logs: &[Rc<Log<D>>], shared_sync: &SharedSync<D>) {
    logs.iter()
        .for_each(|log| log.note_high_watermark_for_checkpoint());
    // A log with a damaged index stores a checkpoint at every close, so it gains nothing here.
    let mut due: Vec<_> = logs
        .iter()
        .filter(|log| log.is_online() && log.needs_checkpoint() && !log.has_damaged_index())
        .collect();
    if !shared_sync.is_worthwhile_for(due.len()) {
        return;
    }
    stream::iter(&due)
        .for_each_concurrent(CLOSES_AT_ONCE, |log| log.prepare_for_shared_sync())
        .await;
    let mut checkpoint_locks = Vec::new();
    for log in &due {
        checkpoint_locks.push(log.checkpoints.lock.acquire().await);
    }
    due.retain(|log| log.is_online());

    let staging = stream::iter(due).map(|log| StagedCheckpoint::capture(log));
    let staged = shared_sync.change_files(staging).await;
    if !shared_sync.sync().await {
        return;
    }
    let marking = stream::iter(staged).filter_map(StagedCheckpoint::with_mark_change);
    let committed: Vec<_> = stream::iter(shared_sync.change_files(marking).await)
        .map(|staged| staged.rename_into_place(shared_sync))
        .buffer_unordered(CLOSES_AT_ONCE)
        .filter_map(future::ready)
        .collect()
        .await;
    if shared_sync.sync().await {
        tracing::info!(
            shared = committed.len(),
            due = checkpoint_locks.len(),
            "stored checkpoints with shared syncs"
        );
        committed.into_iter().for_each(StagedCheckpoint::note_stored);
    }
}

impl<'a, D: Disk> StagedCheckpoint<'a, D> {
    /// Captures the state of a log whose batches are all written. Also returns the changes that must be durable before
    /// the checkpoint is committed.
    fn capture(log: &'a Log<D>) -> (Self, Vec<FileChange>) {
        let pending = log.capture_checkpoint();
        let segments = &log.segments.all()[..=log.segments.index_of(pending.end.segment)];
        let unsynced_from = log.durability.synced().segment;
        let mut changes = Vec::new();
        for segment in segments {
            if segment.base >= unsynced_from {
                changes.push(FileChange::Include(segment.file.path().to_owned()));
            }
            changes.extend(segment.index_changes());
        }
        let mut write_temporary = |name: &str, bytes| {
            changes.push(FileChange::Write {
                path: temporary_path_of(&log.dir.join(name)),
                how: Open::Replace,
                position: 0,
                bytes,
            });
        };
        let epochs = (pending.epochs != *log.checkpoints.epochs.borrow()).then(|| pending.epochs.clone());
        if let Some(epochs) = &epochs {
            write_temporary(EPOCHS_FILE, epochs.to_string().into());
        }
        let checkpoint =
            pending.into_checkpoint(segments.iter().map(|segment| segment.summary.get()).collect());
        write_temporary(CHECKPOINT_FILE, encode_checksummed(CHECKPOINT_MAGIC, &checkpoint));
        let staged = Self {
            log,
            end: checkpoint.end,
            start: checkpoint.cleanup.start,
            epochs,
        };
        (staged, changes)
    }

    /// Adds the change that moves the sync mark after the first shared sync. Returns `None` if the log has failed.
    async fn with_mark_change(self) -> Option<(Self, Vec<FileChange>)> {
        if self.log.has_failed_sync().await {
            return None;
        }
        let mark =
            (self.log.durability.synced() < self.end).then(|| sync_mark_change(&self.log.dir, self.end));
        Some((self, Vec::from_iter(mark)))
    }

    /// Commits the checkpoint's files. Returns `None` if that fails.
    async fn rename_into_place(self, shared_sync: &SharedSync<D>) -> Option<Self> {
        let epochs_file = self.epochs.is_some().then_some(EPOCHS_FILE);
        for name in epochs_file.into_iter().chain([CHECKPOINT_FILE]) {
            if !shared_sync.rename_into_place(&self.log.dir.join(name)).await {
                return None;
            }
        }
        Some(self)
    }

    /// Tells the log that the checkpoint and everything before it are on the disk.
    fn note_stored(self) {
        let log = self.log;
        if !log.is_online() {
            return;
        }
        if let Some(epochs) = self.epochs {
            log.checkpoints.epochs.replace(epochs);
        }
        log.checkpoints.stale.set(false);
        log.note_checkpoint_stored(self.end, log.first_stored_offset(), self.start);
        if log.durability.synced() < self.end {
            log.record_synced_in_inventory(self.end.offset);
            log.note_synced(self.end);
        }
    }
}
