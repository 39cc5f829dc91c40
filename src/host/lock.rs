//! Keeps two processes out of one data directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{HostError, patiently};

/// Creates the directory if need be. It returns its absolute path, and the file that holds the lock.
pub fn lock(data_dir: &Path) -> Result<(PathBuf, File), HostError> {
    let locked = create(data_dir).and_then(|dir| {
        let file = File::options().create(true).append(true).open(dir.join(".lock"))?;
        patiently(ErrorKind::WouldBlock, || Ok(file.try_lock()?))?;
        Ok((dir, file))
    });
    let dir = data_dir.display();
    locked.map_err(|error| {
        HostError(match error.kind() {
            ErrorKind::WouldBlock => format!("the data directory {dir} is in use by another process; stop that one, or choose another --data-dir"),
            _ => format!("cannot use {dir} as the data directory: {error}; choose a --data-dir that this user can write to"),
        })
    })
}

/// Each new directory is synced into its parent, or a power cut could take all that is under it.
fn create(dir: &Path) -> io::Result<PathBuf> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())?;
    dir.canonicalize()
}
