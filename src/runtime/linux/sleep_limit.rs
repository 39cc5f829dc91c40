//! Limits how long glommio may sleep, because it can fall asleep although tasks are runnable.
//!
//! glommio 0.12 takes its run queue for empty if a completion arrives on its latency ring just before it looks at the
//! queue. That can happen if the kernel is late in reporting a cancelled timer. glommio then sleeps until its next
//! completion, which may never come. The shard's own timers cannot help, since only the reactor sees them, and the
//! reactor is one of those tasks. A timer of glommio's own does end the sleep.

use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use glommio::timer::Timer;

/// The times of the timers. glommio can also miss the task that one of them wakes, and the next one then ends the sleep.
const LIMITS: [Duration; 3] = [
    Duration::from_millis(100),
    Duration::from_millis(500),
    Duration::from_millis(2500),
];

pub struct SleepLimit {
    timers: [Timer; LIMITS.len()],
    /// When half of the first timer's time is over. Most waits begin before that, and need not set the timers.
    renew_at: Instant,
}

impl SleepLimit {
    pub fn new() -> Self {
        Self {
            timers: LIMITS.map(Timer::new),
            renew_at: Instant::now(),
        }
    }

    /// Awaits `wait`, and meanwhile wakes the calling task whenever a timer expires.
    pub async fn during<F: Future>(&mut self, wait: F) -> F::Output {
        let mut wait = pin!(wait);
        poll_fn(|cx| {
            let now = Instant::now();
            if now >= self.renew_at {
                self.renew_at = now + LIMITS[0] / 2;
                for (timer, limit) in self.timers.iter_mut().zip(LIMITS) {
                    timer.reset(limit);
                    // A timer starts at its first poll.
                    let _ = timer.poll_unpin(cx);
                }
            }
            wait.as_mut().poll(cx)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use super::*;
    use crate::runtime::linux::backend::rings_for_test;
    use crate::runtime::linux::reactor::Reactor;

    #[test]
    fn a_sleep_in_glommio_ends_again_and_again_without_any_event() {
        let (finished_to, finished) = flume::bounded(1);
        let mut polls = 0;
        let never_woken = poll_fn(move |_| {
            polls += 1;
            if polls < 3 { Poll::Pending } else { Poll::Ready(()) }
        });
        let main = async || {
            Reactor::get()
                .on_ring(SleepLimit::new().during(never_woken))
                .await
        };
        std::thread::spawn(move || {
            finished_to.send(rings_for_test().map_or(Ok(()), |executor| executor.run(main)))
        });
        let outcome = finished.recv_timeout(Duration::from_secs(60));
        outcome.expect("the shard is still asleep").unwrap();
    }
}
