//! Deletes the objects of deleted topics. The metadata lists such a topic until that is done, so neither a crash nor an
//! outage of the object store leaves its objects behind.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::works_for_cluster;
use crate::broker::state::Shard;
use crate::metadata::controller::FinishRemoteDeletion;
use crate::protocol::ids::Uuid;
use crate::runtime::env::Env;
use crate::storage::bucket::Bucket;
use crate::storage::remote::{delete_dir, topic_dir};

/// How many of the usual intervals pass before the next attempt after a failure.
const INTERVALS_AFTER_FAILURE: u32 = 10;

/// A topic's directory is emptied twice, `log.retention.check.interval.ms` apart, because an upload that was under way
/// at the deletion may arrive after the first time.
pub(super) async fn delete_objects_of_deleted_topics<E: Env>(shard: &Shard<E>, bucket: &Bucket<E>) {
    let config = &shard.config;
    let interval = Duration::from_millis(config.settings.remote_task_interval_ms);
    let pause = Duration::from_millis(config.settings.retention_check_ms);
    let mut emptied_at = BTreeMap::<Uuid, Instant>::new();
    let has_work = || {
        let image = shard.replicas.applied_image();
        !image.remote_deletions.is_empty() && works_for_cluster(shard, &image)
    };
    loop {
        shard.replicas.image_applied.until(has_work).await;
        E::sleep(interval).await;
        let image = shard.replicas.applied_image();
        if !works_for_cluster(shard, &image) || !bucket.is_sole_user() {
            continue;
        }
        let topic_ids = image.remote_deletions.clone();
        drop(image);
        emptied_at.retain(|topic_id, _| topic_ids.contains(topic_id));
        for topic_id in topic_ids {
            let first_time = emptied_at.get(&topic_id).copied();
            if first_time.is_some_and(|at| E::now() < at + pause) {
                continue;
            }
            // In the wrong store the directory would be empty, and the deletion would seem finished.
            let emptying = async {
                bucket.claim().await?;
                delete_dir(bucket, topic_dir(topic_id)).await
            };
            if let Err(error) = emptying.await {
                tracing::warn!("cannot delete the objects of the deleted topic {topic_id} yet: {error}");
                shard.uploads.failures.update(|count| count + 1);
                E::sleep(interval * INTERVALS_AFTER_FAILURE).await;
            } else if first_time.is_none() {
                emptied_at.insert(topic_id, E::now());
            } else {
                // After a failure the topic stays listed, and the next round tries again.
                let _ = shard.controller.call(&FinishRemoteDeletion { topic_id }).await;
            }
        }
    }
}
