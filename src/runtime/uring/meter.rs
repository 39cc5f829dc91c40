//! Adds up the time that a shard is awake, and notices when it goes long without looking for events.
//!
//! A busy shard reads the clock once in each turn anyway, so this costs a reading only around a sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::runtime::env::Load;

/// Longer than a turn in which every connection uses its whole time slice.
const STALL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Meter {
    /// `None` while the shard sleeps.
    awake_since: Cell<Option<Instant>>,
    busy: Cell<Duration>,
    stalls: Cell<u64>,
    stalled: Cell<Duration>,
}

impl Meter {
    #[inline]
    pub fn begin_turn(&self, now: Instant) {
        self.end_turn(now);
        self.awake_since.set(Some(now));
    }

    #[inline]
    pub fn end_turn(&self, now: Instant) {
        let Some(took) = self.awake_since.take().map(|since| now - since) else { return };
        self.busy.update(|busy| busy + took);
        if took >= STALL {
            self.stalls.update(|stalls| stalls + 1);
            self.stalled.update(|stalled| stalled + took);
        }
    }

    /// Reads the CPU time of the calling thread.
    pub fn load(&self, ring_operations: usize) -> Load {
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        let busy = self.busy.get();
        let stalls = self.stalls.get();
        let stalled = self.stalled.get();
        Load { cpu: cpu.try_into().unwrap_or_default(), busy, stalls, stalled, ring_operations }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_turn_is_a_stall_and_a_long_sleep_is_not() {
        let meter = Meter::default();
        let start = Instant::now();
        let ms = Duration::from_millis;
        meter.begin_turn(start);
        meter.end_turn(start + ms(1));
        meter.begin_turn(start + ms(1000));
        meter.begin_turn(start + ms(1049));
        meter.end_turn(start + ms(1120));
        let load = meter.load(0);
        assert_eq!((load.busy, load.stalls, load.stalled), (ms(121), 1, ms(71)));
    }
}
