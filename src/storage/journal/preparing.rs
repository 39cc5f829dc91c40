//! Manages a journal's files on the disk: makes the next one ready, and removes those that are no longer wanted.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::files::OpenFile;
use super::layout::{ListedFile, Manifest};
use super::{Journal, State};
use crate::runtime::env::{At, Disk, DiskError, File, Open, align_for_direct_io, race, sync_dir};
use crate::storage::log::Storage;
use crate::storage::log::replace::remove_if_present;

/// The size of each write that fills a new file with zeros.
const ZEROS_STEP_BYTES: u64 = 128 << 10;
/// If the mean group is at least this large, filling a new file with zeros (see [`Journal::allocate`]) costs more than
/// it saves.
const LARGE_GROUP_BYTES: u64 = 32 << 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The spare files are removed after this long without an entry.
const QUIET: Duration = Duration::from_secs(60);

/// The state of the task that prepares files.
#[derive(Default)]
pub(super) struct PreparingState {
    /// Whether no file can be made ready until a used one is freed.
    is_at_limit: Cell<bool>,
    /// Whether this task's last step has failed, or has left the journal with no file and no space for one.
    has_failed: Cell<bool>,
}

impl PreparingState {
    pub fn is_at_limit(&self) -> bool {
        self.is_at_limit.get()
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }
}

impl<D: Disk> Journal<D> {
    /// Sleeps before a retry, but no longer than until the journal closes.
    pub(super) async fn pause(&self) {
        race(D::sleep(RETRY_PAUSE), self.changed.until(|| self.is_closed())).await;
    }

    /// Counts a failure. If the disk is full, this uses up the shard's `DiskBudget`, so that appends are refused. Any
    /// other error is logged, unless the previous attempt to prepare a file failed too.
    pub(super) fn report_failure(&self, storage: &Storage<D>, error: &DiskError) {
        self.metrics.failures.update(|count| count + 1);
        if error.is_full() {
            storage.disk_budget.exhaust();
        } else if !self.preparing.has_failed.get() {
            tracing::error!(
                "{error}; shard {} writes straight to its segments until its journal works again",
                self.shard
            );
        }
    }

    /// Runs the task that prepares and removes files, until the journal closes.
    pub(super) async fn run_file_preparer(&self, storage: &Storage<D>) {
        loop {
            self.changed
                .until(|| self.is_closed() || self.has_files_to_prepare())
                .await;
            let outcome = match self.state.get() {
                State::Closed => return,
                State::Failed => self.start_over().await,
                _ if self.files.borrow().needs_ready_file() => self.prepare_next_file(storage).await,
                _ => self.store_manifest(None).await,
            };
            let has_failed = outcome
                .inspect_err(|error| self.report_failure(storage, error))
                .is_err();
            let has_no_file =
                self.preparing.is_at_limit.get() && self.files.borrow().listed().next().is_none();
            self.preparing.has_failed.set(has_failed || has_no_file);
            self.writable.notify();
            self.changed.notify();
            if has_failed || has_no_file {
                self.files.borrow_mut().shrink();
                self.pause().await;
                self.preparing.is_at_limit.set(false);
            }
        }
    }

    fn has_files_to_prepare(&self) -> bool {
        let files = self.files.borrow();
        match self.state.get() {
            State::Failed => !files.has_used_files(),
            _ if files.needs_ready_file() => !self.preparing.is_at_limit.get() || files.has_spare_file(),
            _ => !files.unwanted().is_empty(),
        }
    }

    /// Removes all files after a failed write, and lets the journal run again with new ones. No log may still depend on
    /// the old files.
    async fn start_over(&self) -> Result<(), DiskError> {
        self.files.borrow_mut().free_all();
        self.store_manifest(None).await?;
        self.pause().await;
        if !self.is_closed() {
            self.enter(State::Running);
        }
        Ok(())
    }

    /// Creates or reuses a file, lists it in the manifest with a new generation, and makes it the ready file.
    async fn prepare_next_file(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        let chosen = self
            .files
            .borrow_mut()
            .choose_next(storage.disk_budget.left_bytes());
        self.preparing.is_at_limit.set(chosen.is_none());
        let Some((chosen, is_new)) = chosen else {
            let has_unwanted_files = !self.files.borrow().unwanted().is_empty();
            return if has_unwanted_files {
                self.store_manifest(None).await
            } else {
                Ok(())
            };
        };
        let listed = ListedFile {
            generation: D::random().max(1),
            ..chosen
        };
        if is_new {
            storage.disk_budget.take(listed.size_bytes);
        }
        let prepared = async {
            let file = self.open_file(&listed, is_new).await?;
            self.store_manifest(Some(listed)).await.map(|()| file)
        };
        match prepared.await {
            Ok(file) if self.state.get() == State::Running => {
                self.files.borrow_mut().set_ready(OpenFile {
                    listed,
                    file: Rc::new(file),
                });
                Ok(())
            }
            other => {
                self.files.borrow_mut().discard(listed);
                other.map(drop)
            }
        }
    }

    /// Opens a journal file. A new file is created durably, and in a synced journal gets its full size.
    async fn open_file(&self, listed: &ListedFile, is_new: bool) -> Result<D::File, DiskError> {
        let path = self.dir.file(self.shard, listed);
        let how = if is_new { Open::Replace } else { Open::Existing };
        let opened = if self.is_synced {
            D::open_direct(&path, how).await
        } else {
            D::open(&path, how).await
        };
        let file = opened.at("open", &path)?;
        if is_new && self.is_synced {
            if let Err(error) = self.allocate(&file, listed.size_bytes).await {
                // Remove the file at once. No manifest lists it, and on a full disk no manifest can be stored until its
                // space is back.
                remove_if_present::<D>(&path).await?;
                return Err(error).at("write", &path);
            }
            file.sync().await.at("sync", &path)?;
        }
        if is_new {
            sync_dir::<D>(self.dir.path()).await?;
        }
        Ok(file)
    }

    /// Gives a new file its full size, and fills it with zeros. A synced write to space that is only preallocated must
    /// also update the file system's metadata, which nearly doubles the time of a small group. The filling stops early
    /// if the file will soon be needed, if the groups are large, or if the journal closes.
    async fn allocate(&self, file: &D::File, size_bytes: u64) -> std::io::Result<()> {
        match file.preallocate(size_bytes).await {
            Err(error) if error.kind() != std::io::ErrorKind::Unsupported => return Err(error),
            _ => file.truncate(size_bytes).await?,
        }
        let mut zeros = BytesMut::new();
        let step_bytes = ZEROS_STEP_BYTES.min(size_bytes) as usize;
        align_for_direct_io(&mut zeros, step_bytes);
        zeros.resize(step_bytes, 0);
        let zeros = zeros.freeze();
        for byte in (0..size_bytes).step_by(step_bytes) {
            if self.files.borrow().is_next_file_urgent() || self.has_large_groups() || self.is_closed() {
                break;
            }
            let began = D::now();
            file.write_synced(byte, zeros.slice(..step_bytes.min((size_bytes - byte) as usize)))
                .await?;
            // Pause for as long as the write took. The groups share the disk with these writes, and must not queue
            // behind a series of them.
            D::sleep(D::now() - began).await;
        }
        Ok(())
    }

    fn has_large_groups(&self) -> bool {
        self.files.borrow().mean_group_bytes() >= LARGE_GROUP_BYTES
    }

    /// Stores a manifest that lists the used files, the ready file and then `next`. After that it removes the unwanted
    /// files.
    pub(super) async fn store_manifest(&self, next: Option<ListedFile>) -> Result<(), DiskError> {
        let files: Vec<_> = self.files.borrow().listed().chain(next).collect();
        let unwanted = self.files.borrow().unwanted().to_vec();
        let manifest = Manifest {
            is_synced: self.is_synced && !files.is_empty(),
            files,
        };
        self.dir.store_manifest::<D>(self.shard, &manifest).await?;
        for file in &unwanted {
            remove_if_present::<D>(&self.dir.file(self.shard, file)).await?;
            self.files.borrow_mut().forget_removed(file);
        }
        Ok(())
    }

    /// Gives up the spare files if no entry has been written for a while.
    pub(super) fn shrink_if_quiet(&self, now: Instant) {
        // Do not shrink while a group is queued, because it may be waiting for the very file that would be removed.
        if now >= self.progress.last_write_at() + QUIET && self.queued_bytes() == 0 {
            self.files.borrow_mut().shrink();
        }
    }
}
