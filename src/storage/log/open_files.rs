//! Limits the number of files that a shard has open, so that partitions and segments may outnumber the descriptor
//! limit.
//!
//! A file with unsynced writes is synced before it is closed to make room for another. The kernel may forget a failed
//! write-back once no descriptor is open, and a later sync would then succeed although the bytes never reached the
//! disk.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::runtime::env::{At, Disk, DiskError, File, FileChange, Lock, Open};

/// The state of a [`LazyFile`], which [`OpenFiles`] can also reach in order to close it.
struct Slot<D: Disk> {
    path: Box<Path>,
    file: RefCell<Option<Rc<D::File>>>,
    /// Whether the file has been used since the last search for a file to close.
    used: Cell<bool>,
    /// How to open the file, or `None` once the path may no longer lead to this file.
    how: Cell<Option<Open>>,
    is_unsynced: Cell<bool>,
    /// The error of the sync before the file was closed, if that failed. The file's content is then unknown, so every
    /// later use of it fails.
    failed_sync: Cell<Option<io::ErrorKind>>,
}

impl<D: Disk> Slot<D> {
    fn check_no_failed_sync(&self) -> Result<(), DiskError> {
        self.failed_sync
            .get()
            .map_or(Ok(()), |kind| Err(kind.into()))
            .at("sync", &self.path)
    }
}

/// A file that is opened when it is needed, and may be closed whenever no task holds its descriptor.
pub struct LazyFile<D: Disk>(Rc<Slot<D>>);

impl<D: Disk> LazyFile<D> {
    /// Creates the handle without opening the file. `how` applies to the first opening, after which the file must
    /// exist.
    pub fn new(path: PathBuf, how: Open) -> Self {
        Self(Rc::new(Slot {
            path: path.into(),
            file: RefCell::new(None),
            used: Cell::new(false),
            how: Cell::new(Some(how)),
            is_unsynced: Cell::new(false),
            failed_sync: Cell::new(None),
        }))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Forbids opening the file again, while tasks that have it open may go on. After a topic is deleted, the path may
    /// lead to a new topic's file.
    pub fn retire(&self) {
        self.0.how.set(None);
    }

    /// Marks the file as unsynced. A writer must call this after each write, while it still holds the descriptor.
    #[inline]
    pub fn note_write(&self) {
        self.0.is_unsynced.set(true);
    }

    /// Returns whether a sync that was made in order to close the file has failed.
    pub fn has_failed_sync(&self) -> bool {
        self.0.failed_sync.get().is_some()
    }

    /// Returns a change that writes to this file through a descriptor of its own. The change fails if the file should
    /// exist and does not.
    pub fn write_change(&self, position: u64, bytes: Vec<u8>) -> FileChange {
        FileChange::Write {
            path: self.path().to_owned(),
            how: self.0.how.get().unwrap_or(Open::Existing),
            position,
            bytes,
        }
    }

    /// Returns the descriptor if the file is open.
    #[inline]
    pub fn if_open(&self) -> Option<Rc<D::File>> {
        self.0.used.set(true);
        self.0.file.borrow().clone()
    }
}

/// The open files of one shard. A task must drop one descriptor before it asks for the next. Otherwise all tasks could
/// wait for each other at the limit.
pub struct OpenFiles<D: Disk> {
    limit: usize,
    /// The open files, in the order in which they are considered for closing.
    open: RefCell<VecDeque<Weak<Slot<D>>>>,
    /// The number of descriptors that [`Self::with_descriptor`] has reserved.
    reserved: Cell<usize>,
    /// Held while a file is synced so that it can be closed.
    closing: Lock,
}

impl<D: Disk> OpenFiles<D> {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            open: RefCell::default(),
            reserved: Cell::new(0),
            closing: Lock::default(),
        }
    }

    /// Returns the file's descriptor, and opens the file if necessary.
    #[inline]
    pub async fn get(&self, lazy: &LazyFile<D>) -> Result<Rc<D::File>, DiskError> {
        match lazy.if_open() {
            Some(file) => Ok(file),
            None => Box::pin(self.open(&lazy.0)).await,
        }
    }

    /// Syncs the file. Also fails if a sync that was made in order to close the file has failed.
    pub async fn sync(&self, lazy: &LazyFile<D>) -> Result<(), DiskError> {
        let file = self.get(lazy).await?;
        lazy.0.is_unsynced.set(false);
        file.sync().await.at("sync", lazy.path())?;
        // If two syncs share a descriptor, the kernel reports a failure to only one of them. So wait for any sync that
        // is closing a file, and look at its outcome too.
        self.wait_for_closing_sync().await;
        lazy.0.check_no_failed_sync()
    }

    /// Waits for the syncs that are being made in order to close a file.
    pub async fn wait_for_closing_sync(&self) {
        drop(self.closing.acquire().await);
    }

    async fn open(&self, slot: &Rc<Slot<D>>) -> Result<Rc<D::File>, DiskError> {
        slot.check_no_failed_sync()?;
        let how = || {
            slot.how
                .get()
                .ok_or(io::ErrorKind::NotFound.into())
                .at("open", &slot.path)
        };
        let opened = self.with_descriptor(D::open(&slot.path, how()?)).await;
        // Another task may have opened the file meanwhile, and then removed or replaced its path. So that task's
        // descriptor is used, and not the one that was just opened.
        if let Some(file) = &*slot.file.borrow() {
            return Ok(file.clone());
        }
        let file = Rc::new(opened.at("open", &slot.path)?);
        // The file may have been retired while it was being opened.
        how()?;
        slot.how.set(Some(Open::Existing));
        slot.file.replace(Some(file.clone()));
        self.open.borrow_mut().push_back(Rc::downgrade(slot));
        Ok(file)
    }

    /// Runs `work` with one descriptor reserved for it, after closing other files if the limit requires that. `work`
    /// may open files of its own, one at a time.
    pub async fn with_descriptor<T>(&self, work: impl Future<Output = T>) -> T {
        struct Reservation<'a>(&'a Cell<usize>);

        impl Drop for Reservation<'_> {
            fn drop(&mut self) {
                self.0.update(|reserved| reserved - 1);
            }
        }

        while self.open.borrow().len() + self.reserved.get() >= self.limit {
            match self.close_one() {
                CloseAttempt::Done => {}
                CloseAttempt::NeedsSync(slot) => Box::pin(self.sync_to_close(&slot)).await,
                CloseAttempt::AllInUse => D::sleep(Duration::from_millis(1)).await,
            }
        }
        self.reserved.update(|reserved| reserved + 1);
        let _reservation = Reservation(&self.reserved);
        work.await
    }

    /// Tries to close one file that no task holds. A recently used file is skipped once, as in the clock algorithm, so
    /// the search may go round the list twice.
    fn close_one(&self) -> CloseAttempt<D> {
        let mut open = self.open.borrow_mut();
        for _ in 0..2 * open.len() {
            let Some(slot) = open.pop_front().and_then(|slot| slot.upgrade()) else {
                return CloseAttempt::Done;
            };
            let holders = slot.file.borrow().as_ref().map_or(0, Rc::strong_count);
            if slot.used.take() || holders > 1 {
                open.push_back(Rc::downgrade(&slot));
            } else if slot.is_unsynced.get() && holders > 0 {
                open.push_front(Rc::downgrade(&slot));
                return CloseAttempt::NeedsSync(slot);
            } else {
                slot.file.take();
                return CloseAttempt::Done;
            }
        }
        CloseAttempt::AllInUse
    }

    /// Syncs a file so that it can be closed. A failure is kept in its slot for the file's next user.
    async fn sync_to_close(&self, slot: &Slot<D>) {
        let Some(file) = slot.file.borrow().clone() else {
            return;
        };
        let _closing = self.closing.acquire().await;
        if slot.is_unsynced.take()
            && let Err(error) = file.sync().await
        {
            slot.failed_sync.set(Some(error.kind()));
            slot.file.take();
        }
    }
}

/// The outcome of [`OpenFiles::close_one`].
enum CloseAttempt<D: Disk> {
    Done,
    /// This file can be closed once it is synced.
    NeedsSync(Rc<Slot<D>>),
    AllInUse,
}
