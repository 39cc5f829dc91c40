//! The counters and latency histograms of one generator thread.

use std::ops::Range;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::system::NS_PER_S;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub requests: u64,
    pub records: u64,
    /// The size of the whole batches as they are on the wire, with headers and after compression.
    pub bytes: u64,
}

impl Counts {
    pub fn plus(self, more: Self) -> Self {
        Self {
            requests: self.requests + more.requests,
            records: self.records + more.records,
            bytes: self.bytes + more.bytes,
        }
    }

    /// Returns how much the counts have grown since `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests - earlier.requests,
            records: self.records - earlier.records,
            bytes: self.bytes - earlier.bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub produced: Counts,
    pub consumed: Counts,
    /// The number of responses whose `throttle_time_ms` was above 0.
    pub throttled: u64,
}

/// The kinds of latency that are measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Latency {
    /// The time from a produce request's intended send time to its acknowledgement.
    Ack,
    /// The time from a batch's intended send time until the consumer receives it.
    EndToEnd,
    /// The time from sending a fetch to its response.
    Fetch,
    /// The time from a request's intended send time to its write. It grows when the generator is late, or when every
    /// producer has its limit of requests in flight.
    SendLag,
}

impl Latency {
    pub const ALL: [Self; 4] = [Self::Ack, Self::EndToEnd, Self::Fetch, Self::SendLag];

    pub fn name(self) -> &'static str {
        ["ack", "e2e", "fetch", "send_lag"][self as usize]
    }
}

pub struct ThreadStats {
    /// The traffic since the start of the run, including the warm-up.
    pub traffic: Traffic,
    window_ns: Range<u64>,
    histograms_ns: [Histogram<u64>; Latency::ALL.len()],
}

impl ThreadStats {
    pub fn new() -> Self {
        let histogram = |_| Histogram::new_with_max(3600 * NS_PER_S, 3).expect("the bounds are valid");
        Self {
            traffic: Traffic::default(),
            window_ns: 0..0,
            histograms_ns: Latency::ALL.map(histogram),
        }
    }

    pub fn set_window(&mut self, window_ns: Range<u64>) {
        self.window_ns = window_ns;
    }

    /// Records a latency if the operation began in the measurement window, however late it ended.
    pub fn record_latency(&mut self, latency: Latency, from_ns: u64, to_ns: u64) {
        if self.window_ns.contains(&from_ns) {
            self.histograms_ns[latency as usize].saturating_record(to_ns.saturating_sub(from_ns));
        }
    }

    pub fn add_latencies(&mut self, other: &Self) {
        for (mine, theirs) in self.histograms_ns.iter_mut().zip(&other.histograms_ns) {
            mine.add(theirs).expect("the histograms have the same bounds");
        }
    }

    /// Returns the histograms that are not empty, with their names.
    pub fn latencies_ns(&self) -> impl Iterator<Item = (&'static str, &Histogram<u64>)> {
        Latency::ALL
            .map(Latency::name)
            .into_iter()
            .zip(&self.histograms_ns)
            .filter(|(_, times)| !times.is_empty())
    }
}
