//! The production implementation of the `env` traits. Each shard has one epoll set for sockets, and one of two back ends
//! for its tasks and its disk I/O (`backend`). The usual one is a glommio executor for tasks, opens and reads, with a
//! second io_uring ring for writes and syncs. The other (`threads`) needs no io_uring.
//!
//! The back end is chosen at run time, so that the broker is compiled only once.
//!
//! This is the only module that imports glommio.

mod backend;
mod deleted_file;
mod dir_queues;
mod directories;
mod disk;
mod file_system;
mod meter;
mod net;
mod operations;
mod page_cache;
mod reactor;
mod resolver;
mod side_thread;
mod sleep_limit;
mod threads;
mod timers;
mod workers;
mod write_ring;

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::time::Instant;

use backend::Backend;
pub use backend::{Executor, probe};
pub use dir_queues::separate_directories;
pub use meter::process_cpu_time;
pub use net::{TcpListener, TcpStream};
use reactor::Reactor;
pub use resolver::look_up;
use threads::{JobKind, run_queue};

use crate::runtime::env::{Env, Load, Runtime};

/// The lowest `RLIMIT_MEMLOCK` that glommio accepts.
pub const MEMLOCK_BYTES_PER_SHARD: u64 = 512 << 10;

/// The production environment. Its functions work only inside [`Executor::run`].
pub struct Linux;

/// Runs the future that `main` returns to its end, on io_uring if the host allows that, and otherwise on threads. This is
/// for tests and benchmarks. A node goes through `IoMode`, which reports the choice.
pub fn run<F: Future<Output: 'static> + 'static>(main: impl FnOnce() -> F) -> io::Result<F::Output> {
    Executor::on_rings()
        .or_else(|_| Executor::on_threads())?
        .run(main)
}

/// Does the work of [`Runtime::spawn`]. It is not generic, so that each executor's code is compiled only once.
fn spawn_boxed(task: Pin<Box<dyn Future<Output = ()>>>) {
    let reactor = Reactor::get();
    let task = reactor.track_polls(task);
    match reactor.backend {
        Backend::Rings(_) => {
            // `spawn_local` would poll the task at once, inside the caller. `spawn_local_into` only queues it.
            let task = glommio::spawn_local_into(task, glommio::executor().current_task_queue());
            drop(task.expect("the running task's queue exists").detach());
        }
        Backend::Threads(_) => run_queue::spawn(task),
    }
}

impl Runtime for Linux {
    #[inline]
    fn now() -> Instant {
        Instant::now()
    }

    #[inline]
    fn iteration_start() -> Instant {
        Reactor::get().iteration_start()
    }

    #[inline]
    fn wall_ms() -> i64 {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        now.tv_sec * 1000 + now.tv_nsec / 1_000_000
    }

    fn random() -> u64 {
        use std::hash::BuildHasher;
        // The standard library seeds each `RandomState` from the system's entropy and a counter.
        std::hash::RandomState::new().hash_one(())
    }

    fn load() -> Load {
        Reactor::get().load()
    }

    fn release_free_memory() {
        // A forced collection would also release the memory that a busy shard is about to use again.
        mimalloc::collect(false);
    }

    fn spawn(task: impl Future<Output = ()> + 'static) {
        spawn_boxed(Box::pin(task));
    }

    fn sleep_until(deadline: Instant) -> impl Future<Output = ()> {
        Reactor::get().sleep_until(deadline)
    }

    fn yield_if_needed() -> impl Future<Output = ()> {
        Reactor::get().yield_if_needed()
    }

    fn yield_now() -> impl Future<Output = ()> {
        Reactor::get().yield_now()
    }

    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        let timed_work = move || {
            let start = meter::thread_cpu_time();
            (work(), meter::thread_cpu_time() - start)
        };
        let reactor = Reactor::get();
        let (result, cpu) = match &reactor.backend {
            Backend::Rings(_) => {
                reactor
                    .on_ring(glommio::executor().spawn_blocking(timed_work))
                    .await
            }
            Backend::Threads(threads) => threads.call(JobKind::Helper, timed_work).await,
        };
        reactor.meter.add_helper_cpu(cpu);
        result
    }

    async fn offload_low_priority<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (result_sender, result) = flume::bounded(1);
        let job = Box::new(move || drop(result_sender.send(work())));
        Self::await_other_thread(side_thread::jobs().send_async(job))
            .await
            .ok()?;
        Self::await_other_thread(result.recv_async()).await.ok()
    }

    async fn await_other_thread<F: Future>(future: F) -> F::Output {
        Reactor::get().await_other_thread(future).await
    }
}

impl Env for Linux {
    type Stream = TcpStream;
    type Listener = TcpListener;
    type Detached = OwnedFd;

    async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
        TcpStream::connect_to_any(&resolver::addresses_of(host).await?, port).await
    }

    fn detach(stream: TcpStream) -> io::Result<OwnedFd> {
        stream.detach()
    }

    fn attach(detached: OwnedFd) -> io::Result<TcpStream> {
        TcpStream::attach(detached)
    }
}
