//! The shard's io_uring ring for writes and syncs.
//!
//! This ring is separate from glommio's so that its descriptor can be in the reactor's epoll set. A shard that waits
//! for its journal then sleeps in the same `epoll_wait` as one that waits for sockets. This ring also writes straight
//! from shared buffers, which glommio would have to copy.

use std::cell::RefCell;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::{Buf, Bytes};
use io_uring::{IoUring, opcode, squeue, types};

use super::operations::Operations;

/// The size of the submission queue. Each operation is submitted at once, so few entries are ever in use.
const SUBMISSION_ENTRIES: u32 = 8;
/// The size of the completion queue. The kernel holds back further completions until the queue has space.
const COMPLETION_ENTRIES: u32 = 256;
/// The most bytes in one write operation, whose length and result are 32-bit numbers.
const MAX_WRITE_BYTES: usize = 1 << 30;

pub struct WriteRing {
    ring: RefCell<IoUring>,
    /// The operations in flight, whose keys are the `user_data` of the ring's entries. A result is a number of bytes, or
    /// a negated error number. An operation keeps the bytes being written, or the paths of a rename, because the kernel
    /// may read them until it completes.
    operations: Operations<i32, Bytes>,
}

impl WriteRing {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETION_ENTRIES)
            .build(SUBMISSION_ENTRIES)?;
        Ok(Self {
            ring: ring.into(),
            operations: Operations::default(),
        })
    }

    /// Returns the ring's descriptor, which is readable while there are completions to collect.
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring is never replaced, so its descriptor stays open as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.ring.borrow().as_raw_fd()) }
    }

    pub fn operations_in_flight(&self) -> usize {
        self.operations.count()
    }

    /// Writes all of `bytes`. `flags` are those of `pwritev2`.
    pub async fn write(
        &self,
        fd: BorrowedFd<'_>,
        mut position: u64,
        mut bytes: Bytes,
        flags: i32,
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = opcode::Write::new(
                types::Fd(fd.as_raw_fd()),
                bytes.as_ptr(),
                bytes.len().min(MAX_WRITE_BYTES) as u32,
            );
            let written = self
                .run(write.offset(position).rw_flags(flags).build(), bytes.clone())
                .await?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            position += written as u64;
            bytes.advance(written);
        }
        Ok(())
    }

    /// Syncs a file, as `fdatasync` does.
    pub async fn sync_data(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let sync = opcode::Fsync::new(types::Fd(fd.as_raw_fd())).flags(types::FsyncFlags::DATASYNC);
        self.run(sync.build(), Bytes::new()).await.map(drop)
    }

    /// Renames a file. This needs Linux 5.11.
    pub async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let [from, to] = [from, to].map(|path| CString::new(path.as_os_str().as_bytes()));
        let (from, to) = (from?, to?);
        let paths = Bytes::from([from.as_bytes_with_nul(), to.as_bytes_with_nul()].concat());
        let (from, to) = paths.split_at(from.count_bytes() + 1);
        let current_dir = types::Fd(libc::AT_FDCWD);
        let rename =
            opcode::RenameAt::new(current_dir, from.as_ptr().cast(), current_dir, to.as_ptr().cast());
        self.run(rename.build(), paths).await.map(drop)
    }

    /// Submits `entry` and waits for its result. `entry` must not point to any memory other than `buffer`.
    async fn run(&self, entry: squeue::Entry, buffer: Bytes) -> io::Result<usize> {
        let started = self.operations.start(buffer);
        // SAFETY: the operation keeps the buffer until its completion has been collected.
        let pushed = unsafe {
            self.ring
                .borrow_mut()
                .submission()
                .push(&entry.user_data(started.key as u64))
        };
        pushed.expect("every earlier entry was submitted");
        self.submit();
        let result = started.await;
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    }

    /// Hands the queued entries to the kernel, and retries until it accepts them.
    fn submit(&self) {
        loop {
            let submitted = self.ring.borrow().submit();
            self.collect_queued_completions();
            let Err(error) = submitted else { return };
            match error.raw_os_error() {
                // These errors are temporary: a signal arrived, or the kernel is briefly short of memory or of space
                // for completions.
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY) => std::thread::yield_now(),
                _ => panic!("the kernel refuses the shard's ring: {error}"),
            }
        }
    }

    /// Wakes the tasks whose operations have completed. It usually costs no system call.
    #[inline]
    pub fn collect_completions(&self) {
        self.collect_queued_completions();
        // A submit also makes the kernel deliver the completions that did not fit into the queue.
        while self.ring.borrow_mut().submission().cq_overflow() {
            self.submit();
        }
    }

    fn collect_queued_completions(&self) {
        for completion in self.ring.borrow_mut().completion() {
            self.operations
                .complete(completion.user_data() as usize, completion.result());
        }
    }
}
