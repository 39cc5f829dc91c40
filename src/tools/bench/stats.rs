//! The counters and latency histograms of one generator thread.

use std::ops::Range;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::system::NS_PER_S;
use super::timeline;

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
    /// The time spent polling while nothing was due, which uses the CPU but is not work.
    pub spinning_ns: u64,
}

/// When a batch was due, and how long its records had waited by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendTimes {
    /// When the schedule said that the batch should be sent.
    pub intended_ns: u64,
    /// The time in which its producer gets a request's worth of records. It is 0 without `--rate`.
    pub fill_ns: u64,
    /// How long the batch's newest record had waited when the request was due.
    pub newest_wait_ns: u64,
}

impl SendTimes {
    /// Returns the times of batch `index` of a request's `batches`, which have `records` each. Keyed records go to the
    /// batches in turn, so only one batch has the record whose arrival made the request due.
    pub fn of_batch(self, index: usize, batches: usize, records: u32) -> Self {
        let request_records = batches as u64 * u64::from(records);
        Self {
            newest_wait_ns: self.fill_ns * index as u64 / request_records.max(1),
            ..self
        }
    }
}

/// The kinds of latency that are measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Latency {
    /// The time from a produce request's intended send time to its acknowledgement.
    Ack,
    /// The time from a record's arrival at its producer until a consumer receives it.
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

/// The latencies of one interval of the timeline, by [`Latency`]. There are many intervals, so these histograms are
/// coarser than those of the whole window, and are created when they are first needed.
type IntervalHistograms = [Option<Histogram<u32>>; Latency::ALL.len()];

pub struct ThreadStats {
    /// The traffic since the start of the run, including the warm-up.
    pub traffic: Traffic,
    window_ns: Range<u64>,
    histograms_ns: [Histogram<u64>; Latency::ALL.len()],
    interval_ns: u64,
    intervals_us: Vec<IntervalHistograms>,
    /// The first and the latest reading of the thread's CPU clock in the window.
    work: Option<[WorkReading; 2]>,
}

#[derive(Clone, Copy)]
struct WorkReading {
    time_ns: u64,
    /// The thread's CPU time without its spinning.
    worked_ns: f64,
}

impl ThreadStats {
    pub fn new(window_ns: Range<u64>) -> Self {
        let histogram = |_| Histogram::new_with_max(3600 * NS_PER_S, 3).expect("the bounds are valid");
        Self {
            traffic: Traffic::default(),
            interval_ns: timeline::interval_ns(&window_ns),
            window_ns,
            histograms_ns: Latency::ALL.map(histogram),
            intervals_us: Vec::new(),
            work: None,
        }
    }

    pub fn note_cpu_time(&mut self, time_ns: u64, cpu_ns: u64) {
        if self.window_ns.contains(&time_ns) {
            let worked_ns = cpu_ns as f64 - self.traffic.spinning_ns as f64;
            let reading = WorkReading { time_ns, worked_ns };
            self.work.get_or_insert([reading; 2])[1] = reading;
        }
    }

    /// Returns the share of the window for which the thread worked, or `None` if the window was too short to tell.
    pub fn busy(&self) -> Option<f64> {
        let [first, last] = self.work.filter(|[first, last]| last.time_ns > first.time_ns)?;
        Some((last.worked_ns - first.worked_ns).max(0.0) / (last.time_ns - first.time_ns) as f64)
    }

    /// Records a latency if the operation was due in the measurement window, however late it ended.
    pub fn record_latency(&mut self, latency: Latency, from_ns: u64, to_ns: u64) {
        self.record(latency, from_ns, to_ns.saturating_sub(from_ns), 1);
    }

    /// Records the end-to-end latency of each record in a batch. The records arrived at their producer evenly over
    /// `batch.fill_ns`.
    pub fn record_batch_latencies(&mut self, batch: SendTimes, records: u32, received_ns: u64) {
        /// The records of a larger batch are recorded in this many groups, to keep the generator's cost low.
        const MAX_STEPS: u32 = 16;
        let since_due_ns = received_ns.saturating_sub(batch.intended_ns);
        let steps = if batch.fill_ns == 0 {
            1
        } else {
            records.min(MAX_STEPS)
        };
        let records = u64::from(records);
        for step in 0..u64::from(steps) {
            // The records are numbered from the newest, and each group gets the wait of its oldest.
            let newest = records * step / u64::from(steps);
            let end = records * (step + 1) / u64::from(steps);
            let wait_ns = batch.newest_wait_ns + batch.fill_ns / records.max(1) * end.saturating_sub(1);
            self.record(
                Latency::EndToEnd,
                batch.intended_ns,
                since_due_ns + wait_ns,
                end - newest,
            );
        }
    }

    fn record(&mut self, latency: Latency, due_ns: u64, latency_ns: u64, count: u64) {
        if self.window_ns.contains(&due_ns) {
            self.histograms_ns[latency as usize].saturating_record_n(latency_ns, count);
            let interval = self.interval_at(due_ns);
            self.interval_histogram(interval, latency as usize)
                .record_n(latency_ns / 1000, count as u32)
                .expect("the histogram grows as needed");
        }
    }

    fn interval_at(&self, time_ns: u64) -> usize {
        (time_ns.saturating_sub(self.window_ns.start) / self.interval_ns) as usize
    }

    fn interval_histogram(&mut self, interval: usize, latency: usize) -> &mut Histogram<u32> {
        if self.intervals_us.len() <= interval {
            self.intervals_us.resize_with(interval + 1, Default::default);
        }
        self.intervals_us[interval][latency]
            .get_or_insert_with(|| Histogram::new(2).expect("the precision is valid"))
    }

    /// Adds the latencies of another thread of the same run.
    pub fn add_latencies(&mut self, other: &Self) {
        for (mine, theirs) in self.histograms_ns.iter_mut().zip(&other.histograms_ns) {
            mine.add(theirs).expect("the histograms have the same bounds");
        }
        for (interval, histograms) in other.intervals_us.iter().enumerate() {
            for (latency, theirs) in histograms.iter().enumerate() {
                if let Some(theirs) = theirs {
                    self.interval_histogram(interval, latency)
                        .add(theirs)
                        .expect("the histogram grows as needed");
                }
            }
        }
    }

    /// Returns the histograms of the interval that contains `time_ns`, with their names.
    pub fn interval_latencies_us(
        &self,
        time_ns: u64,
    ) -> impl Iterator<Item = (&'static str, &Histogram<u32>)> {
        let histograms = self
            .intervals_us
            .get(self.interval_at(time_ns))
            .into_iter()
            .flatten();
        (Latency::ALL.into_iter().zip(histograms))
            .filter_map(|(latency, times_us)| Some((latency.name(), times_us.as_ref()?)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_records_latency_includes_its_wait_for_the_batch() {
        let latencies = |records, fill_ns| {
            let mut stats = ThreadStats::new(0..NS_PER_S);
            let batch = SendTimes {
                intended_ns: 5000,
                fill_ns,
                newest_wait_ns: 0,
            };
            stats.record_batch_latencies(batch, records, 5100);
            let (_, times_ns) = stats.latencies_ns().next().unwrap();
            (times_ns.len(), times_ns.value_at_percentile(50.0), times_ns.max())
        };
        assert_eq!(latencies(1, 800), (1, 100, 100));
        assert_eq!(latencies(4, 800), (4, 300, 700));
        assert_eq!(latencies(160, 1600), (160, 890, 1690));
        assert_eq!(latencies(160, 0), (160, 100, 100));
    }

    #[test]
    fn records_that_are_spread_over_partitions_wait_as_long_as_those_of_one_batch() {
        let mut stats = ThreadStats::new(0..NS_PER_S);
        let request = SendTimes {
            intended_ns: 5000,
            fill_ns: 800,
            newest_wait_ns: 0,
        };
        for index in 0..4 {
            stats.record_batch_latencies(request.of_batch(index, 4, 1), 1, 5100);
        }
        let (_, times_ns) = stats.latencies_ns().next().unwrap();
        assert_eq!((times_ns.value_at_percentile(50.0), times_ns.max()), (300, 700));
    }
}
