//! Syncs a log's segments, records how far in the sync mark, and decides what may be acknowledged.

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
use crate::runtime::env::{Disk, DiskError, Lock, Open, sync_dir};
use crate::storage::journal::EntryHeader;
use crate::storage::stored::{Magic, seal};

pub const SYNC_MARK_FILE: &str = "synced.mark";
pub const SYNC_MARK_MAGIC: Magic = *b"RAUDALSM";

pub(in crate::storage) struct Durability<D: Disk> {
    synced: Cell<Position>,
    synced_at: Cell<Instant>,
    secured: Cell<Position>,
    /// The end of the last batch that was given to the journal, and of the last that the journal has written.
    given_to_journal: Cell<Position>,
    journaled: Cell<Position>,
    /// The end of the last batch that is not in the journal. Nothing from that batch on is secured before the
    /// segments have it.
    bypassed: Cell<Position>,
    /// Under `flush.messages`, what must be synced before anything more is secured.
    must_sync: Cell<Offset>,
    mark: LazyFile<D>,
    syncing: Lock,
    /// Among the logs that the shard has opened.
    log_number: u64,
}

impl<D: Disk> Durability<D> {
    pub fn new(storage: &Storage<D>, dir: &Path, synced: Position, end: Position) -> Self {
        Self {
            synced: synced.into(),
            synced_at: D::now().into(),
            secured: end.into(),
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

    #[inline]
    pub fn secured(&self) -> Position {
        self.secured.get()
    }

    #[inline]
    pub fn bypassed(&self) -> Position {
        self.bypassed.get()
    }

    #[inline]
    pub fn note_bypassed(&self, end: Position) {
        self.bypassed.set(end);
    }

    #[inline]
    fn is_flush_due(&self) -> bool {
        self.must_sync.get() > self.synced().offset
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
        storage.files.sync(&self.mark).await
    }
}

impl<D: Disk> Log<D> {
    /// How far the segments alone are as safe as `--fsync` asks.
    #[inline]
    pub(in crate::storage) fn safe_in_segments(&self) -> Position {
        if self.storage.fsync == Fsync::Always { self.durability.synced() } else { self.writes.written() }
    }

    /// Brings [`Self::safe_in_segments`] up to what is accepted now. A failure takes the log offline.
    pub(in crate::storage) async fn make_safe_in_segments(&self) {
        match self.storage.fsync {
            Fsync::Always => self.flush(false).await,
            _ => self.write_accepted().await.unwrap_or_else(|error| self.fail_unless_full(&error)),
        }
    }

    /// Whether the journal has batches that the segments lack.
    pub(super) fn depends_on_journal(&self) -> bool {
        self.safe_in_segments() < self.durability.given_to_journal.get()
    }

    pub fn has_used_journal(&self) -> bool {
        self.durability.given_to_journal.get() > Position::default()
    }

    /// Offers the journal the batches that end where the accepted ones do, and says whether it took them.
    #[inline]
    pub(super) fn try_journal(self: &Rc<Self>, head: &[u8], body: &[u8]) -> bool {
        let durability = &self.durability;
        let end = self.writes.accepted();
        let header =
            EntryHeader { log: self.id, end, follows_durable: durability.synced() >= durability.bypassed() };
        // Under `flush.messages` the batch must be synced, which the journal does only under `--fsync always`.
        let is_safe_there = self.storage.fsync == Fsync::Always || !durability.is_flush_due();
        let is_taken =
            is_safe_there && end.byte > 0 && self.storage.journal.try_append(self, &header, head, body);
        if is_taken {
            durability.given_to_journal.set(end);
        }
        is_taken
    }

    /// The journal has written the log's entries up to `end`.
    #[inline]
    pub(in crate::storage) fn note_journaled(&self, end: Position) {
        if end > self.durability.journaled.get() && self.is_online() {
            self.durability.journaled.set(end);
            self.publish();
        }
    }

    /// The journal will not write some entries that it took, so the segments must secure all that is accepted.
    pub(in crate::storage) fn bypass_journal(self: &Rc<Self>) {
        self.durability.note_bypassed(self.writes.accepted());
        self.request_write(self.writes.accepted());
        self.start_sync_if_due();
    }

    /// Whether an acknowledgement waits for the segments to be synced.
    #[inline]
    pub(super) fn awaits_sync(&self) -> bool {
        match self.storage.fsync {
            Fsync::Always => self.durability.synced() < self.durability.bypassed(),
            _ => self.durability.is_flush_due(),
        }
    }

    /// Moves what is secured after a write or a sync.
    #[inline]
    pub(super) fn publish(&self) {
        let durability = &self.durability;
        let mut safe = if self.awaits_sync() { durability.synced() } else { self.safe_in_segments() };
        if safe >= durability.bypassed() {
            safe = safe.max(durability.journaled.get());
        }
        durability.secured.update(|secured| secured.max(safe));
        self.tell_owner();
        self.progress.notify();
    }

    /// Fails if some acknowledged records are on the disk neither in a segment nor in the journal.
    pub(super) fn unless_unsynced(&self) -> Result<(), LogError> {
        let synced = self.durability.synced().offset;
        if self.storage.fsync != Fsync::Always && synced < self.secured_offset() {
            return Err(LogError::Unsynced { dir: self.dir.clone(), from: synced });
        }
        Ok(())
    }

    /// Syncs what has been written. Callers that arrive during a sync share the next one.
    pub(super) async fn sync(&self) -> Result<(), LogError> {
        self.sync_up_to(self.writes.written()).await
    }

    /// Syncs at least up to `wanted`, which has been written, and no later segment.
    pub(super) async fn sync_up_to(&self, wanted: Position) -> Result<(), LogError> {
        let _syncing = self.durability.syncing.hold().await;
        self.check_online()?;
        let from = self.durability.synced();
        let written = self.writes.written();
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

    /// Syncs a segment in which bytes were overwritten.
    pub(super) async fn sync_segment(&self, segment: &Segment<D>) -> Result<(), LogError> {
        let _syncing = self.durability.syncing.hold().await;
        let synced = self.storage.files.sync(&segment.file).await;
        synced.map_err(LogError::from).inspect_err(|error| self.fail(error))
    }

    /// Tells the inventory that the log is on the disk up to `end`.
    pub(super) fn note_held(&self, end: Offset) {
        let last_epoch = self.epochs().epoch_at(end + -1);
        self.storage.inventory.update(self.id.key(), |held| (held.end, held.last_epoch) = (end, last_epoch));
    }

    async fn sync_between(&self, from: Position, to: Position) -> Result<(), LogError> {
        let files = &self.storage.files;
        let began = D::now();
        for segment in
            self.segments.from(from.segment).iter().take_while(|segment| segment.base <= to.segment)
        {
            files.sync(&segment.file).await?;
        }
        if from.byte == 0 {
            // A partition is created without a sync, so that creating thousands is quick.
            files.with_one(sync_file::<D>(&self.dir.join(IDENTITY_FILE))).await?;
            self.storage.sync_name_of(self.durability.log_number, &self.dir).await?;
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
        self.note_held(to.offset);
        if from == Position::default() && self.storage.fsync == Fsync::Always && self.awaits_sync() {
            // These records are not in the journal, so nothing else would show that the log ever had any.
            match files.with_one(self.storage.inventory.store::<D>()).await {
                Err(error) if error.is_full() => {}
                other => other?,
            }
            self.check_online()?;
        }
        self.durability.synced.set(to);
        self.durability.synced_at.set(D::now());
        self.storage.sync_times.note(self.durability.synced_at() - began);
        self.publish();
        Ok(())
    }
}
