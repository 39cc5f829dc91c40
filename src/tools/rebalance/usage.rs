//! Reads how large and how busy each partition is, from the brokers that hold it.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{Layout, Partition, node_of};
use crate::client::{ClientError, Cluster, PartitionName};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::SizedPartition;

/// A partition's size and traffic. A figure that is unknown is 0 for every partition, so that it has no influence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The size of the largest replica.
    pub size_bytes: f64,
    pub written_bytes_per_second: f64,
    pub fetched_bytes_per_second: f64,
}

/// The figures that a broker did not report, and that the rebalancing plan must therefore ignore.
#[derive(Debug, thiserror::Error)]
pub enum MissingUsage {
    #[error("broker {0} does not report traffic, so the plan weighs only the partitions' number and sizes")]
    Traffic(BrokerId),
    #[error("broker {0} does not report sizes and traffic, so the plan only counts partitions: {1}")]
    Everything(BrokerId, ClientError),
}

type Replicas = BTreeMap<PartitionName, SizedPartition>;

impl Layout {
    /// Fills in each partition's usage, as far as the brokers tell it.
    pub fn read_usage(&mut self, cluster: &mut Cluster) -> Option<MissingUsage> {
        let holders: BTreeSet<_> = (self.partitions.iter())
            .flat_map(|partition| partition.replicas.iter().chain(&partition.removing))
            .copied()
            .filter(|&broker| self.node(node_of(broker)).is_ok_and(|node| node.is_live))
            .collect();
        let mut answers = Vec::new();
        for broker in holders {
            match cluster.broker_usage(broker) {
                Ok(usage) => answers.push((broker, usage.replicas)),
                Err(error) => return Some(MissingUsage::Everything(broker, error)),
            }
        }
        self.set_usage(&answers)
    }

    /// Combines the brokers' answers. If one of them lacks the traffic, as that of an older release does, all traffic is
    /// left out, because that broker would otherwise look idle and get the busiest partitions.
    pub(super) fn set_usage(&mut self, answers: &[(BrokerId, Replicas)]) -> Option<MissingUsage> {
        let silent = answers.iter().find(|(_, replicas)| {
            replicas
                .values()
                .any(|replica| replica.written_bytes_per_second < 0)
        });
        for (broker, replicas) in answers {
            for (name, replica) in replicas {
                let Ok(index) = self
                    .partitions
                    .binary_search_by(|partition| partition.name.cmp(name))
                else {
                    continue;
                };
                let Partition { leader, usage, .. } = &mut self.partitions[index];
                usage.size_bytes = usage.size_bytes.max(replica.partition_size as f64);
                if silent.is_some() {
                    continue;
                }
                usage.fetched_bytes_per_second += replica.fetched_bytes_per_second.max(0) as f64;
                // Only the leader's figure counts, because a follower that is catching up writes faster than producers.
                if *leader == Some(*broker) {
                    usage.written_bytes_per_second = replica.written_bytes_per_second as f64;
                }
            }
        }
        silent.map(|&(broker, _)| MissingUsage::Traffic(broker))
    }
}
