//! Formats the report of one run for people to read.

use std::fmt::{self, Formatter};

use super::node_metrics::{NodeLoad, SyncTimes};
use super::report::{BrokerCpu, Report, Throughput};
use crate::util::text::printable;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            duration_s,
            partitions,
            connections,
            ..
        } = self;
        let verdict = if self.has_missed_rate() {
            "MISSED ITS RATE"
        } else {
            "checks passed"
        };
        writeln!(
            f,
            "measured   {duration_s:.1} s; partitions: {partitions}; connections: {connections}; {verdict}"
        )?;
        if let Some(version) = &self.cluster.version {
            writeln!(f, "cluster    {}", printable(version))?;
        }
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
            writeln!(f, "throttled  {} replies", self.throttled_replies)?;
        }
        self.write_load(f)?;
        self.write_latencies(f)
    }
}

impl Report {
    /// Returns what to tell the user if the run missed its `--rate`.
    pub fn missed_rate_message(&self) -> Option<String> {
        let rate = self.rate.filter(|rate| !rate.held)?;
        Some(format!(
            "the run fell behind its --rate: it reached {:.0} of {:.0} records a second",
            rate.reached_records_per_s, rate.offered_records_per_s
        ))
    }

    fn write_load(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(BrokerCpu {
            cores,
            cpu_us_per_request,
            cpu_us_per_record,
            cpu_s_per_gib,
            ..
        }) = self.broker
        {
            writeln!(
                f,
                "broker     {cores:.2} cores, {cpu_us_per_request:.1} µs per request, {cpu_us_per_record:.2} µs per record, \
                 {cpu_s_per_gib:.2} s per GiB"
            )?;
        }
        self.nodes.iter().try_for_each(|node| write_node(f, node))?;
        for problem in &self.metrics_problems {
            writeln!(f, "no metrics {}", printable(problem))?;
        }
        writeln!(f, "generator  {:.0}% busy", self.generator.busiest_thread * 100.0)?;
        match &self.limited_by {
            Some(limit) => writeln!(f, "limited by {}", limit.reason),
            None => Ok(()),
        }
    }

    fn write_latencies(&self, f: &mut Formatter<'_>) -> fmt::Result {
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

fn write_node(f: &mut Formatter<'_>, node: &NodeLoad) -> fmt::Result {
    let busy = node
        .shards
        .iter()
        .map(|shard| format!("{:.0}%", shard.busy * 100.0));
    writeln!(
        f,
        "node {:<5} shards busy: {}",
        node.node_id,
        Vec::from_iter(busy).join(", ")
    )?;
    writeln!(
        f,
        "           disk: {:.1} MB/s written, {:.1} MB/s read",
        node.disk_write_mb_per_s, node.disk_read_mb_per_s
    )?;
    for (name, syncs) in [("journal", &node.journal_sync), ("segment", &node.segment_sync)] {
        if let Some(SyncTimes {
            per_s,
            mean_ms,
            p99_below_ms,
        }) = syncs
        {
            writeln!(
                f,
                "           {name} syncs: {per_s:.1} a second, mean {mean_ms:.2} ms, p99 up to {p99_below_ms} ms"
            )?;
        }
    }
    Ok(())
}
