//! A shard's write-ahead journal. The batches that its partitions accept in one loop iteration are collected in a
//! *group*, which is written at once. Under `--fsync always`, the default, that one write makes them all durable. The
//! batches also wait in their segments' *tails* in memory (`storage/log/tail.rs`), and reach the segments' files later,
//! in large writes.
//!
//! The journal only saves time. Whenever it cannot take a batch, that batch is made durable in its own segment instead.
//! `docs/architecture.md` gives the reasons for the journal's rules.

mod files;
mod format;
mod freeing;
mod groups;
mod layout;
mod preparing;
mod reader;
mod replay;
mod share_entries;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

pub use format::{Entry, EntryHeader, LogId, block_bytes};
pub use layout::{
    INCARNATION_MAGIC, JournalDir, MANIFEST_MAGIC, MAX_FILE_BYTES, Manifest, SHARD_COUNT_MAGIC,
};
pub use reader::{JournalDamage, JournalReader, parse_incarnation, parse_small_file};
pub use replay::{ReplayError, replay};

use super::log::replace::remove_if_present;
use super::log::{Log, Storage};
use crate::config::{Fsync, NodeConfig};
use crate::protocol::ids::ShardId;
use crate::runtime::env::{Disk, DiskError, Signal, TaskGroup, replace_file};
use crate::storage::share_state::ShareVersion;
use crate::storage::stored::encode_checksummed;
use crate::util::histogram::Histogram;
use files::JournalFiles;
use format::{ENTRY_HEADER_BYTES, GROUP_HEADER_BYTES};
use groups::GroupQueue;

/// The largest batch that the journal takes under `--fsync interval` or `never`. The journal is then not synced and
/// only saves write calls, and writing a larger batch twice would cost more than the call that is saved.
const MAX_UNSYNCED_BATCH_BYTES: usize = 4 << 10;

/// The counters of one shard's journal.
#[derive(Clone, Default)]
pub struct JournalMetrics {
    pub groups: Cell<u64>,
    pub entries: Cell<u64>,
    pub written_bytes: Cell<u64>,
    pub write_times: Histogram,
    /// The total time that groups have been held back, because the journal was short of space or the tails were over
    /// `raudal.tail.memory.bytes`.
    pub push_back: Cell<Duration>,
    pub failures: Cell<u64>,
    /// The bytes that a replay would read. Only [`Journal::metrics`] fills in this field and the next.
    pub used_bytes: u64,
    /// The total size of the journal's files.
    pub disk_bytes: u64,
}

impl JournalMetrics {
    /// Adds the counters of the shard's journal in another data directory.
    pub fn plus(mut self, other: Self) -> Self {
        *self.groups.get_mut() += other.groups.get();
        *self.entries.get_mut() += other.entries.get();
        *self.written_bytes.get_mut() += other.written_bytes.get();
        self.write_times.merge(&other.write_times);
        *self.push_back.get_mut() += other.push_back.get();
        *self.failures.get_mut() += other.failures.get();
        self.used_bytes += other.used_bytes;
        self.disk_bytes += other.disk_bytes;
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The journal has taken no batch yet, and has no files and no tasks.
    Unused,
    Running,
    /// A write has failed. The journal starts again with new files once the segments hold all the entries of the old
    /// ones.
    Failed,
    Closed,
}

/// One shard's journal in one data directory.
pub struct Journal<D: Disk> {
    dir: JournalDir,
    shard: ShardId,
    /// Whether each group is synced, as under `--fsync always`.
    is_synced: bool,
    /// The largest batch that the journal takes.
    max_batch_bytes: usize,
    /// The largest change of a log's share state that the journal takes.
    max_share_change_bytes: usize,
    /// The logs whose share state has changed since the last group. Each is listed once.
    logs_with_share_changes: RefCell<Vec<Weak<Log<D>>>>,
    state: Cell<State>,
    queue: RefCell<GroupQueue<D>>,
    files: RefCell<JournalFiles<D>>,
    progress: writer::Progress,
    preparing: preparing::PreparingState,
    freeing: freeing::FreeingState,
    /// The logs that have gone offline while their segments lacked some entries. While this set is not empty, no
    /// journal file is freed, so that the replay at the next start can restore those entries.
    failed_logs: RefCell<BTreeSet<LogId>>,
    tasks: TaskGroup,
    /// The signal that the writer tasks wait on.
    writable: Signal,
    /// The signal that every other task waits on.
    changed: Signal,
    metrics: JournalMetrics,
}

impl<D: Disk> Journal<D> {
    /// Creates the journal of `shard`. Without a shard, as in `raudal log import`, the journal is closed and takes no
    /// batch.
    pub(super) fn new(config: &NodeConfig, data_dir: &Path, shard: Option<ShardId>) -> Self {
        let files = JournalFiles::new(config.settings.journal_bytes);
        let is_synced = config.fsync == Fsync::Always;
        let max_group_bytes = files.smallest_file_bytes() as usize;
        let max_content_bytes = (config.settings.journal_max_batch_bytes)
            .min(max_group_bytes - GROUP_HEADER_BYTES - ENTRY_HEADER_BYTES);
        let max_batch_bytes = match is_synced {
            true => max_content_bytes,
            false => max_content_bytes.min(MAX_UNSYNCED_BATCH_BYTES),
        };
        Self {
            dir: JournalDir::of(data_dir),
            shard: shard.unwrap_or_default(),
            is_synced,
            max_batch_bytes,
            max_share_change_bytes: max_content_bytes,
            logs_with_share_changes: RefCell::default(),
            state: Cell::new(if shard.is_some() {
                State::Unused
            } else {
                State::Closed
            }),
            queue: GroupQueue::new(max_group_bytes).into(),
            files: files.into(),
            progress: writer::Progress::new(D::now()),
            preparing: preparing::PreparingState::default(),
            freeing: freeing::FreeingState::default(),
            failed_logs: RefCell::default(),
            tasks: TaskGroup::default(),
            writable: Signal::default(),
            changed: Signal::default(),
            metrics: JournalMetrics::default(),
        }
    }

    /// Adds the batches in `head` and `body` to the group that is being collected. Returns `false` if they must be
    /// stored through their segment instead. After `true`, the journal later calls [`Log::note_journaled`] or
    /// [`Log::bypass_journal`].
    #[inline]
    pub(super) fn try_append(
        &self,
        log: &Rc<Log<D>>,
        header: &EntryHeader,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        if head.len() + body.len() > self.max_batch_bytes {
            return false;
        }
        if self.state.get() == State::Unused {
            self.start(&log.storage);
        }
        if !self.takes_entries() {
            return false;
        }
        let mut queue = self.queue.borrow_mut();
        if queue.first_bytes().is_none() {
            self.writable.notify();
        }
        queue.push(log, header, ShareVersion::NONE, head, body);
        true
    }

    /// Returns whether the journal is running, and has or will get a file for another entry.
    #[inline]
    fn takes_entries(&self) -> bool {
        self.state.get() == State::Running && (self.files.borrow().has_open_file() || self.waits_for_files())
    }

    /// Returns whether a group for which no file is ready should wait for one. If not, its batches are stored through
    /// their segments.
    fn waits_for_files(&self) -> bool {
        let is_stuck =
            self.preparing.has_failed() || (self.preparing.is_at_limit() && self.freeing.has_failed());
        self.is_synced && !is_stuck
    }

    /// Starts the journal's tasks, when it is offered its first batch.
    #[cold]
    fn start(&self, storage: &Rc<Storage<D>>) {
        self.state.set(State::Running);
        for _ in 0..storage.settings.journal_writes_in_flight {
            Self::spawn(storage, async |storage| storage.journal.run_writer(storage).await);
        }
        Self::spawn(storage, async |storage| {
            storage.journal.run_file_preparer(storage).await
        });
        Self::spawn(storage, async |storage| storage.journal.run_file_freer().await);
    }

    /// Spawns one of the tasks that [`Self::close`] waits for.
    fn spawn(storage: &Rc<Storage<D>>, task: impl AsyncFnOnce(&Storage<D>) + 'static) {
        let owned = storage.clone();
        storage.journal.tasks.spawn::<D>(async move || task(&owned).await);
    }

    fn is_closed(&self) -> bool {
        self.state.get() == State::Closed
    }

    fn enter(&self, state: State) {
        self.state.set(state);
        self.writable.notify();
        self.changed.notify();
    }

    /// Returns the bytes of the groups that wait to be written.
    pub(super) fn queued_bytes(&self) -> usize {
        self.queue.borrow().waiting_bytes()
    }

    /// Wakes the writer tasks, which may be holding back a group because the segments' tails were over
    /// `raudal.tail.memory.bytes`.
    pub(super) fn note_memory_freed(&self) {
        self.writable.notify();
    }

    pub fn metrics(&self) -> JournalMetrics {
        let files = self.files.borrow();
        JournalMetrics {
            used_bytes: files.used_bytes(),
            disk_bytes: files.disk_bytes(),
            ..self.metrics.clone()
        }
    }

    /// Stops the freeing of journal files, because `log` has gone offline before its segments had all of its entries.
    /// This lasts until a restart, or until [`Self::release_entries_of`] is called for the partition.
    pub(super) fn keep_entries_of(&self, log: LogId) {
        self.failed_logs.borrow_mut().insert(log);
    }

    /// Undoes [`Self::keep_entries_of`] for a partition whose records are no longer wanted.
    pub fn release_entries_of(&self, log: LogId) {
        self.failed_logs
            .borrow_mut()
            .retain(|failed| failed.key() != log.key());
    }

    /// Makes sure that no entry which any shard has written for the partition so far is ever replayed, by storing a new
    /// [`LogId::incarnation`]. Returns the id under which the partition may write new entries. After an error, the old
    /// id must not be used either: the new incarnation may have reached the disk, and a replay would then skip every
    /// entry with the old one.
    pub async fn void_entries_of(&self, log: LogId) -> Result<LogId, DiskError> {
        let incarnation = D::random().max(1);
        // A closed journal needs no incarnation file. It belongs either to a tool, which has no entries, or to a
        // stopping shard, which changes no more logs.
        if !self.is_closed() {
            replace_file::<D>(
                &self.dir.incarnation(log),
                encode_checksummed(INCARNATION_MAGIC, &incarnation),
            )
            .await?;
        }
        self.release_entries_of(log);
        Ok(LogId { incarnation, ..log })
    }

    /// Removes the file that [`Self::void_entries_of`] has stored for a partition whose topic is now deleted. A replay
    /// skips the entries of a deleted topic even without that file.
    pub async fn forget_deleted(&self, log: LogId) -> Result<(), DiskError> {
        if log.incarnation == 0 {
            Ok(())
        } else {
            remove_if_present::<D>(&self.dir.incarnation(log)).await
        }
    }

    /// Does the journal's periodic work. The shard calls this after each round of background syncs, which are
    /// `--fsync-interval-ms` apart.
    pub fn tick(&self, now: Instant) {
        if self.state.get() == State::Running {
            self.confirm_last_group();
            self.shrink_if_quiet(now);
            // A writer task that is holding back a group until the tails shrink must stop waiting once the disk is full
            // (see `can_write_next`). Nothing else wakes the task when the disk fills up.
            self.writable.notify();
            self.changed.notify();
        }
    }

    /// Closes the journal after all of the shard's logs have closed. It leaves nothing to replay, unless a log has
    /// failed.
    pub async fn close(&self) -> Result<(), DiskError> {
        self.enter(State::Closed);
        self.tasks.until_all_ended().await;
        if self.failed_logs.borrow().is_empty() && self.files.borrow().disk_bytes() > 0 {
            self.files.borrow_mut().free_all();
            self.store_manifest(None).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
