//! Writes and deletes the objects of a `file://` store. Every function here blocks.
//!
//! The `object_store` crate only reads and lists them. Its own writes would recreate a directory that has vanished, and
//! after a crash would leave files behind that no listing shows.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The directory in which a file is written, before it gets its name. Listings leave it out.
pub const DRAFTS_DIR: &str = "unfinished";
/// A draft that has not changed for this long belongs to a process that has died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// A draft is synced in pieces of this size, so that it does not hold up a journal on the same disk for long.
const SYNC_BYTES: usize = 4 << 20;
/// How often a rename is tried. It fails if another object's deletion has just removed its empty directory.
const RENAME_ATTEMPTS: usize = 8;

/// Fails unless the store's directory exists. Without it, a missing file says nothing about an object.
pub fn check_root(root: &Path) -> io::Result<()> {
    fs::read_dir(root).map(drop)
}

/// Stores an object, and returns once its bytes and its whole path are durable.
///
/// The directory for drafts is created only if `is_new`. When a file system is unmounted, its empty mount point remains,
/// and an object that was stored there would vanish at the next mount.
pub fn put(root: &Path, is_new: bool, name: &Path, bytes: &[u8]) -> io::Result<()> {
    let drafts = root.join(DRAFTS_DIR);
    if is_new {
        create_dir(&drafts)?;
    }
    remove_abandoned(&drafts);
    let draft = drafts.join(format!("{:016x}{:08x}", fastrand::u64(..), std::process::id()));
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    let stored = write_synced(file, bytes).and_then(|()| rename(&draft, root, name));
    if stored.is_err() {
        let _ = fs::remove_file(&draft);
    }
    stored?;
    // Another writer may have created one of these directories, and not have synced its parent yet.
    let mut dirs = name.ancestors().skip(1);
    dirs.try_for_each(|dir| File::open(root.join(dir))?.sync_all())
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

/// Durably deletes an object, and removes the directories that this leaves empty.
pub fn delete(root: &Path, name: &Path) -> io::Result<()> {
    let path = root.join(name);
    let deleted = fs::remove_file(&path).and_then(|()| File::open(path.parent().unwrap_or(root))?.sync_all());
    match deleted {
        Err(error) if error.kind() == ErrorKind::NotFound => check_root(root)?,
        other => other?,
    }
    let _ = dirs_of(root, name).iter().try_for_each(fs::remove_dir);
    Ok(())
}
