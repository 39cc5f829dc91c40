//! The seam between the broker and the world: clock, tasks, disk and network.
//!
//! Production runs on `uring` and tests run the same code on `sim`. Dispatch is static, and an
//! implementation keeps its state in the thread, so no handle is passed around.

// A shard's futures never leave its thread, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

mod budget;
mod buffers;
mod files;
mod prefetch;
mod signal;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub use budget::{Budget, Share};
pub use buffers::{BufferPool, DIRECT_IO_BYTES, align_for_direct_io};
pub use files::{At, DiskError, draft_of, read_file, replace_file, sync_dir, write_file};
pub use prefetch::prefetch;
pub use signal::{Lock, Signal, Subscription, race};

pub trait Runtime: 'static {
    fn now() -> Instant;
    /// The time at the start of this turn, which costs nothing to read.
    fn turn_start() -> Instant {
        Self::now()
    }
    /// Milliseconds since the Unix epoch.
    fn wall_ms() -> i64;
    fn random() -> u64;

    /// Queues a task on this shard. It first runs after the tasks that are already runnable.
    fn spawn(task: impl Future<Output = ()> + 'static);
    async fn sleep_until(deadline: Instant);
    /// Gives everything else a turn if this task has used up its time slice.
    async fn yield_if_needed();
    /// Gives everything else a turn.
    async fn yield_now();
    /// Runs long CPU work on a helper thread.
    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T;
    /// Runs CPU work that a stranger can cause on a thread that gives way to every shard. `None` if there is no such thread.
    async fn off_core<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        Some(Self::offload(work).await)
    }
    /// Awaits something that another thread completes. No other wait may be woken from outside.
    async fn across_shards<F: Future>(future: F) -> F::Output;

    /// What this shard's thread has been doing. Simulated time is never used up.
    fn load() -> Load {
        Load::default()
    }

    async fn sleep(duration: Duration) {
        Self::sleep_until(Self::now() + duration).await;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub cpu: Duration,
    /// The time awake, which includes being blocked and waiting for the core.
    pub busy: Duration,
    /// The turns that took far too long, and their time.
    pub stalls: u64,
    pub stalled: Duration,
    pub ring_operations: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    Existing,
    /// Creates the file if it is missing.
    Create,
    /// Creates the file, or empties it.
    Replace,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    pub name: String,
    /// `None` for a directory.
    pub size_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

/// Nothing here blocks the shard. A change to a directory is durable only after [`Disk::sync_dir`].
pub trait Disk: Runtime {
    type File: File;

    /// Opens for reading and writing.
    async fn open(path: &Path, how: Open) -> io::Result<Self::File>;
    /// Like [`Disk::open`], for writes that bypass the page cache where the file system allows that. Their buffers,
    /// positions and lengths must be multiples of [`DIRECT_IO_BYTES`].
    async fn open_direct(path: &Path, how: Open) -> io::Result<Self::File>;
    async fn create_dir(path: &Path) -> io::Result<()>;
    async fn list_dir(path: &Path) -> io::Result<Vec<DirEntry>>;
    async fn sync_dir(path: &Path) -> io::Result<()>;
    /// Renames within one directory.
    async fn rename(from: &Path, to: &Path) -> io::Result<()>;
    /// A number that a file keeps when it is renamed or written to, and that no copy of it has.
    async fn fingerprint(path: &Path) -> io::Result<u64>;
    /// The size of the file system that holds `path`.
    async fn space(path: &Path) -> io::Result<Space>;
    async fn remove_file(path: &Path) -> io::Result<()>;
    async fn remove_dir_all(path: &Path) -> io::Result<()>;
}

pub trait File: 'static {
    /// Appends up to `len` bytes to `out`, waiting for the disk. It adds none only at the file's end.
    async fn read(&self, position: u64, len: usize, out: &mut Vec<u8>) -> io::Result<usize>;
    /// Like [`File::read`], but stops at the first byte that is not in the page cache.
    fn read_cached(&self, position: u64, len: usize, out: &mut Vec<u8>) -> usize;
    fn is_cached(&self, position: u64, len: usize) -> bool;

    async fn write(&self, position: u64, bytes: Bytes) -> io::Result<()>;
    /// Writes and makes those bytes durable, in one operation.
    async fn write_synced(&self, position: u64, bytes: Bytes) -> io::Result<()>;
    /// Writes `head` and then `body` on the shard itself, which stalls if the disk is far behind.
    fn write_inline(&self, position: u64, head: &[u8], body: &[u8]) -> io::Result<()>;

    /// Makes finished writes durable. After a failure, reads show what the disk really holds.
    async fn sync(&self) -> io::Result<()>;
    /// Starts writing a range to the disk, and promises nothing.
    async fn start_writeback(&self, position: u64, len: u64) -> io::Result<()>;
    /// Reserves space for the first `len` bytes, without changing the file's size.
    async fn preallocate(&self, len: u64) -> io::Result<()>;
    /// Sets the size, and releases any space reserved beyond it.
    async fn truncate(&self, len: u64) -> io::Result<()>;
}

/// Everything that a whole node needs.
pub trait Env: Disk {
    type Stream: Stream<File = Self::File>;
    type Listener: Listener<Stream = Self::Stream>;
    /// A connection on its way to another shard.
    type Detached: Send + 'static;

    /// Fails with `ConnectionRefused` only if the host is there and nothing listens. It has no timeout.
    async fn connect(host: &str, port: u16) -> io::Result<Self::Stream>;
    fn detach(stream: Self::Stream) -> io::Result<Self::Detached>;
    fn attach(detached: Self::Detached) -> io::Result<Self::Stream>;
}

pub trait Listener: 'static {
    type Stream;

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Self::Stream, SocketAddr)>>;
}

/// A connection, used by one task.
pub trait Stream: 'static {
    type File;

    /// Ready when [`Stream::poll_recv`] may have something to report. It costs no system call.
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// Appends up to `len` bytes to `out`. It adds none only once the peer has finished sending.
    fn poll_recv(&self, cx: &mut Context<'_>, len: usize, out: &mut Vec<u8>) -> Poll<io::Result<usize>>;
    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;
    /// While this is on, a partly filled packet waits for the next send.
    fn cork(&self, on: bool) -> io::Result<()>;
    /// Ready when a send may make progress. It costs no system call.
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// Sends straight from the page cache, and stalls the shard if the range is not there. It fails
    /// with `WouldBlock` when the socket is full.
    fn send_file(&self, file: &Self::File, position: u64, len: usize) -> io::Result<usize>;
    /// Ready once the peer has finished sending, even if some of that is still unread.
    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()>;
    fn finish_sending(&self);
}
