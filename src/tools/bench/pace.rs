//! When a thread's next request is due. The schedule never moves because a broker is slow.

use std::ops::Range;

pub struct Pacer {
    /// The measured window. Nothing is due after it.
    window_ns: Range<u64>,
    /// When the first request is due, and the time between two. `None` sends whenever there is room.
    schedule_ns: Option<(u64, f64)>,
    sent_requests: u64,
    measured_requests_left: u64,
}

impl Pacer {
    pub fn new(window_ns: Range<u64>, schedule_ns: Option<(u64, f64)>, measured_requests: u64) -> Self {
        Self { window_ns, schedule_ns, sent_requests: 0, measured_requests_left: measured_requests }
    }

    /// The intended time of the next request, which may lie in the past, or `None` after the last.
    pub fn next_ns(&self, now_ns: u64) -> Option<u64> {
        let next_ns = self.schedule_ns.map_or(now_ns, |(first_ns, interval_ns)| {
            first_ns.saturating_add((self.sent_requests as f64 * interval_ns) as u64)
        });
        (next_ns < self.window_ns.end && self.measured_requests_left > 0).then_some(next_ns)
    }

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
        assert_eq!(drain(Pacer::new(0..11, Some((0, 2.5)), u64::MAX), 1000), [0, 2, 5, 7, 10]);
    }

    #[test]
    fn the_warm_up_does_not_count_against_the_limit() {
        assert_eq!(drain(Pacer::new(20..100, Some((0, 10.0)), 2), 0), [0, 10, 20, 30]);
    }

    #[test]
    fn without_a_rate_requests_are_due_at_once_until_the_window_ends() {
        let pacer = Pacer::new(0..100, None, u64::MAX);
        assert_eq!([pacer.next_ns(99), pacer.next_ns(100)], [Some(99), None]);
    }
}
