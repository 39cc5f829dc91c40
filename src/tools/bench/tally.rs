//! What a thread counts and times.

use std::ops::Range;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::system::NS_PER_S;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub requests: u64,
    pub records: u64,
    /// Whole batches, as they are on the wire.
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

    pub fn since(self, then: Self) -> Self {
        Self {
            requests: self.requests - then.requests,
            records: self.records - then.records,
            bytes: self.bytes - then.bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub produced: Counts,
    pub consumed: Counts,
    /// Replies that named a quota's delay.
    pub throttled: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Latency {
    Ack,
    EndToEnd,
    Fetch,
    /// From a request's intended time to its write: the generator's lateness, or no room in flight.
    SendLag,
}

impl Latency {
    pub const ALL: [Self; 4] = [Self::Ack, Self::EndToEnd, Self::Fetch, Self::SendLag];

    pub fn name(self) -> &'static str {
        ["ack", "e2e", "fetch", "send_lag"][self as usize]
    }
}

pub struct Tally {
    /// Since the start, warm-up included.
    pub traffic: Traffic,
    window_ns: Range<u64>,
    histograms_ns: [Histogram<u64>; Latency::ALL.len()],
}

impl Tally {
    pub fn new() -> Self {
        let histogram = |_| Histogram::new_with_max(3600 * NS_PER_S, 3).expect("the bounds are valid");
        Self { traffic: Traffic::default(), window_ns: 0..0, histograms_ns: Latency::ALL.map(histogram) }
    }

    pub fn open(&mut self, window_ns: Range<u64>) {
        self.window_ns = window_ns;
    }

    /// Times what began in the window, however late it ends.
    pub fn time(&mut self, latency: Latency, from_ns: u64, to_ns: u64) {
        if self.window_ns.contains(&from_ns) {
            self.histograms_ns[latency as usize].saturating_record(to_ns.saturating_sub(from_ns));
        }
    }

    pub fn add_latencies(&mut self, other: &Self) {
        for (mine, theirs) in self.histograms_ns.iter_mut().zip(&other.histograms_ns) {
            mine.add(theirs).expect("the histograms have the same bounds");
        }
    }

    /// The histograms that hold anything, by name.
    pub fn latencies_ns(&self) -> impl Iterator<Item = (&'static str, &Histogram<u64>)> {
        Latency::ALL
            .map(Latency::name)
            .into_iter()
            .zip(&self.histograms_ns)
            .filter(|(_, times)| !times.is_empty())
    }
}
