//! Locks a data directory against a second process, and refuses a directory that an import has left unfinished.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::privacy;
use crate::runtime::host_error::{HostError, retry_while_in_use};

/// How long to wait for a killed process to release the lock. It keeps the lock until any sync that it had started has
/// finished.
const MAX_WAIT_FOR_EXIT: Duration = Duration::from_secs(120);

/// The name of a file that exists in a data directory from the start of an import to its end.
pub const UNFINISHED_IMPORT: &str = "import.unfinished";

/// Fails if an import into the directory was interrupted.
pub fn check_no_unfinished_import(data_dir: &Path) -> Result<(), HostError> {
    if data_dir.join(UNFINISHED_IMPORT).exists() {
        let dir = data_dir.display();
        return Err(HostError(format!(
            "an import into {dir} was interrupted; run `raudal log import` again"
        )));
    }
    Ok(())
}

/// Creates the data directory if it is missing, locks it and makes it private. Returns its absolute path, and the open
/// file that holds the lock until it is dropped.
pub fn lock(data_dir: &Path) -> Result<(PathBuf, File), HostError> {
    try_lock(data_dir).map_err(|error| explain(data_dir, &error))
}

/// Does the work of [`lock`]. The error is `WouldBlock` if another process has the directory.
pub(super) fn try_lock(data_dir: &Path) -> io::Result<(PathBuf, File)> {
    privacy::create_private_files();
    create_durably(data_dir).and_then(|dir| {
        let path = dir.join(".lock");
        let file = File::options().create(true).append(true).open(&path)?;
        let deadline = Instant::now() + MAX_WAIT_FOR_EXIT;
        while let Err(error) = retry_while_in_use(ErrorKind::WouldBlock, || Ok(file.try_lock()?)) {
            if !is_holder_exiting(&path) || Instant::now() > deadline {
                return Err(error);
            }
        }
        // The process id in the file is only a hint, so a failure to write it, as on a full disk, is ignored.
        let _ = file
            .set_len(0)
            .and_then(|()| writeln!(&file, "{}", std::process::id()));
        privacy::restrict_existing(&dir)?;
        Ok((dir, file))
    })
}

/// Words an error of [`try_lock`] for the operator.
pub(super) fn explain(data_dir: &Path, error: &io::Error) -> HostError {
    let dir = data_dir.display();
    HostError(match error.kind() {
        ErrorKind::WouldBlock => format!(
            "the data directory {dir} is in use by another process; stop that one, or choose another --data-dir"
        ),
        _ => format!(
            "cannot use {dir} as the data directory: {error}; choose a --data-dir that this user can write to"
        ),
    })
}

/// Returns whether the main thread of the process named in the lock file has already exited.
fn is_holder_exiting(lock: &Path) -> bool {
    let pid = fs::read_to_string(lock)
        .ok()
        .and_then(|text| text.trim().parse::<u32>().ok());
    let status = pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/status")).ok());
    status.is_some_and(|status| status.contains("\nState:\tZ"))
}

/// Creates `dir` and its missing ancestors, and returns its canonical path. The parent of each new directory is synced,
/// because a power cut could otherwise take the directory with everything in it.
fn create_durably(dir: &Path) -> io::Result<PathBuf> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors()
        .skip(1)
        .take(missing)
        .try_for_each(|parent| File::open(parent)?.sync_all())?;
    dir.canonicalize()
}
