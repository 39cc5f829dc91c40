//! Paces the bytes that a shard moves for reassignments.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Time that went unused is no credit beyond this, or a pause would be followed by a burst.
const SLACK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Throttle {
    bytes_per_second: Cell<u64>,
    paid_until: Cell<Option<Instant>>,
}

impl Throttle {
    pub fn set_rate(&self, bytes_per_second: u64) {
        // A debt at the old rate must not hold up an operator who raises it.
        if self.bytes_per_second.replace(bytes_per_second) != bytes_per_second {
            self.paid_until.set(None);
        }
    }

    /// How much to move in one step.
    pub fn step_bytes(&self) -> usize {
        (self.bytes_per_second.get() / 10) as usize
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.paid_until.get().is_none_or(|until| until <= now)
    }

    pub fn spend(&self, bytes: usize, now: Instant) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get().max(1) as f64);
        let from =
            self.paid_until.get().map_or(now, |until| until.max(now.checked_sub(SLACK).unwrap_or(now)));
        self.paid_until.set(Some(from + cost));
    }
}
