//! Finds out at start-up which data directory holds each replica, and which replicas were on a disk that is gone.
//!
//! The inventory decides. It is kept with the metadata and names each log's directory by an id, which an empty disk in
//! the same place does not have.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::NodeError;
use crate::config::NodeConfig;
use crate::metadata::{DataDirError, Image, MetaProperties};
use crate::protocol::ids::{NodeId, Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::runtime::env::{At, Disk};
use crate::storage::dirs::{DataDir, DataDirs, DirIndex, Home};
use crate::storage::log::{
    InventoryEntry, parse_dir_name, partition_dir, read_topic_id, remove_partitions_of, set_aside,
};

/// Takes `dir` offline after an error, so that the node starts without it. An error in the directory with the metadata
/// is passed on.
pub fn tolerate<T: Default, F: Display>(dir: &DataDir, outcome: Result<T, F>) -> Result<T, F> {
    match outcome {
        Err(error) if !dir.holds_metadata => {
            dir.fail(error);
            Ok(T::default())
        }
        outcome => outcome,
    }
}

/// Reads the id of each online directory, or gives it one if it is empty, and measures its free space.
pub async fn identify_dirs<D: Disk>(config: &NodeConfig, dirs: &DataDirs) -> Result<(), DataDirError> {
    for dir in dirs.online() {
        if dir.holds_metadata {
            dir.set_id(Uuid::NONE);
        } else if let Some(own) = MetaProperties::load::<D>(&config.data_dir, config.node_id).await? {
            match own.claim_further_dir::<D>(&dir.path).await {
                Ok(id) => match dirs.with_id(id) {
                    None => dir.set_id(id),
                    Some(original) => {
                        return Err(DataDirError::Copy {
                            dir: dir.path.clone(),
                            original: original.path.clone(),
                        });
                    }
                },
                Err(error @ (DataDirError::Disk(_) | DataDirError::FileMissing { .. })) => dir.fail(error),
                Err(error) => return Err(error),
            }
        }
        if dirs.has_several()
            && let Ok(space) = D::space(&dir.path).await
        {
            dirs.placement().note_space(dir.index, space);
        }
    }
    Ok(())
}

/// Records the home of each replica that `image` assigns to `node` and that is not new, and resumes the moves that the
/// last run did not finish. Returns the replicas that an operator has moved by hand, each with its former directory.
pub async fn locate_replicas<D: Disk>(
    node: NodeId,
    dirs: &DataDirs,
    inventory: &BTreeMap<TopicIdPartition, InventoryEntry>,
    stored_image: &Image,
    image: &Image,
) -> Result<BTreeMap<TopicIdPartition, DirIndex>, NodeError> {
    let mut found = list_partition_dirs::<D>(dirs, image).await?;
    let is_any_offline = dirs.all().iter().any(|dir| !dir.is_online());
    let mut moved_from = BTreeMap::new();
    for topic in image.topics.values() {
        for (index, _) in topic
            .indexed_partitions()
            .filter(|(_, state)| state.has_replica_on(node))
        {
            let key = topic.key(index);
            let copies = found.remove(&key).unwrap_or_default();
            let entry = inventory.get(&key);
            let was_assigned = || {
                stored_image
                    .partition(key)
                    .is_some_and(|state| state.has_replica_on(node))
            };
            let home = match entry.map(|entry| (entry, dirs.with_id(entry.directory))) {
                Some((_, None)) => Home::Absent,
                // A log that has never been synced may have lost its directory in a power cut. A copy elsewhere is then
                // an old one.
                Some((entry, Some(listed))) if copies.contains(&listed.index) || entry.end == Offset(0) => {
                    Home::In(listed.index)
                }
                Some((_, Some(listed))) => match only_copy::<D>(dirs, &copies, &topic.name, key).await? {
                    Some(dir) => {
                        moved_from.insert(key, listed.index);
                        Home::In(dir)
                    }
                    None => Home::In(listed.index),
                },
                None if copies.len() > 1 => Home::In(
                    only_copy::<D>(dirs, &copies, &topic.name, key)
                        .await?
                        .unwrap_or(copies[0]),
                ),
                None if copies.len() == 1 => Home::In(copies[0]),
                None if is_any_offline && was_assigned() => Home::Absent,
                None => continue,
            };
            let destination = entry.and_then(|entry| Some(dirs.with_id(entry.moves_to?)?.index));
            if let Some(to) = destination {
                dirs.placement().request_move(key, to, 0);
            }
            let has_original = copies.iter().any(|dir| Home::In(*dir) == home);
            dirs.placement().set_home(key, home);
            for dir in copies
                .into_iter()
                .filter(|dir| Home::In(*dir) != home)
                .map(|dir| dirs.get(dir))
            {
                let copy = partition_dir(&dir.path, &topic.name, index);
                if has_original && destination == Some(dir.index) {
                    // The move had completed this copy, but was not committed. It begins again.
                    let removed = remove_partitions_of::<D>(&dir.path, vec![(copy.clone(), topic.id)]).await;
                    tolerate(dir, removed)?;
                    if D::list_dir(&copy).await.is_err() {
                        continue;
                    }
                }
                let why = "is an old copy, since the replica is now in another data directory";
                tolerate(dir, set_aside::<D>(&copy, why).await)?;
            }
        }
    }
    Ok(moved_from)
}

/// Returns the data directories that have a directory named after each partition. A node with one data directory need
/// not look.
async fn list_partition_dirs<D: Disk>(
    dirs: &DataDirs,
    image: &Image,
) -> Result<BTreeMap<TopicIdPartition, Vec<DirIndex>>, NodeError> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for dir in dirs.online().filter(|_| dirs.has_several()) {
        for entry in tolerate(dir, D::list_dir(&dir.path).await.at("list", &dir.path))? {
            if let Some((name, number)) = parse_dir_name(&entry.name)
                && let Some(topic) = image.topics.get(name)
                && entry.name == format!("{name}-{number}")
                && number < topic.partitions.len()
            {
                found
                    .entry(topic.key(PartitionIndex::at(number)))
                    .or_default()
                    .push(dir.index);
            }
        }
    }
    Ok(found)
}

/// Returns the one of `copies` that has the partition's topic id, if any has. Fails if several have.
async fn only_copy<D: Disk>(
    dirs: &DataDirs,
    copies: &[DirIndex],
    topic: &str,
    key: TopicIdPartition,
) -> Result<Option<DirIndex>, NodeError> {
    let path_in = |dir| partition_dir(&dirs.get(dir).path, topic, key.index);
    let mut only = None;
    for &dir in copies {
        if tolerate(dirs.get(dir), read_topic_id::<D>(&path_in(dir)).await)? == Some(key.topic_id)
            && let Some(other) = only.replace(dir)
        {
            return Err(NodeError::TwoCopies(path_in(other), path_in(dir)));
        }
    }
    Ok(only)
}
