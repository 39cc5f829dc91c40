//! The traits through which the broker uses the clock, tasks, disk and network.
//!
//! Production implements them in `runtime::linux`, and tests run the same broker code on `testing::sim`. Dispatch is
//! static, and an implementation keeps its state in thread-local storage, so no handle is passed around.

// A shard's futures never leave its thread, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

mod budget;
mod buffers;
mod files;
mod object_store;
mod prefetch;
mod signal;
mod task_limit;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub use budget::{Budget, Share};
pub use buffers::{BufferPool, DIRECT_IO_BYTES, align_for_direct_io};
pub use files::{At, DiskError, read_file, replace_file, sync_dir, temporary_path_of, write_file};
pub use object_store::{ObjectInfo, ObjectStore, StoreError, StoreErrorKind};
pub use prefetch::prefetch;
pub use signal::{Lock, Signal, Subscription, race};
pub use task_limit::{TaskGroup, TaskLimit};

/// A shard's clock, randomness and task scheduling.
pub trait Runtime: 'static {
    fn now() -> Instant;
    /// Returns the time at which the shard's current loop iteration began. Unlike [`Runtime::now`], this does not read
    /// the clock.
    fn iteration_start() -> Instant {
        Self::now()
    }
    /// Returns the wall-clock time, in milliseconds since the Unix epoch.
    fn wall_ms() -> i64;
    fn random() -> u64;

    /// Queues a task on this shard. It first runs after the tasks that are already runnable.
    fn spawn(task: impl Future<Output = ()> + 'static);
    async fn sleep_until(deadline: Instant);
    /// Lets other tasks and new events go first, if this task has used up its time slice.
    async fn yield_if_needed();
    /// Lets other tasks and new events go first.
    async fn yield_now();
    /// Runs long or blocking work on one of the shard's helper threads, which share the shard's core.
    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T;
    /// Runs CPU work that an unauthenticated client can cause, such as hashing a password, on a low-priority thread, so
    /// that it cannot slow a shard down. Returns `None` if that thread could not be started.
    async fn offload_low_priority<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        Some(Self::offload(work).await)
    }
    /// Awaits a future that another thread completes, such as a channel's receive. Every such future must go through
    /// this function, because a shard's ordinary wakers must not be called from another thread.
    async fn await_other_thread<F: Future>(future: F) -> F::Output;

    /// Returns how busy this shard's thread has been. The default, all zeros, suits the simulator, where work takes no
    /// time.
    fn load() -> Load {
        Load::default()
    }

    /// Has the allocator give the memory that this thread has freed back to the system. The allocator otherwise does so
    /// only while the thread keeps allocating, so an idle shard would hold on to its peak. It may take a few calls, some
    /// seconds apart, because memory that was freed a moment ago is kept for reuse.
    fn release_free_memory() {}

    async fn sleep(duration: Duration) {
        Self::sleep_until(Self::now() + duration).await;
    }
}

/// A shard's use of its thread, for the metrics. The times and the stalls are totals since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The CPU time of the thread, and of the jobs that it gave to [`Runtime::offload`].
    pub cpu: Duration,
    /// The time spent outside the wait for events. It includes time blocked in a system call or waiting for the core.
    pub busy: Duration,
    /// The number of loop iterations that took at least `STALL_THRESHOLD` (`runtime/linux/meter.rs`).
    pub stalls: u64,
    /// The total time of those iterations.
    pub stalled: Duration,
    /// The number of disk operations and helper-thread jobs now in flight.
    pub ring_operations: usize,
    /// Whether the shard's disk I/O goes through io_uring, as opposed to threads.
    pub uses_io_uring: bool,
    /// The CPU time of the whole process.
    pub process_cpu: Duration,
}

/// Estimates the share of its core that a shard has used together with the kernel's io_uring workers or its I/O threads,
/// which write and sync on that core. Only the process's CPU time includes those, so that is divided among the shards in
/// proportion to their own. All arguments are shares of one core.
pub fn core_share(shard_cpu: f64, cpu_of_all_shards: f64, process_cpu: f64) -> f64 {
    // Without this bound, a busy HTTP thread would make idle shards seem busy.
    const MAX_TIMES_OWN_CPU: f64 = 4.0;
    let times_own_cpu = process_cpu / cpu_of_all_shards.max(f64::MIN_POSITIVE);
    (shard_cpu * times_own_cpu.clamp(1.0, MAX_TIMES_OWN_CPU)).min(1.0)
}

/// How [`Disk::open`] treats a file that exists, and one that does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    /// Fails if the file is missing.
    Existing,
    /// Creates the file if it is missing.
    Create,
    /// Creates the file, or empties it if it exists.
    Replace,
}

/// A file or directory that [`Disk::list_dir`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    pub name: String,
    /// The file's size, or `None` for a directory.
    pub size_bytes: Option<u64>,
}

/// The largest file that [`Disk::read_dirs`] reads.
pub const MAX_SMALL_FILE_BYTES: u64 = 64 << 10;

/// A directory as [`Disk::read_dirs`] has found it.
#[derive(Debug, Default)]
pub struct DirContent {
    pub entries: Vec<DirEntry>,
    /// The name and the content of each file that was read.
    pub small_files: Vec<(&'static str, Vec<u8>)>,
}

impl DirContent {
    pub fn small_file(&self, name: &str) -> Option<&[u8]> {
        let (_, bytes) = self.small_files.iter().find(|(found, _)| *found == name)?;
        Some(bytes)
    }
}

/// The free and total space of a file system.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// The file system. No method blocks the shard. A change to a directory is durable only after [`Disk::sync_dir`].
pub trait Disk: Runtime {
    type File: File;
    type FileSystem: FileSystem;
    /// A handle on the store to which logs are tiered.
    type ObjectStore: ObjectStore + Clone + Send;

    /// Opens a file for reading and writing.
    async fn open(path: &Path, how: Open) -> io::Result<Self::File>;
    /// Opens a file for writes that bypass the page cache, where the file system allows that. The buffer address,
    /// position and length of each write must be multiples of [`DIRECT_IO_BYTES`].
    async fn open_direct(path: &Path, how: Open) -> io::Result<Self::File>;
    /// Creates a directory and any missing parents.
    async fn create_dir(path: &Path) -> io::Result<()>;
    async fn list_dir(path: &Path) -> io::Result<Vec<DirEntry>>;
    /// Lists each of `paths`, and reads those of its files that have one of `names`, all for about the cost of one other
    /// call. A file that is above [`MAX_SMALL_FILE_BYTES`] or cannot be read is only listed.
    async fn read_dirs(paths: Vec<PathBuf>, names: &'static [&'static str]) -> Vec<io::Result<DirContent>>;
    async fn sync_dir(path: &Path) -> io::Result<()>;
    /// Renames a file or directory within its parent directory.
    async fn rename(from: &Path, to: &Path) -> io::Result<()>;
    /// Returns a number that identifies the file itself. Renaming or writing to the file keeps the number, while a copy
    /// of the file, such as a restored backup, has a different one.
    async fn fingerprint(path: &Path) -> io::Result<u64>;
    /// Returns the free and total space of the file system that holds `path`.
    async fn space(path: &Path) -> io::Result<Space>;
    async fn remove_file(path: &Path) -> io::Result<()>;
    async fn remove_dir_all(path: &Path) -> io::Result<()>;
    /// Opens the file system that holds the directory `path`. Returns `None` unless it can be synced as a whole, with
    /// the promises of [`FileSystem::sync`].
    async fn open_file_system(path: &Path) -> Option<Self::FileSystem>;
    /// Makes this shard's operations in a data directory fail from now on, including those that wait for its disk. The
    /// default suits the simulator, whose operations always end.
    fn give_up_data_dir(_path: &Path) {}
}

/// One step of [`FileSystem::change_files`].
pub enum FileChange {
    /// Changes nothing, but fails unless the file exists and [`FileSystem::sync`] covers it. A symbolic link or a mount
    /// may have put it on another file system.
    Include(PathBuf),
    /// Opens a file, writes to it and closes it. This too fails if the file is on another file system.
    Write {
        path: PathBuf,
        how: Open,
        position: u64,
        bytes: Vec<u8>,
    },
}

/// A whole file system, in which many files can be changed and synced for far less than each would cost by itself.
pub trait FileSystem: 'static {
    /// Makes the changes of each list in order, as far as its first failure. Returns the outcome of each list.
    async fn change_files(&self, lists: Vec<Vec<FileChange>>) -> Vec<Result<(), DiskError>>;
    /// Renames a file like [`Disk::rename`], but many calls can wait for the disk at once. A rename that replaces a
    /// file frees that file's blocks, which takes a request to the disk on some file systems.
    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Makes all finished writes and all changes to directories durable. It fails if any write has failed to reach the
    /// disk since the file system was opened or last synced, even if that file is closed by now. A file that has
    /// stayed open also reports its failure to its own next [`File::sync`].
    async fn sync(&self) -> io::Result<()>;
}

/// An open file. Every read and write names its position.
pub trait File: 'static {
    /// Appends up to `len` bytes to `out`, waiting for the disk if necessary, and returns their number. It returns 0
    /// only at the end of the file.
    async fn read(&self, position: u64, len: usize, out: &mut Vec<u8>) -> io::Result<usize>;
    /// Reads like [`File::read`], but never waits: it stops at the first byte that is not in the page cache.
    fn read_cached(&self, position: u64, len: usize, out: &mut Vec<u8>) -> usize;
    /// Returns whether the whole range is in the page cache.
    fn is_cached(&self, position: u64, len: usize) -> bool;

    /// Writes all of `bytes`. They are durable only after [`File::sync`].
    async fn write(&self, position: u64, bytes: Bytes) -> io::Result<()>;
    /// Writes all of `bytes` and makes them durable, in one operation.
    async fn write_synced(&self, position: u64, bytes: Bytes) -> io::Result<()>;
    /// Writes `head` and then `body` with a blocking call on the shard's own thread. That stalls the shard if the disk
    /// is far behind.
    fn write_inline(&self, position: u64, head: &[u8], body: &[u8]) -> io::Result<()>;

    /// Makes all finished writes durable. After a failure, the file is evicted from the page cache, so that reads
    /// return what the disk really holds.
    async fn sync(&self) -> io::Result<()>;
    /// Starts writing a range back to the disk. It does not make the range durable.
    async fn start_writeback(&self, position: u64, len: u64) -> io::Result<()>;
    /// Reserves space for the first `len` bytes, without changing the file's size.
    async fn preallocate(&self, len: u64) -> io::Result<()>;
    /// Sets the size, and releases any space reserved beyond it.
    async fn truncate(&self, len: u64) -> io::Result<()>;
    /// Closes a file that has been deleted. Unlike dropping it, this frees its space in small steps, so that the disk
    /// can serve other writes in between. Once `may_go_on` returns false, the rest is freed at once, in the background.
    async fn close_deleted(self, may_go_on: impl Fn() -> bool);
}

/// Everything that a whole node needs: the runtime, the disk and the network.
pub trait Env: Disk {
    type Stream: Stream<File = Self::File>;
    type Listener: Listener<Stream = Self::Stream>;
    /// A connection that belongs to no shard, and so can be sent to another shard's thread.
    type Detached: Send + 'static;

    /// Opens a TCP connection, with no timeout. It fails with `ConnectionRefused` only if the host is reachable and
    /// nothing listens on the port.
    async fn connect(host: &str, port: u16) -> io::Result<Self::Stream>;
    /// Takes a connection off this shard, so that another shard can [`Env::attach`] it.
    fn detach(stream: Self::Stream) -> io::Result<Self::Detached>;
    /// Makes a detached connection usable on this shard.
    fn attach(detached: Self::Detached) -> io::Result<Self::Stream>;
}

/// A listening socket.
pub trait Listener: 'static {
    type Stream;

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Self::Stream, SocketAddr)>>;
}

/// A connection. Only one task may use it at a time.
pub trait Stream: 'static {
    type File;

    /// Is ready when [`Stream::poll_recv`] may have something to report. It makes no system call.
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// Appends up to `len` bytes to `out`, and returns their number. It returns 0 only once the other side has finished
    /// sending.
    fn poll_recv(&self, cx: &mut Context<'_>, len: usize, out: &mut Vec<u8>) -> Poll<io::Result<usize>>;
    /// Sends some of `bytes`, and returns how many.
    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;
    /// Is ready when a send may make progress. It makes no system call.
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// Sends part of a file straight from the page cache, and returns how many bytes it sent. It stalls the shard if
    /// the range is not cached, and fails with `WouldBlock` when the socket is full.
    fn send_file(&self, file: &Self::File, position: u64, len: usize) -> io::Result<usize>;
    /// Returns whether the kernel *paces* this connection, which means that it leaves a pause after each packet.
    fn is_paced(&self) -> bool {
        false
    }
    /// Is ready once the other side has finished sending, even if some of its bytes are still unread.
    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// Shuts down the sending half, so that the other side reads the end of the stream.
    fn finish_sending(&self);
}
