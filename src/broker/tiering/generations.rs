//! Moves the cluster through its generations, and learns from them when a node that has started may change the object
//! store. `storage/generation.rs` explains both.

use std::time::Duration;

use super::works_for_cluster;
use crate::broker::state::{MetadataCache, Shard};
use crate::config::is_tiered;
use crate::metadata::Image;
use crate::metadata::controller::AdvanceStoreGeneration;
use crate::protocol::ids::{ShardId, Uuid};
use crate::runtime::env::Env;
use crate::storage::bucket::{Bucket, StoreUser};
use crate::storage::generation::StoreGeneration;

const CHECKS_PER_GENERATION: u32 = 10;

impl StoreUser for MetadataCache {
    fn cluster_id(&self) -> Uuid {
        self.borrow_published_image().cluster_id
    }

    fn generation(&self) -> StoreGeneration {
        self.borrow_published_image().store_generation
    }

    fn has_remote_segments(&self) -> bool {
        let image = self.borrow_published_image();
        let mut partitions = image.topics.values().flat_map(|topic| &topic.partitions);
        partitions.any(|partition| partition.tiered.as_ref().is_some_and(|tiered| !tiered.is_empty()))
    }
}

/// Returns whether any node may have something to write or to delete in the object store.
fn uses_store(image: &Image) -> bool {
    !image.remote_deletions.is_empty()
        || image.topics.values().any(|topic| {
            is_tiered(&topic.overrides)
                || topic
                    .partitions
                    .iter()
                    .any(|partition| partition.tiered.is_some())
        })
}

/// Waits until no copy of the cluster can be using the store, and tells `bucket`. Call this as soon as the shard is
/// serving. Its metadata is then at least as new as its own registration.
pub(super) async fn confirm_sole_user<E: Env>(shard: &Shard<E>, bucket: &Bucket<E>) {
    let length = Duration::from_millis(shard.config.settings.remote_generation_ms);
    // A cluster without topics shares no objects with an original, because its later topics get ids of their own.
    if !shard.metadata.borrow_published_image().topics.is_empty() {
        let at_start = shard.metadata.generation();
        while !shard.metadata.generation().excludes_copies_of(at_start) {
            E::sleep(length / CHECKS_PER_GENERATION).await;
        }
    }
    bucket.confirm_sole_user();
}

/// A generation's object is stored only when the generation ends. By then every node that is in touch with the
/// controller knows that generation, and does not take its object for a copy's.
pub(super) async fn advance_generations<E: Env>(shard: &Shard<E>, bucket: &Bucket<E>) {
    if shard.id != ShardId(0) {
        return;
    }
    let length = Duration::from_millis(shard.config.settings.remote_generation_ms);
    let mut current = shard.metadata.generation();
    // An original stays ahead by this much, even if its copy starts just after a generation has begun.
    let mut began = E::now() + length / 2;
    loop {
        E::sleep(length / CHECKS_PER_GENERATION).await;
        let image = shard.metadata.published_image();
        if image.store_generation != current {
            (current, began) = (image.store_generation, E::now());
        }
        // The other nodes step in later, so that one node that cannot reach the store does not stop their uploads.
        let lengths = if works_for_cluster(shard, &image) { 1 } else { 3 };
        if E::now() < began + length * lengths {
            continue;
        }
        let is_needed = uses_store(&image);
        drop(image);
        // The bucket logs its failures, and after any failure the next round tries again.
        if is_needed && bucket.store_generation(current).await.is_ok() {
            let request = AdvanceStoreGeneration {
                current,
                next_random: E::random(),
            };
            let _ = shard.controller.call(&request).await;
        }
        began = E::now();
    }
}
