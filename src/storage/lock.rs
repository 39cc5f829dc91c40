//! Keeps two processes out of one data directory, and a node out of one that is not whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::privacy;
use crate::runtime::host_error::{HostError, patiently};

/// A killed process keeps its lock until a sync that it had started has finished.
const LONGEST_DEATH: Duration = Duration::from_secs(120);

/// A file that is in a data directory from the start of an import to its end.
pub const UNFINISHED_IMPORT: &str = "import.unfinished";

pub fn check_whole(data_dir: &Path) -> Result<(), HostError> {
    if data_dir.join(UNFINISHED_IMPORT).exists() {
        let dir = data_dir.display();
        return Err(HostError(format!(
            "an import into {dir} was interrupted; run `raudal log import` again"
        )));
    }
    Ok(())
}

/// Creates the directory if need be, and makes it private. It returns its absolute path, and the file that holds the lock.
pub fn lock(data_dir: &Path) -> Result<(PathBuf, File), HostError> {
    privacy::create_private_files();
    let locked = create(data_dir).and_then(|dir| {
        let path = dir.join(".lock");
        let file = File::options().create(true).append(true).open(&path)?;
        let deadline = Instant::now() + LONGEST_DEATH;
        while let Err(error) = patiently(ErrorKind::WouldBlock, || Ok(file.try_lock()?)) {
            if !holder_is_dying(&path) || Instant::now() > deadline {
                return Err(error);
            }
        }
        // The process id is only a hint, so a full disk is no reason to stop here.
        let _ = file.set_len(0).and_then(|()| writeln!(&file, "{}", std::process::id()));
        privacy::restrict_existing(&dir)?;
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

/// Whether the main thread of the process named in the lock file has already exited.
fn holder_is_dying(lock: &Path) -> bool {
    let pid = fs::read_to_string(lock).ok().and_then(|text| text.trim().parse::<u32>().ok());
    let status = pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/status")).ok());
    status.is_some_and(|status| status.contains("\nState:\tZ"))
}

/// Each new directory is synced into its parent, or a power cut could take all that is under it.
fn create(dir: &Path) -> io::Result<PathBuf> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())?;
    dir.canonicalize()
}
