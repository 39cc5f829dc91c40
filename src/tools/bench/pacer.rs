//! Decides when a thread's next request is due. The schedule does not slip when the broker is slow, so that a stall
//! shows in the latency of every request that it delays.

use std::ops::Range;

/// How long after the window's end a request that is overdue is still sent. A run that is further behind has missed its
/// rate, and sending its whole backlog could take many times as long as the run.
const OVERTIME_NS: u64 = 1_000_000_000;

/// Evenly spaced send times.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// When the first request is due.
    pub first_ns: u64,
    pub interval_ns: f64,
}

impl Schedule {
    fn time_of(self, request: u64) -> u64 {
        self.first_ns
            .saturating_add((request as f64 * self.interval_ns) as u64)
    }
}

pub struct Pacer {
    /// The measurement window. No request is due after its end.
    window_ns: Range<u64>,
    /// Without a schedule, a request is due whenever a producer can send one.
    schedule: Option<Schedule>,
    /// The place of the next request in the schedule.
    next_request: u64,
    /// How many more requests may be sent in the window. Requests of the warm-up do not count.
    measured_requests_left: u64,
}

impl Pacer {
    pub fn new(window_ns: Range<u64>, schedule: Option<Schedule>, measured_requests: u64) -> Self {
        Self {
            window_ns,
            schedule,
            next_request: 0,
            measured_requests_left: measured_requests,
        }
    }

    /// Returns the intended time of the next request, which may be in the past. Returns `None` after the last request.
    pub fn next_ns(&self, now_ns: u64) -> Option<u64> {
        let is_overtime_over = now_ns >= self.window_ns.end + OVERTIME_NS;
        self.unsent_ns(now_ns).filter(|_| !is_overtime_over)
    }

    /// Returns the intended time of the first request that has not been sent, even if it never will be.
    pub fn unsent_ns(&self, now_ns: u64) -> Option<u64> {
        let next_ns = self
            .schedule
            .map_or(now_ns, |schedule| schedule.time_of(self.next_request));
        (next_ns < self.window_ns.end && self.measured_requests_left > 0).then_some(next_ns)
    }

    /// Once the window has begun, drops the requests of the warm-up that are still unsent. A run that is far past its
    /// limit would otherwise spend its whole window on them, and measure nothing.
    pub fn skip_warm_up_backlog(&mut self, now_ns: u64) {
        if let Some(schedule) = self.schedule
            && now_ns >= self.window_ns.start
        {
            let warm_up_ns = self.window_ns.start.saturating_sub(schedule.first_ns);
            let first_measured = (warm_up_ns as f64 / schedule.interval_ns).ceil() as u64;
            self.next_request = self.next_request.max(first_measured);
        }
    }

    /// Returns the time between two requests of this thread, which is 0 without a schedule.
    pub fn interval_ns(&self) -> f64 {
        self.schedule.map_or(0.0, |schedule| schedule.interval_ns)
    }

    /// Records that the request due at `intended_ns` has been sent.
    pub fn sent(&mut self, intended_ns: u64) {
        self.next_request += 1;
        self.measured_requests_left -= u64::from(self.window_ns.contains(&intended_ns));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(mut pacer: Pacer, now_ns: u64) -> Vec<u64> {
        std::iter::from_fn(|| pacer.next_ns(now_ns).inspect(|&next_ns| pacer.sent(next_ns))).collect()
    }

    #[test]
    fn a_stall_neither_moves_nor_drops_scheduled_requests() {
        assert_eq!(
            drain(
                Pacer::new(
                    0..11,
                    Some(Schedule {
                        first_ns: 0,
                        interval_ns: 2.5
                    }),
                    u64::MAX
                ),
                1000
            ),
            [0, 2, 5, 7, 10]
        );
    }

    #[test]
    fn the_warm_up_does_not_count_against_the_limit() {
        assert_eq!(
            drain(
                Pacer::new(
                    20..100,
                    Some(Schedule {
                        first_ns: 0,
                        interval_ns: 10.0
                    }),
                    2
                ),
                0
            ),
            [0, 10, 20, 30]
        );
    }

    #[test]
    fn a_run_that_is_far_behind_measures_its_window_and_ends_on_time() {
        let schedule = Schedule {
            first_ns: 0,
            interval_ns: 10.0,
        };
        let mut pacer = Pacer::new(25..100, Some(schedule), u64::MAX);
        pacer.skip_warm_up_backlog(24);
        assert_eq!(pacer.next_ns(24), Some(0));
        pacer.skip_warm_up_backlog(25);
        assert_eq!(pacer.next_ns(99 + OVERTIME_NS), Some(30));
        assert_eq!(pacer.next_ns(100 + OVERTIME_NS), None);
        assert_eq!(pacer.unsent_ns(100 + OVERTIME_NS), Some(30));
    }

    #[test]
    fn without_a_rate_requests_are_due_at_once_until_the_window_ends() {
        let pacer = Pacer::new(0..100, None, u64::MAX);
        assert_eq!([pacer.next_ns(99), pacer.next_ns(100)], [Some(99), None]);
    }
}
