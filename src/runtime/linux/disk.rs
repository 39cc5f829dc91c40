//! Implements `Disk` and `File` on the shard's back end. Operations that a ring cannot do run on the shard's helper
//! threads, with either back end.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use glommio::GlommioError;
use glommio::io::{BufferedFile, OpenOptions};
use rustix::io::{Errno, ReadWriteFlags};

use super::backend::Backend;
use super::dir_queues::{DirQueue, in_queue};
use super::file_system::LinuxFileSystem;
use super::reactor::Reactor;
use super::threads::{JobKind, ThreadFile};
use super::write_ring::WriteRing;
use super::{Linux, directories, page_cache};
use crate::runtime::env::{DirContent, DirEntry, Disk, File, Open, Runtime, Space};
use crate::runtime::object_store::StoreClient;

/// Awaits an operation on glommio's ring. An error is stripped of glommio's wording, since our callers add the file's
/// name themselves.
async fn on_ring<T>(operation: impl Future<Output = Result<T, GlommioError<()>>>) -> io::Result<T> {
    Reactor::get()
        .on_ring(operation)
        .await
        .map_err(|error| match error {
            GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
            other => other.into(),
        })
}

/// Runs a blocking operation on `path` on a helper thread.
async fn offload_with_path<T: Send + 'static>(
    path: &Path,
    work: fn(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let owned = path.to_owned();
    offload_in_queue(DirQueue::of(path), move || work(&owned)).await
}

async fn offload_in_queue<T: Send + 'static>(
    queue: Option<&DirQueue>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    in_queue(queue, JobKind::Helper, async || Linux::offload(work).await).await
}

/// Lets `fill` write into `len` bytes of the spare capacity of `out`, which avoids zeroing them first. `fill` must
/// return the part that it wrote, starting at the first byte. Extends `out` by that part, and returns its length.
#[inline]
pub fn fill_spare(
    out: &mut Vec<u8>,
    len: usize,
    fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> rustix::io::Result<&mut [u8]>,
) -> rustix::io::Result<usize> {
    out.reserve(len);
    let spare = &mut out.spare_capacity_mut()[..len];
    let start = spare.as_ptr().cast::<u8>();
    let written = fill(spare)?;
    assert!(written.is_empty() || written.as_ptr() == start);
    let filled = written.len();
    // SAFETY: `written` is a slice of initialised bytes, and it begins where the spare capacity begins.
    unsafe { out.set_len(out.len() + filled) };
    Ok(filled)
}

impl Disk for Linux {
    type File = LinuxFile;
    type FileSystem = LinuxFileSystem;
    type ObjectStore = StoreClient;

    async fn open(path: &Path, how: Open) -> io::Result<LinuxFile> {
        LinuxFile::open(path, how, 0).await
    }

    async fn open_direct(path: &Path, how: Open) -> io::Result<LinuxFile> {
        match LinuxFile::open(path, how, libc::O_DIRECT).await {
            // Some file systems have no direct I/O. A synced write through the page cache is just as durable.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Self::open(path, how).await,
            other => other,
        }
    }

    async fn create_dir(path: &Path) -> io::Result<()> {
        offload_with_path(path, |path| std::fs::create_dir_all(path)).await
    }

    async fn list_dir(path: &Path) -> io::Result<Vec<DirEntry>> {
        offload_with_path(path, directories::list_dir).await
    }

    async fn read_dirs(paths: Vec<PathBuf>, names: &'static [&'static str]) -> Vec<io::Result<DirContent>> {
        let count = paths.len();
        let queue = paths.first().and_then(|path| DirQueue::of(path));
        offload_in_queue(queue, move || Ok(directories::read_dirs(&paths, names)))
            .await
            .unwrap_or_else(|error| {
                Vec::from_iter((0..count).map(|_| Err(io::Error::other(error.to_string()))))
            })
    }

    async fn sync_dir(path: &Path) -> io::Result<()> {
        let sync = async || match &Reactor::get().backend {
            Backend::Rings(write_ring) => {
                let dir = LinuxFile {
                    handle: Handle::Rings(on_ring(BufferedFile::open(path)).await?, write_ring),
                    queue: None,
                };
                write_ring.sync_data(dir.fd()).await
            }
            Backend::Threads(threads) => {
                let path = path.to_owned();
                threads
                    .call(JobKind::Sync, move || std::fs::File::open(path)?.sync_data())
                    .await
            }
        };
        in_queue(DirQueue::of(path), JobKind::Sync, sync).await
    }

    async fn rename(from: &Path, to: &Path) -> io::Result<()> {
        let from = from.to_owned();
        let to = to.to_owned();
        offload_in_queue(DirQueue::of(&from), move || std::fs::rename(from, to)).await
    }

    async fn fingerprint(path: &Path) -> io::Result<u64> {
        let metadata = offload_with_path(path, |path| std::fs::metadata(path)).await?;
        // The inode number alone is not enough, since a new file often gets the number of a file that was just removed.
        // So mix in the creation time, where the file system records one.
        let created = metadata
            .created()
            .ok()
            .and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Ok(metadata.ino().rotate_left(32) ^ created.unwrap_or_default().as_nanos() as u64)
    }

    async fn space(path: &Path) -> io::Result<Space> {
        let stats = offload_with_path(path, |path| Ok(rustix::fs::statvfs(path)?)).await?;
        Ok(Space {
            free_bytes: stats.f_bavail * stats.f_frsize,
            total_bytes: stats.f_blocks * stats.f_frsize,
        })
    }

    async fn remove_file(path: &Path) -> io::Result<()> {
        offload_with_path(path, |path| std::fs::remove_file(path)).await
    }

    async fn remove_dir_all(path: &Path) -> io::Result<()> {
        offload_with_path(path, |path| std::fs::remove_dir_all(path)).await
    }

    async fn open_file_system(path: &Path) -> Option<LinuxFileSystem> {
        let path = path.to_owned();
        Self::offload(move || LinuxFileSystem::open(&path)).await
    }

    fn give_up_data_dir(path: &Path) {
        DirQueue::of(path).inspect(|queue| queue.fail());
    }
}

/// An open file. Its async operations go through the shard's back end. `read_cached` and `write_inline` are plain system
/// calls.
pub struct LinuxFile {
    handle: Handle,
    /// The queue of the file's data directory, on a node that has several.
    queue: Option<&'static DirQueue>,
}

enum Handle {
    /// Reads go through glommio's ring, and writes and syncs through the write ring.
    Rings(BufferedFile, &'static WriteRing),
    Threads(ThreadFile),
}

impl LinuxFile {
    async fn open(path: &Path, how: Open, flags: i32) -> io::Result<Self> {
        // Without `O_NOATIME`, every read of a file that is being appended to would update its access time. Only the
        // file's owner may use the flag, so on `EPERM` open the file without it.
        match Self::open_with_exactly(path, how, flags | libc::O_NOATIME).await {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                Self::open_with_exactly(path, how, flags).await
            }
            other => other,
        }
    }

    async fn open_with_exactly(path: &Path, how: Open, flags: i32) -> io::Result<Self> {
        let queue = DirQueue::of(path);
        let open = async || {
            Ok(match &Reactor::get().backend {
                Backend::Rings(write_ring) => {
                    let mut options = OpenOptions::new();
                    options
                        .read(true)
                        .write(true)
                        .create(how != Open::Existing)
                        .truncate(how == Open::Replace)
                        .custom_flags(flags);
                    Handle::Rings(on_ring(options.buffered_open(path)).await?, write_ring)
                }
                Backend::Threads(threads) => {
                    Handle::Threads(ThreadFile::open(threads, path, how, flags).await?)
                }
            })
        };
        let handle = in_queue(queue, JobKind::Read, open).await?;
        Ok(Self { handle, queue })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        match &self.handle {
            // SAFETY: the descriptor stays open until `self` is dropped.
            Handle::Rings(file, _) => unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) },
            Handle::Threads(file) => file.fd(),
        }
    }

    fn write_with(
        &self,
        kind: JobKind,
        position: u64,
        bytes: Bytes,
        flags: ReadWriteFlags,
    ) -> impl Future<Output = io::Result<()>> {
        in_queue(self.queue, kind, async move || match &self.handle {
            Handle::Rings(_, write_ring) => {
                write_ring
                    .write(self.fd(), position, bytes, flags.bits() as i32)
                    .await
            }
            Handle::Threads(file) => file.write(position, bytes, flags).await,
        })
    }
}

impl Drop for LinuxFile {
    fn drop(&mut self) {
        if let Handle::Rings(..) = self.handle {
            // glommio only queues the close on its ring, so the reactor must submit it.
            Reactor::get().submit_soon();
        }
        // The last close of a deleted file frees all its blocks, which would stall the shard. So keep a duplicate
        // descriptor for 10 ms, in which the original is closed, and then close the duplicate on a helper thread.
        if rustix::fs::fstat(self.fd()).is_ok_and(|stat| stat.st_nlink == 0 && stat.st_size > 0)
            && let Ok(duplicate) = self.fd().try_clone_to_owned()
        {
            Linux::spawn(async move {
                Linux::sleep(std::time::Duration::from_millis(10)).await;
                Linux::offload(move || drop(duplicate)).await;
            });
        }
    }
}

impl File for LinuxFile {
    async fn read(&self, position: u64, len: usize, out: &mut Vec<u8>) -> io::Result<usize> {
        let read = async || {
            let old_len = out.len();
            match &self.handle {
                Handle::Rings(file, _) => {
                    let bytes = on_ring(file.read_at(position, len)).await?;
                    out.extend_from_slice(&bytes);
                }
                Handle::Threads(file) => out.append(&mut file.read(position, len).await?),
            }
            Ok(out.len() - old_len)
        };
        in_queue(self.queue, JobKind::Read, read).await
    }

    fn read_cached(&self, position: u64, len: usize, out: &mut Vec<u8>) -> usize {
        let read = fill_spare(out, len, |spare| {
            match page_cache::read_nowait(self.fd(), position, spare) {
                // Some file systems, such as tmpfs, do not support `RWF_NOWAIT`.
                Err(Errno::OPNOTSUPP) if self.is_cached(position, len) => {
                    rustix::io::pread(self.fd(), spare, position).map(|(filled, _)| filled)
                }
                // SAFETY: the kernel has written this many bytes.
                other => other.map(|filled| unsafe { spare[..filled].assume_init_mut() }),
            }
        });
        // An error counts as nothing read. The caller reads the rest with `read`, which reports a real error.
        read.unwrap_or(0)
    }

    fn is_cached(&self, position: u64, len: usize) -> bool {
        page_cache::is_cached(self.fd(), position, len)
    }

    fn write(&self, position: u64, bytes: Bytes) -> impl Future<Output = io::Result<()>> {
        self.write_with(JobKind::Write, position, bytes, ReadWriteFlags::empty())
    }

    fn write_synced(&self, position: u64, bytes: Bytes) -> impl Future<Output = io::Result<()>> {
        self.write_with(JobKind::SyncedWrite, position, bytes, ReadWriteFlags::DSYNC)
    }

    fn write_inline(&self, mut position: u64, head: &[u8], body: &[u8]) -> io::Result<()> {
        let mut parts = &mut [IoSlice::new(head), IoSlice::new(body)][..];
        // Advancing by zero drops leading empty slices, so that an empty write makes no system call.
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let written = rustix::io::retry_on_intr(|| match &parts {
                [only] => rustix::io::pwrite(self.fd(), only, position),
                both => rustix::io::pwritev(self.fd(), both, position),
            })?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            position += written as u64;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        let sync = async || match &self.handle {
            Handle::Rings(_, write_ring) => write_ring.sync_data(self.fd()).await,
            Handle::Threads(file) => file.sync_data().await,
        };
        let synced = in_queue(self.queue, JobKind::Sync, sync).await;
        if synced.is_err() {
            // Linux marks pages clean even though it failed to write them. If they stayed in the page cache, they would
            // pass recovery after a restart, count as synced, and vanish at the next power cut. So evict them.
            let fd = self.fd().try_clone_to_owned()?;
            let evict = move || Ok(rustix::fs::fadvise(fd, 0, None, rustix::fs::Advice::DontNeed)?);
            offload_in_queue(self.queue, evict).await?;
        }
        synced
    }

    async fn start_writeback(&self, position: u64, len: u64) -> io::Result<()> {
        let fd = self.fd().try_clone_to_owned()?;
        offload_in_queue(self.queue, move || {
            page_cache::start_writeback(&fd, position, len)
        })
        .await
    }

    async fn preallocate(&self, len: u64) -> io::Result<()> {
        let preallocate = async || match &self.handle {
            Handle::Rings(file, _) => on_ring(file.pre_allocate(len, true)).await,
            Handle::Threads(file) => file.preallocate(len).await,
        };
        in_queue(self.queue, JobKind::Write, preallocate).await
    }

    async fn truncate(&self, len: u64) -> io::Result<()> {
        let truncate = async || match &self.handle {
            Handle::Rings(file, _) => on_ring(file.truncate(len)).await,
            Handle::Threads(file) => file.truncate(len).await,
        };
        in_queue(self.queue, JobKind::Write, truncate).await
    }

    async fn close_deleted(self, may_go_on: impl Fn() -> bool) {
        // After a failure, dropping the file frees the rest of its space.
        if let Ok(fd) = self.fd().try_clone_to_owned() {
            let empty = async || super::deleted_file::empty_in_steps(fd.into(), may_go_on).await;
            let _ = in_queue(self.queue, JobKind::Helper, empty).await;
        }
    }
}
