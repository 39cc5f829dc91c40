//! Prepares the data directory at start-up, once the node has current metadata and before any shard opens a log.

use std::sync::Arc;

use super::NodeError;
use crate::config::NodeConfig;
use crate::metadata::{Image, Topic};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::runtime::env::Env;
use crate::storage::log::{
    Assignment, InventoryEntry, add_journal_ends, clean_data_dir, load_inventories, partition_dir,
    remove_partitions_of,
};
use crate::storage::{SharedSync, journal};

/// Removes the directories of the partitions that were deleted or moved away while the node was down. A directory that
/// the metadata does not explain is renamed and kept for the operator. `stored_image` is the metadata that the node had
/// when it stopped.
pub async fn reconcile_data_dir<E: Env>(
    config: &NodeConfig,
    stored_image: &Image,
    image: &Image,
) -> Result<(), NodeError> {
    let dir = &config.data_dir;
    let has_replica = |topic: Option<&Arc<Topic>>, index: PartitionIndex| {
        let partition = topic.and_then(|topic| topic.partition(index));
        partition.is_some_and(|partition| partition.has_replica_on(config.node_id))
    };
    let removed = stored_image.topics.values().flat_map(|topic| {
        let is_removed = |&index: &PartitionIndex| {
            has_replica(Some(topic), index) && !has_replica(image.topic_by_id(topic.id), index)
        };
        let indexes: Vec<_> = topic.indexes().filter(is_removed).collect();
        indexes
            .into_iter()
            .map(|index| (partition_dir(dir, &topic.name, index), topic.id))
    });
    remove_partitions_of::<E>(dir, removed.collect()).await?;
    let assignment = |name: &str, index| match image.topics.get(name) {
        Some(topic) if has_replica(Some(topic), index) => {
            let was_assigned = has_replica(stored_image.topic_by_id(topic.id), index);
            if was_assigned {
                Assignment::Kept
            } else {
                Assignment::New
            }
        }
        _ => Assignment::Unknown,
    };
    Ok(clean_data_dir::<E>(dir, assignment).await?)
}

/// Replays the previous run's journals into the partitions that the node still has. Returns the inventory, which says
/// how far each log is known to have reached.
pub async fn replay_journals<E: Env>(
    config: &NodeConfig,
    image: &Image,
    shard_count: u16,
) -> Result<Arc<[InventoryEntry]>, NodeError> {
    let dir = &config.data_dir;
    let dir_if_assigned = |TopicIdPartition { topic_id, index }| {
        let topic = image.topic_by_id(topic_id)?;
        let is_assigned = topic.partition(index)?.has_replica_on(config.node_id);
        is_assigned.then(|| partition_dir(dir, &topic.name, index))
    };
    let max_open_files = config.open_files_per_shard * usize::from(shard_count);
    let journal_ends = Box::pin(journal::replay::<E>(
        dir,
        shard_count,
        max_open_files,
        SharedSync::open(config).await,
        &dir_if_assigned,
    ))
    .await?;
    let mut inventory = load_inventories::<E>(dir, shard_count).await?;
    add_journal_ends(&mut inventory, journal_ends);
    Ok(inventory.into_values().collect())
}
