//! The result of a run. `report_text`, `html` and `hdr_log` write it in other forms than JSON.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use serde::Serialize;

use super::cluster_info::ClusterInfo;
use super::limit::{Evidence, Limit, SATURATED};
use super::node_metrics::{NodeLoad, NodeLoads};
use super::rate::RateOutcome;
use super::stats::{Counts, ThreadStats};
use super::system::now_ns;
use super::timeline::{self, Interval};
use super::window::{MeasurementWindow, WindowSamples};
use super::worker::Worker;
use crate::client::Topic;

const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;
/// Consumers that read less than this share of what is produced do not keep up.
const CONSUMERS_KEEP_UP: f64 = 0.98;
/// The latency curve has this many points for each further nine in the percentile, up to p99.99.
const CURVE_STEPS_PER_NINE: u32 = 5;

/// The figures of the measurement window. The field names, also of the nested structs, are the keys of the JSON output.
#[derive(Serialize)]
pub struct Report {
    /// When the window began, in RFC 3339 form.
    pub(super) started_at: String,
    /// The flags of the run, with their defaults.
    pub(super) inputs: serde_json::Value,
    pub(super) cluster: ClusterInfo,
    topic: String,
    pub(super) partitions: usize,
    pub(super) connections: usize,
    pub(super) duration_s: f64,
    pub(super) produced: Option<Throughput>,
    pub(super) consumed: Option<Throughput>,
    pub(super) rate: Option<RateOutcome>,
    pub(super) throttled_replies: u64,
    pub(super) latency_us: BTreeMap<&'static str, Percentiles>,
    pub(super) generator: GeneratorCpu,
    pub(super) broker: Option<BrokerCpu>,
    pub(super) nodes: Vec<NodeLoad>,
    pub(super) metrics_problems: Vec<String>,
    /// The bottleneck, unless the run held its `--rate`.
    pub(super) limited_by: Option<Limit>,
    pub(super) timeline: Vec<Interval>,
    /// Whether the run only read, or its consumers fell well behind its producers.
    #[serde(skip)]
    are_consumers_slow: bool,
    #[serde(skip)]
    pub(super) stats: ThreadStats,
    #[serde(skip)]
    pub(super) started: SystemTime,
}

/// What a run is made with and against.
pub struct Conditions<'a> {
    pub inputs: serde_json::Value,
    pub cluster: ClusterInfo,
    pub topic: &'a Topic,
}

#[derive(Serialize)]
pub struct Throughput {
    #[serde(flatten)]
    pub counts: Counts,
    pub requests_per_s: f64,
    pub records_per_s: f64,
    pub mb_per_s: f64,
}

#[derive(Serialize)]
pub struct Percentiles {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub p99_99: f64,
    pub max: f64,
    /// Pairs of a percentile and its latency, for plots.
    pub curve: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct GeneratorCpu {
    version: &'static str,
    pub threads: usize,
    pub cpu_s: f64,
    /// The mean share of the time for which a thread was busy, from 0 to 1. Polling for `--spin` does not count.
    pub utilization: f64,
    /// The same share for the busiest thread.
    pub busiest_thread: f64,
    pub saturated: bool,
}

#[derive(Serialize)]
pub struct BrokerCpu {
    pub cpu_s: f64,
    pub cores: f64,
    pub cpu_us_per_request: f64,
    pub cpu_us_per_record: f64,
    pub cpu_s_per_gib: f64,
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
    /// Computes the report from the window's samples and from the workers' histograms.
    pub(super) fn new(
        window: &MeasurementWindow,
        Conditions {
            inputs,
            cluster,
            topic,
        }: Conditions,
        workers: &[Worker],
        WindowSamples {
            samples,
            has_unread_records,
        }: WindowSamples,
        loads: NodeLoads,
    ) -> Self {
        let first = &samples[0];
        let last = &samples[samples.len() - 1];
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
        let mut stats = ThreadStats::new(window.span_ns.clone());
        workers
            .iter()
            .for_each(|worker| stats.add_latencies(&worker.stats));
        let cpu_s = last.generator_cpu_s - first.generator_cpu_s;
        let spinning_s = (last.traffic.spinning_ns - first.traffic.spinning_ns) as f64 / 1e9;
        let utilization = (cpu_s - spinning_s).max(0.0) / duration_s / workers.len() as f64;
        let thread_loads = workers.iter().filter_map(|worker| worker.stats.busy());
        let busiest_thread = thread_loads.reduce(f64::max).unwrap_or(utilization);
        let broker_cpu_s = last
            .broker_cpu_s
            .zip(first.broker_cpu_s)
            .map(|(last_s, first_s)| last_s - first_s);
        let read_records = consumed.records.checked_div(window.readers.into());
        let slowest_records = produced.records.min(read_records.unwrap_or(u64::MAX));
        let is_cut_short = has_unread_records || workers.iter().any(Worker::has_unsent_requests);
        let started = SystemTime::now() - Duration::from_nanos(now_ns() - first.time_ns);
        let mut report = Self {
            started_at: format!("{:.0}", jiff::Timestamp::try_from(started).unwrap_or_default()),
            inputs,
            cluster,
            topic: topic.name.clone(),
            partitions: topic.leaders.len(),
            connections: workers
                .iter()
                .map(|worker| worker.producers().len() + worker.consumers.len())
                .sum(),
            duration_s,
            produced: window.produces.then(|| throughput(produced)),
            consumed: (window.readers > 0).then(|| throughput(consumed)),
            rate: window
                .offered
                .map(|offered| offered.judge(slowest_records, duration_s, is_cut_short)),
            throttled_replies: last.traffic.throttled - first.traffic.throttled,
            latency_us: stats
                .latencies_ns()
                .map(|(name, times_ns)| (name, Percentiles::of(times_ns)))
                .collect(),
            generator: GeneratorCpu {
                version: env!("CARGO_PKG_VERSION"),
                threads: workers.len(),
                cpu_s,
                utilization,
                busiest_thread,
                saturated: busiest_thread > SATURATED,
            },
            broker: broker_cpu_s.map(|cpu_s| BrokerCpu {
                cpu_s,
                cores: cpu_s / duration_s,
                cpu_us_per_request: cpu_s * 1e6 / measured.requests as f64,
                cpu_us_per_record: cpu_s * 1e6 / measured.records as f64,
                cpu_s_per_gib: cpu_s * BYTES_PER_GIB / measured.bytes as f64,
            }),
            nodes: loads.nodes,
            metrics_problems: loads.problems,
            limited_by: None,
            timeline: timeline::intervals(&samples, &stats),
            are_consumers_slow: !(window.produces || window.acknowledges)
                || has_unread_records
                || (slowest_records as f64) < CONSUMERS_KEEP_UP * produced.records as f64,
            stats,
            started,
        };
        if report.rate.is_none_or(|rate| !rate.held) {
            report.limited_by = Some(report.evidence().throughput_limit());
        }
        report
    }

    pub(super) fn has_missed_rate(&self) -> bool {
        self.rate.is_some_and(|rate| !rate.held)
    }

    /// Returns a percentile of the latency with this name. It is infinite if there is no such sample.
    pub(super) fn latency_ms(&self, name: &str, percentile: f64) -> f64 {
        let found = self.stats.latencies_ns().find(|&(kind, _)| kind == name);
        found.map_or(f64::INFINITY, |(_, times_ns)| {
            times_ns.value_at_percentile(percentile) as f64 / 1e6
        })
    }

    pub(super) fn evidence(&self) -> Evidence<'_> {
        Evidence {
            throttled_replies: self.throttled_replies,
            generator_busy: self.generator.busiest_thread,
            nodes: &self.nodes,
            lacks_nodes: !self.metrics_problems.is_empty(),
            slow_consumers_mb_per_s: self
                .consumed
                .as_ref()
                .filter(|_| self.are_consumers_slow)
                .map(|consumed| consumed.mb_per_s),
        }
    }
}
