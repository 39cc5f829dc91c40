//! Moves the cluster on to its next generation at regular times, as `storage/generation.rs` explains.

use std::time::Duration;

use super::works_for_cluster;
use crate::broker::state::Shard;
use crate::config::is_tiered;
use crate::metadata::controller::AdvanceStoreGeneration;
use crate::runtime::env::Env;
use crate::storage::bucket::Bucket;

/// A generation lasts this many times `remote.log.manager.task.interval.ms`, which is a minute by default.
const INTERVALS_PER_GENERATION: u32 = 60;

/// A generation's object is stored only when the generation ends. By then every node that is in touch with the
/// controller knows that generation, and does not take its object for a copy's.
pub(super) async fn advance_generations<E: Env>(shard: &Shard<E>, bucket: &Bucket<E>) {
    let interval = Duration::from_millis(shard.config.settings.remote_task_interval_ms);
    loop {
        E::sleep(interval * INTERVALS_PER_GENERATION).await;
        let image = shard.replicas.applied_image();
        let has_tiered_topic = || image.topics.values().any(|topic| is_tiered(&topic.overrides));
        if !works_for_cluster(shard, &image) || !has_tiered_topic() {
            continue;
        }
        let current = image.store_generation;
        drop(image);
        // The bucket logs its failures, and after any failure the next round tries again.
        if bucket.store_generation(current).await.is_ok() {
            let request = AdvanceStoreGeneration {
                current,
                next_random: E::random(),
            };
            let _ = shard.controller.call(&request).await;
        }
    }
}
