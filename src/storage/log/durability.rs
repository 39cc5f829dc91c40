//! Syncs a log's segments, records in the sync mark how far they are synced, and decides which batches are stored
//! locally and so may be acknowledged.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use super::directory::IDENTITY_FILE;
use super::open_files::LazyFile;
use super::restore::sync_file;
use super::segment::Segment;
use super::{Log, LogError, Position, Storage};
use crate::config::Fsync;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, DiskError, FileChange, Lock, Open, sync_dir};
use crate::storage::journal::EntryHeader;
use crate::storage::share_state::ShareVersion;
use crate::storage::stored::{Magic, encode_checksummed};

/// The name of the sync mark, a small file with the position up to which the log is known to be on the disk.
pub const SYNC_MARK_FILE: &str = "synced.mark";
pub const SYNC_MARK_MAGIC: Magic = *b"RAUDALSM";

/// Returns the change that moves the sync mark in `dir` to `synced`.
pub(super) fn sync_mark_change(dir: &Path, synced: Position) -> FileChange {
    FileChange::Write {
        path: dir.join(SYNC_MARK_FILE),
        how: Open::Create,
        position: 0,
        bytes: encode_checksummed(SYNC_MARK_MAGIC, &synced),
    }
}

/// How far a log's batches have come on their two ways to the disk: through the journal, and through the segments.
pub(in crate::storage) struct Durability<D: Disk> {
    /// The segments are synced up to this position.
    synced: Cell<Position>,
    synced_at: Cell<Instant>,
    /// The log end offset when the log was opened.
    recovered_end: Offset,
    /// The batches before this position are stored locally.
    local_ack_position: Cell<Position>,
    /// The end of the last batch that the journal has taken.
    given_to_journal: Cell<Position>,
    /// The end of the last batch that the journal has written.
    journaled: Cell<Position>,
    /// The end of the last batch that bypassed the journal. Until that batch is safe in its segment, later batches do
    /// not count as stored locally even if the journal has them, because a crash could leave a gap before them.
    bypassed: Cell<Position>,
    /// The offset up to which `flush.messages` demands a sync. Under `--fsync interval` and `never`, acknowledgements
    /// wait for that sync.
    must_sync: Cell<Offset>,
    /// The sync mark's file.
    mark: LazyFile<D>,
    /// Held during a sync.
    syncing: Lock,
    /// The log's number among those that the shard has opened, for [`Storage::sync_directory_entry`].
    log_number: u64,
}

impl<D: Disk> Durability<D> {
    pub fn new(storage: &Storage<D>, dir: &Path, synced: Position, end: Position) -> Self {
        Self {
            synced: synced.into(),
            synced_at: D::now().into(),
            recovered_end: end.offset,
            local_ack_position: end.into(),
            given_to_journal: Cell::default(),
            journaled: Cell::default(),
            bypassed: end.into(),
            must_sync: Cell::default(),
            mark: LazyFile::new(dir.join(SYNC_MARK_FILE), Open::Create),
            syncing: Lock::default(),
            log_number: storage.count_opened_log(),
        }
    }

    #[inline]
    pub fn synced(&self) -> Position {
        self.synced.get()
    }

    pub fn synced_at(&self) -> Instant {
        self.synced_at.get()
    }

    /// Returns whether batches that were written before the log was opened are still unsynced.
    pub fn has_unsynced_from_earlier_run(&self) -> bool {
        self.synced().offset < self.recovered_end
    }

    #[inline]
    pub fn local_ack_position(&self) -> Position {
        self.local_ack_position.get()
    }

    #[inline]
    pub fn bypassed(&self) -> Position {
        self.bypassed.get()
    }

    #[inline]
    pub fn note_bypassed(&self, end: Position) {
        self.bypassed.set(end);
    }

    /// Returns whether `flush.messages` demands a sync that has not happened yet.
    #[inline]
    fn is_flush_due(&self) -> bool {
        self.must_sync.get() > self.synced().offset
    }

    /// Demands a sync if the log, which now ends at `end`, has `flush_records` (`flush.messages`) records since the
    /// last one.
    #[inline]
    pub fn note_accepted(&self, end: Offset, flush_records: i64) {
        if end - self.synced().offset.max(self.must_sync.get()) >= flush_records {
            self.must_sync.set(end);
        }
    }

    /// Waits for the sync that is in progress, if any.
    pub async fn wait_for_syncs(&self) {
        drop(self.syncing.acquire().await);
    }

    /// Durably moves the sync mark back to `cut` before a truncation. Otherwise recovery would take the removed batches
    /// for lost.
    pub async fn move_mark_back(&self, storage: &Storage<D>, cut: Position) -> Result<(), DiskError> {
        storage
            .write(&self.mark, 0, &encode_checksummed(SYNC_MARK_MAGIC, &cut))
            .await?;
        storage.files.sync(&self.mark).await
    }
}

impl<D: Disk> Log<D> {
    /// Returns how far the segments alone, without the journal, are as durable as `--fsync` demands.
    #[inline]
    pub(in crate::storage) fn safe_in_segments(&self) -> Position {
        if self.storage.fsync == Fsync::Always {
            self.durability.synced()
        } else {
            self.writes.written()
        }
    }

    /// Brings [`Self::safe_in_segments`] up to the batches accepted so far, and the share state's file up to date. Any
    /// failure other than a full disk takes the log offline.
    pub(in crate::storage) async fn flush_to_segments(&self) {
        match self.storage.fsync {
            Fsync::Always => self.flush(false).await,
            _ => {
                let written = async {
                    self.write_accepted().await?;
                    self.store_share_file().await
                };
                written
                    .await
                    .unwrap_or_else(|error| self.fail_unless_full(&error));
            }
        }
    }

    /// Returns whether the journal has batches that are not yet safe in the segments, or share state that is not yet in
    /// its file.
    pub(super) fn depends_on_journal(&self) -> bool {
        self.safe_in_segments() < self.durability.given_to_journal.get()
            || self.share_version_in_file() < self.share_version_given_to_journal()
    }

    /// Returns whether the journal has taken any entry of this log since it was opened.
    pub fn has_used_journal(&self) -> bool {
        self.durability.given_to_journal.get() > Position::default()
            || self.share_version_given_to_journal() > ShareVersion::NONE
    }

    /// Offers the journal the batches that were just accepted, whose bytes are `head` and then `body`. Returns whether
    /// it took them.
    #[inline]
    pub(super) fn try_journal(self: &Rc<Self>, head: &[u8], body: &[u8]) -> bool {
        let durability = &self.durability;
        let end = self.writes.accepted();
        let header = EntryHeader {
            log: self.id,
            end,
            follows_durable: durability.synced() >= durability.bypassed(),
            is_share_change: false,
        };
        // The journal is synced only under `--fsync always`. In the other modes, batches bypass it while
        // `flush.messages` demands a sync.
        let is_safe_there = self.storage.fsync == Fsync::Always || !durability.is_flush_due();
        // `end.byte` is 0 only when a roll has started an empty segment, and then there is no batch to journal.
        let is_taken =
            is_safe_there && end.byte > 0 && self.storage.journal.try_append(self, &header, head, body);
        if is_taken {
            durability.given_to_journal.set(end);
        }
        is_taken
    }

    /// Records that the journal has written this log's entries up to `end`.
    #[inline]
    pub(in crate::storage) fn note_journaled(&self, end: Position) {
        if end > self.durability.journaled.get() && self.is_online() {
            self.durability.journaled.set(end);
            self.advance_local_ack_position();
        }
    }

    /// Has all accepted batches stored through the segments, and the share state through its file. The journal calls
    /// this when it will not write entries that it had taken.
    pub(in crate::storage) fn bypass_journal(self: &Rc<Self>) {
        self.durability.note_bypassed(self.writes.accepted());
        self.request_write(self.writes.accepted());
        self.start_sync_if_due();
        self.bypass_journal_with_share_state();
    }

    /// Returns whether an acknowledgement is waiting for the segments to be synced.
    #[inline]
    pub(super) fn awaits_sync(&self) -> bool {
        match self.storage.fsync {
            Fsync::Always => self.durability.synced() < self.durability.bypassed(),
            _ => self.durability.is_flush_due(),
        }
    }

    /// Recomputes how far the log is stored locally after a write or a sync, and notifies the owner and any waiters.
    #[inline]
    pub(super) fn advance_local_ack_position(&self) {
        let durability = &self.durability;
        let mut safe = if self.awaits_sync() {
            durability.synced()
        } else {
            self.safe_in_segments()
        };
        // The journal's entries count only once the segments have every batch that bypassed the journal.
        if safe >= durability.bypassed() {
            safe = safe.max(durability.journaled.get());
        }
        durability
            .local_ack_position
            .update(|position| position.max(safe));
        self.notify_owner();
        self.changed.notify();
    }

    /// Fails if some acknowledged records may not be on the disk. Under `--fsync always` it never fails, because
    /// records are acknowledged only after the journal or the segment has synced them.
    pub(super) fn check_acknowledged_are_synced(&self) -> Result<(), LogError> {
        let synced = self.durability.synced().offset;
        let has_unsynced =
            synced < self.local_ack_offset() || self.share_version_in_file() < self.stored_share_version();
        if self.storage.fsync != Fsync::Always && has_unsynced {
            return Err(LogError::Unsynced {
                dir: self.dir.clone(),
                from: synced,
            });
        }
        Ok(())
    }

    /// Syncs all that has been written. Callers that arrive during a sync share the next one.
    pub(super) async fn sync(&self) -> Result<(), LogError> {
        self.sync_up_to(self.writes.written()).await
    }

    /// Syncs at least up to `wanted`, which must have been written, and does not touch any later segment.
    pub(super) async fn sync_up_to(&self, wanted: Position) -> Result<(), LogError> {
        let _syncing = self.durability.syncing.acquire().await;
        self.check_online()?;
        let from = self.durability.synced();
        let written = self.writes.written();
        if from >= wanted {
            return Ok(());
        }
        let to = if written.segment == wanted.segment {
            written
        } else {
            wanted
        };
        self.storage.syncs.update(|syncs| syncs + 1);
        let synced = self.sync_between(from, to).await;
        self.storage.syncs.update(|syncs| syncs - 1);
        // Fail while the lock is still held. Otherwise a later sync could succeed, and the bytes that this one lost
        // would count as synced.
        synced.inspect_err(|error| self.fail(error))
    }

    /// Syncs a segment in which a repair has overwritten bytes.
    pub(super) async fn sync_segment(&self, segment: &Segment<D>) -> Result<(), LogError> {
        let _syncing = self.durability.syncing.acquire().await;
        let synced = self.storage.files.sync(&segment.file).await;
        synced
            .map_err(LogError::from)
            .inspect_err(|error| self.fail(error))
    }

    /// Records in the shard's `Inventory` that the log is on the disk up to `end`.
    pub(super) fn record_synced_in_inventory(&self, end: Offset) {
        let last_epoch = self.epochs().epoch_at(end + -1);
        self.storage.inventory.update(self.id.key(), |entry| {
            entry.end = end;
            entry.last_epoch = last_epoch;
        });
    }

    /// Syncs the segments from `from` to `to` and any new directory entries, and then moves the sync mark and the
    /// inventory.
    async fn sync_between(&self, from: Position, to: Position) -> Result<(), LogError> {
        let files = &self.storage.files;
        let began = D::now();
        for segment in self
            .segments
            .from(from.segment)
            .iter()
            .take_while(|segment| segment.base <= to.segment)
        {
            files.sync(&segment.file).await?;
        }
        if from.byte == 0 {
            self.sync_identity().await?;
        }
        if from.byte == 0 || from.segment != to.segment {
            files.with_descriptor(sync_dir::<D>(&self.dir)).await?;
        }
        // The sync mark itself needs no sync. It is written after the data is on the disk, so it can be behind but
        // never ahead.
        match self
            .storage
            .write(
                &self.durability.mark,
                0,
                &encode_checksummed(SYNC_MARK_MAGIC, &to),
            )
            .await
        {
            Err(error) if error.is_full() => {}
            other => other?,
        }
        self.check_online()?;
        self.record_synced_in_inventory(to.offset);
        if from == Position::default() && self.storage.fsync == Fsync::Always && self.awaits_sync() {
            // This is the log's first sync, and its records bypassed the journal. If the directory were lost, only the
            // inventory could show that the log ever had records. So the inventory is stored before they are
            // acknowledged.
            match files.with_descriptor(self.storage.inventory.store::<D>()).await {
                Err(error) if error.is_full() => {}
                other => other?,
            }
            self.check_online()?;
        }
        self.storage.sync_times.record(D::now() - began);
        self.note_synced(to);
        Ok(())
    }

    /// Syncs the file with the topic's id, and the name of the log's directory. A partition is created without any sync,
    /// so that creating thousands is quick. Its first sync makes up for that.
    pub(super) async fn sync_identity(&self) -> Result<(), DiskError> {
        let identity = self.dir.join(IDENTITY_FILE);
        let files = &self.storage.files;
        files.with_descriptor(sync_file::<D>(&identity)).await?;
        self.storage
            .sync_directory_entry(self.durability.log_number, &self.dir)
            .await
    }

    /// Records that the segments are synced up to `end`.
    pub(super) fn note_synced(&self, end: Position) {
        self.durability.synced.set(end);
        self.durability.synced_at.set(D::now());
        self.advance_local_ack_position();
    }
}
