//! One partition's log on its owning shard. `docs/storage-format.md` describes its files.
//!
//! A batch is *accepted* when it gets its offsets, *written* when its segment's file has it, and *synced* when the
//! disk has that. Indexes and producer state follow the first point, so that pipelined requests see each other.
//! It is *secured*, and so may be acknowledged, once the shard's journal or the segment has it: on the disk under
//! `--fsync always`, and otherwise in the kernel. Consumers see only what is below the high watermark, which every
//! in-sync replica has secured.

mod append;
mod background_tasks;
mod by_time;
mod checking;
mod checkpoint;
mod cleaned_transactions;
mod committed;
mod compaction;
mod copy;
mod directory;
mod disk_budget;
mod durability;
mod index;
mod inventory;
mod open;
mod open_files;
mod read;
mod recovery;
mod repair;
pub(super) mod replace;
pub(super) mod restore;
mod retention;
mod rewrite;
mod salvage;
mod scan;
mod scrub;
mod segment;
mod segments;
mod soundness;
mod storage;
mod tail;
mod tail_memory;
mod transactions;
mod truncation;
mod write_queue;

use std::cell::{Cell, Ref, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use checkpoint::{CHECKPOINT_FILE, CHECKPOINT_MAGIC, Checkpoint, EPOCHS_FILE};
pub use committed::LogOwner;
pub use directory::{
    Assignment, IDENTITY_FILE, ReplacedDir, parse_dir_name, parse_identity, partition_dir,
    remove_partition_dirs, remove_partitions_of, segment_bytes_in, set_aside, sweep,
};
pub use durability::{SYNC_MARK_FILE, SYNC_MARK_MAGIC};
pub use inventory::{
    Held, INVENTORY_DIR, INVENTORY_MAGIC, INVENTORY_PREFIX, add_journal_ends, latest_held, list_missing_logs,
    load_inventories,
};
pub use read::{Found, Slice};
pub use restore::{SYNC_RECORDS, recorded_sync};
pub use salvage::salvage;
pub use segment::{ABORT_INDEX, LOG, draft_path, parse_segment_name, segment_path};
pub use storage::Storage;
pub use transactions::Seal;

use crate::config::TopicSettings;
use crate::protocol::ids::Offset;
use crate::protocol::wire::{ApiError, ErrorCode, structs};
use crate::runtime::env::{Disk, DiskError, Lock, Signal};
use crate::storage::epochs::LeaderEpochs;
use crate::storage::journal::LogId;
use crate::storage::producers::Producers;
use durability::Durability;
use segments::Segments;
use write_queue::WriteQueue;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged at byte {position}: {reason}", path.display())]
    Damaged { path: PathBuf, position: u64, reason: String },
    #[error("{} has lost records: {reason}", dir.display())]
    Lost { dir: PathBuf, reason: String },
    /// Damage that another replica may not have, so that a client should ask again.
    #[error(transparent)]
    AwaitsRepair(Box<LogError>),
    #[error("the partition is offline")]
    Offline,
    #[error("appends are waiting for room on the disk")]
    AwaitsRoom,
    #[error("the partition in {} failed earlier, and its records from offset {from} on were never synced", dir.display())]
    Unsynced { dir: PathBuf, from: Offset },
}

impl LogError {
    /// Whether stored records are wrong or gone, as opposed to out of reach for now.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Damaged { .. } | Self::Lost { .. } | Self::AwaitsRepair(_) => true,
            Self::Disk(error) => error.has_lost_bytes(),
            Self::Offline | Self::AwaitsRoom | Self::Unsynced { .. } => false,
        }
    }

    fn is_full(&self) -> bool {
        matches!(self, Self::AwaitsRoom) || matches!(self, Self::Disk(error) if error.is_full())
    }

    /// Whether a checkpoint failed for lack of room, with the last one still in place.
    fn left_no_trace(&self) -> bool {
        matches!(self, Self::AwaitsRoom) || matches!(self, Self::Disk(error) if error.left_no_trace())
    }

    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Damaged { .. } => ErrorCode::CORRUPT_MESSAGE,
            _ => ErrorCode::KAFKA_STORAGE_ERROR,
        }
    }
}

impl From<LogError> for ApiError {
    fn from(error: LogError) -> Self {
        error.code().because(error.to_string())
    }
}

structs! {
    /// A point between two batches.
    #[derive(Copy, Eq, PartialOrd, Ord)]
    Position {
        /// The offset of the batch that follows.
        offset: Offset,
        /// The base offset of the segment.
        segment: Offset,
        byte: u64,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// Takes no more appends, but finishes those it has accepted.
    Closing,
    /// Closed, deleted or failed. Nothing is read or written any more.
    Offline,
}

pub struct Log<D: Disk> {
    pub(super) storage: Rc<Storage<D>>,
    id: LogId,
    dir: PathBuf,
    settings: Cell<TopicSettings>,
    state: Cell<State>,
    /// Its directory did not exist, or was empty, when it was opened.
    pub is_new: bool,

    segments: Segments<D>,
    producers: RefCell<Producers>,
    epochs: RefCell<LeaderEpochs>,

    pub(super) writes: WriteQueue,
    pub(super) durability: Durability<D>,
    committed: committed::Committed<D>,
    history: RefCell<checkpoint::History>,
    /// Held by retention and by compaction.
    rewriting: Lock,
    /// Notified when `written`, `synced` or `state` changes, and when a background task ends.
    progress: Signal,

    health: scrub::Health,
    cursors: read::Cursors,
    checkpoints: checkpoint::Checkpoints,
    upkeep: background_tasks::Upkeep<D>,
}

impl<D: Disk> Log<D> {
    #[inline]
    pub fn settings(&self) -> TopicSettings {
        self.settings.get()
    }

    pub fn reconfigure(&self, settings: TopicSettings) {
        self.settings.set(settings);
    }

    pub fn storage(&self) -> &Storage<D> {
        &self.storage
    }

    pub fn id(&self) -> LogId {
        self.id
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn is_online(&self) -> bool {
        self.state.get() != State::Offline
    }

    pub fn start_offset(&self) -> Offset {
        self.segments.first_base().max(self.history.borrow().start)
    }

    /// The offset that the next batch will get.
    pub fn end_offset(&self) -> Offset {
        self.writes.accepted().offset
    }

    /// Everything below this is as safe on this node as its settings ask.
    #[inline]
    pub fn secured_offset(&self) -> Offset {
        self.durability.secured().offset
    }

    /// Where the first segment begins, which may be before the start offset.
    pub fn first_stored_offset(&self) -> Offset {
        self.segments.first_base()
    }

    /// Whether batches below `end` are on their way to being secured, and not stuck behind a full disk.
    pub fn is_writing_below(&self, end: Offset) -> bool {
        self.secured_offset() < end && !self.writes.awaits_room()
    }

    /// Notified whenever the high watermark rises, the role changes or the log goes offline.
    pub fn progress(&self) -> &Signal {
        &self.progress
    }

    pub fn epochs(&self) -> Ref<'_, LeaderEpochs> {
        self.epochs.borrow()
    }

    /// Writes and syncs everything, and leaves a checkpoint from which the next start scans nothing.
    pub async fn close(self: &Rc<Self>) -> Result<(), LogError> {
        if !self.is_online() {
            // Its failure has been reported, but whether that put acknowledged records at risk has not.
            return self.unless_unsynced();
        }
        self.enter(State::Closing);
        self.tasks_ended().await;
        let closed = async {
            self.check_online()?;
            self.release_reservation().await?;
            self.checkpoint().await
        };
        let closed = closed.await;
        self.enter(State::Offline);
        closed
    }

    /// Stops all work on a log whose files are about to be deleted.
    pub async fn abandon(&self) {
        self.enter(State::Offline);
        self.storage.journal.release_entries_of(self.id);
        self.tasks_ended().await;
        self.segments.all().iter().for_each(|segment| segment.retire());
    }

    fn check_online(&self) -> Result<(), LogError> {
        self.is_online().then_some(()).ok_or(LogError::Offline)
    }

    fn enter(&self, state: State) {
        if self.state.replace(state) != State::Offline && state == State::Offline && self.depends_on_journal()
        {
            self.storage.journal.keep_entries_of(self.id);
        }
        self.writes.wake_writer();
        self.progress.notify();
    }

    /// After a failed write or sync nobody knows what the file holds. Only recovery can find out.
    fn fail(&self, error: &LogError) {
        if self.is_online() {
            tracing::error!("{error}; the partition in {} is offline until a restart", self.dir.display());
            self.enter(State::Offline);
        }
    }

    /// A full disk is no failure of the log: whatever met it is tried again.
    fn fail_unless_full(&self, error: &LogError) {
        if error.is_full() { self.storage.room.exhaust() } else { self.fail(error) }
    }

    /// Waits until `point` has reached `wanted`.
    async fn reached(&self, point: impl Fn() -> Position, wanted: Position) -> Result<(), LogError> {
        // Nothing may wait for a full disk but the appends themselves, or the shard could not even stop.
        self.progress.until(|| point() >= wanted || !self.is_online() || self.writes.awaits_room()).await;
        self.check_online()?;
        if point() >= wanted { Ok(()) } else { Err(LogError::AwaitsRoom) }
    }
}

#[cfg(test)]
pub(super) mod tests;
