//! Decides when a thread's next request is due. The schedule does not slip when the broker is slow, so that a stall
//! shows in the latency of every request that it delays.

use std::ops::Range;

/// Evenly spaced send times.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// When the first request is due.
    pub first_ns: u64,
    pub interval_ns: f64,
}

pub struct Pacer {
    /// The measurement window. No request is due after its end.
    window_ns: Range<u64>,
    /// Without a schedule, a request is due whenever a producer can send one.
    schedule: Option<Schedule>,
    sent_requests: u64,
    /// How many more requests may be sent in the window. Requests of the warm-up do not count.
    measured_requests_left: u64,
}

impl Pacer {
    pub fn new(window_ns: Range<u64>, schedule: Option<Schedule>, measured_requests: u64) -> Self {
        Self {
            window_ns,
            schedule,
            sent_requests: 0,
            measured_requests_left: measured_requests,
        }
    }

    /// Returns the intended time of the next request, which may be in the past. Returns `None` after the last request.
    pub fn next_ns(&self, now_ns: u64) -> Option<u64> {
        let next_ns = self.schedule.map_or(
            now_ns,
            |Schedule {
                 first_ns,
                 interval_ns,
             }| { first_ns.saturating_add((self.sent_requests as f64 * interval_ns) as u64) },
        );
        (next_ns < self.window_ns.end && self.measured_requests_left > 0).then_some(next_ns)
    }

    /// Records that the request due at `intended_ns` has been sent.
    pub fn sent(&mut self, intended_ns: u64) {
        self.sent_requests += 1;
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
    fn without_a_rate_requests_are_due_at_once_until_the_window_ends() {
        let pacer = Pacer::new(0..100, None, u64::MAX);
        assert_eq!([pacer.next_ns(99), pacer.next_ns(100)], [Some(99), None]);
    }
}
