//! Chooses between io_uring and threads as `--io` asks, and explains why io_uring cannot be used.

use std::io;
use std::sync::Once;

use rustix::process::Resource;

use super::host_error::{HostError, failed_to};
use super::limits::raise_soft_limit;
use super::linux::{self, Executor, MEMLOCK_BYTES_PER_SHARD};

pub const RAISE_MEMLOCK: &str =
    "raise it with `ulimit -l`, LimitMEMLOCK= in a systemd unit, or `docker run --ulimit memlock=-1`";
pub const ALLOW_IO_URING: &str = "a container's default seccomp profile blocks it: use Raudal's \
    deploy/seccomp.json, or another that allows io_uring_setup, io_uring_enter and io_uring_register. \
    On a host, check that `sysctl kernel.io_uring_disabled` is 0";

/// How the shards do their disk I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum IoMode {
    /// io_uring where the host allows it and the node has one data directory, and otherwise threads
    #[default]
    Auto,
    /// io_uring. The node does not start without it
    Uring,
    /// Blocking calls on threads that share the shard's core
    Threads,
}

impl IoMode {
    /// Returns the mode for a node with this many data directories.
    ///
    /// The kernel sorts a thread's buffered ring writes into 64 queues by a hash of their file, and runs one write of
    /// each queue at a time. So a write that hangs on one disk would block some files on the others for as long.
    pub fn for_data_dirs(self, count: usize) -> Self {
        match self {
            Self::Auto if count > 1 => Self::Threads,
            chosen => chosen,
        }
    }

    /// Fails if this mode demands io_uring and the host clearly does not allow it. Whether the memlock limit is enough
    /// for all shards shows only when they set up their rings.
    pub fn check(self) -> Result<(), HostError> {
        if self != Self::Uring {
            return Ok(());
        }
        check_memlock()
            .and_then(|()| linux::probe().map_err(explain_ring_failure))
            .map_err(refuse_to_start)
    }

    /// Sets up the calling shard's back end. Under `auto` each shard decides for itself, because the locked memory may
    /// run out after some shards have their rings.
    pub fn set_up(self) -> Result<Executor, HostError> {
        if self != Self::Threads {
            match check_memlock().and_then(|()| Executor::on_rings().map_err(explain_ring_failure)) {
                Ok(executor) => return Ok(executor),
                Err(reason) if self == Self::Uring => return Err(refuse_to_start(reason)),
                Err(reason) => {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "using threads for disk I/O, with the same guarantees, because {reason}"
                        );
                    });
                }
            }
        }
        Executor::on_threads().map_err(failed_to("set up disk I/O"))
    }
}

/// Runs a tool's async work on the calling thread, with the disk access that a shard has. A tool always uses threads,
/// which work on every host.
pub fn run_tool<F: Future<Output: 'static> + 'static>(
    work: impl FnOnce() -> F,
) -> Result<F::Output, HostError> {
    let executor = IoMode::Threads.set_up()?;
    executor.run(work).map_err(failed_to("wait for the disk"))
}

/// Returns whether setting up a ring failed because io_uring is forbidden or missing, as opposed to a lack of memory.
pub fn is_io_uring_blocked(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported
    )
}

/// Raises the memlock limit as far as allowed, and checks that it reaches the minimum that glommio accepts.
fn check_memlock() -> Result<(), String> {
    let limit_bytes = raise_soft_limit(Resource::Memlock);
    if limit_bytes >= MEMLOCK_BYTES_PER_SHARD {
        return Ok(());
    }
    Err(format!(
        "the memlock limit is {} KiB, and io_uring needs up to {} KiB for each shard; {RAISE_MEMLOCK}",
        limit_bytes >> 10,
        MEMLOCK_BYTES_PER_SHARD >> 10
    ))
}

/// Turns a failure to set up io_uring into a reason that says what the operator can do about it.
fn explain_ring_failure(error: io::Error) -> String {
    match is_io_uring_blocked(&error) {
        true => format!("io_uring is blocked or missing: {error}; {ALLOW_IO_URING}"),
        false => format!(
            "io_uring cannot be set up: {error}. If that is about memory, the memlock limit is too low for this many shards; {RAISE_MEMLOCK}"
        ),
    }
}

fn refuse_to_start(reason: String) -> HostError {
    HostError(format!(
        "{reason}. With `--io auto`, the node starts without io_uring"
    ))
}
