//! Prepares the data directories at start-up, once the node has current metadata and before any shard opens a log.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::NodeError;
use super::locating::{identify_dirs, locate_replicas, tolerate};
use crate::config::NodeConfig;
use crate::metadata::{Image, Topic};
use crate::protocol::ids::{NodeId, Offset, PartitionIndex, TopicIdPartition};
use crate::runtime::env::{Disk, DiskError};
use crate::storage::SharedSync;
use crate::storage::dirs::{DataDir, DataDirs, DirIndex, Home};
use crate::storage::journal::{self, LogId, ReplayError};
use crate::storage::log::{
    Assignment, InventoryEntry, add_journal_ends, clean_data_dir, load_inventories, partition_dir,
    remove_partitions_of,
};

/// Cleans each data directory, finds the one that holds each replica, and replays the last run's journals. Returns the
/// inventory, which says how far each log is known to have reached. `stored_image` is the metadata that the node had when
/// it stopped.
///
/// A directory that cannot be prepared is taken offline, unless it holds the metadata.
pub async fn recover_data_dirs<D: Disk>(
    config: &NodeConfig,
    dirs: &DataDirs,
    stored_image: &Image,
    image: &Image,
    shard_count: u16,
) -> Result<Vec<InventoryEntry>, NodeError> {
    identify_dirs::<D>(config, dirs).await?;
    for dir in dirs.online() {
        tolerate(
            dir,
            reconcile::<D>(&dir.path, config.node_id, stored_image, image).await,
        )?;
    }
    let mut inventory = load_inventories::<D>(&config.data_dir, shard_count).await?;
    let moved_from = locate_replicas::<D>(config.node_id, dirs, &inventory, stored_image, image).await?;
    for dir in dirs.online() {
        let replayed = replay_journals::<D>(config, dirs, dir, &moved_from, image, shard_count).await;
        add_journal_ends(&mut inventory, tolerate(dir, replayed)?);
    }
    for entry in inventory.values_mut() {
        if let Some(id) = dirs.online_home(entry.key()).and_then(DataDir::id) {
            entry.directory = id;
        }
    }
    Ok(inventory.into_values().collect())
}

/// Removes the directories of the partitions that were deleted or moved away while the node was down. A directory that
/// the metadata does not explain is renamed and kept for the operator.
async fn reconcile<D: Disk>(
    dir: &Path,
    node: NodeId,
    stored_image: &Image,
    image: &Image,
) -> Result<(), DiskError> {
    let has_replica = |topic: Option<&Arc<Topic>>, index: PartitionIndex| {
        let partition = topic.and_then(|topic| topic.partition(index));
        partition.is_some_and(|partition| partition.has_replica_on(node))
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
    remove_partitions_of::<D>(dir, removed.collect()).await?;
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
    clean_data_dir::<D>(dir, assignment).await
}

/// Replays the journals in `dir` into the partitions that were in `dir` when the node stopped, and that it still has.
/// `moved_from` lists the partitions that an operator has since moved by hand. Returns the ends of the logs whose
/// directories are lost.
async fn replay_journals<D: Disk>(
    config: &NodeConfig,
    dirs: &DataDirs,
    dir: &DataDir,
    moved_from: &BTreeMap<TopicIdPartition, DirIndex>,
    image: &Image,
    shard_count: u16,
) -> Result<Vec<(LogId, Offset)>, ReplayError> {
    let dir_if_assigned = |key: TopicIdPartition| {
        let topic = image.topic_by_id(key.topic_id)?;
        if !topic.partition(key.index)?.has_replica_on(config.node_id) {
            return None;
        }
        if dirs.placement().home(key).is_none() {
            // A power cut has taken the log's directory, and the replay creates it again.
            dirs.placement().set_home(key, Home::In(dir.index));
        }
        let home = dirs.online_home(key)?;
        let written_in = moved_from.get(&key).unwrap_or(&home.index);
        (*written_in == dir.index).then(|| partition_dir(&home.path, &topic.name, key.index))
    };
    Box::pin(journal::replay::<D>(
        &dir.path,
        shard_count,
        config.open_files_per_shard * usize::from(shard_count),
        SharedSync::open_dir(config, &dir.path).await,
        &dir_if_assigned,
    ))
    .await
}
