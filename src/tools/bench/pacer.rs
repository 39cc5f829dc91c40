//! Decides which of a thread's producers sends next, and when.
//!
//! With `--rate`, each producer has its own places in the thread's schedule, which does not slip when a broker is slow.
//! So a stall shows in the latency of every request that it delays, and no other producer takes those requests over.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::stats::SendTimes;

/// How long after the window's end a request that is overdue is still sent. A run that is further behind has missed its
/// rate, and sending its whole backlog could take many times as long as the run.
pub const OVERTIME_NS: u64 = 1_000_000_000;

/// Evenly spaced send times, which the producers take in turn.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// When the first request is due.
    pub first_ns: u64,
    pub interval_ns: f64,
}

pub struct Pacer {
    /// The measurement window. No request is due after its end.
    window_ns: Range<u64>,
    /// Without a schedule, a request is due whenever its producer can send one.
    schedule: Option<Schedule>,
    /// For each producer, the place of its next request in the schedule.
    next_places: Vec<u64>,
    /// The producers that can send and have a request left, each with the time at which that is due.
    ready: BinaryHeap<Reverse<(u64, usize)>>,
    /// How many more requests may be sent in the window. Requests of the warm-up do not count.
    measured_requests_left: u64,
}

impl Pacer {
    /// Creates a pacer whose producers are all ready.
    pub fn new(
        window_ns: Range<u64>,
        schedule: Option<Schedule>,
        producers: usize,
        measured_requests: u64,
    ) -> Self {
        let mut pacer = Self {
            window_ns,
            schedule,
            next_places: (0..producers as u64).collect(),
            ready: BinaryHeap::with_capacity(producers),
            measured_requests_left: measured_requests,
        };
        (0..producers).for_each(|producer| pacer.mark_ready(producer, 0));
        pacer
    }

    /// Records that a producer, which was not ready, can send again.
    pub fn mark_ready(&mut self, producer: usize, now_ns: u64) {
        let due_ns = self.scheduled_ns(producer).unwrap_or(now_ns);
        if due_ns < self.window_ns.end {
            self.ready.push(Reverse((due_ns, producer)));
        }
    }

    /// Returns when the next request of a ready producer is due, which may be in the past. Returns `None` if they have
    /// no more to send.
    pub fn next_ns(&self, now_ns: u64) -> Option<u64> {
        let overtime_ns = if self.schedule.is_some() { OVERTIME_NS } else { 0 };
        let may_send = now_ns < self.window_ns.end + overtime_ns && self.measured_requests_left > 0;
        let &Reverse((due_ns, _)) = self.ready.peek().filter(|_| may_send)?;
        Some(due_ns)
    }

    /// Returns a producer whose request is due, with that request's times. The producer is then no longer ready.
    pub fn take_due(&mut self, now_ns: u64) -> Option<(usize, SendTimes)> {
        let producers = self.next_places.len() as u64;
        loop {
            self.next_ns(now_ns).filter(|&due_ns| due_ns <= now_ns)?;
            let Reverse((_, producer)) = self.ready.pop()?;
            let intended_ns = self.scheduled_ns(producer).unwrap_or(now_ns);
            // The warm-up's unsent requests are dropped once the window has begun. A run that is far past its limit
            // would otherwise spend its whole window on them, and measure nothing.
            if let Some(schedule) = self.schedule
                && intended_ns < self.window_ns.start
                && now_ns >= self.window_ns.start
            {
                let late_places = (self.window_ns.start - intended_ns) as f64 / schedule.interval_ns;
                self.next_places[producer] += (late_places.ceil() as u64).next_multiple_of(producers);
                self.mark_ready(producer, now_ns);
                continue;
            }
            self.next_places[producer] += producers;
            self.measured_requests_left -= u64::from(self.window_ns.contains(&intended_ns));
            // Each producer is a client of its own, which fills a request in the time between two of its sends.
            let fill_ns =
                self.schedule
                    .map_or(0.0, |schedule| schedule.interval_ns * producers as f64) as u64;
            return Some((
                producer,
                SendTimes {
                    intended_ns,
                    fill_ns,
                    newest_wait_ns: 0,
                },
            ));
        }
    }

    /// Returns whether requests that were due in the window have not been sent.
    pub fn has_unsent_requests(&self) -> bool {
        let mut due_times = (0..self.next_places.len()).filter_map(|producer| self.scheduled_ns(producer));
        self.measured_requests_left > 0 && due_times.any(|due_ns| due_ns < self.window_ns.end)
    }

    fn scheduled_ns(&self, producer: usize) -> Option<u64> {
        let Schedule {
            first_ns,
            interval_ns,
        } = self.schedule?;
        Some(first_ns.saturating_add((self.next_places[producer] as f64 * interval_ns) as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every(interval_ns: f64) -> Option<Schedule> {
        Some(Schedule {
            first_ns: 0,
            interval_ns,
        })
    }

    /// Returns the intended times of the requests that are sent at `now_ns`, if only `healthy` gets its responses.
    fn drain(pacer: &mut Pacer, now_ns: u64, healthy: usize) -> Vec<u64> {
        let send = || {
            let (producer, times) = pacer.take_due(now_ns)?;
            if producer == healthy {
                pacer.mark_ready(producer, now_ns);
            }
            Some(times.intended_ns)
        };
        std::iter::from_fn(send).collect()
    }

    #[test]
    fn a_stall_neither_moves_nor_drops_scheduled_requests() {
        let mut pacer = Pacer::new(0..11, every(2.5), 1, u64::MAX);
        assert_eq!(drain(&mut pacer, 1000, 0), [0, 2, 5, 7, 10]);
        assert!(!pacer.has_unsent_requests());
    }

    #[test]
    fn no_producer_takes_over_the_requests_of_a_stalled_one() {
        let mut pacer = Pacer::new(0..60, every(10.0), 2, u64::MAX);
        assert_eq!(drain(&mut pacer, 100, 0), [0, 10, 20, 40]);
        assert!(pacer.has_unsent_requests());
        pacer.mark_ready(1, 100);
        assert_eq!(drain(&mut pacer, 100, 1), [30, 50]);
    }

    #[test]
    fn the_warm_up_does_not_count_against_the_limit() {
        let mut pacer = Pacer::new(20..100, every(10.0), 1, 2);
        assert_eq!(drain(&mut pacer, 19, 0), [0, 10]);
        assert_eq!(drain(&mut pacer, 99, 0), [20, 30]);
        assert!(!pacer.has_unsent_requests());
    }

    #[test]
    fn a_run_that_is_far_behind_measures_its_window_and_ends_on_time() {
        let mut pacer = Pacer::new(25..100, every(10.0), 1, u64::MAX);
        assert_eq!(drain(&mut pacer, 45, 0), [30, 40]);
        assert_eq!(pacer.next_ns(99 + OVERTIME_NS), Some(50));
        assert_eq!(pacer.next_ns(100 + OVERTIME_NS), None);
        assert!(pacer.has_unsent_requests());
    }

    #[test]
    fn without_a_rate_requests_are_due_at_once_until_the_window_ends() {
        let mut pacer = Pacer::new(0..100, None, 2, u64::MAX);
        let times = SendTimes {
            intended_ns: 99,
            fill_ns: 0,
            newest_wait_ns: 0,
        };
        assert_eq!(
            [pacer.take_due(99), pacer.take_due(100)],
            [Some((0, times)), None]
        );
        assert!(!pacer.has_unsent_requests());
    }
}
