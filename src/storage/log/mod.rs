//! One partition's log on the shard that owns it, like Kafka's `UnifiedLog`. `docs/storage-format.md` describes its
//! files.
//!
//! A batch passes these points:
//! - It is *accepted* when it gets its offsets. The indexes and the producer state are updated at once, so that
//!   pipelined requests see each other.
//! - It is *written* when its segment's file has it, and *synced* when the disk has that file's bytes.
//! - It is *stored locally*, and so acknowledgeable by this replica, once it and all earlier batches are in the shard's
//!   journal or in a segment. Under `--fsync always`, the default, they must be on the disk. In the other modes the
//!   page cache is enough, unless `flush.messages` demands a sync.
//!
//! Consumers see only the batches below the high watermark, which every replica in the ISR has stored locally.

mod append;
mod background_tasks;
mod batch_reader;
mod by_time;
mod checkpoint;
mod cleaned_transactions;
mod cleanup_pause;
mod closing;
mod compaction;
mod compaction_pass;
mod copy;
mod dir_reader;
mod directory;
mod disk_budget;
mod draft_writer;
mod durability;
#[cfg(test)]
pub(crate) mod end_observer;
mod file_sizes;
mod follower_append;
mod index;
mod integrity;
mod inventory;
mod listed_batches;
mod open;
mod open_files;
mod read;
mod recovery;
mod repair;
pub(super) mod replace;
mod replica_state;
pub(super) mod restore;
mod retention;
mod rewrite;
mod salvage;
mod scan;
mod scrub;
mod segment;
mod segments;
mod share_changes;
mod share_file;
mod slice;
mod storage;
mod tail;
mod tail_memory;
mod tiering;
mod transactions;
mod truncation;
mod uploading;
mod verification;
mod write_queue;

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use checkpoint::{CHECKPOINT_FILE, CHECKPOINT_MAGIC, Checkpoint, EPOCHS_FILE};
pub use copy::LogCopy;
pub use directory::{
    Assignment, IDENTITY_FILE, ReplacedDir, clean_data_dir, parse_dir_name, parse_identity, partition_dir,
    read_topic_id, remove_partition_dirs, remove_partitions_of, segment_bytes_in, set_aside,
};
pub use disk_budget::reserve_of;
pub(super) use disk_budget::usable_bytes;
pub use durability::{SYNC_MARK_FILE, SYNC_MARK_MAGIC};
pub use inventory::{
    INVENTORY_DIR, INVENTORY_MAGIC, INVENTORY_PREFIX, InventoryEntry, add_journal_ends,
    latest_inventory_entries, list_missing_logs, load_inventories,
};
pub use listed_batches::{ListedBatches, ListingOptions};
pub(super) use open_files::LazyFile;
pub use read::ReadResult;
pub use replica_state::LogOwner;
pub use restore::{SYNC_RECORDS, recorded_sync};
pub use salvage::{MAX_GAP, fillers, salvage};
pub use segment::{ABORT_INDEX, LOG, draft_path, parse_segment_name, segment_path};
pub use share_file::{SHARE_STATE_FILE, SHARE_STATE_MAGIC, ShareFile};
pub use slice::{FileRange, Slice};
pub use storage::Storage;
pub use tiering::LogHistory;
pub use transactions::TxnStateVersion;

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

/// A failure of an operation on a log.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// Stored bytes are invalid.
    #[error("{} is damaged at byte {position}: {reason}", path.display())]
    Damaged {
        path: PathBuf,
        position: u64,
        reason: String,
    },
    /// The directory lacks records that the shard's `Inventory` says were synced, or its leader epochs are wrong.
    #[error("{} has lost records: {reason}", dir.display())]
    Lost { dir: PathBuf, reason: String },
    /// The range is damaged here but may be intact on another replica, so the client should retry.
    #[error(transparent)]
    AwaitsRepair(Box<LogError>),
    #[error("the partition is offline")]
    Offline,
    /// The disk is full, and accepted batches are waiting to be written.
    #[error("appends are waiting for space on the disk")]
    AwaitsDiskSpace,
    /// The log was closed after a failure, with acknowledged records that may not be on the disk.
    #[error("the partition in {} failed earlier, and its records from offset {from} on were never synced", dir.display())]
    Unsynced { dir: PathBuf, from: Offset },
}

impl LogError {
    /// Returns whether stored records are corrupt or gone, as opposed to unavailable for now.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Damaged { .. } | Self::Lost { .. } | Self::AwaitsRepair(_) => true,
            Self::Disk(error) => error.has_lost_bytes(),
            Self::Offline | Self::AwaitsDiskSpace | Self::Unsynced { .. } => false,
        }
    }

    /// Returns whether the cause is a full disk.
    fn is_full(&self) -> bool {
        matches!(self, Self::AwaitsDiskSpace) || matches!(self, Self::Disk(error) if error.is_full())
    }

    /// Returns whether a checkpoint failed for lack of disk space before it replaced the previous one.
    fn left_no_trace(&self) -> bool {
        matches!(self, Self::AwaitsDiskSpace)
            || matches!(self, Self::Disk(error) if error.is_full_before_rename())
    }

    /// Returns the error code that a client gets for this failure.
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
    /// A point between two batches of a log. Positions are ordered as in the log.
    #[derive(Copy, Eq, PartialOrd, Ord)]
    Position {
        /// The offset of the batch that follows.
        offset: Offset,
        /// The base offset of the segment that the point is in.
        segment: Offset,
        /// The point's byte position in that segment.
        byte: u64,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// The log takes no more appends, but finishes writing those that it has accepted.
    Closing,
    /// The log is closed, deleted or has failed. Nothing is read or written any more.
    Offline,
}

/// One partition's log. Its methods are in the files of this module, grouped by job.
pub struct Log<D: Disk> {
    pub(super) storage: Rc<Storage<D>>,
    id: LogId,
    dir: PathBuf,
    settings: Cell<TopicSettings>,
    state: Cell<State>,
    /// Whether the log's directory was missing or empty when the log was opened.
    pub is_new: bool,

    segments: Segments<D>,
    producers: RefCell<Producers>,
    epochs: RefCell<LeaderEpochs>,

    pub(super) writes: WriteQueue,
    pub(super) durability: Durability<D>,
    replica: replica_state::ReplicaState<D>,
    cleanup: RefCell<checkpoint::CleanupState>,
    tiering: tiering::TieringState,
    share: OnceCell<Box<share_changes::TrackedShareState>>,
    /// Retention, compaction and repair hold this lock, so that only one of them changes the segments at a time.
    rewriting: Lock,
    pause: cleanup_pause::CleanupPause,
    /// The signal that [`Self::changed`] returns. It is also notified when a background task ends.
    changed: Signal,

    scrub: scrub::ScrubState,
    cursors: read::Cursors,
    checkpoints: checkpoint::Checkpoints,
    tasks: background_tasks::BackgroundTasks<D>,
}

impl<D: Disk> Log<D> {
    #[inline]
    pub fn settings(&self) -> TopicSettings {
        self.settings.get()
    }

    /// Applies new topic settings.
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

    /// Returns the log end offset, which the next batch will get.
    pub fn end_offset(&self) -> Offset {
        self.writes.accepted().offset
    }

    /// Returns the offset below which every batch is stored locally, as durably as `--fsync` and the topic's settings
    /// demand.
    #[inline]
    pub fn local_ack_offset(&self) -> Offset {
        self.durability.local_ack_position().offset
    }

    /// Returns the base offset of the first segment, which may be below the log start offset.
    pub fn first_stored_offset(&self) -> Offset {
        self.segments.first_base()
    }

    /// Returns whether some batches below `end` are not stored locally yet, and are not held up by a full disk.
    pub fn is_writing_below(&self, end: Offset) -> bool {
        self.local_ack_offset() < end && !self.writes.awaits_disk_space()
    }

    /// Returns the signal that wakes the requests that wait on this log. It is notified when a batch is stored locally,
    /// the high watermark rises, the replica's role or lease changes, or the log goes offline. Each waiter checks its
    /// own condition, so a change of role alone fails an uncommitted append but does not end a fetch's wait.
    pub fn changed(&self) -> &Signal {
        &self.changed
    }

    pub fn epochs(&self) -> Ref<'_, LeaderEpochs> {
        self.epochs.borrow()
    }

    /// Stops all work on a log whose files are being deleted or truncated, without writing or syncing what is left.
    pub async fn abandon(&self) {
        self.enter(State::Offline);
        self.storage.journal.release_entries_of(self.id);
        self.wait_for_tasks().await;
        self.segments.all().iter().for_each(|segment| segment.retire());
    }

    /// Takes the log offline without touching its disk, which has failed or is full. Unlike [`Self::abandon`], this
    /// leaves the log complete for the next start.
    pub fn take_offline(&self) {
        self.enter(State::Offline);
    }

    fn check_online(&self) -> Result<(), LogError> {
        self.is_online().then_some(()).ok_or(LogError::Offline)
    }

    /// Changes the state and wakes everything that waits on it. If the log goes offline while only the journal has some
    /// of its batches or share state, the journal is told to keep them for the next start.
    fn enter(&self, state: State) {
        let previous = self.state.replace(state);
        let goes_offline = previous != State::Offline && state == State::Offline;
        if goes_offline && self.depends_on_journal() {
            self.storage.journal.keep_entries_of(self.id);
        }
        self.writes.wake_writer();
        self.changed.notify();
    }

    /// Logs `error` and takes the log offline. After a failed write or sync the file's content is unknown, and only
    /// recovery can find it out.
    fn fail(&self, error: &LogError) {
        if self.is_online() {
            tracing::error!(
                "{error}; the partition in {} is offline until a restart",
                self.dir.display()
            );
            self.enter(State::Offline);
        }
    }

    /// Like [`Self::fail`], except that a full disk leaves the log online, so that the operation can be tried again. A
    /// full disk uses up the shard's `DiskBudget` instead, which makes the shard refuse producers.
    fn fail_unless_full(&self, error: &LogError) {
        if error.is_full() {
            self.storage.disk_budget.exhaust()
        } else {
            self.fail(error)
        }
    }

    /// Waits until the position that `point` returns has reached `wanted`. Fails if the log goes offline or the disk is
    /// full.
    async fn wait_until_reached(
        &self,
        point: impl Fn() -> Position,
        wanted: Position,
    ) -> Result<(), LogError> {
        // A full disk ends this wait. Closing a log waits for its checkpoint and its compaction, so if those waited
        // here for disk space, the shard could not stop.
        self.changed
            .until(|| point() >= wanted || !self.is_online() || self.writes.awaits_disk_space())
            .await;
        self.check_online()?;
        if point() >= wanted {
            Ok(())
        } else {
            Err(LogError::AwaitsDiskSpace)
        }
    }
}

#[cfg(test)]
pub(super) mod tests;
