//! Keeps retention and compaction paused for the partitions that a backup has yet to copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::cut::pause_cleanup;
use crate::client::Cluster;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};

pub(super) struct PausedLogs(Mutex<BTreeSet<TopicIdPartition>>);

impl PausedLogs {
    pub fn new(keys: impl Iterator<Item = TopicIdPartition>) -> Self {
        Self(Mutex::new(keys.collect()))
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<TopicIdPartition>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn remove(&self, key: TopicIdPartition) {
        self.lock().remove(&key);
    }

    /// Gives the logs a new pause of `duration` on all live replicas, since any of those may become the leader. A failure
    /// is no error, because a copy finds out by itself whether cleanup has taken anything from it.
    pub fn pause_for(&self, cluster: &mut Cluster, duration: Duration) {
        let Ok(metadata) = cluster.metadata(None) else {
            return;
        };
        let mut by_broker =
            BTreeMap::from_iter((metadata.brokers.iter()).map(|broker| (broker.node_id, Vec::new())));
        let paused = self.lock();
        for topic in &metadata.topics {
            for partition in &topic.partitions {
                let key = TopicIdPartition {
                    topic_id: topic.topic_id,
                    index: PartitionIndex(partition.partition_index),
                };
                for broker in partition.replica_nodes.iter().filter(|_| paused.contains(&key)) {
                    by_broker.entry(*broker).and_modify(|keys| keys.push(key));
                }
            }
        }
        drop(paused);
        for (broker, keys) in by_broker.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            let _ = pause_cleanup(cluster, broker, keys, duration);
        }
    }
}
