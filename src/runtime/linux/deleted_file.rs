//! Frees the space of a large deleted file in small steps.
//!
//! Closing such a file frees all of it at once. On a file system that is mounted with `discard`, the disk then gets
//! discard requests for a whole segment, and each synced write of a producer waits behind some of them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::Linux;
use crate::runtime::env::Runtime;

/// How many pages one step frees. The page cache groups at most this many pages, and aligns each group to its size. A
/// cut inside a group would zero the rest of it, although `sendfile` may have left those pages in a socket's queue.
const STEP_PAGES: u64 = 2048;

/// Shortens `file` to nothing, unless it still has a name or is open elsewhere. It asks `may_go_on` before each step.
pub async fn empty_in_steps(file: File, may_go_on: impl Fn() -> bool) -> io::Result<()> {
    let metadata = file.metadata()?;
    if metadata.nlink() > 0 || !is_open_only_once(&file) {
        return Ok(());
    }
    let step_bytes = STEP_PAGES * rustix::param::page_size() as u64;
    let file = Arc::new(file);
    for step in (0..metadata.len().div_ceil(step_bytes))
        .rev()
        .take_while(|_| may_go_on())
    {
        let file = file.clone();
        Linux::offload(move || file.set_len(step * step_bytes)).await?;
    }
    Ok(())
}

/// Returns whether the file is certain not to be open a second time, in this or any other process. The kernel grants a
/// write lease only then.
fn is_open_only_once(file: &File) -> bool {
    /// The command's number, which `libc` lacks. It is the same on every architecture that Rust runs Linux servers on.
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: these commands take a number, and no pointer.
    let succeeds =
        |command, argument: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // An open during the lease sends us a signal. The default is SIGIO, which would end the process, while SIGURG is
    // ignored.
    succeeds(F_SETSIG, libc::SIGURG)
        && succeeds(libc::F_SETLEASE, libc::F_WRLCK)
        && succeeds(libc::F_SETLEASE, libc::F_UNLCK)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const SIZE_BYTES: u64 = 20 << 20;

    /// Creates a file, lets `meddle` at its path, and deletes it. Returns its size after [`empty_in_steps`].
    fn size_afterwards<T>(meddle: impl FnOnce(&Path) -> T) -> u64 {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("segment");
        let file = File::create(&path).unwrap();
        file.set_len(SIZE_BYTES).unwrap();
        let _held = meddle(&path);
        std::fs::remove_file(&path).unwrap();
        let duplicate = file.try_clone().unwrap();
        let emptied = crate::runtime::linux::run(|| empty_in_steps(duplicate, || true));
        emptied.unwrap().unwrap();
        file.metadata().unwrap().len()
    }

    #[test]
    fn a_deleted_file_is_emptied() {
        assert_eq!(size_afterwards(|_| ()), 0);
    }

    #[test]
    fn a_file_that_another_reader_has_open_stays_whole() {
        assert_eq!(size_afterwards(|path| File::open(path).unwrap()), SIZE_BYTES);
    }

    #[test]
    fn a_file_with_a_second_name_stays_whole() {
        let link = |path: &Path| std::fs::hard_link(path, path.with_extension("copy")).unwrap();
        assert_eq!(size_afterwards(link), SIZE_BYTES);
    }
}
