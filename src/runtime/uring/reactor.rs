//! The task that gives a shard its turns: it lets runnable tasks settle, then waits for sockets,
//! timers, other shards and the ring.
//!
//! Sleeping inside glommio costs several system calls and a process-wide barrier. So while glommio's
//! ring is empty the shard sleeps in `epoll_wait`, and only otherwise does it wait on the ring, with the
//! epoll descriptor as one more thing to wait for.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use glommio::io::{PollState, PollableFd};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;

use super::meter::Meter;
use super::timers::Timers;
use super::write_ring::WriteRing;
use crate::runtime::env::{Load, Signal, Subscription};

/// How long one task may run before it lets the others, and new events, go first.
const TIME_SLICE: Duration = Duration::from_micros(250);
const EVENTS_PER_TURN: usize = 64;
/// Tasks that keep waking each other may hold off new events for this many rounds.
const ROUNDS_PER_TURN: usize = 8;

const TIMER_TOKEN: u64 = u64::MAX;
const DOORBELL_TOKEN: u64 = u64::MAX - 1;
const WRITE_RING_TOKEN: u64 = u64::MAX - 2;

thread_local! {
    static REACTOR: Cell<Option<&'static Reactor>> = const { Cell::new(None) };
}

/// What is known about one socket. Its events are edge-triggered, so this must remember them.
#[derive(Default)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
    pub hangup: bool,
    waker: Option<Waker>,
}

/// Wakes a shard from any thread.
struct Doorbell(OwnedFd);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        // This fails only if the counter is full, and then the shard is woken already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

pub struct Reactor {
    epoll: OwnedFd,
    sockets: RefCell<Slab<Readiness>>,
    timers: Timers,
    pub write_ring: WriteRing,

    doorbell: Waker,
    rung: Signal,

    /// Counts task polls. If it stands still while the reactor yields, no task is runnable.
    polls: Cell<u64>,
    turn_start: Cell<Instant>,
    slice_start: Cell<Option<Instant>>,
    yielded: RefCell<Vec<Waker>>,
    meter: Meter,

    ring_operations: Cell<usize>,
    /// Something was queued for the ring that no task waits for.
    ring_needs_submit: Cell<bool>,
    /// The reactor's own waker, while it waits on the ring.
    parked: Cell<Option<Waker>>,
}

impl Reactor {
    /// The reactor is never freed: it holds wakers that must not outlive the executor's bookkeeping,
    /// and a shard ends only with its process.
    pub fn install() -> io::Result<&'static Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timers = Timers::new()?;
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // Each expiry and each write is an edge of its own, so neither descriptor is ever read.
        epoll::add(&epoll, &timers.timer, EventData::new_u64(TIMER_TOKEN), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, &doorbell, EventData::new_u64(DOORBELL_TOKEN), EventFlags::IN | EventFlags::ET)?;
        let write_ring = WriteRing::new()?;
        epoll::add(
            &epoll,
            write_ring.fd(),
            EventData::new_u64(WRITE_RING_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        let reactor = Box::leak(Box::new(Self {
            epoll,
            sockets: RefCell::default(),
            timers,
            write_ring,
            doorbell: Arc::new(Doorbell(doorbell)).into(),
            rung: Signal::default(),
            polls: Cell::new(0),
            turn_start: Cell::new(Instant::now()),
            slice_start: Cell::new(None),
            yielded: RefCell::default(),
            meter: Meter::default(),
            ring_operations: Cell::new(0),
            ring_needs_submit: Cell::new(false),
            parked: Cell::new(None),
        }));
        REACTOR.set(Some(reactor));
        Ok(reactor)
    }

    #[inline]
    pub fn get() -> &'static Self {
        REACTOR.get().expect("the caller runs inside uring::run")
    }

    /// Takes turns until `finished` gives a value.
    pub async fn drive<T>(&self, mut finished: impl FnMut() -> Option<T>) -> io::Result<T> {
        let events_ready = PollableFd::new(self.epoll.as_raw_fd())?;
        let always_ready = PollableFd::new(eventfd(1, EventfdFlags::CLOEXEC)?)?;
        let mut events_wait = PollState::new();
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        loop {
            let is_busy = !self.settle().await || !self.yielded.borrow().is_empty();
            if let Some(value) = finished() {
                return Ok(value);
            }
            let must_submit = self.ring_needs_submit.take();
            let needs_ring = must_submit || self.ring_operations.get() > 0;
            if !is_busy && !must_submit {
                self.meter.end_turn(Instant::now());
            }
            if must_submit || needs_ring && is_busy {
                always_ready.readable().await?;
            } else if needs_ring {
                let polls = self.polls.get();
                poll_fn(|cx| {
                    // A task that the ring woke may have left work that only a new turn starts.
                    if self.polls.get() != polls {
                        return Poll::Ready(Ok(()));
                    }
                    self.parked.set(Some(cx.waker().clone()));
                    events_ready.poll_readable(cx, &mut events_wait)
                })
                .await?;
                self.parked.set(None);
            }
            let timeout = (is_busy || needs_ring).then_some(Timespec::default());
            match epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            self.turn_start.set(Instant::now());
            self.meter.begin_turn(self.turn_start.get());
            events.drain(..).for_each(|event| self.dispatch(event));
            // After the sockets, so that the journal's next group has the appends of this turn.
            self.write_ring.collect_completions();
            self.yielded.borrow_mut().drain(..).for_each(Waker::wake);
        }
    }

    #[inline]
    pub fn turn_start(&self) -> Instant {
        self.turn_start.get()
    }

    pub fn load(&self) -> Load {
        self.meter.load(self.ring_operations.get() + self.write_ring.operations_in_flight())
    }

    /// Goes to the back of the run queue until nothing else is in it, and says whether that came to be.
    async fn settle(&self) -> bool {
        for _ in 0..ROUNDS_PER_TURN {
            let polls = self.polls.get();
            let mut queued = false;
            poll_fn(|cx| {
                if std::mem::replace(&mut queued, true) {
                    return Poll::Ready(());
                }
                cx.waker().wake_by_ref();
                Poll::Pending
            })
            .await;
            if self.polls.get() == polls {
                return true;
            }
        }
        false
    }

    fn dispatch(&self, event: epoll::Event) {
        match event.data.u64() {
            TIMER_TOKEN => self.timers.wake_sleepers(),
            DOORBELL_TOKEN => self.rung.notify(),
            WRITE_RING_TOKEN => {}
            key => self.socket(key as usize, |socket| {
                let flags = event.flags;
                let broken = flags.intersects(EventFlags::HUP | EventFlags::ERR);
                socket.hangup |= broken || flags.contains(EventFlags::RDHUP);
                socket.readable |= socket.hangup || flags.contains(EventFlags::IN);
                socket.writable |= broken || flags.contains(EventFlags::OUT);
                socket.waker.iter().for_each(Waker::wake_by_ref);
            }),
        }
    }

    /// Wraps a task so that the reactor knows when it runs.
    pub fn counted(&'static self, task: impl Future<Output = ()>) -> impl Future<Output = ()> {
        let mut task = Box::pin(task);
        poll_fn(move |cx| {
            self.polls.update(|polls| polls + 1);
            self.slice_start.set(None);
            if let Some(reactor) = self.parked.take() {
                self.meter.begin_turn(Instant::now());
                reactor.wake();
            }
            task.as_mut().poll(cx)
        })
    }

    pub fn yield_if_needed(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            // A slice starts at the first call, so that a task that makes none reads no clock.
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

    pub fn yield_now(&self) -> impl Future<Output = ()> {
        let turn = self.turn_start.get();
        poll_fn(move |cx| {
            if self.turn_start.get() != turn {
                return Poll::Ready(());
            }
            self.yielded.borrow_mut().push(cx.waker().clone());
            Poll::Pending
        })
    }

    /// Awaits something that glommio completes.
    pub async fn on_ring<F: Future>(&self, operation: F) -> F::Output {
        struct Pending<'a>(&'a Cell<usize>);

        impl Drop for Pending<'_> {
            fn drop(&mut self) {
                self.0.update(|count| count - 1);
            }
        }

        self.ring_operations.update(|count| count + 1);
        let _pending = Pending(&self.ring_operations);
        operation.await
    }

    pub fn submit_soon(&self) {
        self.ring_needs_submit.set(true);
    }

    pub async fn across_shards<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        let mut subscription: Option<Subscription> = None;
        poll_fn(|cx| {
            subscription.get_or_insert_with(|| self.rung.subscribe(cx.waker()));
            future.as_mut().poll(&mut Context::from_waker(&self.doorbell))
        })
        .await
    }

    pub fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> {
        self.timers.sleep_until(deadline)
    }

    /// Watches a socket until [`Reactor::forget`]. Closing it takes it out of the epoll set.
    pub fn watch(&self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mut sockets = self.sockets.borrow_mut();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(sockets.vacant_key() as u64), flags)?;
        Ok(sockets.insert(Readiness::default()))
    }

    /// For a socket that stays open, on another shard.
    pub fn unwatch(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, socket)?)
    }

    pub fn forget(&self, key: usize) {
        self.sockets.borrow_mut().remove(key);
    }

    #[inline]
    pub fn socket(&self, key: usize, change: impl FnOnce(&mut Readiness)) {
        self.sockets.borrow_mut().get_mut(key).map(change);
    }

    /// Ready if `ready` holds. Otherwise the socket's next event wakes the task.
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
        if !socket.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            socket.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}
