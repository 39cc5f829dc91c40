//! A log's background work: syncs, checkpoints, index writes, preallocation and write-back. Each job runs as a task
//! that exists only while it has something to do.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::segment::Segment;
use super::{Log, LogError, Position, State};
use crate::config::Fsync;
use crate::protocol::ids::Offset;
use crate::runtime::env::{At, Disk, File};

/// A partition counts as busy, and gets disk space preallocated, once this many bytes have been written to it since the
/// last [`Log::tick`].
const BUSY_BYTES: u64 = 1 << 20;
/// [`Log::tick`] asks for a checkpoint when recovery would have to scan this many bytes.
const CHECKPOINT_BYTES: u64 = 16 << 20;
/// [`Log::tick`] also asks for a checkpoint when the last one is this old, and the log has grown since.
const CHECKPOINT_AGE: Duration = Duration::from_secs(30);

/// The largest unit in which the page cache locks a file's pages.
const LARGEST_FOLIO_BYTES: u64 = 2 << 20;

/// The bit of `running` that stands for the writer task.
const WRITER_BIT: u8 = 1 << 7;

#[derive(Clone, Copy)]
enum Job {
    /// Sync the segments, because an acknowledgement waits for that.
    Sync,
    /// Store the checkpoint of the latest roll.
    Checkpoint,
    /// Write the active segment's index entries to their files, because a page of them has collected in memory.
    WriteIndexes,
    /// Preallocate space for the active segment, or release the unused space of an earlier segment.
    Reserve,
    /// Ask the kernel to start writing dirty pages, so that a later sync has less to do. This job is off unless
    /// `raudal.writeback.bytes` is set.
    WriteBack,
    /// Replace the share state's file, because a change has bypassed the journal.
    ShareFile,
}

/// Disk space that is preallocated beyond the end of a segment.
struct Reservation<D: Disk> {
    segment: Rc<Segment<D>>,
    until_byte: u64,
}

/// The state of one log's background tasks.
pub(super) struct BackgroundTasks<D: Disk> {
    /// The tasks that are running: one bit for each [`Job`], and [`WRITER_BIT`].
    running: Cell<u8>,
    /// The bytes written since the last [`Log::tick`].
    recent_bytes: Cell<u64>,
    /// The log end offset at the last [`Log::tick`].
    end_at_tick: Cell<Offset>,
    reserved: RefCell<Option<Reservation<D>>>,
    /// Write-back has been started up to this position.
    written_back: Cell<Position>,
}

impl<D: Disk> BackgroundTasks<D> {
    pub fn new(end: Position) -> Self {
        Self {
            running: Cell::new(0),
            recent_bytes: Cell::new(0),
            end_at_tick: end.offset.into(),
            reserved: RefCell::new(None),
            written_back: end.into(),
        }
    }
}

impl<D: Disk> Log<D> {
    pub(super) fn start_writer(self: &Rc<Self>) {
        self.spawn(WRITER_BIT, self.clone().run_writer());
    }

    pub(super) fn start_sync_if_due(self: &Rc<Self>) {
        self.start_if_due(Job::Sync);
    }

    pub(super) fn start_share_file_if_due(self: &Rc<Self>) {
        self.start_if_due(Job::ShareFile);
    }

    /// Starts the jobs that the write from `before` to `after` has made due.
    pub(super) fn start_tasks_after_write(self: &Rc<Self>, before: Position, after: Position) {
        let start_byte = if before.segment == after.segment {
            before.byte
        } else {
            0
        };
        self.tasks
            .recent_bytes
            .update(|bytes| bytes + (after.byte - start_byte));
        self.start_if_due(Job::Sync);
        // The other jobs work in large steps, so they are checked only when a write starts a segment or crosses a
        // multiple of 2^14 bytes, which is 16 KiB.
        if start_byte == 0 || start_byte >> 14 != after.byte >> 14 {
            for job in [Job::Checkpoint, Job::WriteIndexes, Job::Reserve, Job::WriteBack] {
                self.start_if_due(job);
            }
        }
    }

    /// Starts a task for `job` if the job is due and not running. The task repeats the job for as long as it is due.
    #[inline]
    fn start_if_due(self: &Rc<Self>, job: Job) {
        let bit = 1 << job as u8;
        if self.tasks.running.get() & bit == 0 && self.is_due(job) {
            let log = self.clone();
            self.spawn(bit, async move {
                while log.is_due(job) {
                    match log.run(job).await {
                        Ok(()) => {}
                        Err(error) if error.is_full() => log.wait_for_disk_space().await,
                        Err(error) => log.fail(&error),
                    }
                }
            });
        }
    }

    /// Uses up the disk budget, so that producers are refused, and pauses before the caller retries on a full disk.
    pub(super) async fn wait_for_disk_space(&self) {
        self.storage.disk_budget.exhaust();
        D::sleep(Duration::from_millis(100)).await;
    }

    /// Spawns `task`, and keeps `bit` set in `running` until it ends.
    fn spawn(self: &Rc<Self>, bit: u8, task: impl Future<Output = ()> + 'static) {
        self.tasks.running.update(|running| running | bit);
        let log = self.clone();
        let task = Box::pin(task);
        D::spawn(async move {
            task.await;
            log.tasks.running.update(|running| running & !bit);
            log.changed.notify();
        });
    }

    /// Waits until no task is working on the log's files. The log must no longer be open.
    pub(super) async fn wait_for_tasks(&self) {
        self.changed.until(|| self.tasks.running.get() == 0).await;
        // Tasks that the log did not start, such as the shard's `Cleaner` and `Flusher`, may be in the middle of a
        // compaction, a checkpoint or a sync of this log.
        drop(self.rewriting.acquire().await);
        drop(self.checkpoints.lock.acquire().await);
        self.durability.wait_for_syncs().await;
        if let Some(share) = self.share.get() {
            drop(share.storing.acquire().await);
        }
    }

    #[inline]
    fn is_due(&self, job: Job) -> bool {
        let written = self.writes.written();
        let settings = &self.storage.settings;
        self.state.get() == State::Open
            && match job {
                Job::Sync => self.awaits_sync() && self.durability.synced() < written,
                // The checkpoint waits until the new segment's file exists, because creating that file could otherwise
                // queue behind the checkpoint's sync.
                Job::Checkpoint => (self.checkpoints.at_roll.borrow().as_ref())
                    .is_some_and(|draft| draft.end.segment < written.segment),
                Job::WriteIndexes => self.segments.at(written.segment).has_index_page_to_write(),
                Job::ShareFile => self.awaits_share_file(),
                Job::Reserve => self.is_reservation_due(written),
                Job::WriteBack => {
                    settings.writeback_bytes > 0
                        && self.writeback_end().saturating_sub(self.written_back_byte())
                            >= settings.writeback_bytes
                }
            }
    }

    /// Returns whether an earlier segment still has space preallocated, or the active one has less than half of the
    /// space left that [`Self::wanted_reservation_end`] asks for.
    #[inline]
    fn is_reservation_due(&self, written: Position) -> bool {
        match &*self.tasks.reserved.borrow() {
            Some(reserved) if reserved.segment.base != written.segment => true,
            Some(reserved) => self.wanted_reservation_end().is_some_and(|wanted| {
                written.byte.midpoint(wanted) > reserved.until_byte && wanted > reserved.until_byte
            }),
            None => self.wanted_reservation_end().is_some(),
        }
    }

    async fn run(self: &Rc<Self>, job: Job) -> Result<(), LogError> {
        let written = self.writes.written();
        let segment = self.segments.at(written.segment);
        match job {
            Job::Sync => self.sync().await?,
            Job::ShareFile => self.store_bypassed_share_changes().await?,
            Job::Checkpoint => self.checkpoint_roll().await?,
            Job::WriteIndexes => {
                segment.write_indexes(&self.storage).await?;
            }
            Job::Reserve => {
                if self
                    .tasks
                    .reserved
                    .borrow()
                    .as_ref()
                    .is_some_and(|old| old.segment.base != segment.base)
                {
                    return self.release_reservation().await;
                }
                let Some(until) = self.wanted_reservation_end() else {
                    return Ok(());
                };
                self.tasks.reserved.replace(Some(Reservation {
                    segment: segment.clone(),
                    until_byte: until,
                }));
                let file = self.storage.files.get(&segment.file).await?;
                self.storage.disk_budget.take(until.saturating_sub(written.byte));
                self.writes.set_paused(true);
                // Preallocating only saves time. If the file system lacks support or space for it, appends go on
                // regardless.
                let _ = file.preallocate(until).await;
                self.writes.set_paused(false);
                self.changed.notify();
            }
            Job::WriteBack => {
                let start_byte = self.written_back_byte();
                let end = self.writeback_end().max(start_byte);
                self.tasks.written_back.set(Position { byte: end, ..written });
                let file = self.storage.files.get(&segment.file).await?;
                // A failure here shows up again at the next sync, and durability depends only on that sync.
                let _ = file.start_writeback(start_byte, end - start_byte).await;
            }
        }
        Ok(())
    }

    /// Returns the byte up to which the active segment should be preallocated, or `None` if the partition is not busy.
    /// The log asks for as much as it has written since the last [`Self::tick`], up to `raudal.preallocate.bytes`. It
    /// takes at most 1/64 of the shard's remaining `DiskBudget`, which leaves space for the other logs. Preallocating
    /// may have to read the disk and holds up writes meanwhile, so the result is also `None` while any log of the shard
    /// is being synced.
    fn wanted_reservation_end(&self) -> Option<u64> {
        let recent_bytes = self.tasks.recent_bytes.get();
        let ahead = recent_bytes
            .min(self.storage.settings.preallocate_bytes)
            .min(self.storage.disk_budget.left_bytes() / 64);
        let min_ahead = BUSY_BYTES.min(self.storage.settings.preallocate_bytes).max(1);
        let is_wanted = recent_bytes >= BUSY_BYTES && ahead >= min_ahead && self.storage.syncs.get() == 0;
        is_wanted.then(|| (self.writes.written().byte + ahead).min(self.settings().segment_bytes))
    }

    /// Releases the space preallocated beyond the end of a segment that will get no more writes.
    pub(super) async fn release_reservation(&self) -> Result<(), LogError> {
        if let Some(Reservation { segment, .. }) = self.tasks.reserved.take() {
            let file = self.storage.files.get(&segment.file).await?;
            file.truncate(segment.size_bytes())
                .await
                .at("truncate", segment.file.path())?;
        }
        Ok(())
    }

    /// Drops the record of the space preallocated for `segment`, whose file is being deleted.
    pub(super) fn forget_reservation(&self, segment: &Rc<Segment<D>>) {
        self.tasks
            .reserved
            .borrow_mut()
            .take_if(|reserved| Rc::ptr_eq(&reserved.segment, segment));
    }

    /// Returns the byte up to which write-back may be started. Write-back locks pages, so it stops short of the page
    /// that the next append may need.
    fn writeback_end(&self) -> u64 {
        let step = LARGEST_FOLIO_BYTES
            .min(self.storage.settings.writeback_bytes)
            .max(1);
        self.writes.written().byte / step * step
    }

    /// Returns the byte of the active segment up to which write-back has been started.
    fn written_back_byte(&self) -> u64 {
        let back = self.tasks.written_back.get();
        if back.segment == self.writes.written().segment {
            back.byte
        } else {
            0
        }
    }

    /// Returns whether the shard's `Flusher` should sync this log: it has unsynced batches or share state, and either
    /// `flush.ms` has passed or the node runs with `--fsync interval`.
    pub fn wants_sync(&self) -> bool {
        let is_overdue =
            || D::now() - self.durability.synced_at() >= Duration::from_millis(self.settings().flush_ms);
        let has_unsynced = self.durability.synced() < self.writes.accepted()
            || self.share_version_in_file() < self.share_version();
        self.is_online() && has_unsynced && (self.storage.fsync == Fsync::Interval || is_overdue())
    }

    /// Starts a new interval. The shard's `Flusher` calls this every `--fsync-interval-ms`, in every `--fsync` mode. If
    /// a checkpoint is due, returns how many bytes of the active segment it would save recovery from scanning.
    pub fn tick(&self) -> Option<u64> {
        let from = self.checkpoints.end.get();
        let to = self.writes.accepted();
        let went_quiet = self.tasks.end_at_tick.replace(to.offset) == to.offset;
        self.tasks.recent_bytes.set(0);
        let behind_bytes = if from.segment == to.segment {
            to.byte.saturating_sub(from.byte)
        } else {
            to.byte
        };
        let is_old = || D::now() - self.checkpoints.taken_at.get() >= CHECKPOINT_AGE;
        let is_due = from.offset < to.offset && (went_quiet || behind_bytes >= CHECKPOINT_BYTES || is_old());
        ((is_due || self.checkpoints.stale.get()) && self.is_online()).then_some(behind_bytes)
    }

    /// Writes and syncs all accepted batches and the share state, and also stores a checkpoint if asked to. Any failure
    /// other than a full disk takes the log offline.
    pub async fn flush(&self, with_checkpoint: bool) {
        let flushed = async {
            if with_checkpoint {
                self.checkpoint().await?;
            } else {
                self.write_accepted().await?;
                self.sync().await?;
            }
            self.store_share_file().await
        };
        flushed
            .await
            .unwrap_or_else(|error| self.fail_unless_full(&error));
    }

    /// Forgets the producers that have appended nothing for `producer.id.expiration.ms`, and have no open transaction.
    pub fn expire_producers(&self) {
        let expiration_ms = self.storage.settings.producer_expiration_ms;
        self.producers
            .borrow_mut()
            .expire(D::wall_ms(), expiration_ms, self.end_offset());
    }

    /// On a follower, forgets the producers whose last batch lies below `offset`, because they have expired at the
    /// leader.
    pub fn forget_producers_below(&self, offset: Offset) {
        self.producers
            .borrow_mut()
            .apply_leader_expiry(offset, self.end_offset());
    }
}
