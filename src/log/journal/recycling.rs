//! Keeps a journal supplied with files. One task makes the next file ready, and another frees the oldest by having
//! its entries' segments written and synced.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::{StreamExt, stream};

use super::files::{OpenFile, UsedFile};
use super::layout::{ListedFile, Manifest};
use super::{Journal, State};
use crate::env::{At, Disk, DiskError, File, Open, align_for_direct_io, race, sync_dir};
use crate::log::replace::remove_if_present;
use crate::log::{Log, Storage};

/// Few enough that the journal's own writes do not queue for long behind them.
const SYNCS_AT_ONCE: usize = 4;
/// A file is freed before the journal is half full if there is this much to gain for each log that must be synced.
/// That keeps the journal, and so a replay, short when few partitions are busy.
const BYTES_WORTH_A_SYNC: u64 = 2 << 20;
/// The same without syncs, when the logs only have to write their tails.
const BYTES_WORTH_A_WRITE: u64 = 128 << 10;
const ZEROS_BYTES: u64 = 1 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// After this long without an entry, the spare files are removed.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Recycling {
    /// No file can be made ready until one is freed.
    is_at_limit: Cell<bool>,
    /// The last attempt to make a file ready, or to free one, has failed.
    cannot_prepare: Cell<bool>,
    cannot_free: Cell<bool>,
}

impl Recycling {
    /// Whether waiting for a file may take long.
    pub fn is_stuck(&self) -> bool {
        self.cannot_prepare.get() || self.is_at_limit.get() && self.cannot_free.get()
    }
}

impl<D: Disk> UsedFile<D> {
    /// The logs whose segments lack some of the file's entries.
    fn dependent_logs(&self) -> impl Iterator<Item = Rc<Log<D>>> {
        let members = self.members.iter();
        members.filter_map(|it| {
            it.log.upgrade().filter(|log| log.is_online() && log.safe_in_segments() < it.end)
        })
    }
}

impl<D: Disk> Journal<D> {
    async fn pause(&self) {
        race(D::sleep(RETRY_PAUSE), self.changed.until(|| self.is_closed())).await;
    }

    pub(super) fn report_failure(&self, storage: &Storage<D>, error: &DiskError) {
        self.metrics.failures.update(|count| count + 1);
        if error.is_full() {
            storage.room.exhaust();
        } else if !self.recycling.cannot_prepare.get() {
            tracing::error!(
                "{error}; shard {} writes straight to its segments until its journal works again",
                self.shard
            );
        }
    }

    pub(super) async fn keep_preparing_files(&self, storage: &Storage<D>) {
        loop {
            self.changed.until(|| self.is_closed() || self.has_files_to_prepare()).await;
            let outcome = match self.state.get() {
                State::Closed => return,
                State::Failed => self.start_over().await,
                _ if self.files.borrow().needs_ready_file() => self.prepare_next_file(storage).await,
                _ => self.store_manifest(None).await,
            };
            let has_failed = outcome.inspect_err(|error| self.report_failure(storage, error)).is_err();
            let has_no_file =
                self.recycling.is_at_limit.get() && self.files.borrow().listed().next().is_none();
            self.recycling.cannot_prepare.set(has_failed || has_no_file);
            self.writable.notify();
            self.changed.notify();
            if has_failed || has_no_file {
                self.files.borrow_mut().shrink();
                self.pause().await;
                self.recycling.is_at_limit.set(false);
            }
        }
    }

    fn has_files_to_prepare(&self) -> bool {
        let files = self.files.borrow();
        match self.state.get() {
            State::Failed => !files.has_used_files(),
            _ if files.needs_ready_file() => !self.recycling.is_at_limit.get() || files.has_spare_file(),
            _ => !files.unwanted().is_empty(),
        }
    }

    /// After a failed write, replaces all files, none of which is still needed.
    async fn start_over(&self) -> Result<(), DiskError> {
        self.files.borrow_mut().free_all();
        self.store_manifest(None).await?;
        self.pause().await;
        if !self.is_closed() {
            self.enter(State::Running);
        }
        Ok(())
    }

    async fn prepare_next_file(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        let chosen = self.files.borrow_mut().choose_next(storage.room.left_bytes());
        self.recycling.is_at_limit.set(chosen.is_none());
        let Some((chosen, is_new)) = chosen else {
            let has_unwanted_files = !self.files.borrow().unwanted().is_empty();
            return if has_unwanted_files { self.store_manifest(None).await } else { Ok(()) };
        };
        let listed = ListedFile { generation: D::random().max(1), ..chosen };
        if is_new {
            storage.room.take(listed.size_bytes);
        }
        let prepared = async {
            let file = self.open_file(&listed, is_new).await?;
            self.store_manifest(Some(listed)).await.map(|()| file)
        };
        match prepared.await {
            Ok(file) if self.state.get() == State::Running => {
                self.files.borrow_mut().set_ready(OpenFile { listed, file: Rc::new(file) });
                Ok(())
            }
            other => {
                self.files.borrow_mut().discard(listed);
                other.map(drop)
            }
        }
    }

    async fn open_file(&self, listed: &ListedFile, is_new: bool) -> Result<D::File, DiskError> {
        let (path, how) =
            (self.dir.file(self.shard, listed), if is_new { Open::Replace } else { Open::Existing });
        let opened =
            if self.is_synced { D::open_direct(&path, how).await } else { D::open(&path, how).await };
        let file = opened.at("open", &path)?;
        if is_new && self.is_synced {
            if let Err(error) = fill_with_zeros(&file, listed.size_bytes).await {
                // No manifest has listed the file, and on a full disk none can be stored until its space is back.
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

    /// Lists the files that are in use or ready, and `next` after them. Then it removes the unwanted ones.
    pub(super) async fn store_manifest(&self, next: Option<ListedFile>) -> Result<(), DiskError> {
        let (files, unwanted): (Vec<_>, _) = {
            let files = self.files.borrow();
            (files.listed().chain(next).collect(), files.unwanted().to_vec())
        };
        let manifest = Manifest { is_synced: self.is_synced && !files.is_empty(), files };
        self.dir.store_manifest::<D>(self.shard, &manifest).await?;
        for file in &unwanted {
            remove_if_present::<D>(&self.dir.file(self.shard, file)).await?;
            self.files.borrow_mut().forget_removed(file);
        }
        Ok(())
    }

    pub(super) fn shrink_if_quiet(&self, now: Instant) {
        if now >= self.progress.last_write_at() + QUIET {
            self.files.borrow_mut().shrink();
        }
    }

    /// Whether the oldest file's logs should be synced now, and not left to their own checkpoints.
    pub(super) fn should_free_oldest_file(&self) -> bool {
        let files = self.files.borrow();
        let Some(oldest) = files.oldest_finished(self.progress.finished_below()) else { return false };
        let worth_bytes = if self.is_synced { BYTES_WORTH_A_SYNC } else { BYTES_WORTH_A_WRITE };
        self.state.get() == State::Failed
            || self.recycling.is_at_limit.get()
            || files.used_bytes() >= (files.limit_bytes() / 2).min(oldest.members.len() as u64 * worth_bytes)
    }

    /// Frees the oldest file if no log depends on it, and says whether it did.
    fn try_free_oldest_file(&self) -> bool {
        let mut files = self.files.borrow_mut();
        let oldest = files.oldest_finished(self.progress.finished_below());
        let is_free = self.failed_logs.borrow().is_empty()
            && oldest.is_some_and(|it| it.dependent_logs().next().is_none());
        if is_free {
            files.free_oldest();
            self.recycling.cannot_free.set(false);
            self.changed.notify();
        }
        is_free
    }

    pub(super) async fn keep_freeing_files(&self) {
        loop {
            let is_due = || {
                while self.try_free_oldest_file() {}
                self.should_free_oldest_file()
            };
            self.changed.until(|| self.is_closed() || is_due()).await;
            if self.is_closed() {
                return;
            }
            let logs: Vec<_> = {
                let files = self.files.borrow();
                let oldest = files.oldest_finished(self.progress.finished_below());
                oldest.into_iter().flat_map(UsedFile::dependent_logs).collect()
            };
            let emptying = stream::iter(logs).for_each_concurrent(SYNCS_AT_ONCE, async |log| {
                if !self.is_closed() {
                    log.make_safe_in_segments().await;
                }
            });
            emptying.await;
            if !self.try_free_oldest_file() {
                self.recycling.cannot_free.set(true);
                self.writable.notify();
                self.pause().await;
            }
        }
    }
}

/// A synced write to space that was only reserved must also update the file system's records, which takes longer.
async fn fill_with_zeros(file: &impl File, size_bytes: u64) -> std::io::Result<()> {
    let (mut zeros, step_bytes) = (BytesMut::new(), ZEROS_BYTES.min(size_bytes) as usize);
    align_for_direct_io(&mut zeros, step_bytes);
    zeros.resize(step_bytes, 0);
    let zeros = zeros.freeze();
    file.preallocate(size_bytes).await.or_else(|error| match error.kind() {
        std::io::ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })?;
    for byte in (0..size_bytes).step_by(step_bytes) {
        file.write(byte, zeros.slice(..step_bytes.min((size_bytes - byte) as usize))).await?;
    }
    Ok(())
}
