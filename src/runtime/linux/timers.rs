//! Implements all of a shard's sleeps with one ordered map and one timerfd.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// Orders the sleeps by deadline. The sequence number keeps sleeps with the same deadline apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SleepKey {
    deadline: Instant,
    sequence: u64,
}

pub struct Timers {
    /// The timerfd. The reactor must call [`Self::wake_sleepers`] each time it expires.
    pub timer: OwnedFd,
    /// One entry for each sleep in progress, with the earliest deadline first.
    sleepers: RefCell<BTreeMap<SleepKey, Waker>>,
    /// The number of sleeps started so far.
    sleeper_count: Cell<u64>,
    /// The time at which the timerfd will expire, if it is set.
    timer_set_for: Cell<Option<Instant>>,
    /// When the timerfd last expired. Every sleep with a deadline up to this time is over.
    timer_fired_at: Cell<Instant>,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            sleepers: RefCell::default(),
            sleeper_count: Cell::new(0),
            timer_set_for: Cell::new(None),
            timer_fired_at: Cell::new(Instant::now()),
        })
    }

    pub fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> {
        /// Removes the sleep from the map when its future is dropped.
        struct Sleeper<'a> {
            timers: &'a Timers,
            key: SleepKey,
        }

        impl Drop for Sleeper<'_> {
            fn drop(&mut self) {
                self.timers.sleepers.borrow_mut().remove(&self.key);
            }
        }

        let mut sleeper = None;
        poll_fn(move |cx| {
            if deadline <= self.timer_fired_at.get() {
                return Poll::Ready(());
            }
            sleeper.get_or_insert_with(|| {
                self.sleeper_count.update(|count| count + 1);
                let key = SleepKey {
                    deadline,
                    sequence: self.sleeper_count.get(),
                };
                self.sleepers.borrow_mut().insert(key, cx.waker().clone());
                self.set_timer(deadline);
                Sleeper { timers: self, key }
            });
            Poll::Pending
        })
    }

    /// Sets the timerfd to `deadline`, unless it will expire by then anyway. Most sleeps are cancelled early, such as
    /// the timeout of a fetch that gets its records, and this way they cost no system call.
    fn set_timer(&self, deadline: Instant) {
        if self
            .timer_set_for
            .get()
            .is_some_and(|set_for| set_for <= deadline)
        {
            return;
        }
        self.timer_set_for.set(Some(deadline));
        // A delay of zero would switch the timer off.
        let delay = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_nanos(1));
        let it_value = Timespec {
            tv_sec: delay.as_secs() as _,
            tv_nsec: delay.subsec_nanos().into(),
        };
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value,
        };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer is valid");
    }

    /// Wakes every sleep whose deadline has passed, and sets the timerfd for the next one.
    pub fn wake_sleepers(&self) {
        let now = Instant::now();
        self.timer_fired_at.set(now);
        self.timer_set_for.set(None);
        let mut sleepers = self.sleepers.borrow_mut();
        while let Some(first) = sleepers.first_entry() {
            if first.key().deadline > now {
                return self.set_timer(first.key().deadline);
            }
            first.remove().wake();
        }
    }
}
