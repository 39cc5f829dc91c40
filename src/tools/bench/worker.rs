//! One generator thread: an epoll loop over its producers, its consumers and its pacing timer.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::consumer::Consumer;
use super::pace::Pacer;
use super::producer::Producer;
use super::system::{now_ns, timespec};
use super::tally::{Latency, Tally, Traffic};
use super::template::Template;
use super::{BenchError, Result, cannot};
use crate::protocol::wire::{FetchResponse, ProduceResponse};

const TIMER_TOKEN: u64 = u64::MAX;
const EVENTS_PER_TURN: usize = 256;
/// Keeps a long run of sends from delaying the replies that are being timed.
const SENDS_PER_TURN: usize = 256;
/// How often an idle thread looks for the order to stop, and a busy one for a silent broker.
const PATROL_NS: u64 = 50_000_000;

/// What a thread and the thread that watches it tell each other.
#[derive(Default)]
pub struct Status {
    pub traffic: Mutex<Traffic>,
    /// Every request is sent and answered.
    pub produced_all: AtomicBool,
    pub ended: AtomicBool,
    pub stop: AtomicBool,
}

/// The producers of one thread, with the request and the schedule that they share.
pub struct Sending<'a> {
    pub producers: Vec<Producer>,
    pub template: Template<'a>,
    pub pacer: Pacer,
    /// How early to wake for a scheduled request, and `None` without a schedule.
    pub spin_ns: Option<u64>,
}

pub struct Worker<'a> {
    pub sending: Option<Sending<'a>>,
    pub consumers: Vec<Consumer>,
    pub tally: Tally,
    pub timeout_ns: u64,
}

impl Worker<'_> {
    /// Runs until there is nothing left to do, or until it is told to stop.
    pub fn run(&mut self, status: &Status) -> Result<()> {
        let poller = epoll::create(CreateFlags::CLOEXEC).map_err(cannot("create a poller"))?;
        let poller = poller.as_fd();
        let mut timer = Timer::new(poller)?;
        let producer_count = self.producers().len();
        let producers = self.sending.iter_mut().flat_map(|sending| &mut sending.producers);
        let links =
            producers.map(|one| &mut one.link).chain(self.consumers.iter_mut().map(|one| &mut one.link));
        links.zip(0..).try_for_each(|(link, token)| link.register(poller, token))?;
        self.consumers.iter_mut().try_for_each(|consumer| consumer.fetch(poller))?;

        // Holds each producer that has room for a request, once.
        let mut ready: VecDeque<usize> = (0..producer_count).collect();
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        let mut produced = ProduceResponse::default();
        let mut fetched = FetchResponse::default();
        let mut patrol_ns = now_ns() + PATROL_NS;
        while !status.stop.load(Ordering::Relaxed) {
            let next_ns = self.send_due(poller, &mut ready)?;
            *status.traffic.lock().expect("no holder panics") = self.tally.traffic;
            if next_ns.is_none() && self.producers().iter().all(Producer::is_idle) {
                status.produced_all.store(true, Ordering::Release);
                if self.consumers.iter().all(|consumer| consumer.waiting_since_ns().is_none()) {
                    break;
                }
            }
            let now_ns = now_ns();
            if now_ns >= patrol_ns {
                patrol_ns = now_ns + PATROL_NS;
                self.check_patience(now_ns)?;
            }
            let spin_ns = self.sending.as_ref().and_then(|sending| sending.spin_ns).unwrap_or(0);
            let wait_ns = match next_ns.filter(|_| !ready.is_empty()).map(|ns| ns.saturating_sub(spin_ns)) {
                Some(wake_ns) if wake_ns <= now_ns => 0,
                Some(wake_ns) => timer.wake_at(wake_ns).map(|()| PATROL_NS)?,
                None => PATROL_NS,
            };
            events.clear();
            match epoll::wait(poller, spare_capacity(&mut events), Some(&timespec(wait_ns))) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(cannot("poll")(cause)),
            }
            for event in events.iter().filter(|event| { event.data }.u64() != TIMER_TOKEN) {
                let index = { event.data }.u64() as usize;
                let flags = event.flags;
                let readable = flags != EventFlags::OUT;
                let writable = flags.contains(EventFlags::OUT);
                if let Some(sending) = self.sending.as_mut().filter(|_| index < producer_count) {
                    let producer = &mut sending.producers[index];
                    let had_room = producer.has_room();
                    if readable {
                        producer.read(&mut produced, &mut self.tally)?;
                    }
                    if writable && producer.link.is_blocked() {
                        producer.write(poller, &mut sending.template)?;
                    }
                    if !had_room && producer.has_room() {
                        ready.push_back(index);
                    }
                } else {
                    let consumer = &mut self.consumers[index - producer_count];
                    if writable && consumer.link.is_blocked() {
                        consumer.write(poller)?;
                    }
                    if readable {
                        consumer.read(&mut fetched, &mut self.tally)?;
                        consumer.fetch(poller)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn producers(&self) -> &[Producer] {
        self.sending.as_ref().map_or(&[], |sending| &sending.producers)
    }

    /// Sends what is due through the ready producers in turn, and returns when the next request is due.
    fn send_due(&mut self, poller: BorrowedFd<'_>, ready: &mut VecDeque<usize>) -> Result<Option<u64>> {
        let Some(sending) = &mut self.sending else { return Ok(None) };
        for _ in 0..SENDS_PER_TURN {
            let now_ns = now_ns();
            let Some(intended_ns) = sending.pacer.next_ns(now_ns).filter(|&ns| ns <= now_ns) else { break };
            let Some(index) = ready.pop_front() else { break };
            let producer = &mut sending.producers[index];
            producer.send(poller, &mut sending.template, intended_ns, &mut self.tally)?;
            sending.pacer.sent(intended_ns);
            if sending.spin_ns.is_some() {
                self.tally.time(Latency::SendLag, intended_ns, now_ns);
            }
            if producer.has_room() {
                ready.push_back(index);
            }
        }
        Ok(sending.pacer.next_ns(now_ns()))
    }

    fn check_patience(&self, now_ns: u64) -> Result<()> {
        let producers = self.producers().iter().filter_map(Producer::waiting_since_ns);
        let oldest_ns = producers.chain(self.consumers.iter().filter_map(Consumer::waiting_since_ns)).min();
        if oldest_ns.is_some_and(|since_ns| now_ns.saturating_sub(since_ns) > self.timeout_ns) {
            return Err(BenchError::Stalled(
                "a request got no answer within --timeout of being due".to_owned(),
            ));
        }
        Ok(())
    }
}

/// Wakes the poller at an exact time. A poll's own timeout would be late by the thread's timer slack.
struct Timer {
    fd: OwnedFd,
    armed_ns: u64,
}

impl Timer {
    fn new(poller: BorrowedFd<'_>) -> Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(cannot("create a timer"))?;
        // Edge-triggered, so that an expiry need not be read.
        epoll::add(poller, &fd, EventData::new_u64(TIMER_TOKEN), EventFlags::IN | EventFlags::ET)
            .map_err(cannot("poll a timer"))?;
        Ok(Self { fd, armed_ns: 0 })
    }

    fn wake_at(&mut self, time_ns: u64) -> Result<()> {
        if std::mem::replace(&mut self.armed_ns, time_ns) != time_ns {
            let once = Itimerspec { it_interval: timespec(0), it_value: timespec(time_ns) };
            timerfd_settime(&self.fd, TimerfdTimerFlags::ABSTIME, &once).map_err(cannot("set a timer"))?;
        }
        Ok(())
    }
}
