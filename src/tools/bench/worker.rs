//! One generator thread: an epoll loop over its producers, its consumers and its pacing timer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::fetch_connection::FetchConnection;
use super::pacer::Pacer;
use super::producer::Producer;
use super::stats::{Latency, ThreadStats, Traffic};
use super::system::{self, now_ns, timespec};
use super::template::RequestTemplate;
use super::{BenchError, Result, cannot};
use crate::protocol::wire::{FetchResponse, ProduceResponse, ShareFetchResponse};

const TIMER_TOKEN: u64 = u64::MAX;
const EVENTS_PER_ITERATION: usize = 256;
/// The most requests that are sent between two polls. A longer burst would delay reading the responses, and so inflate
/// their latency.
const SENDS_PER_ITERATION: usize = 256;
/// How often an idle thread checks whether it should stop, and how often any thread checks for a timeout.
const CHECK_INTERVAL_NS: u64 = 50_000_000;

/// The state that a worker shares with the thread that watches the run.
#[derive(Default)]
pub struct WorkerStatus {
    pub traffic: Mutex<Traffic>,
    /// Set once the worker has sent every produce request and received every acknowledgement.
    pub produced_all: AtomicBool,
    /// Set once the worker's thread is done, with or without an error.
    pub ended: AtomicBool,
    /// Set by the watching thread to make the worker stop.
    pub stop: AtomicBool,
}

/// The producers of one thread, with the request and the schedule that they share.
pub struct ProducerSet<'a> {
    pub producers: Vec<Producer>,
    pub template: RequestTemplate<'a>,
    pub pacer: Pacer,
    /// How long before a scheduled request to wake up and start polling. It is `None` without `--rate`.
    pub spin_ns: Option<u64>,
}

/// A consumer of either kind.
pub trait Fetcher: Send {
    fn connection(&mut self) -> &mut FetchConnection;
    /// Sends the next fetch, unless nothing is left to read. No fetch may be in flight.
    fn fetch(&mut self, poller: BorrowedFd<'_>) -> Result<()>;
    /// Reads from the socket, and checks and counts the response if all of it has arrived.
    fn read(&mut self, scratch: &mut ScratchResponses, stats: &mut ThreadStats) -> Result<()>;
}

/// The connections and the statistics of one thread.
pub struct Worker<'a> {
    pub producer_set: Option<ProducerSet<'a>>,
    pub consumers: Vec<Box<dyn Fetcher>>,
    pub stats: ThreadStats,
    pub timeout_ns: u64,
}

/// Responses that are decoded into again and again, so that their buffers are reused.
#[derive(Default)]
pub struct ScratchResponses {
    produce: ProduceResponse,
    pub fetch: FetchResponse,
    pub share_fetch: ShareFetchResponse,
}

impl Worker<'_> {
    /// Runs until there is nothing left to do, or until it is told to stop.
    pub fn run(&mut self, status: &WorkerStatus) -> Result<()> {
        let poller = epoll::create(CreateFlags::CLOEXEC).map_err(cannot("create a poller"))?;
        let poller = poller.as_fd();
        let mut timer = Timer::new(poller)?;
        self.register_connections(poller)?;
        self.consumers
            .iter_mut()
            .try_for_each(|consumer| consumer.fetch(poller))?;

        let mut events = Vec::with_capacity(EVENTS_PER_ITERATION);
        let mut scratch = ScratchResponses::default();
        let mut next_check_ns = now_ns() + CHECK_INTERVAL_NS;
        while !status.stop.load(Ordering::Relaxed) {
            let next_send_ns = self.send_due(poller)?;
            *status
                .traffic
                .lock()
                .expect("no thread panics while it holds the lock") = self.stats.traffic;
            if next_send_ns.is_none() && self.producers().iter().all(Producer::is_idle) {
                status.produced_all.store(true, Ordering::Release);
                if self
                    .consumers
                    .iter_mut()
                    .all(|consumer| consumer.connection().waiting_since_ns().is_none())
                {
                    break;
                }
            }
            let now_ns = now_ns();
            if now_ns >= next_check_ns {
                next_check_ns = now_ns + CHECK_INTERVAL_NS;
                self.check_timeout(now_ns)?;
                self.stats.note_cpu_time(now_ns, system::thread_cpu_ns());
            }
            let spin_ns = self
                .producer_set
                .as_ref()
                .and_then(|producer_set| producer_set.spin_ns)
                .unwrap_or(0);
            // If no producer can send, only a socket event can change that, so no timer is needed.
            let wait_ns = match next_send_ns.map(|send_ns| send_ns.saturating_sub(spin_ns)) {
                Some(wake_ns) if wake_ns <= now_ns => 0,
                Some(wake_ns) => timer.wake_at(wake_ns).map(|()| CHECK_INTERVAL_NS)?,
                None => CHECK_INTERVAL_NS,
            };
            events.clear();
            match epoll::wait(poller, spare_capacity(&mut events), Some(&timespec(wait_ns))) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(cannot("poll")(cause)),
            }
            if wait_ns == 0 && events.is_empty() && next_send_ns.is_some_and(|send_ns| send_ns > now_ns) {
                self.stats.traffic.spinning_ns += system::now_ns() - now_ns;
            }
            for event in &events {
                // The event is a packed struct, so its fields are copied out before they are used.
                let data = event.data;
                let token = data.u64();
                if token != TIMER_TOKEN {
                    self.handle_event(poller, token as usize, event.flags, &mut scratch)?;
                }
            }
        }
        Ok(())
    }

    /// Adds every connection to the epoll set. The tokens count up from 0 through the producers and then the consumers.
    fn register_connections(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        let producers = self
            .producer_set
            .iter_mut()
            .flat_map(|producer_set| &mut producer_set.producers);
        let of_producers = producers.map(|producer| &mut producer.connection);
        let of_consumers = self
            .consumers
            .iter_mut()
            .map(|consumer| &mut consumer.connection().socket);
        of_producers
            .chain(of_consumers)
            .zip(0..)
            .try_for_each(|(connection, token)| connection.register(poller, token))
    }

    /// Reads from or writes to the connection with this token. A producer that can send again becomes ready.
    fn handle_event(
        &mut self,
        poller: BorrowedFd<'_>,
        token: usize,
        flags: EventFlags,
        scratch: &mut ScratchResponses,
    ) -> Result<()> {
        // An error or a hang-up counts as readable, so that the read reports it.
        let readable = flags != EventFlags::OUT;
        let writable = flags.contains(EventFlags::OUT);
        let producer_count = self.producers().len();
        if token < producer_count
            && let Some(producer_set) = &mut self.producer_set
        {
            let producer = &mut producer_set.producers[token];
            let could_send = producer.can_send();
            if readable {
                producer.read(&mut scratch.produce, &mut self.stats)?;
            }
            if writable && producer.connection.is_blocked() {
                producer.write(poller, &mut producer_set.template)?;
            }
            if !could_send && producer.can_send() {
                producer_set.pacer.mark_ready(token, now_ns());
            }
        } else {
            let consumer = &mut self.consumers[token - producer_count];
            if writable && consumer.connection().socket.is_blocked() {
                consumer.connection().write(poller)?;
            }
            if readable {
                consumer.read(scratch, &mut self.stats)?;
                if consumer.connection().waiting_since_ns().is_none() {
                    consumer.fetch(poller)?;
                }
            }
        }
        Ok(())
    }

    /// Returns whether the thread gave up on requests that were due.
    pub fn has_unsent_requests(&self) -> bool {
        self.producer_set
            .as_ref()
            .is_some_and(|set| set.pacer.has_unsent_requests())
    }

    pub fn producers(&self) -> &[Producer] {
        self.producer_set
            .as_ref()
            .map_or(&[], |producer_set| &producer_set.producers)
    }

    /// Sends the requests that are due. Returns when the next request of a ready producer is due, if there is one.
    fn send_due(&mut self, poller: BorrowedFd<'_>) -> Result<Option<u64>> {
        let Some(producer_set) = &mut self.producer_set else {
            return Ok(None);
        };
        for _ in 0..SENDS_PER_ITERATION {
            let now_ns = now_ns();
            let Some((index, times)) = producer_set.pacer.take_due(now_ns) else {
                break;
            };
            let producer = &mut producer_set.producers[index];
            producer.send(poller, &mut producer_set.template, times, now_ns, &mut self.stats)?;
            if producer_set.spin_ns.is_some() {
                self.stats
                    .record_latency(Latency::SendLag, times.intended_ns, now_ns);
            }
            if producer.can_send() {
                producer_set.pacer.mark_ready(index, now_ns);
            }
        }
        Ok(producer_set.pacer.next_ns(now_ns()))
    }

    /// Fails if any request has waited longer than `--timeout`.
    fn check_timeout(&mut self, now_ns: u64) -> Result<()> {
        let of_producers = self
            .producers()
            .iter()
            .filter_map(Producer::waiting_since_ns)
            .min();
        let consumers = self.consumers.iter_mut();
        let of_consumers = consumers.filter_map(|consumer| consumer.connection().waiting_since_ns());
        let oldest_ns = of_consumers.chain(of_producers).min();
        if oldest_ns.is_some_and(|since_ns| now_ns.saturating_sub(since_ns) > self.timeout_ns) {
            return Err(BenchError::Stalled(
                "a request got no answer within --timeout".to_owned(),
            ));
        }
        Ok(())
    }
}

/// Wakes the poller at an exact time. The timeout of `epoll_wait` would be late by the thread's timer slack.
struct Timer {
    fd: OwnedFd,
    armed_ns: u64,
}

impl Timer {
    fn new(poller: BorrowedFd<'_>) -> Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(cannot("create a timer"))?;
        // The timer is edge-triggered, so that an expiry does not have to be read to clear it.
        epoll::add(
            poller,
            &fd,
            EventData::new_u64(TIMER_TOKEN),
            EventFlags::IN | EventFlags::ET,
        )
        .map_err(cannot("poll a timer"))?;
        Ok(Self { fd, armed_ns: 0 })
    }

    /// Arms the timer for `time_ns` on the monotonic clock, unless it is armed for that time already.
    fn wake_at(&mut self, time_ns: u64) -> Result<()> {
        if std::mem::replace(&mut self.armed_ns, time_ns) != time_ns {
            let once = Itimerspec {
                it_interval: timespec(0),
                it_value: timespec(time_ns),
            };
            timerfd_settime(&self.fd, TimerfdTimerFlags::ABSTIME, &once).map_err(cannot("set a timer"))?;
        }
        Ok(())
    }
}
