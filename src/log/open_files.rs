//! Keeps a shard's open files under a bound, so that partitions and segments may outnumber the
//! descriptor limit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::env::{At, Disk, DiskError, Open};

struct Slot<D: Disk> {
    path: Box<Path>,
    file: RefCell<Option<Rc<D::File>>>,
    /// Used since the last search for a file to close.
    used: Cell<bool>,
    /// `None` once the path no longer leads to this file.
    how: Cell<Option<Open>>,
}

/// A file that is opened when it is needed, and may be closed whenever nobody holds it.
pub struct LazyFile<D: Disk>(Rc<Slot<D>>);

impl<D: Disk> LazyFile<D> {
    /// `how` applies to the first opening. After that the file must exist.
    pub fn new(path: PathBuf, how: Open) -> Self {
        Self(Rc::new(Slot {
            path: path.into(),
            file: RefCell::new(None),
            used: Cell::new(false),
            how: Cell::new(Some(how)),
        }))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Lets those who have the file open go on, and nobody open it again. After a topic is deleted, the
    /// path may lead to a new topic's file.
    pub fn retire(&self) {
        self.0.how.set(None);
    }

    #[inline]
    pub fn if_open(&self) -> Option<Rc<D::File>> {
        self.0.used.set(true);
        self.0.file.borrow().clone()
    }
}

/// A task must let go of one file before it asks for the next, or all could wait for each other.
pub struct OpenFiles<D: Disk> {
    limit: usize,
    open: RefCell<VecDeque<Weak<Slot<D>>>>,
    lent: Cell<usize>,
}

impl<D: Disk> OpenFiles<D> {
    pub fn new(limit: usize) -> Self {
        Self { limit, open: RefCell::default(), lent: Cell::new(0) }
    }

    #[inline]
    pub async fn get(&self, lazy: &LazyFile<D>) -> Result<Rc<D::File>, DiskError> {
        match lazy.if_open() {
            Some(file) => Ok(file),
            None => Box::pin(self.open(&lazy.0)).await,
        }
    }

    async fn open(&self, slot: &Rc<Slot<D>>) -> Result<Rc<D::File>, DiskError> {
        let how = || slot.how.get().ok_or(std::io::ErrorKind::NotFound.into()).at("open", &slot.path);
        let opened = self.with_one(D::open(&slot.path, how()?)).await;
        // Another task may have opened it meanwhile, and then removed or replaced its path.
        if let Some(file) = &*slot.file.borrow() {
            return Ok(file.clone());
        }
        let file = Rc::new(opened.at("open", &slot.path)?);
        how()?;
        slot.how.set(Some(Open::Existing));
        slot.file.replace(Some(file.clone()));
        self.open.borrow_mut().push_back(Rc::downgrade(slot));
        Ok(file)
    }

    /// Runs `work`, which opens files of its own, one at a time.
    pub async fn with_one<T>(&self, work: impl Future<Output = T>) -> T {
        struct Loan<'a>(&'a Cell<usize>);

        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                self.0.update(|lent| lent - 1);
            }
        }

        while self.open.borrow().len() + self.lent.get() >= self.limit && !self.close_one() {
            D::sleep(Duration::from_millis(1)).await;
        }
        self.lent.update(|lent| lent + 1);
        let _loan = Loan(&self.lent);
        work.await
    }

    /// Closes a file that nobody holds, sparing once each that was used lately.
    fn close_one(&self) -> bool {
        let mut open = self.open.borrow_mut();
        for _ in 0..2 * open.len() {
            let Some(slot) = open.pop_front().and_then(|slot| slot.upgrade()) else { return true };
            let mut file = slot.file.borrow_mut();
            if !slot.used.take() && file.take_if(|file| Rc::strong_count(file) == 1).is_some() {
                return true;
            }
            open.push_back(Rc::downgrade(&slot));
        }
        false
    }
}
