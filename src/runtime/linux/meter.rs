//! Measures how long a shard is awake, and counts the loop iterations that keep it from new events for too long.
//!
//! A busy shard reads the clock once in each iteration anyway, so this costs an extra reading only around a sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::runtime::env::Load;

/// An iteration this long counts as a stall. Ordinary load stays below it, since it takes 200 tasks that each use their
/// whole time slice of 250 µs to fill this time.
const STALL_THRESHOLD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Meter {
    /// When the current iteration began, or `None` while the shard sleeps.
    awake_since: Cell<Option<Instant>>,
    busy: Cell<Duration>,
    /// The CPU time of the jobs that the shard's helper threads have finished.
    helper_cpu: Cell<Duration>,
    stalls: Cell<u64>,
    stalled: Cell<Duration>,
}

impl Meter {
    /// Starts timing an iteration, and ends the previous one if the shard has not slept in between.
    #[inline]
    pub fn begin_iteration(&self, now: Instant) {
        self.end_iteration(now);
        self.awake_since.set(Some(now));
    }

    /// Adds the current iteration to the totals. It does nothing if the shard is already counted as asleep.
    #[inline]
    pub fn end_iteration(&self, now: Instant) {
        let Some(took) = self.awake_since.take().map(|since| now - since) else {
            return;
        };
        self.busy.update(|busy| busy + took);
        if took >= STALL_THRESHOLD {
            self.stalls.update(|stalls| stalls + 1);
            self.stalled.update(|stalled| stalled + took);
        }
    }

    pub fn add_helper_cpu(&self, cpu: Duration) {
        self.helper_cpu.update(|total| total + cpu);
    }

    /// Returns the totals. The shard's own thread must call this, since it reads the calling thread's CPU time.
    pub fn load(&self, ring_operations: usize) -> Load {
        let busy = self.busy.get();
        let stalls = self.stalls.get();
        let stalled = self.stalled.get();
        Load {
            cpu: thread_cpu_time() + self.helper_cpu.get(),
            busy,
            stalls,
            stalled,
            ring_operations,
            process_cpu: process_cpu_time(),
            ..Load::default()
        }
    }
}

/// Returns the CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    cpu.try_into().unwrap_or_default()
}

/// Returns the CPU time that all threads of the process have used.
pub fn process_cpu_time() -> Duration {
    let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    cpu.try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::env::Runtime;
    use crate::runtime::linux::{Linux, run};

    #[test]
    fn a_job_on_a_helper_thread_counts_as_the_shards_cpu_time() {
        const JOB: Duration = Duration::from_millis(50);
        let used = run(|| async {
            let before = Linux::load().cpu;
            Linux::offload(|| {
                let start = thread_cpu_time();
                while thread_cpu_time() - start < JOB {}
            })
            .await;
            Linux::load().cpu - before
        });
        assert!(used.unwrap() >= JOB);
    }

    #[test]
    fn a_long_iteration_is_a_stall_and_a_long_sleep_is_not() {
        let meter = Meter::default();
        let start = Instant::now();
        let ms = Duration::from_millis;
        meter.begin_iteration(start);
        meter.end_iteration(start + ms(1));
        meter.begin_iteration(start + ms(1000));
        meter.begin_iteration(start + ms(1049));
        meter.end_iteration(start + ms(1120));
        let load = meter.load(0);
        assert_eq!((load.busy, load.stalls, load.stalled), (ms(121), 1, ms(71)));
    }
}
