//! Writes and deletes the objects of a `file://` store. Every function here blocks.
//!
//! The `object_store` crate only reads and lists them. Its own writes would recreate a directory that has vanished, and
//! after a crash would leave files behind that no listing shows.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The directory in which a file is written, before it gets its name. Listings leave it out.
pub const DRAFTS_DIR: &str = "unfinished";
/// A draft that has not changed for this long belongs to a process that has died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// A draft is synced in pieces of this size, so that it does not hold up a journal on the same disk for long.
const SYNC_BYTES: usize = 4 << 20;
/// How often a rename is tried. It fails if another object's deletion has just removed its empty directory.
const RENAME_ATTEMPTS: usize = 8;

/// The directory of a `file://` store.
///
/// When a file system is unmounted, its empty mount point remains. An object that was stored there would vanish at the
/// next mount, and all others would seem lost. So once the directory has had [`DRAFTS_DIR`], it is down without that.
pub struct Directory {
    root: PathBuf,
    /// Whether the directory has never been written to, as far as this process knows.
    is_new: AtomicBool,
}

impl Directory {
    pub fn new(root: PathBuf) -> Self {
        let is_new = (!root.join(DRAFTS_DIR).exists()).into();
        Self { root, is_new }
    }

    /// Fails if the directory has vanished or is not mounted. A missing file then says nothing about an object.
    pub fn check_present(&self) -> io::Result<()> {
        let was_new = self.is_new.load(Ordering::Relaxed);
        match fs::metadata(self.root.join(DRAFTS_DIR)) {
            Ok(_) => self.is_new.store(false, Ordering::Relaxed),
            Err(_) if was_new => drop(fs::read_dir(&self.root)?),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Stores an object, and returns once its bytes and its whole path are durable.
    pub fn put(&self, name: &Path, bytes: &[u8]) -> io::Result<()> {
        let drafts = self.root.join(DRAFTS_DIR);
        if self.is_new.load(Ordering::Relaxed) {
            create_dir(&drafts)?;
            self.is_new.store(false, Ordering::Relaxed);
        }
        remove_abandoned(&drafts);
        let draft = drafts.join(format!("{:016x}{:08x}", fastrand::u64(..), std::process::id()));
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        let stored = write_synced(file, bytes).and_then(|()| rename(&draft, &self.root, name));
        if stored.is_err() {
            let _ = fs::remove_file(&draft);
        }
        stored?;
        // Another writer may have created one of these directories, and not have synced its parent yet.
        let mut dirs = name.ancestors().skip(1);
        dirs.try_for_each(|dir| File::open(self.root.join(dir))?.sync_all())
    }

    /// Durably deletes an object, and removes the directories that this leaves empty.
    pub fn delete(&self, name: &Path) -> io::Result<()> {
        let path = self.root.join(name);
        let parent = path.parent().unwrap_or(&self.root);
        match fs::remove_file(&path).and_then(|()| File::open(parent)?.sync_all()) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.check_present()?,
            other => other?,
        }
        let _ = dirs_of(&self.root, name).iter().try_for_each(fs::remove_dir);
        Ok(())
    }
}

fn write_synced(mut file: File, bytes: &[u8]) -> io::Result<()> {
    for piece in bytes.chunks(SYNC_BYTES) {
        file.write_all(piece)?;
        file.sync_data()?;
    }
    file.sync_all()
}

fn create_dir(dir: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

/// Returns the directories between `root` and the object, the innermost first.
fn dirs_of(root: &Path, name: &Path) -> Vec<PathBuf> {
    let dirs = name.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
    dirs.map(|dir| root.join(dir)).collect()
}

fn rename(draft: &Path, root: &Path, name: &Path) -> io::Result<()> {
    let attempt = || {
        (dirs_of(root, name).iter().rev()).try_for_each(|dir| create_dir(dir))?;
        fs::rename(draft, root.join(name))
    };
    (1..RENAME_ATTEMPTS).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
}

fn remove_abandoned(drafts: &Path) {
    for draft in fs::read_dir(drafts).into_iter().flatten().flatten() {
        let modified = draft.metadata().and_then(|file| file.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
            let _ = fs::remove_file(draft.path());
        }
    }
}
