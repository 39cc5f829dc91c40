//! The two ways in which a shard can run its tasks and its disk I/O, and how each is set up.

use std::cell::RefCell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement, PoolPlacement};
use io_uring::{IoUring, Probe};

use super::reactor::Reactor;
use super::threads::{IoThreads, JobKind, run_queue};
use super::write_ring::WriteRing;
use super::{Linux, workers};
use crate::runtime::env::Runtime;

/// What does a shard's disk I/O. It never changes while the shard runs.
#[allow(clippy::large_enum_variant, reason = "a shard has only one")]
pub enum Backend {
    /// The write ring does writes and syncs. glommio runs the tasks, and does the other operations.
    Rings(WriteRing),
    /// Threads make blocking calls, and the tasks are in a `run_queue`.
    Threads(IoThreads),
}

impl Backend {
    /// Returns a descriptor that has an epoll event when there are completions to collect.
    pub fn fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Rings(write_ring) => write_ring.fd(),
            Self::Threads(threads) => threads.fd(),
        }
    }

    /// Wakes the tasks whose operations have completed.
    #[inline]
    pub fn collect_completions(&self) {
        match self {
            Self::Rings(write_ring) => write_ring.collect_completions(),
            Self::Threads(threads) => threads.collect_completions(),
        }
    }

    /// Returns the number of operations in flight, apart from glommio's.
    pub fn operations_in_flight(&self) -> usize {
        match self {
            Self::Rings(write_ring) => write_ring.operations_in_flight(),
            Self::Threads(threads) => threads.operations_in_flight(),
        }
    }
}

/// A back end that has been set up on the calling thread, and has not run yet. The threads that it starts inherit the
/// calling thread's CPU affinity.
pub struct Executor {
    backend: Backend,
    glommio: Option<LocalExecutor>,
}

impl Executor {
    /// Sets up io_uring. After a failure, the thread can still use [`Self::on_threads`].
    pub fn on_rings() -> io::Result<Self> {
        workers::raise_limit()?;
        probe()?;
        let write_ring = WriteRing::new()?;
        let glommio = LocalExecutorBuilder::new(Placement::Unbound)
            // glommio locks these buffers in memory and uses them only for its own direct I/O, which we do not use. So
            // keep them small.
            .io_memory(64 << 10)
            // The reactor decides when a task must yield, so glommio's timer would only wake an idle shard.
            .preempt_timer(Duration::from_secs(3600))
            .blocking_thread_pool_placement(PoolPlacement::Unbound(JobKind::Helper.pool_size()))
            .make()?;
        Ok(Self {
            backend: Backend::Rings(write_ring),
            glommio: Some(glommio),
        })
    }

    /// Sets up the back end that makes no io_uring call.
    pub fn on_threads() -> io::Result<Self> {
        Ok(Self {
            backend: Backend::Threads(IoThreads::new()?),
            glommio: None,
        })
    }

    /// Runs the future that `main` returns to its end. A thread may call this only once.
    pub fn run<F: Future<Output: 'static> + 'static>(
        self,
        main: impl FnOnce() -> F,
    ) -> io::Result<F::Output> {
        let Self { backend, glommio } = self;
        let event_loop = async {
            let reactor = Reactor::install(backend)?;
            let output = Rc::new(RefCell::new(None));
            let main = main();
            let slot = output.clone();
            Linux::spawn(async move { drop(slot.replace(Some(main.await))) });
            reactor.run_until(|| output.take()).await
        };
        match glommio {
            // The executor is never dropped, because a helper thread that was still at work would then panic. A shard
            // that refuses to start would abort the process instead of reporting its reason.
            Some(glommio) => ManuallyDrop::new(glommio).run(event_loop),
            None => run_queue::run_beside(event_loop),
        }
    }
}

/// Finds out whether this process may use io_uring. It tries all three system calls, since a seccomp filter may block
/// any one of them.
pub fn probe() -> io::Result<()> {
    let ring = IoUring::new(1)?;
    ring.submit()?;
    ring.submitter().register_probe(&mut Probe::new())
}

/// Sets up io_uring for a test. On a host that blocks io_uring, it says so and returns `None`.
#[cfg(test)]
pub fn rings_for_test() -> Option<Executor> {
    use std::io::Write;

    let report = |error: &io::Error| {
        assert!(crate::runtime::io_mode::is_io_uring_blocked(error), "{error}");
        // Unlike `eprintln!`, this also appears when the test passes.
        writeln!(
            io::stderr(),
            "NOT TESTED: a test of the rings needs io_uring: {error}"
        )
        .unwrap();
    };
    Executor::on_rings().inspect_err(report).ok()
}
