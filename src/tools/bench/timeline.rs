//! Divides the measurement window into intervals, to show how throughput and latency change over time.

use std::collections::BTreeMap;
use std::ops::Range;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::stats::{Counts, ThreadStats};
use super::window::Sample;

const MAX_INTERVALS: u64 = 600;
const SHORTEST_INTERVAL_NS: u64 = 250_000_000;

/// Returns the length of the intervals in this window.
pub fn interval_ns(window_ns: &Range<u64>) -> u64 {
    (window_ns.end - window_ns.start)
        .div_ceil(MAX_INTERVALS)
        .max(SHORTEST_INTERVAL_NS)
}

/// The figures of one interval.
#[derive(Serialize)]
pub struct Interval {
    /// When the interval ends, in seconds from the start of the window.
    pub end_s: f64,
    pub produced_mb_per_s: f64,
    pub consumed_mb_per_s: f64,
    /// The latencies of the operations that were due in the interval.
    pub latency_us: BTreeMap<&'static str, IntervalLatency>,
}

#[derive(Serialize)]
pub struct IntervalLatency {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl IntervalLatency {
    fn of(times_us: &Histogram<u32>) -> Self {
        Self {
            p50: times_us.value_at_percentile(50.0) as f64,
            p99: times_us.value_at_percentile(99.0) as f64,
            max: times_us.max() as f64,
        }
    }
}

/// Returns an interval for each pair of neighbouring `samples`. The first sample is from the start of the window.
pub fn intervals(samples: &[Sample], stats: &ThreadStats) -> Vec<Interval> {
    let start_ns = samples[0].time_ns;
    let pairs = samples.iter().zip(&samples[1..]);
    pairs
        .filter(|(from, to)| to.time_ns > from.time_ns)
        .map(|(from, to)| {
            let duration_s = (to.time_ns - from.time_ns) as f64 / 1e9;
            let mb_per_s = |counts: Counts| counts.bytes as f64 / 1e6 / duration_s;
            Interval {
                end_s: (to.time_ns - start_ns) as f64 / 1e9,
                produced_mb_per_s: mb_per_s(to.traffic.produced.since(from.traffic.produced)),
                consumed_mb_per_s: mb_per_s(to.traffic.consumed.since(from.traffic.consumed)),
                latency_us: stats
                    .interval_latencies_us(from.time_ns)
                    .map(|(name, times_us)| (name, IntervalLatency::of(times_us)))
                    .collect(),
            }
        })
        .collect()
}
