//! Syncs a log's segments, records how far in the sync mark, and decides what may be acknowledged.

use std::cell::Cell;
use std::path::Path;
use std::time::Instant;

use super::directory::IDENTITY_FILE;
use super::open_files::LazyFile;
use super::{Log, LogError, Position, Storage};
use crate::config::Fsync;
use crate::env::{At, Disk, DiskError, File, Lock, Open, sync_dir};
use crate::ids::Offset;
use crate::stored::{Magic, seal};

pub const SYNC_MARK_FILE: &str = "synced.mark";
pub const SYNC_MARK_MAGIC: Magic = *b"RAUDALSM";

pub(super) struct Durability<D: Disk> {
    synced: Cell<Position>,
    synced_at: Cell<Instant>,
    secured: Cell<Position>,
    /// Under `flush.messages`, what must be synced before anything more is secured.
    must_sync: Cell<Offset>,
    mark: LazyFile<D>,
    syncing: Lock,
}

impl<D: Disk> Durability<D> {
    pub fn new(dir: &Path, synced: Position, end: Position) -> Self {
        Self {
            synced: synced.into(),
            synced_at: D::now().into(),
            secured: end.into(),
            must_sync: Cell::default(),
            mark: LazyFile::new(dir.join(SYNC_MARK_FILE), Open::Create),
            syncing: Lock::default(),
        }
    }

    #[inline]
    pub fn synced(&self) -> Position {
        self.synced.get()
    }

    pub fn synced_at(&self) -> Instant {
        self.synced_at.get()
    }

    #[inline]
    pub fn secured(&self) -> Position {
        self.secured.get()
    }

    /// Applies `flush.messages` to a log that now ends at `end`.
    #[inline]
    pub fn note_accepted(&self, end: Offset, flush_records: i64) {
        if end - self.synced().offset.max(self.must_sync.get()) >= flush_records {
            self.must_sync.set(end);
        }
    }

    pub async fn syncs_ended(&self) {
        drop(self.syncing.hold().await);
    }

    /// Before a truncation, takes back the claim that the batches from `cut` on are on the disk.
    pub async fn move_mark_back(&self, storage: &Storage<D>, cut: Position) -> Result<(), DiskError> {
        storage.write(&self.mark, 0, &seal(SYNC_MARK_MAGIC, &cut)).await?;
        storage.files.get(&self.mark).await?.sync().await.at("sync", self.mark.path())
    }
}

impl<D: Disk> Log<D> {
    pub(super) fn awaits_sync(&self) -> bool {
        self.storage.fsync == Fsync::Always
            || self.durability.must_sync.get() > self.durability.synced().offset
    }

    /// Moves what is secured after a write or a sync.
    #[inline]
    pub(super) fn publish(&self) {
        let allowed = if self.awaits_sync() { self.durability.synced() } else { self.writes.written() };
        self.durability.secured.update(|secured| secured.max(allowed));
        self.tell_owner();
        self.progress.notify();
    }

    pub(super) fn unless_unsynced(&self) -> Result<(), LogError> {
        let (synced, end) = (self.durability.synced().offset, self.secured_offset());
        if synced < end { Err(LogError::Unsynced { dir: self.dir.clone(), from: synced }) } else { Ok(()) }
    }

    /// Syncs what has been written. Callers that arrive during a sync share the next one.
    pub(super) async fn sync(&self) -> Result<(), LogError> {
        self.sync_up_to(self.writes.written()).await
    }

    /// Syncs at least up to `wanted`, which has been written, and no later segment.
    pub(super) async fn sync_up_to(&self, wanted: Position) -> Result<(), LogError> {
        let _syncing = self.durability.syncing.hold().await;
        self.check_online()?;
        let (from, written) = (self.durability.synced(), self.writes.written());
        if from >= wanted {
            return Ok(());
        }
        let to = if written.segment == wanted.segment { written } else { wanted };
        self.storage.syncs.update(|syncs| syncs + 1);
        let synced = self.sync_between(from, to).await;
        self.storage.syncs.update(|syncs| syncs - 1);
        // The lock is still held, so that no later sync can succeed and vouch for what this one lost.
        synced.inspect_err(|error| self.fail(error))
    }

    async fn sync_between(&self, from: Position, to: Position) -> Result<(), LogError> {
        let (files, began) = (&self.storage.files, D::now());
        for segment in
            self.segments.from(from.segment).iter().take_while(|segment| segment.base <= to.segment)
        {
            files.get(&segment.file).await?.sync().await.at("sync", segment.file.path())?;
        }
        if from.byte == 0 {
            // A partition is created without a sync, so that creating thousands is quick.
            let identity = self.dir.join(IDENTITY_FILE);
            files
                .with_one(async { D::open(&identity, Open::Existing).await?.sync().await })
                .await
                .at("sync", &identity)?;
            files.with_one(sync_dir::<D>(self.dir.parent().unwrap_or(&self.dir))).await?;
        }
        if from.byte == 0 || from.segment != to.segment {
            files.with_one(sync_dir::<D>(&self.dir)).await?;
        }
        // The mark itself needs no sync. It is written after the data is safe, so it is never ahead.
        match self.storage.write(&self.durability.mark, 0, &seal(SYNC_MARK_MAGIC, &to)).await {
            Err(error) if error.is_full() => {}
            other => other?,
        }
        self.check_online()?;
        self.durability.synced.set(to);
        self.durability.synced_at.set(D::now());
        self.storage.sync_times.note(self.durability.synced_at() - began);
        self.publish();
        Ok(())
    }
}
