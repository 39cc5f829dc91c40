//! The flags of `raudal bench`. The doc comments on the variants and fields are the help text. A report lists the
//! flags under their fields' names.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, value_parser};
use serde::{Serialize, Serializer};

use super::rate::Rate;
use crate::config::CpuList;
use crate::config::spelling::parse_assignment;
use crate::config::units::{duration, size};
use crate::protocol::batch::Compression;

#[derive(Clone, Debug, Serialize, Subcommand)]
#[serde(tag = "workload", rename_all = "lowercase")]
pub enum Workload {
    /// Write records, and measure throughput and the time to acknowledgement
    Produce(Produce),
    /// Fill a topic, then read it over and over
    Consume(Consume),
    /// Write and read at once, and measure the time from sending to receiving
    E2e(EndToEnd),
    /// Fill a topic, then let a share group acquire and accept each record
    Queue(Queue),
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct Produce {
    #[command(flatten)]
    #[serde(flatten)]
    pub common: CommonSettings,
    /// Requests that a connection may have unanswered
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1024))]
    pub in_flight: u32,
    /// Partitions that each request carries a batch for
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub partitions_per_request: u32,
    /// all, 1 or 0. Only `all` is idempotent
    #[arg(long, default_value = "all", allow_negative_numbers = true, value_parser = parse_acks)]
    pub acks: i16,
    /// Send no producer id and no sequence numbers
    #[arg(long)]
    pub no_idempotence: bool,
    /// Records per second in all, or bytes per second such as 200MB. A run that misses it fails [default: flat out]
    #[arg(long, value_name = "RATE")]
    pub rate: Option<Rate>,
    /// With --rate, a batch holds only the records that arrive within this time [default: full batches]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    #[serde(serialize_with = "as_optional_time")]
    pub linger: Option<Duration>,
    /// With --rate, wake this long before a send and poll, since waking an idle CPU is slow
    #[arg(long, value_name = "TIME", default_value = "50us", value_parser = duration)]
    #[serde(serialize_with = "as_time")]
    pub spin: Duration,
    /// End early after this many records past the warm-up, rounded up to whole requests
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub records: Option<u64>,
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct Consume {
    #[command(flatten)]
    #[serde(flatten)]
    pub common: CommonSettings,
    #[command(flatten)]
    #[serde(flatten)]
    pub fetching: FetchSettings,
    /// How much to write first, before compression. A topic that already exists is read as it is
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub fill: usize,
    /// Read the topic once, with no warm-up, and end early
    #[arg(long)]
    pub once: bool,
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct EndToEnd {
    #[command(flatten)]
    #[serde(flatten)]
    pub produce: Produce,
    #[command(flatten)]
    #[serde(flatten)]
    pub fetching: FetchSettings,
    /// Consumer connections of each group: at least one per leader, and at most one per partition
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub consumers: u32,
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct Queue {
    #[command(flatten)]
    #[serde(flatten)]
    pub common: CommonSettings,
    /// Members of the share group
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=1000))]
    pub consumers: u32,
    /// Records to ask for in one fetch, and the most that a batch holds
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(i32).range(1..))]
    pub fetch_records: i32,
    /// The most record bytes to ask for in one reply
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = size)]
    pub fetch_size: usize,
    /// Write full batches, and have the broker split them, as with share.acquire.mode=record_limit
    #[arg(long)]
    pub record_limit: bool,
    /// How much to write first, before compression. The run ends early when all of it is accepted
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub fill: usize,
}

#[derive(Args, Clone, Debug)]
pub struct Search {
    /// The latency to hold, such as 10ms. The search starts at --rate or 10MB, with a --linger of up to 5ms
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub latency: Duration,
    /// The percentile that must be within --latency
    #[arg(long, value_name = "PERCENT", default_value = "99", value_parser = parse_percentile)]
    pub percentile: f64,
    /// Run no consumers, and limit the time to acknowledgement instead of the end-to-end latency
    #[arg(long, conflicts_with_all = ["consumers", "groups"])]
    pub produce_only: bool,
    #[command(flatten)]
    pub end_to_end: EndToEnd,
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct FetchSettings {
    /// Read as this many consumer groups, each of which gets every record and commits [default: once, with no group]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub groups: Option<u32>,
    /// The most record bytes to ask for in one reply
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = size)]
    pub fetch_size: usize,
    /// How long the broker may hold a fetch that finds nothing
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    #[serde(serialize_with = "as_time")]
    pub fetch_wait: Duration,
}

#[derive(Args, Clone, Debug, Serialize)]
pub struct CommonSettings {
    /// A topic that exists is used as it is and never deleted [default: a fresh name]
    #[arg(long, value_name = "NAME")]
    pub topic: Option<String>,
    /// Do not delete the topic that the run created
    #[arg(long)]
    pub keep_topic: bool,
    /// Partitions of a new topic
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(i32).range(1..))]
    pub partitions: i32,
    /// Replicas of a new topic [default: the broker's]
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    pub replication_factor: Option<i16>,
    /// A setting of a new topic; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    pub topic_config: Vec<(String, String)>,
    /// Connections in all, and at least one per leader. Each is a client of its own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub connections: u32,
    /// Bytes in each value
    #[arg(long, value_name = "SIZE", default_value = "1000", value_parser = size)]
    pub record_size: usize,
    /// Bytes in each key [default: no keys]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub key_size: Option<usize>,
    /// A batch holds the records that fit in this before compression, and at least one
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = size)]
    pub batch_size: usize,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none")]
    #[serde(serialize_with = "as_codec")]
    pub compression: Compression,
    /// How long to run before measuring
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration)]
    #[serde(serialize_with = "as_time")]
    pub warmup: Duration,
    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    #[serde(serialize_with = "as_time")]
    pub duration: Duration,
    /// How long to wait for a broker before the run fails
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    #[serde(serialize_with = "as_time")]
    pub timeout: Duration,
    /// Run one pinned thread on each of these CPUs, such as 2,4-7 [default: one thread, unpinned]
    #[arg(long, value_name = "LIST")]
    #[serde(serialize_with = "as_cpu_numbers")]
    pub cpus: Option<CpuList>,
    /// Report the CPU time that this local process uses in the measured window
    #[arg(long, value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    #[serde(skip)]
    pub broker_pid: Option<i32>,
    /// The HTTP addresses of the Raudal nodes, separated by commas [default: those that the nodes name]
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub metrics: Vec<String>,
    /// Do not read the nodes' metrics
    #[arg(long, conflicts_with = "metrics")]
    pub no_metrics: bool,
    /// Run this many times, and show the median and the range
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    pub repeats: u32,
    /// Write the report and its charts as one HTML page
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub html: Option<PathBuf>,
    /// Write the latencies, in nanoseconds, as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub hdr_log: Option<PathBuf>,
}

impl Workload {
    pub fn common(&self) -> &CommonSettings {
        match self {
            Self::Produce(produce) | Self::E2e(EndToEnd { produce, .. }) => &produce.common,
            Self::Consume(consume) => &consume.common,
            Self::Queue(queue) => &queue.common,
        }
    }
}

impl Produce {
    /// Returns whether the producers send a producer id and sequence numbers.
    pub(super) fn is_idempotent(&self) -> bool {
        self.acks == -1 && !self.no_idempotence
    }
}

impl FetchSettings {
    /// Returns how many times each record is read.
    pub(super) fn readers(&self) -> u32 {
        self.groups.unwrap_or(1)
    }
}

fn as_time<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{}s", time.as_secs_f64()))
}

fn as_optional_time<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => as_time(time, serializer),
        None => serializer.serialize_none(),
    }
}

fn as_codec<S: Serializer>(codec: &Compression, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(codec.name())
}

fn as_cpu_numbers<S: Serializer>(cpus: &Option<CpuList>, serializer: S) -> Result<S::Ok, S::Error> {
    cpus.as_ref().map(|cpus| &cpus.0).serialize(serializer)
}

/// Parses the value of `--percentile`, such as `99.9` or `p99.9`.
fn parse_percentile(text: &str) -> Result<f64, &'static str> {
    let percentile = text.trim_start_matches('p').parse().ok();
    // A value such as 0.99 is meant as a share, and as a percentile it would hold at almost any rate.
    percentile
        .filter(|percentile| (1.0..=100.0).contains(percentile))
        .ok_or("expected a percentile from 1 to 100, such as 99.9")
}

/// Parses the value of `--acks`.
fn parse_acks(text: &str) -> Result<i16, &'static str> {
    match text {
        "all" | "-1" => Ok(-1),
        "1" => Ok(1),
        "0" => Ok(0),
        _ => Err("expected all, 1 or 0"),
    }
}
