//! The page-cache system calls that have no safe wrapper.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

/// Reads only what is in the page cache.
#[inline]
pub fn read_nowait(
    fd: BorrowedFd<'_>,
    position: u64,
    out: &mut [MaybeUninit<u8>],
) -> rustix::io::Result<usize> {
    let slice = libc::iovec { iov_base: out.as_mut_ptr().cast(), iov_len: out.len() };
    // SAFETY: the one slice is valid for writes of its length.
    let read = unsafe { libc::preadv2(fd.as_raw_fd(), &slice, 1, position as i64, libc::RWF_NOWAIT) };
    usize::try_from(read).map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Whether a range can be read without waiting for the disk.
pub fn holds(fd: BorrowedFd<'_>, position: u64, len: usize) -> bool {
    let page_bytes = rustix::param::page_size() as u64;
    let pages = position / page_bytes..(position + len as u64).div_ceil(page_bytes);
    let start = pages.start * page_bytes;
    let len = (pages.end - pages.start) * page_bytes;
    match cached_pages(fd, start, len) {
        Some(cached) if cached < pages.end - pages.start => false,
        // The count includes pages that are still being read. Those arrive in order, near enough.
        Some(_) => match read_nowait(fd, start + len - page_bytes, &mut [MaybeUninit::uninit()]) {
            Err(Errno::OPNOTSUPP) => all_resident(fd, start, len as usize),
            read => read == Ok(1),
        },
        None => all_resident(fd, start, len as usize),
    }
}

/// Asks `cachestat`, which Linux has since 6.5.
fn cached_pages(fd: BorrowedFd<'_>, start: u64, len: u64) -> Option<u64> {
    /// The same on every architecture that Rust runs Linux servers on.
    const SYS_CACHESTAT: libc::c_long = 451;
    let range = [start, len];
    let mut counts = [0u64; 5];
    // SAFETY: the arrays have the layout of `cachestat_range` and `cachestat`.
    let status =
        unsafe { libc::syscall(SYS_CACHESTAT, fd.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    (status == 0).then_some(counts[0])
}

/// Asks `mincore`, which is exact but slower.
fn all_resident(fd: BorrowedFd<'_>, start: u64, len: usize) -> bool {
    let mut resident = vec![0u8; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is new, is never dereferenced and is removed here. `resident` has one byte
    // for each of its pages.
    unsafe {
        let Ok(mapping) =
            rustix::mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, fd, start)
        else {
            return false;
        };
        let status = libc::mincore(mapping, len, resident.as_mut_ptr());
        let _ = rustix::mm::munmap(mapping, len);
        status == 0 && resident.iter().all(|page| page & 1 == 1)
    }
}

pub fn start_writeback(fd: &OwnedFd, position: u64, len: u64) -> io::Result<()> {
    // SAFETY: the call takes no memory.
    let status = unsafe {
        libc::sync_file_range(fd.as_raw_fd(), position as i64, len as i64, libc::SYNC_FILE_RANGE_WRITE)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn both_ways_of_asking_see_an_eviction() {
        // Beside the test binary, since the temporary directory may be in memory and evict nothing.
        let mut file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all(&[1; 1 << 20]).unwrap();
        assert!(holds(file.as_fd(), 100, 500_000) && all_resident(file.as_fd(), 0, 1 << 20));
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert!(!all_resident(file.as_fd(), 0, 1 << 20) && !holds(file.as_fd(), 100, 500_000));
    }
}
