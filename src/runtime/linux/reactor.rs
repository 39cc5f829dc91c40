//! A shard's event loop. Each iteration lets the runnable tasks run, and then waits for sockets, timers, other shards
//! and the disk.
//!
//! Sleeping inside glommio costs several system calls and a process-wide barrier. So while glommio's ring is empty, the
//! shard sleeps in `epoll_wait`. Only while that ring has operations in flight does the shard sleep in glommio, with
//! the epoll descriptor as one more thing to wait for. On the thread back end, it always sleeps in `epoll_wait`.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use glommio::io::{PollState, PollableFd};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;

use super::backend::Backend;
use super::meter::Meter;
use super::sleep_limit::SleepLimit;
use super::timers::Timers;
use crate::runtime::env::{Load, Signal, Subscription};

/// How long one task may run before `yield_if_needed` lets other tasks and new events go first.
const TIME_SLICE: Duration = Duration::from_micros(250);
const EVENTS_PER_ITERATION: usize = 64;
/// How often one iteration goes through the run queue at most. Without a limit, tasks that keep waking each other would
/// hold off new events for ever.
const ROUNDS_PER_ITERATION: usize = 8;

// An epoll event carries a token: one of these three, or else a socket's key in `Reactor::sockets`.
const TIMER_TOKEN: u64 = u64::MAX;
const WAKEUP_TOKEN: u64 = u64::MAX - 1;
const COMPLETION_TOKEN: u64 = u64::MAX - 2;

thread_local! {
    static REACTOR: Cell<Option<&'static Reactor>> = const { Cell::new(None) };
}

/// The last known state of one socket. Epoll is edge-triggered and reports each change only once, so the reactor must
/// remember it.
#[derive(Default)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
    pub hangup: bool,
    waker: Option<Waker>,
}

/// An eventfd in the shard's epoll set. Writing to it wakes the shard, from any thread.
struct WakeupFd(OwnedFd);

impl Wake for WakeupFd {
    fn wake(self: Arc<Self>) {
        // The write fails only if the eventfd's counter is full, and then the shard has been woken already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// What the reactor has glommio wait for.
struct GlommioWaits {
    /// The shard's epoll set.
    events_ready: PollableFd<RawFd>,
    always_ready: PollableFd<OwnedFd>,
    sleep_limit: SleepLimit,
}

/// The state of one shard's event loop.
pub struct Reactor {
    epoll: OwnedFd,
    sockets: RefCell<Slab<Readiness>>,
    timers: Timers,
    pub backend: Backend,

    /// The waker that other threads get. It writes to the shard's [`WakeupFd`].
    remote_waker: Waker,
    /// Notified when another thread has woken the shard. Every task in `await_other_thread` then polls again.
    remote_wakeup: Signal,

    /// The number of task polls so far. If it does not change while the reactor yields, no task is runnable.
    polls: Cell<u64>,
    iteration_start: Cell<Instant>,
    /// When the running task's time slice began, or `None` until it first calls `yield_if_needed`.
    slice_start: Cell<Option<Instant>>,
    /// The tasks that wait for the next iteration.
    yielded: RefCell<Vec<Waker>>,
    pub meter: Meter,

    /// The number of operations on glommio's ring, and of jobs on its helper threads, that tasks are waiting for.
    ring_operations: Cell<usize>,
    /// Whether glommio's ring has a queued operation that no task waits for, such as a close.
    ring_needs_submit: Cell<bool>,
    /// The reactor's own waker, while it sleeps in glommio. A task that runs meanwhile wakes the reactor with it.
    parked_waker: Cell<Option<Waker>>,
}

impl Reactor {
    /// Creates the calling thread's reactor. The reactor is never freed, because the wakers that it holds must not be
    /// dropped after the executor is gone, and a shard ends only with its process.
    pub fn install(backend: Backend) -> io::Result<&'static Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timers = Timers::new()?;
        let wakeup_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // Each timer expiry and each eventfd write is an edge of its own, so neither descriptor ever needs to be read.
        epoll::add(
            &epoll,
            &timers.timer,
            EventData::new_u64(TIMER_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        epoll::add(
            &epoll,
            &wakeup_fd,
            EventData::new_u64(WAKEUP_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        epoll::add(
            &epoll,
            backend.fd(),
            EventData::new_u64(COMPLETION_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        let reactor = Box::leak(Box::new(Self {
            epoll,
            sockets: RefCell::default(),
            timers,
            backend,
            remote_waker: Arc::new(WakeupFd(wakeup_fd)).into(),
            remote_wakeup: Signal::default(),
            polls: Cell::new(0),
            iteration_start: Cell::new(Instant::now()),
            slice_start: Cell::new(None),
            yielded: RefCell::default(),
            meter: Meter::default(),
            ring_operations: Cell::new(0),
            ring_needs_submit: Cell::new(false),
            parked_waker: Cell::new(None),
        }));
        REACTOR.set(Some(reactor));
        Ok(reactor)
    }

    /// Returns the calling thread's reactor.
    #[inline]
    pub fn get() -> &'static Self {
        REACTOR.get().expect("the caller runs inside Executor::run")
    }

    /// Runs the event loop until `finished` returns a value.
    pub async fn run_until<T>(&self, mut finished: impl FnMut() -> Option<T>) -> io::Result<T> {
        let mut glommio_waits = match self.backend {
            Backend::Rings(_) => Some(GlommioWaits {
                events_ready: PollableFd::new(self.epoll.as_raw_fd())?,
                always_ready: PollableFd::new(eventfd(1, EventfdFlags::CLOEXEC)?)?,
                sleep_limit: SleepLimit::new(),
            }),
            Backend::Threads(_) => None,
        };
        let mut events_wait = PollState::new();
        let mut events = Vec::with_capacity(EVENTS_PER_ITERATION);
        loop {
            let is_idle = self.run_tasks_until_idle().await;
            let is_busy = !is_idle || !self.yielded.borrow().is_empty();
            if let Some(value) = finished() {
                return Ok(value);
            }
            let must_submit = self.ring_needs_submit.take();
            let needs_ring = must_submit || self.ring_operations.get() > 0;
            if !is_busy && !must_submit {
                self.meter.end_iteration(Instant::now());
            }
            if needs_ring && let Some(waits) = &mut glommio_waits {
                if must_submit || is_busy {
                    // This completes at once, but makes glommio submit its queued operations and collect completions.
                    waits.sleep_limit.during(waits.always_ready.readable()).await?;
                } else {
                    let sleep = self.sleep_in_glommio(&waits.events_ready, &mut events_wait);
                    waits.sleep_limit.during(sleep).await?;
                }
            }
            // Sleep in `epoll_wait` only if no task is runnable and glommio's ring is empty.
            let timeout = (is_busy || needs_ring).then_some(Timespec::default());
            match epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut events),
                timeout.as_ref(),
            ) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            self.iteration_start.set(Instant::now());
            self.meter.begin_iteration(self.iteration_start.get());
            events.drain(..).for_each(|event| self.dispatch(event));
            // Collect completions after the socket events. The connections that those events woke then run before the
            // journal's writer task, which a completed write wakes. So their appends are in time for the journal's next
            // write.
            self.backend.collect_completions();
            self.yielded.borrow_mut().drain(..).for_each(Waker::wake);
        }
    }

    /// Sleeps in glommio until the epoll set has an event, or a completion on glommio's ring has made a task run.
    async fn sleep_in_glommio(
        &self,
        events_ready: &PollableFd<RawFd>,
        wait: &mut PollState,
    ) -> io::Result<()> {
        let polls = self.polls.get();
        poll_fn(|cx| {
            // A task has run during the sleep. It may have yielded or queued a close, which only a new iteration
            // handles.
            if self.polls.get() != polls {
                return Poll::Ready(Ok(()));
            }
            self.parked_waker.set(Some(cx.waker().clone()));
            events_ready.poll_readable(cx, wait)
        })
        .await?;
        self.parked_waker.set(None);
        Ok(())
    }

    #[inline]
    pub fn iteration_start(&self) -> Instant {
        self.iteration_start.get()
    }

    pub fn load(&self) -> Load {
        let operations = self.ring_operations.get() + self.backend.operations_in_flight();
        Load {
            uses_io_uring: matches!(self.backend, Backend::Rings(_)),
            ..self.meter.load(operations)
        }
    }

    /// Lets the other tasks run until none is runnable. Returns `false` if some were still running after
    /// [`ROUNDS_PER_ITERATION`] rounds.
    async fn run_tasks_until_idle(&self) -> bool {
        for _ in 0..ROUNDS_PER_ITERATION {
            let polls = self.polls.get();
            move_to_back_of_run_queue().await;
            if self.polls.get() == polls {
                return true;
            }
        }
        false
    }

    /// Wakes the tasks that wait for an epoll event.
    fn dispatch(&self, event: epoll::Event) {
        match event.data.u64() {
            TIMER_TOKEN => self.timers.wake_sleepers(),
            WAKEUP_TOKEN => self.remote_wakeup.notify(),
            // This event only ends the sleep. Every iteration collects the completions anyway.
            COMPLETION_TOKEN => {}
            key => self.update_socket(key as usize, |socket| {
                let flags = event.flags;
                let broken = flags.intersects(EventFlags::HUP | EventFlags::ERR);
                socket.hangup |= broken || flags.contains(EventFlags::RDHUP);
                socket.readable |= socket.hangup || flags.contains(EventFlags::IN);
                socket.writable |= broken || flags.contains(EventFlags::OUT);
                socket.waker.iter().for_each(Waker::wake_by_ref);
            }),
        }
    }

    /// Wraps a task so that the reactor learns of each poll. A poll is counted, starts a new time slice, and wakes the
    /// reactor if it sleeps in glommio.
    pub fn track_polls(
        &'static self,
        mut task: Pin<Box<dyn Future<Output = ()>>>,
    ) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            self.polls.update(|polls| polls + 1);
            self.slice_start.set(None);
            if let Some(reactor) = self.parked_waker.take() {
                self.meter.begin_iteration(Instant::now());
                reactor.wake();
            }
            task.as_mut().poll(cx)
        })
    }

    /// Waits for the next iteration if the running task has used up its time slice.
    pub fn yield_if_needed(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            // A time slice starts at the task's first call here, so that a task that never calls this costs no clock
            // reading.
            let now = Instant::now();
            let start = self.slice_start.get().unwrap_or(now);
            self.slice_start.set(Some(start));
            if now - start < TIME_SLICE {
                return Poll::Ready(());
            }
            self.yielded.borrow_mut().push(cx.waker().clone());
            Poll::Pending
        })
    }

    /// Waits for the next iteration.
    pub fn yield_now(&self) -> impl Future<Output = ()> {
        let yielded_in = self.iteration_start.get();
        poll_fn(move |cx| {
            if self.iteration_start.get() != yielded_in {
                return Poll::Ready(());
            }
            self.yielded.borrow_mut().push(cx.waker().clone());
            Poll::Pending
        })
    }

    /// Awaits an operation that glommio completes. While any is in flight, the reactor sleeps in glommio, since
    /// `epoll_wait` would not see the completion.
    pub async fn on_ring<F: Future>(&self, operation: F) -> F::Output {
        /// Counts the operation as over when it completes or its future is dropped.
        struct InFlight<'a>(&'a Cell<usize>);

        impl Drop for InFlight<'_> {
            fn drop(&mut self) {
                self.0.update(|count| count - 1);
            }
        }

        self.ring_operations.update(|count| count + 1);
        let _in_flight = InFlight(&self.ring_operations);
        operation.await
    }

    /// Makes the reactor submit glommio's queued operations before it next sleeps.
    pub fn submit_soon(&self) {
        self.ring_needs_submit.set(true);
    }

    /// Awaits a future that another thread completes. The future gets the thread-safe waker, not the task's own.
    pub async fn await_other_thread<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        let mut subscription: Option<Subscription> = None;
        poll_fn(|cx| {
            subscription.get_or_insert_with(|| self.remote_wakeup.subscribe(cx.waker()));
            future.as_mut().poll(&mut Context::from_waker(&self.remote_waker))
        })
        .await
    }

    pub fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> {
        self.timers.sleep_until(deadline)
    }

    /// Adds a socket to the epoll set, and returns the key of its [`Readiness`]. Closing the socket takes it out of the
    /// set, and [`Reactor::free_socket_key`] must then free the key.
    pub fn watch(&self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mut sockets = self.sockets.borrow_mut();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(
            &self.epoll,
            socket,
            EventData::new_u64(sockets.vacant_key() as u64),
            flags,
        )?;
        Ok(sockets.insert(Readiness::default()))
    }

    /// Takes a socket out of the epoll set although it stays open, so that it can move to another shard.
    pub fn unwatch(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, socket)?)
    }

    pub fn free_socket_key(&self, key: usize) {
        self.sockets.borrow_mut().remove(key);
    }

    /// Applies `change` to a socket's readiness. It does nothing if the key has been freed.
    #[inline]
    pub fn update_socket(&self, key: usize, change: impl FnOnce(&mut Readiness)) {
        self.sockets.borrow_mut().get_mut(key).map(change);
    }

    /// Is ready if the socket's readiness satisfies `ready`. Otherwise the socket's next event wakes the task.
    #[inline]
    pub fn poll_socket(
        &self,
        key: usize,
        cx: &mut Context<'_>,
        ready: impl FnOnce(&Readiness) -> bool,
    ) -> Poll<()> {
        let socket = &mut self.sockets.borrow_mut()[key];
        if ready(socket) {
            return Poll::Ready(());
        }
        if !socket
            .waker
            .as_ref()
            .is_some_and(|waker| waker.will_wake(cx.waker()))
        {
            socket.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

/// Lets every task that is runnable now run before the caller continues.
fn move_to_back_of_run_queue() -> impl Future<Output = ()> {
    let mut is_queued = false;
    poll_fn(move |cx| {
        if is_queued {
            return Poll::Ready(());
        }
        is_queued = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}
