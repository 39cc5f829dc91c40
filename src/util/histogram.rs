//! A histogram of durations with fixed buckets. Recording a duration costs a few comparisons and two additions.

use std::cell::Cell;
use std::time::Duration;

/// The inclusive upper bound of each bucket, in microseconds. One more bucket holds all longer durations.
pub const BOUNDS_US: [u64; 19] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

/// Counts durations by bucket, for use on one thread.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: [Cell<u64>; BOUNDS_US.len() + 1],
    /// The total of all recorded durations. A `u64` of nanoseconds holds 584 years, which a shard with 100,000 requests
    /// always waiting, such as fetches, would add up in about two days.
    sum: Cell<Duration>,
}

impl Histogram {
    #[inline]
    pub fn record(&self, took: Duration) {
        let ns = took.as_nanos();
        let bucket = BOUNDS_US
            .iter()
            .take_while(|&&bound_us| ns > u128::from(bound_us * 1000))
            .count();
        self.counts[bucket].update(|count| count + 1);
        self.sum.update(|sum| sum.saturating_add(took));
    }

    /// Adds the counts and the sum of `other` to this histogram.
    pub fn merge(&self, other: &Self) {
        self.counts
            .iter()
            .zip(other.counts())
            .for_each(|(count, more)| count.update(|count| count + more));
        self.sum.update(|sum| sum.saturating_add(other.sum()));
    }

    /// Returns each bucket's own count. The counts are not cumulative.
    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.counts.iter().map(Cell::get)
    }

    pub fn sum(&self) -> Duration {
        self.sum.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_bound_and_the_last_holds_the_rest() {
        let histogram = Histogram::default();
        let total = Histogram::default();
        for ns in [0, 10_000, 10_001, 10_000_000_000, 10_000_000_001] {
            histogram.record(Duration::from_nanos(ns));
        }
        total.merge(&histogram);
        total.merge(&histogram);
        let filled: Vec<_> = total
            .counts()
            .enumerate()
            .filter(|(_, count)| *count > 0)
            .collect();
        assert_eq!(filled, [(0, 4), (1, 2), (18, 2), (19, 2)]);
        assert_eq!(total.sum(), Duration::from_nanos(2 * 20_000_020_002));
    }
}
