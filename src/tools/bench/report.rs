//! The result of a run, which can be written as text, as JSON or as an HdrHistogram log.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use serde::Serialize;

use super::stats::{Counts, ThreadStats};
use super::system::now_ns;
use super::window::{MeasurementWindow, Sample};
use super::worker::Worker;
use crate::client::Topic;

const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;
/// If the generator's threads are busier than this, they and not the broker may be what limits the throughput.
const SATURATED: f64 = 0.9;
/// The latency curve has this many points for each further nine in the percentile, up to p99.99.
const CURVE_STEPS_PER_NINE: u32 = 5;

/// The figures of the measurement window. The field names, also of the nested structs, are the keys of the JSON output.
#[derive(Serialize)]
pub struct Report {
    topic: String,
    partitions: usize,
    connections: usize,
    duration_s: f64,
    produced: Option<Throughput>,
    consumed: Option<Throughput>,
    throttled_replies: u64,
    latency_us: BTreeMap<&'static str, Percentiles>,
    generator: GeneratorCpu,
    broker: Option<BrokerCpu>,
    #[serde(skip)]
    stats: ThreadStats,
    #[serde(skip)]
    started: SystemTime,
}

#[derive(Serialize)]
struct Throughput {
    #[serde(flatten)]
    counts: Counts,
    requests_per_s: f64,
    records_per_s: f64,
    mb_per_s: f64,
}

#[derive(Serialize)]
struct Percentiles {
    count: u64,
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    p99_99: f64,
    max: f64,
    /// Pairs of a percentile and its latency, for plots.
    curve: Vec<(f64, f64)>,
}

#[derive(Serialize)]
struct GeneratorCpu {
    threads: usize,
    cpu_s: f64,
    /// The mean share of the time for which a thread was busy, from 0 to 1.
    utilization: f64,
    saturated: bool,
}

#[derive(Serialize)]
struct BrokerCpu {
    cpu_s: f64,
    cores: f64,
    cpu_us_per_request: f64,
    cpu_s_per_gib: f64,
}

impl Percentiles {
    /// Converts a histogram in nanoseconds to percentiles in microseconds.
    fn of(times_ns: &Histogram<u64>) -> Self {
        let at = |percentile| times_ns.value_at_percentile(percentile) as f64 / 1e3;
        let tail = |step| 100.0 - 100.0 * 0.1f64.powf(f64::from(step) / f64::from(CURVE_STEPS_PER_NINE));
        Self {
            count: times_ns.len(),
            p50: at(50.0),
            p90: at(90.0),
            p99: at(99.0),
            p99_9: at(99.9),
            p99_99: at(99.99),
            max: at(100.0),
            curve: (0..=4 * CURVE_STEPS_PER_NINE)
                .map(tail)
                .map(|percentile| (percentile, at(percentile)))
                .collect(),
        }
    }
}

impl Report {
    /// Computes the report from the samples at the start and the end of the window, and from the workers' histograms.
    pub(super) fn new(
        window: &MeasurementWindow,
        topic: &Topic,
        workers: &[Worker],
        first: &Sample,
        last: &Sample,
    ) -> Self {
        let duration_s = (last.time_ns - first.time_ns) as f64 / 1e9;
        let throughput = |counts: Counts| Throughput {
            counts,
            requests_per_s: counts.requests as f64 / duration_s,
            records_per_s: counts.records as f64 / duration_s,
            mb_per_s: counts.bytes as f64 / 1e6 / duration_s,
        };
        let produced = last.traffic.produced.since(first.traffic.produced);
        let consumed = last.traffic.consumed.since(first.traffic.consumed);
        let measured = if window.produces { produced } else { consumed };
        let mut stats = ThreadStats::new();
        workers
            .iter()
            .for_each(|worker| stats.add_latencies(&worker.stats));
        let cpu_s = last.generator_cpu_s - first.generator_cpu_s;
        let utilization = cpu_s / duration_s / workers.len() as f64;
        let broker_cpu_s = last
            .broker_cpu_s
            .zip(first.broker_cpu_s)
            .map(|(last_s, first_s)| last_s - first_s);
        Self {
            topic: topic.name.clone(),
            partitions: topic.leaders.len(),
            connections: workers
                .iter()
                .map(|worker| worker.producers().len() + worker.consumers.len())
                .sum(),
            duration_s,
            produced: window.produces.then(|| throughput(produced)),
            consumed: window.consumes.then(|| throughput(consumed)),
            throttled_replies: last.traffic.throttled - first.traffic.throttled,
            latency_us: stats
                .latencies_ns()
                .map(|(name, times_ns)| (name, Percentiles::of(times_ns)))
                .collect(),
            generator: GeneratorCpu {
                threads: workers.len(),
                cpu_s,
                utilization,
                saturated: utilization > SATURATED,
            },
            broker: broker_cpu_s.map(|cpu_s| BrokerCpu {
                cpu_s,
                cores: cpu_s / duration_s,
                cpu_us_per_request: cpu_s * 1e6 / measured.requests as f64,
                cpu_s_per_gib: cpu_s * BYTES_PER_GIB / measured.bytes as f64,
            }),
            stats,
            started: SystemTime::now() - Duration::from_nanos(now_ns() - first.time_ns),
        }
    }

    /// Writes an HdrHistogram log with one interval for each kind of latency, tagged with the latency's name.
    pub fn write_hdr_log(&self, out: &mut impl io::Write) -> io::Result<()> {
        let mut serializer = V2DeflateSerializer::new();
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment("Values are in nanoseconds, and each interval's maximum in milliseconds.")
            .with_start_time(self.started)
            .with_base_time(self.started)
            .with_max_value_divisor(1e6)
            .begin_log_with(out, &mut serializer)?;
        self.stats.latencies_ns().try_for_each(|(name, times_ns)| {
            log.write_histogram(
                times_ns,
                Duration::ZERO,
                Duration::from_secs_f64(self.duration_s),
                Tag::new(name),
            )
            .map_err(|error| io::Error::other(error.to_string()))
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            duration_s,
            partitions,
            connections,
            generator,
            ..
        } = self;
        writeln!(
            f,
            "measured   {duration_s:.1} s; partitions: {partitions}; connections: {connections}; checks passed"
        )?;
        for (name, throughput) in [("produced", &self.produced), ("consumed", &self.consumed)] {
            if let Some(Throughput {
                requests_per_s,
                records_per_s,
                mb_per_s,
                ..
            }) = throughput
            {
                writeln!(
                    f,
                    "{name}   {records_per_s:.0} records/s, {mb_per_s:.1} MB/s, {requests_per_s:.0} requests/s"
                )?;
            }
        }
        if self.throttled_replies > 0 {
            writeln!(
                f,
                "throttled  {} replies: a quota limits this run",
                self.throttled_replies
            )?;
        }
        if let Some(BrokerCpu {
            cores,
            cpu_us_per_request,
            cpu_s_per_gib,
            ..
        }) = self.broker
        {
            writeln!(
                f,
                "broker     {cores:.2} cores, {cpu_us_per_request:.1} µs per request, {cpu_s_per_gib:.2} s per GiB"
            )?;
        }
        let warning = if generator.saturated {
            ": it may be the limit, so give it more --cpus"
        } else {
            ""
        };
        writeln!(
            f,
            "generator  {:.0}% busy{warning}",
            generator.utilization * 100.0
        )?;
        if !self.latency_us.is_empty() {
            let headings =
                ["p50", "p90", "p99", "p99.9", "p99.99", "max"].map(|heading| format!("{heading:>10}"));
            writeln!(f, "\nms        {}", headings.concat())?;
        }
        self.latency_us.iter().try_for_each(|(name, at)| {
            let cells =
                [at.p50, at.p90, at.p99, at.p99_9, at.p99_99, at.max].map(|us| format!("{:>10.3}", us / 1e3));
            writeln!(f, "{name:<10}{}", cells.concat())
        })
    }
}
