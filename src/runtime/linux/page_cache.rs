//! Wraps the page-cache system calls for which the libraries have no safe wrapper.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use memmap2::MmapOptions;
use rustix::io::Errno;

/// Reads into `out` as far as the bytes are in the page cache, and returns their number. It never waits for the disk.
#[inline]
pub fn read_nowait(
    fd: BorrowedFd<'_>,
    position: u64,
    out: &mut [MaybeUninit<u8>],
) -> rustix::io::Result<usize> {
    let slice = libc::iovec {
        iov_base: out.as_mut_ptr().cast(),
        iov_len: out.len(),
    };
    // SAFETY: the one slice is valid for writes of its length.
    let read = unsafe { libc::preadv2(fd.as_raw_fd(), &slice, 1, position as i64, libc::RWF_NOWAIT) };
    usize::try_from(read).map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Returns whether a range can be read without waiting for the disk.
pub fn is_cached(fd: BorrowedFd<'_>, position: u64, len: usize) -> bool {
    let page_bytes = rustix::param::page_size() as u64;
    let pages = position / page_bytes..(position + len as u64).div_ceil(page_bytes);
    let start = pages.start * page_bytes;
    let len = (pages.end - pages.start) * page_bytes;
    match cached_pages(fd, start, len) {
        // On overlayfs, `cachestat` looks at the overlay's own file and always counts 0 pages.
        None | Some(0) => all_resident(fd, start, len as usize),
        Some(cached) if cached < pages.end - pages.start => false,
        // The count includes pages that are still being read from the disk. Pages arrive roughly in order, so test
        // whether the last one can be read.
        Some(_) => match read_nowait(fd, start + len - page_bytes, &mut [MaybeUninit::uninit()]) {
            Err(Errno::OPNOTSUPP) => all_resident(fd, start, len as usize),
            read => read == Ok(1),
        },
    }
}

/// Returns how many pages of a range are in the page cache, or `None` if `cachestat` fails, as it does before Linux
/// 6.5.
fn cached_pages(fd: BorrowedFd<'_>, start: u64, len: u64) -> Option<u64> {
    /// The system call's number, which is the same on every architecture that Rust runs Linux servers on.
    const SYS_CACHESTAT: libc::c_long = 451;
    let range = [start, len];
    let mut counts = [0u64; 5];
    // SAFETY: the arrays have the layout of `cachestat_range` and `cachestat`.
    let status = unsafe {
        libc::syscall(
            SYS_CACHESTAT,
            fd.as_raw_fd(),
            range.as_ptr(),
            counts.as_mut_ptr(),
            0,
        )
    };
    (status == 0).then_some(counts[0])
}

/// Returns whether every page of a range is in the page cache, by `mincore`. That is exact, but slower than
/// `cachestat`. `start` must be at a page boundary.
fn all_resident(fd: BorrowedFd<'_>, start: u64, len: usize) -> bool {
    let Ok(mapping) = MmapOptions::new().offset(start).len(len).map_raw_read_only(&fd) else {
        return false;
    };
    let mut resident = vec![0u8; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping covers `len` bytes and is never dereferenced. `resident` has one byte for each
    // of its pages.
    let status = unsafe { libc::mincore(mapping.as_mut_ptr().cast(), len, resident.as_mut_ptr()) };
    status == 0 && resident.iter().all(|page| page & 1 == 1)
}

/// Starts writing a range's dirty pages to the disk, without waiting for the writes to finish.
pub fn start_writeback(fd: &OwnedFd, position: u64, len: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    let status = unsafe {
        libc::sync_file_range(
            fd.as_raw_fd(),
            position as i64,
            len as i64,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    };
    if status == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn cachestat_and_mincore_both_see_an_eviction() {
        // The file goes beside the test binary, since the temporary directory may be in memory, where nothing can be
        // evicted.
        let mut file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all(&[1; 1 << 20]).unwrap();
        assert!(is_cached(file.as_fd(), 100, 500_000) && all_resident(file.as_fd(), 0, 1 << 20));
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert!(!all_resident(file.as_fd(), 0, 1 << 20) && !is_cached(file.as_fd(), 100, 500_000));
    }
}
