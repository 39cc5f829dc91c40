//! Walks a shard's replicas for their sizes and offsets, giving way to other tasks as it goes.

use std::sync::Arc;

use crate::broker::replicas::ReplicaManager;
use crate::broker::state::Traffic;
use crate::config::Settings;
use crate::protocol::ids::Offset;
use crate::runtime::env::Env;
use crate::storage::log::Storage;

/// How many partitions are passed between two looks at the clock.
const STRIDE: usize = 32;

#[derive(Default)]
pub struct ReplicaMetrics {
    /// Among the cluster's first `raudal.metrics.max.topics` by name, those that the shard has had to do with.
    pub topics: Vec<(Arc<str>, TopicMetrics)>,
    /// The first `raudal.metrics.max.partitions` that are online, by topic and index.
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
}

#[derive(Default)]
pub struct TopicMetrics {
    pub traffic: Traffic,
    pub size_bytes: u64,
}

pub struct PartitionMetrics {
    pub topic: Arc<str>,
    pub index: usize,
    pub leads: bool,
    pub size_bytes: u64,
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

impl ReplicaMetrics {
    pub(super) async fn collect<E: Env>(
        replicas: &ReplicaManager<E>,
        storage: &Storage<E>,
        settings: &Settings,
    ) -> Self {
        let image = replicas.applied_image();
        let findings = &storage.findings;
        let mut all = Self {
            scrubbed_bytes: findings.scrubbed_bytes.get(),
            repaired_bytes: findings.repaired_bytes.get(),
            damaged_ranges: findings.damaged_ranges.get(),
            ..Self::default()
        };
        for (rank, topic) in image.topics.values().enumerate() {
            let Ok(hosted) = replicas.topics().with_id(topic.id) else { continue };
            let online_before = all.online;
            let bytes_before = all.size_bytes;
            for (index, replica) in hosted.replicas().iter().enumerate() {
                if index % STRIDE == 0 {
                    E::yield_if_needed().await;
                }
                let Some(replica) = replica.as_ref().filter(|replica| replica.is_here()) else { continue };
                let Some(log) = replica.log() else {
                    all.offline += usize::from(!replica.is_changing());
                    continue;
                };
                let leads = replica.leads();
                let size_bytes = log.size_bytes();
                all.online += 1;
                all.damaged += usize::from(log.is_damaged());
                all.led += usize::from(leads);
                all.size_bytes += size_bytes;
                all.uncompacted_bytes += log.uncompacted_bytes();
                if all.replicas.len() < settings.metrics_max_partitions {
                    let start = log.start_offset();
                    let high_watermark = log.high_watermark();
                    let end = log.end_offset();
                    let topic = topic.name.clone();
                    all.replicas.push(PartitionMetrics {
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
            // A topic's counts must not fall when its last partition leaves the shard.
            let traffic = Traffic::clone(&hosted.traffic);
            let has_counts = traffic.produced.bytes.get() + traffic.fetched.bytes.get() > 0;
            if rank < settings.metrics_max_topics && (all.online > online_before || has_counts) {
                let size_bytes = all.size_bytes - bytes_before;
                all.topics.push((topic.name.clone(), TopicMetrics { traffic, size_bytes }));
            }
        }
        all
    }
}
