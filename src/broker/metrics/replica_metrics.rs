//! Collects the sizes and offsets of a shard's replicas, and lets other tasks run while it does.

use std::sync::Arc;
use std::time::Duration;

use crate::broker::state::{Shard, Traffic};
use crate::broker::tiering::UploadProgress;
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::runtime::env::Env;

/// How many partitions are visited between two checks whether other tasks should run.
const PARTITIONS_PER_YIELD: usize = 32;

/// A snapshot of a shard's replicas. The counts and sums cover all of them, even where the lists are cut short.
#[derive(Default)]
pub struct ReplicaMetrics {
    /// The topics that have an online replica or past traffic on this shard. Only the cluster's first
    /// `raudal.metrics.max.topics` topics by name are considered.
    pub topics: Vec<(Arc<str>, TopicMetrics)>,
    /// The first `raudal.metrics.max.partitions` online replicas, ordered by topic and partition.
    pub replicas: Vec<PartitionMetrics>,
    pub online: usize,
    pub offline: usize,
    pub damaged: usize,
    pub scrubbed_bytes: u64,
    pub repaired_bytes: u64,
    pub damaged_ranges: u64,
    pub led: usize,
    pub size_bytes: u64,
    pub uncompacted_bytes: u64,
    /// This field and the next two cover the tiered partitions that the shard leads.
    pub remote_bytes: u64,
    pub unuploaded_bytes: u64,
    pub longest_overdue_upload: Duration,
}

#[derive(Default)]
pub struct TopicMetrics {
    pub traffic: Traffic,
    pub size_bytes: u64,
}

pub struct PartitionMetrics {
    pub topic: Arc<str>,
    pub index: PartitionIndex,
    pub leads: bool,
    pub size_bytes: u64,
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

impl ReplicaMetrics {
    pub(super) async fn collect<E: Env>(shard: &Shard<E>) -> Self {
        let (replicas, storage, settings) = (&shard.replicas, &shard.storage, &shard.config.settings);
        let image = replicas.applied_image();
        let damage_stats = &storage.damage_stats;
        let mut metrics = Self {
            scrubbed_bytes: damage_stats.scrubbed_bytes.get(),
            repaired_bytes: damage_stats.repaired_bytes.get(),
            damaged_ranges: damage_stats.damaged_ranges.get(),
            ..Self::default()
        };
        for (rank, topic) in image.topics.values().enumerate() {
            let Ok(local_topic) = replicas.topics().with_id(topic.id) else {
                continue;
            };
            let online_before = metrics.online;
            let bytes_before = metrics.size_bytes;
            for (index, replica) in PartitionIndex::enumerate(local_topic.replicas()) {
                if index.position().is_multiple_of(PARTITIONS_PER_YIELD) {
                    E::yield_if_needed().await;
                }
                let Some(replica) = replica.as_ref().filter(|replica| replica.is_assigned_here()) else {
                    continue;
                };
                let Some(log) = replica.log() else {
                    metrics.offline += usize::from(!replica.is_changing());
                    continue;
                };
                let leads = replica.leads();
                let size_bytes = log.size_bytes();
                metrics.online += 1;
                metrics.damaged += usize::from(log.is_damaged());
                metrics.led += usize::from(leads);
                metrics.size_bytes += size_bytes;
                metrics.uncompacted_bytes += log.uncompacted_bytes();
                if let Some(uploads) = UploadProgress::of(shard, replica) {
                    metrics.remote_bytes += uploads.remote_bytes;
                    metrics.unuploaded_bytes += uploads.unuploaded_bytes;
                    metrics.longest_overdue_upload = metrics
                        .longest_overdue_upload
                        .max(uploads.overdue.unwrap_or_default());
                }
                if metrics.replicas.len() < settings.metrics_max_partitions {
                    let start = log.start_offset();
                    let high_watermark = log.high_watermark();
                    let end = log.end_offset();
                    let topic = topic.name.clone();
                    metrics.replicas.push(PartitionMetrics {
                        topic,
                        index,
                        leads,
                        size_bytes,
                        start,
                        high_watermark,
                        end,
                    });
                }
            }
            // Keep reporting a topic whose last partition has left the shard, or the node's counters for it would fall.
            let traffic = Traffic::clone(&local_topic.traffic);
            let has_counts = traffic.produced.bytes.get() + traffic.fetched.bytes.get() > 0;
            if rank < settings.metrics_max_topics && (metrics.online > online_before || has_counts) {
                let size_bytes = metrics.size_bytes - bytes_before;
                metrics
                    .topics
                    .push((topic.name.clone(), TopicMetrics { traffic, size_bytes }));
            }
        }
        metrics
    }
}
