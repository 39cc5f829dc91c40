//! Limits the rate at which a shard sends or receives batches for reassignments.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The most unused time that counts as credit. Without a limit, a pause would be followed by a burst.
const MAX_CREDIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Throttle {
    bytes_per_second: Cell<u64>,
    /// The time by which the bytes moved so far will have been paid for at the current rate.
    paid_until: Cell<Option<Instant>>,
}

impl Throttle {
    pub fn set_rate(&self, bytes_per_second: u64) {
        // The debt from the old rate is dropped, so that raising the rate takes effect at once.
        if self.bytes_per_second.replace(bytes_per_second) != bytes_per_second {
            self.paid_until.set(None);
        }
    }

    /// Returns the most bytes to move at once, which is a tenth of a second's worth.
    pub fn max_chunk_bytes(&self) -> usize {
        (self.bytes_per_second.get() / 10) as usize
    }

    /// Returns whether more bytes may be moved now.
    pub fn has_quota(&self, now: Instant) -> bool {
        self.paid_until.get().is_none_or(|until| until <= now)
    }

    /// Charges for bytes that have been moved.
    pub fn record(&self, bytes: usize, now: Instant) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get().max(1) as f64);
        let earliest = now.checked_sub(MAX_CREDIT).unwrap_or(now);
        let from = self.paid_until.get().map_or(now, |until| until.max(earliest));
        self.paid_until.set(Some(from + cost));
    }
}
