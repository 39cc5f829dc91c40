//! The production implementation of the `env` traits. Each shard has a glommio executor for tasks, opens and reads, a
//! second io_uring ring for writes and syncs, and one epoll set for sockets.
//!
//! This is the only module that imports glommio.

mod deleted_file;
mod directories;
mod disk;
mod file_system;
mod meter;
mod net;
mod page_cache;
mod reactor;
mod resolver;
mod side_thread;
mod timers;
mod workers;
mod write_ring;

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};

pub use meter::process_cpu_time;
pub use net::{TcpListener, TcpStream};
use reactor::Reactor;
pub use resolver::look_up;

use crate::runtime::env::{Env, Load, Runtime};

/// The lowest `RLIMIT_MEMLOCK` that glommio accepts.
pub const MEMLOCK_BYTES_PER_SHARD: u64 = 512 << 10;

/// The production environment. Its functions work only inside [`run`].
pub struct Uring;

/// Sets up an executor and a reactor on the calling thread, and runs the future that `main` returns to its end. A
/// thread may call this only once. The helper threads inherit this thread's CPU affinity.
pub fn run<F: Future<Output: 'static> + 'static>(main: impl FnOnce() -> F) -> io::Result<F::Output> {
    workers::raise_limit()?;
    let executor = LocalExecutorBuilder::new(Placement::Unbound)
        // glommio locks these buffers in memory and uses them only for its own direct I/O, which we do not use. So keep
        // them small.
        .io_memory(64 << 10)
        // The reactor decides when a task must yield, so glommio's timer would only wake an idle shard.
        .preempt_timer(Duration::from_secs(3600))
        // With two helper threads, one slow unlink or decompression does not hold up every rename.
        .blocking_thread_pool_placement(PoolPlacement::Unbound(2))
        .make()?;
    executor.run(async {
        let reactor = Reactor::install()?;
        let output = Rc::new(RefCell::new(None));
        let main = main();
        let slot = output.clone();
        Uring::spawn(async move { drop(slot.replace(Some(main.await))) });
        reactor.run_until(|| output.take()).await
    })
}

/// Finds out whether this process may use io_uring at all.
pub fn probe() -> io::Result<()> {
    workers::create_ring(1).map(drop)
}

impl Runtime for Uring {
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
        // `spawn_local` would poll the task at once, inside the caller. `spawn_local_into` only queues it.
        let queue = glommio::executor().current_task_queue();
        let task = glommio::spawn_local_into(Reactor::get().track_polls(task), queue);
        drop(task.expect("the running task's queue exists").detach());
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
        let (result, cpu) = reactor
            .on_ring(glommio::executor().spawn_blocking(timed_work))
            .await;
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

impl Env for Uring {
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
