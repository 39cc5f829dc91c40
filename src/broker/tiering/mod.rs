//! A shard's work on the object store, like Kafka's `RemoteLogManager`. Leaders upload their batches, apply retention to
//! their remote segments and delete orphans. One shard of the cluster deletes the objects of deleted topics, and
//! counts the cluster's generations. None of them changes the store while the node may belong to a copy of the cluster.

mod deleted_topics;
mod generations;
mod progress;
mod remote_writer;
mod scheduler;
mod stats;
mod upload_memory;

use std::rc::Rc;

pub use progress::UploadProgress;
pub use stats::UploadStats;

use crate::broker::state::{Phase, Shard};
use crate::config::is_tiered;
use crate::metadata::{Image, Node};
use crate::protocol::ids::ShardId;
use crate::runtime::env::{Env, race};

/// Runs the shard's tiering tasks until it stops.
pub async fn run_tiering<E: Env>(shard: Rc<Shard<E>>) {
    let tasks = async {
        shard.lifecycle.reached(Phase::Serving).await;
        match shard.bucket.as_ref().zip(shard.remote_reader.clone()) {
            Some((bucket, reader)) => {
                let uploads = scheduler::Scheduler::new(&shard, bucket.clone(), reader).run();
                let deletions = deleted_topics::delete_objects_of_deleted_topics(&shard, bucket);
                let generations = generations::advance_generations(&shard, bucket);
                let confirmation = generations::confirm_sole_user(&shard, bucket);
                futures_util::future::join4(confirmation, uploads, deletions, generations).await;
            }
            None => warn_of_tiered_topics(&shard),
        }
    };
    race(tasks, shard.lifecycle.reached(Phase::Stopping)).await;
}

/// Returns whether this shard does the work that belongs to no partition. That is the first shard of the live node with
/// the lowest id.
fn works_for_cluster<E: Env>(shard: &Shard<E>, image: &Image) -> bool {
    let is_able = |node: &&Node| node.has_object_store && !node.is_fenced && !node.shards.is_empty();
    shard.id == ShardId(0)
        && (image.nodes.values().find(is_able)).is_some_and(|node| node.id == shard.config.node_id)
}

/// Logs an error if the node, which has no object store, is part of a cluster with tiered topics.
fn warn_of_tiered_topics<E: Env>(shard: &Shard<E>) {
    let image = shard.replicas.applied_image();
    if shard.id == ShardId(0)
        && let Some(topic) = image.topics.values().find(|topic| is_tiered(&topic.overrides))
    {
        tracing::error!(
            "topic '{}' is tiered, but this node was started without --object-store. It can neither upload records \
             nor serve the uploaded ones",
            topic.name
        );
    }
}
