//! Reads the metrics of Raudal's nodes at both ends of the measurement window, and works out their load in between.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::thread;
use std::time::Instant;

use serde::Serialize;

use super::{CommonSettings, cluster_info};
use crate::client::{self, Cluster, HttpAddress, Options, address_of};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::Endpoint;
use crate::runtime::env::core_share;

/// The load of one node during the measurement window.
#[derive(Default, Serialize)]
pub struct NodeLoad {
    pub node_id: String,
    pub shards: Vec<ShardLoad>,
    /// The writes to the journal, plus the batches that go to the segments.
    pub disk_write_mb_per_s: f64,
    /// The reads that the page cache could not serve.
    pub disk_read_mb_per_s: f64,
    /// The synced writes to the journal, or `None` if there were none.
    pub journal_sync: Option<SyncTimes>,
    /// The syncs of partitions' segments, or `None` if there were none.
    pub segment_sync: Option<SyncTimes>,
}

/// How one shard spent the window. Each figure is a share of the time, from 0 to 1.
#[derive(Default, Serialize)]
pub struct ShardLoad {
    pub busy: f64,
    /// The time during which a write to the journal was in flight.
    pub journal_writing: f64,
    /// The time during which the journal held writes back, because the disk was behind with the segments.
    pub journal_push_back: f64,
}

#[derive(Default, Serialize)]
pub struct SyncTimes {
    pub per_s: f64,
    pub mean_ms: f64,
    /// The upper bound of the histogram's bucket that holds the 99th percentile.
    pub p99_below_ms: f64,
}

/// The HTTP ports of the cluster's nodes.
pub struct MetricsSources {
    sources: Vec<Source>,
    options: Options,
    /// The reasons that some nodes' metrics cannot be read.
    problems: Vec<String>,
}

struct Source {
    address: HttpAddress,
    /// The node that named this address. Behind a port mapping, another node may answer there.
    node: Option<NodeId>,
}

/// The load of the nodes whose metrics could be read, and the reasons that the others' could not.
#[derive(Default)]
pub struct NodeLoads {
    pub nodes: Vec<NodeLoad>,
    pub problems: Vec<String>,
}

impl MetricsSources {
    /// Takes the addresses from `--metrics`, or else asks each node for its own. Finds none in other brokers' clusters.
    pub fn find(cluster: &mut Cluster, settings: &CommonSettings) -> Self {
        let given = settings.metrics.iter().map(|address| Source {
            address: HttpAddress {
                connect_to: address.clone(),
                certified_as: address.clone(),
            },
            node: None,
        });
        let mut found = Self {
            sources: given.collect(),
            options: cluster.options().clone(),
            problems: Vec::new(),
        };
        if !settings.no_metrics && found.sources.is_empty() {
            found.ask_nodes(cluster);
        }
        found
    }

    fn ask_nodes(&mut self, cluster: &mut Cluster) {
        let mut asked = BTreeSet::new();
        for broker in cluster.metadata(Some(&[])).unwrap_or_default().brokers {
            let node = broker.node_id.split().map(|(node, _)| node);
            let Some(node) = node.filter(|&node| asked.insert(node)) else {
                continue;
            };
            match ask_node(cluster, &broker) {
                Ok(Some(address)) => self.sources.push(Source {
                    address,
                    node: Some(node),
                }),
                Ok(None) => return,
                Err(problem) => self.problems.push(format!("node {node} {problem}")),
            }
        }
    }

    /// Reads each node's metrics after `wait_for_start` and again after `wait_for_end`. Each node has a thread, because
    /// one that does not answer would otherwise make the readings of the others late.
    pub fn measure(&self, wait_for_start: impl Fn() + Sync, wait_for_end: impl Fn() + Sync) -> NodeLoads {
        let measure_one = &|source: &Source| {
            wait_for_start();
            let first = source.read(&self.options)?;
            wait_for_end();
            Ok(source.read(&self.options)?.load_since(&first))
        };
        let mut loads = NodeLoads {
            nodes: Vec::new(),
            problems: self.problems.clone(),
        };
        thread::scope(|scope| {
            let threads: Vec<_> = self
                .sources
                .iter()
                .map(|source| scope.spawn(move || measure_one(source)))
                .collect();
            for thread in threads {
                match thread.join().expect("a thread for the metrics panicked") {
                    Ok(load) => loads.nodes.push(load),
                    Err(problem) => loads.problems.push(problem),
                }
            }
        });
        loads
    }
}

/// Returns where the broker's node serves HTTP, or `None` if the broker does not tell. An error completes "node N".
fn ask_node(cluster: &mut Cluster, broker: &Endpoint) -> Result<Option<HttpAddress>, String> {
    let connection = cluster
        .broker(broker.node_id)
        .map_err(|error| format!("was not asked: {error}"))?;
    let Some(bound) = cluster_info::http_address(connection, broker.node_id) else {
        return Ok(None);
    };
    let bound: SocketAddr = bound.parse().map_err(|_| "serves no HTTP")?;
    // Another host's loopback address would lead to whatever listens on that port of this host.
    if bound.ip().is_loopback() && !connection.is_on_this_host() {
        return Err(format!(
            "serves HTTP only on its own host; start it with --http 0.0.0.0:{}",
            bound.port()
        ));
    }
    let advertised = address_of(&broker.host, bound.port().into());
    Ok(Some(HttpAddress {
        connect_to: if bound.ip().is_unspecified() {
            advertised.clone()
        } else {
            bound.to_string()
        },
        certified_as: advertised,
    }))
}

impl Source {
    fn read(&self, options: &Options) -> Result<Reading, String> {
        let address = &self.address.connect_to;
        let text = client::http_get(&self.address, "/metrics", options).map_err(|error| error.to_string())?;
        let reading = Reading::parse(&text).ok_or_else(|| format!("{address} is not a Raudal node"))?;
        match self.node {
            Some(node) if node.to_string() != reading.node_id => Err(format!(
                "node {node} is not the one at {address}; name the addresses with --metrics"
            )),
            _ => Ok(reading),
        }
    }
}

/// A metric's name, and its labels as they are written between the braces.
type Series = (String, String);

/// One node's metrics at one moment.
struct Reading {
    time: Instant,
    node_id: String,
    values: BTreeMap<Series, f64>,
}

/// Returns the value of one label. The labels that are read here hold only numbers, so nothing in them is escaped.
fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"');
    labels.split(',').find_map(value)
}

impl Reading {
    /// Parses Prometheus's text format. Returns `None` unless the text comes from a Raudal node.
    fn parse(text: &str) -> Option<Self> {
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (name, labels) = series
                .trim_end_matches('}')
                .split_once('{')
                .unwrap_or((series, ""));
            Some(((name.to_owned(), labels.to_owned()), value.parse().ok()?))
        };
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let values: BTreeMap<Series, f64> = lines.filter_map(sample).collect();
        let (_, info) = values.keys().find(|(name, _)| name == "raudal_node_info")?;
        Some(Self {
            time: Instant::now(),
            node_id: label(info, "node_id")?.parse::<u16>().ok()?.to_string(),
            values,
        })
    }

    fn load_since(&self, earlier: &Self) -> NodeLoad {
        let rates = Rates {
            earlier,
            later: self,
            duration_s: (self.time - earlier.time).as_secs_f64(),
        };
        let shard_count = rates.of("raudal_shard_busy_seconds_total").count();
        let shard_load = |shard: usize| {
            let shard = shard.to_string();
            let share = |name| {
                let mut series = rates.of(name);
                let found = series.find(|(labels, _)| label(labels, "shard") == Some(&shard));
                found.map_or(0.0, |(_, rate)| rate.min(1.0))
            };
            ShardLoad {
                // A shard sleeps while its helper threads and the kernel's workers use its core.
                busy: share("raudal_shard_busy_seconds_total").max(core_share(
                    share("raudal_shard_cpu_seconds_total"),
                    rates.total("raudal_shard_cpu_seconds_total"),
                    rates.total("process_cpu_seconds_total"),
                )),
                journal_writing: share("raudal_journal_sync_duration_seconds_sum"),
                journal_push_back: share("raudal_journal_push_back_seconds_total"),
            }
        };
        let written_bytes_per_s = rates.total("raudal_journal_written_bytes_total")
            + rates.total("raudal_produced_bytes_total")
            + rates.total("raudal_replication_received_bytes_total");
        NodeLoad {
            node_id: self.node_id.clone(),
            shards: (0..shard_count).map(shard_load).collect(),
            disk_write_mb_per_s: written_bytes_per_s / 1e6,
            disk_read_mb_per_s: rates.total("raudal_cold_read_bytes_total") / 1e6,
            journal_sync: rates.sync_times("raudal_journal_sync_duration_seconds"),
            segment_sync: rates.sync_times("raudal_fsync_duration_seconds"),
        }
    }
}

/// How fast a node's counters grew between two readings.
struct Rates<'a> {
    earlier: &'a Reading,
    later: &'a Reading,
    duration_s: f64,
}

impl Rates<'_> {
    /// Returns the labels of each series of a metric, with its growth per second.
    fn of<'s>(&'s self, name: &'s str) -> impl Iterator<Item = (&'s str, f64)> {
        let from_name = self.later.values.range((name.to_owned(), String::new())..);
        from_name
            .take_while(move |(series, _)| series.0 == name)
            .map(|(series, later)| {
                let earlier = self.earlier.values.get(series).unwrap_or(&0.0);
                (series.1.as_str(), (later - earlier) / self.duration_s)
            })
    }

    fn total(&self, name: &str) -> f64 {
        self.of(name).map(|(_, rate)| rate).sum()
    }

    /// Summarises a histogram of durations over all shards.
    fn sync_times(&self, histogram: &str) -> Option<SyncTimes> {
        let per_s = Some(self.total(&format!("{histogram}_count"))).filter(|&per_s| per_s > 0.0)?;
        // The buckets are cumulative. The last has no finite bound, and is left out.
        let mut per_s_by_bound_us = BTreeMap::<u64, f64>::new();
        for (labels, rate) in self.of(&format!("{histogram}_bucket")) {
            let bound_s = label(labels, "le").and_then(|bound| bound.parse::<f64>().ok());
            if let Some(bound_s) = bound_s.filter(|bound_s| bound_s.is_finite()) {
                *per_s_by_bound_us
                    .entry((bound_s * 1e6).round() as u64)
                    .or_default() += rate;
            }
        }
        let p99_bucket = per_s_by_bound_us
            .into_iter()
            .find(|&(_, rate)| rate >= 0.99 * per_s);
        Some(SyncTimes {
            per_s,
            mean_ms: 1e3 * self.total(&format!("{histogram}_sum")) / per_s,
            p99_below_ms: p99_bucket.map_or(f64::INFINITY, |(bound_us, _)| bound_us as f64 / 1e3),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Returns the metrics of a node with two shards, whose counters are all proportional to `n`.
    fn reading(n: u32) -> Reading {
        let text = format!(
            "# HELP raudal_node_info Always 1.\n\
             raudal_node_info{{node_id=\"7\",version=\"1\"}} 1\n\
             raudal_shard_busy_seconds_total{{shard=\"0\"}} {n}\n\
             raudal_shard_busy_seconds_total{{shard=\"1\"}} {}\n\
             raudal_produced_bytes_total{{shard=\"0\"}} {n}000000\n\
             raudal_journal_written_bytes_total{{shard=\"1\"}} {n}000000\n\
             raudal_fsync_duration_seconds_sum {n}\n\
             raudal_fsync_duration_seconds_count {n}00\n\
             raudal_fsync_duration_seconds_bucket{{le=\"0.005\"}} {n}0\n\
             raudal_fsync_duration_seconds_bucket{{le=\"0.025\"}} {n}00\n\
             raudal_fsync_duration_seconds_bucket{{le=\"0.1\"}} {n}00\n\
             raudal_fsync_duration_seconds_bucket{{le=\"+Inf\"}} {n}00\n",
            3 * n
        );
        Reading::parse(&text).unwrap()
    }

    #[test]
    fn a_nodes_load_is_the_growth_of_its_counters() {
        let earlier = reading(5);
        let later = Reading {
            time: earlier.time + Duration::from_secs(4),
            ..reading(6)
        };
        let load = later.load_since(&earlier);
        assert_eq!(load.node_id, "7");
        assert_eq!(
            Vec::from_iter(load.shards.iter().map(|shard| shard.busy)),
            [0.25, 0.75]
        );
        assert_eq!(load.disk_write_mb_per_s, 0.5);
        assert!(load.journal_sync.is_none());
        let syncs = load.segment_sync.unwrap();
        assert_eq!(
            [syncs.per_s, syncs.mean_ms, syncs.p99_below_ms],
            [25.0, 10.0, 25.0]
        );
    }

    #[test]
    fn the_kernels_workers_count_for_the_shard_that_is_at_work() {
        let reading = |[process, first, second]: [f64; 3]| {
            let text = format!(
                "raudal_node_info{{node_id=\"7\"}} 1\n\
                 process_cpu_seconds_total {process}\n\
                 raudal_shard_busy_seconds_total{{shard=\"0\"}} {first}\n\
                 raudal_shard_busy_seconds_total{{shard=\"1\"}} {second}\n\
                 raudal_shard_cpu_seconds_total{{shard=\"0\"}} {first}\n\
                 raudal_shard_cpu_seconds_total{{shard=\"1\"}} {second}\n"
            );
            Reading::parse(&text).unwrap()
        };
        let earlier = reading([0.0; 3]);
        let later = Reading {
            time: earlier.time + Duration::from_secs(8),
            ..reading([8.0, 3.0, 1.0])
        };
        let shards = later.load_since(&earlier).shards;
        assert_eq!([shards[0].busy, shards[1].busy], [0.75, 0.25]);
    }

    #[test]
    fn another_programs_metrics_are_not_taken_for_a_nodes() {
        assert!(Reading::parse("up 1\n<html> }{ \n").is_none());
    }
}
