//! Names what kept a run from going faster, or from answering sooner.

use serde::Serialize;

use super::node_metrics::{NodeLoad, ShardLoad};

/// A thread or a disk that is busy for more than this share of the time cannot do much more.
pub const SATURATED: f64 = 0.9;
/// A journal that holds writes back for this share of the time is waiting for the disk, and not just for a burst.
const PUSH_BACK: f64 = 0.05;
/// A journal whose writes are in flight for this share of the time paces the producers. It never reaches
/// [`SATURATED`], because the shard needs time between two writes to gather the next group.
const JOURNAL_WRITING: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Quota,
    Generator,
    Core,
    Disk,
    Network,
    Unknown,
}

#[derive(Clone, Serialize)]
pub struct Limit {
    pub resource: Resource,
    /// The evidence and the remedy, in words.
    pub reason: String,
}

/// The figures of a run that show its limit.
pub struct Evidence<'a> {
    pub throttled_replies: u64,
    /// The share of the time for which the generator's busiest thread was busy.
    pub generator_busy: f64,
    pub nodes: &'a [NodeLoad],
    /// Whether the metrics of some of the cluster's nodes could not be read.
    pub lacks_nodes: bool,
    /// The rate of the consumers, if they and not the producers were the slow side.
    pub slow_consumers_mb_per_s: Option<f64>,
}

fn limit(resource: Resource, reason: impl Into<String>) -> Limit {
    Limit {
        resource,
        reason: reason.into(),
    }
}

/// The shard on which some share of the time is highest.
struct Peak {
    share: f64,
    shard: String,
}

impl Evidence<'_> {
    /// Returns the limit of a run that went as fast as it could.
    pub fn throughput_limit(&self) -> Limit {
        self.saturated_resource()
            .or_else(|| match self.slow_consumers_mb_per_s {
                Some(mb_per_s) => self.waiting_for_reads(mb_per_s),
                None => self.waiting_for_syncs(),
            })
            .unwrap_or_else(|| {
                let reason = "the network: no core or disk was saturated, so either a link is full, or its round trip \
                              needs more connections";
                self.unless_unmeasured(limit(Resource::Network, reason))
            })
    }

    /// Returns the cause of the latency of a run that held its rate, but took `latency_ms` where less was wanted.
    pub fn latency_limit(&self, latency_ms: f64) -> Limit {
        let slow_sync = |node: &NodeLoad| {
            let syncs = node.journal_sync.as_ref().or(node.segment_sync.as_ref())?;
            let reason = format!(
                "the disk: the p99 of node {}'s syncs was up to {} ms",
                node.node_id, syncs.p99_below_ms
            );
            // A record can wait for two syncs: the one that is in flight when it arrives, and its own.
            (2.0 * syncs.p99_below_ms >= latency_ms).then(|| limit(Resource::Disk, reason))
        };
        self.saturated_resource()
            .or_else(|| self.nodes.iter().find_map(slow_sync))
            .unwrap_or_else(|| {
                let reason = "nothing that stands out: no core or disk was saturated, and the usual sync was quick; \
                              the latency over time shows whether there were single stalls";
                self.unless_unmeasured(limit(Resource::Unknown, reason))
            })
    }

    /// Returns the first resource that was used to the full. The nodes come before the generator, because a faster
    /// generator would gain nothing against a saturated node.
    fn saturated_resource(&self) -> Option<Limit> {
        if self.throttled_replies > 0 {
            let reason = format!("a quota: {} replies were throttled", self.throttled_replies);
            return Some(limit(Resource::Quota, reason));
        }
        if let Some(Peak { share, shard }) = self.peak_above(PUSH_BACK, |load| load.journal_push_back) {
            let reason = format!(
                "the disk: {shard} held writes back {:.0}% of the time, to let the disk catch up",
                share * 100.0
            );
            return Some(limit(Resource::Disk, reason));
        }
        if let Some(Peak { share, shard }) = self.peak_above(SATURATED, |load| load.busy) {
            let reason = format!(
                "a core: {shard} was {:.0}% busy; use larger batches, or more shards and partitions",
                share * 100.0
            );
            return Some(limit(Resource::Core, reason));
        }
        (self.generator_busy > SATURATED).then(|| {
            let reason = format!(
                "the generator: a thread was {:.0}% busy, so give it more --cpus",
                self.generator_busy * 100.0
            );
            limit(Resource::Generator, reason)
        })
    }

    fn waiting_for_syncs(&self) -> Option<Limit> {
        let Peak { share, shard } = self.peak_above(JOURNAL_WRITING, |load| load.journal_writing)?;
        let reason = format!(
            "the disk: {shard} waited for a sync {:.0}% of the time; more --connections would share each sync",
            share * 100.0
        );
        Some(limit(Resource::Disk, reason))
    }

    fn waiting_for_reads(&self, consumed_mb_per_s: f64) -> Option<Limit> {
        let read_mb_per_s: f64 = self.nodes.iter().map(|node| node.disk_read_mb_per_s).sum();
        let reason = format!("the disk: {read_mb_per_s:.0} MB/s were not in the page cache");
        (read_mb_per_s > consumed_mb_per_s / 2.0).then(|| limit(Resource::Disk, reason))
    }

    fn peak_above(&self, threshold: f64, share_of: fn(&ShardLoad) -> f64) -> Option<Peak> {
        let peaks = self.nodes.iter().flat_map(|node| {
            node.shards.iter().enumerate().map(move |(index, load)| Peak {
                share: share_of(load),
                shard: format!("shard {index} of node {}", node.node_id),
            })
        });
        peaks
            .filter(|peak| peak.share > threshold)
            .max_by(|one, other| one.share.total_cmp(&other.share))
    }

    /// Returns `conclusion`, which was reached by ruling the nodes out, unless a node has no metrics to rule it out.
    fn unless_unmeasured(&self, conclusion: Limit) -> Limit {
        if self.nodes.is_empty() || self.lacks_nodes {
            let reason = "the cluster or the network; telling them apart needs every node's metrics";
            limit(Resource::Unknown, reason)
        } else {
            conclusion
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::node_metrics::SyncTimes;
    use super::*;

    fn node(busy: f64, journal_writing: f64, journal_push_back: f64) -> NodeLoad {
        let loaded = ShardLoad {
            busy,
            journal_writing,
            journal_push_back,
        };
        NodeLoad {
            node_id: "3".to_owned(),
            shards: vec![ShardLoad::default(), loaded],
            journal_sync: Some(SyncTimes {
                p99_below_ms: 10.0,
                ..SyncTimes::default()
            }),
            ..NodeLoad::default()
        }
    }

    fn evidence(generator_busy: f64, nodes: &[NodeLoad]) -> Evidence<'_> {
        Evidence {
            throttled_replies: 0,
            generator_busy,
            nodes,
            lacks_nodes: false,
            slow_consumers_mb_per_s: None,
        }
    }

    #[test]
    fn the_saturated_resource_is_the_limit() {
        let limit = |generator_busy, node| evidence(generator_busy, &[node]).throughput_limit().resource;
        assert_eq!(limit(0.95, node(0.5, 0.9, 0.0)), Resource::Generator);
        assert_eq!(limit(0.95, node(0.97, 0.9, 0.0)), Resource::Core);
        assert_eq!(limit(0.3, node(0.5, 0.2, 0.3)), Resource::Disk);
        assert_eq!(limit(0.3, node(0.2, 0.8, 0.0)), Resource::Disk);
        assert_eq!(limit(0.1, node(0.1, 0.1, 0.0)), Resource::Network);
        let reason = evidence(0.0, &[node(0.97, 0.0, 0.0)]).throughput_limit().reason;
        assert!(reason.contains("shard 1 of node 3 was 97% busy"), "{reason}");
    }

    #[test]
    fn without_metrics_the_network_is_not_blamed() {
        assert_eq!(evidence(0.1, &[]).throughput_limit().resource, Resource::Unknown);
    }

    #[test]
    fn a_node_without_metrics_may_be_the_limit() {
        let nodes = [node(0.1, 0.1, 0.0)];
        let evidence = Evidence {
            lacks_nodes: true,
            ..evidence(0.1, &nodes)
        };
        assert_eq!(evidence.throughput_limit().resource, Resource::Unknown);
    }

    #[test]
    fn slow_consumers_are_blamed_on_reads_and_not_on_syncs() {
        let limit = |disk_read_mb_per_s| {
            let nodes = [NodeLoad {
                disk_read_mb_per_s,
                ..node(0.2, 0.8, 0.0)
            }];
            let evidence = Evidence {
                slow_consumers_mb_per_s: Some(100.0),
                ..evidence(0.1, &nodes)
            };
            evidence.throughput_limit().resource
        };
        assert_eq!([limit(0.0), limit(90.0)], [Resource::Network, Resource::Disk]);
    }

    #[test]
    fn the_disk_is_blamed_for_a_latency_only_if_its_syncs_explain_it() {
        let nodes = [node(0.2, 0.8, 0.0)];
        let causes = [15.0, 80.0].map(|latency_ms| evidence(0.1, &nodes).latency_limit(latency_ms).resource);
        assert_eq!(causes, [Resource::Disk, Resource::Unknown]);
    }
}
