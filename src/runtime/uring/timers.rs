//! A shard's sleeps, as one ordered map behind one timerfd.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

pub struct Timers {
    /// Each of its expiries calls for [`Self::wake_sleepers`].
    pub timer: OwnedFd,
    /// One entry for each sleep in progress.
    sleepers: RefCell<BTreeMap<(Instant, u64), Waker>>,
    sleeper_count: Cell<u64>,
    timer_set_for: Cell<Option<Instant>>,
    /// Every sleep up to here is over.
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
        struct Sleeper<'a>(&'a Timers, (Instant, u64));

        impl Drop for Sleeper<'_> {
            fn drop(&mut self) {
                self.0.sleepers.borrow_mut().remove(&self.1);
            }
        }

        let mut sleeper = None;
        poll_fn(move |cx| {
            if deadline <= self.timer_fired_at.get() {
                return Poll::Ready(());
            }
            sleeper.get_or_insert_with(|| {
                self.sleeper_count.update(|count| count + 1);
                let key = (deadline, self.sleeper_count.get());
                self.sleepers.borrow_mut().insert(key, cx.waker().clone());
                self.set_timer(deadline);
                Sleeper(self, key)
            });
            Poll::Pending
        })
    }

    /// Only ever moves the timer earlier. A long poll that is answered in time then costs no call.
    fn set_timer(&self, deadline: Instant) {
        if self.timer_set_for.get().is_some_and(|set_for| set_for <= deadline) {
            return;
        }
        self.timer_set_for.set(Some(deadline));
        // A delay of zero would switch the timer off.
        let delay = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = Timespec { tv_sec: delay.as_secs() as _, tv_nsec: delay.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer is valid");
    }

    pub fn wake_sleepers(&self) {
        let now = Instant::now();
        self.timer_fired_at.set(now);
        self.timer_set_for.set(None);
        let mut sleepers = self.sleepers.borrow_mut();
        while let Some(first) = sleepers.first_entry() {
            if first.key().0 > now {
                return self.set_timer(first.key().0);
            }
            first.remove().wake();
        }
    }
}
