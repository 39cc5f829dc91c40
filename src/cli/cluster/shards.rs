//! Reads and prints each shard's load, for `raudal cluster status`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use crate::cli::text::{cell, write_table};
use crate::client::{BrokerUsage, Cluster};
use crate::protocol::ids::{BrokerId, ShardId};
use crate::protocol::wire::SizedPartition;
use crate::tools::rebalance::layout::Layout;
use crate::util::words::format_size;

/// One shard's load. Its fields are the JSON output. A figure is `None` if the shard has not reported it.
#[derive(Default, Serialize)]
pub struct ShardStatus {
    pub broker: i32,
    node: u16,
    shard: u16,
    leaders: usize,
    replicas: usize,
    size_bytes: Option<u64>,
    written_bytes_per_second: Option<u64>,
    fetched_bytes_per_second: Option<u64>,
    cpu_percent: Option<u32>,
}

/// Returns the shards of the live nodes, with the figures that the metadata gives.
pub fn count_replicas(layout: &Layout) -> Vec<ShardStatus> {
    let mut shards = BTreeMap::new();
    for node in layout.nodes.iter().filter(|node| node.is_live) {
        for shard in 0..node.shards as u16 {
            let status = ShardStatus {
                broker: BrokerId::of(node.id, ShardId(shard)).0,
                node: node.id.0,
                shard,
                ..ShardStatus::default()
            };
            shards.insert(Some((node.id, ShardId(shard))), status);
        }
    }
    for partition in &layout.partitions {
        for &broker in partition.replicas.iter().chain(&partition.removing) {
            if let Some(shard) = shards.get_mut(&broker.split()) {
                shard.replicas += 1;
                shard.leaders += usize::from(partition.leader == Some(broker));
            }
        }
    }
    shards.into_values().collect()
}

impl ShardStatus {
    /// Asks the shard for the figures that only it knows. If it does not answer, they stay unknown.
    pub fn read_usage(&mut self, cluster: &mut Cluster) {
        let Ok(BrokerUsage {
            replicas,
            cpu_percent,
        }) = cluster.broker_usage(BrokerId(self.broker))
        else {
            return;
        };
        // A broker of an older release reports its traffic as negative.
        let total = |figure: fn(&SizedPartition) -> i64| {
            (replicas.values()).try_fold(0, |sum: u64, replica| {
                sum.checked_add(figure(replica).try_into().ok()?)
            })
        };
        self.size_bytes = total(|replica| replica.partition_size);
        self.written_bytes_per_second = total(|replica| replica.written_bytes_per_second);
        self.fetched_bytes_per_second = total(|replica| replica.fetched_bytes_per_second);
        self.cpu_percent = cpu_percent;
    }
}

pub fn write_shards(shards: &[ShardStatus], out: &mut impl Write) -> io::Result<()> {
    let size = |bytes: Option<u64>, per: &str| cell(bytes.map(|bytes| format_size(bytes as f64) + per));
    let rows = shards.iter().map(|shard| {
        [
            shard.broker.to_string(),
            shard.node.to_string(),
            shard.shard.to_string(),
            shard.leaders.to_string(),
            shard.replicas.to_string(),
            size(shard.size_bytes, ""),
            size(shard.written_bytes_per_second, "/s"),
            size(shard.fetched_bytes_per_second, "/s"),
            cell(shard.cpu_percent.map(|percent| format!("{percent}%"))),
        ]
    });
    let headings = [
        "BROKER", "NODE", "SHARD", "LEADERS", "REPLICAS", "SIZE", "WRITTEN", "FETCHED", "CPU",
    ];
    write_table(headings, rows, out)
}
