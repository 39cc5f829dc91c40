//! Finds what has changed between two images, like Kafka's `MetadataDelta`.
//!
//! An image shares with its predecessors whatever has not changed, and the search skips the shared parts. So its cost
//! depends on the size of the change, and not on the size of the cluster. Two images that share nothing, as after a
//! snapshot from the controller, are compared in full.

use std::sync::Arc;

use imbl::ordmap::DiffItem;

use super::{Image, Topic};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};

/// One topic that differs between two images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TopicChange<'a> {
    Created(&'a Arc<Topic>),
    /// The topic's settings or partitions have changed.
    Altered {
        before: &'a Arc<Topic>,
        after: &'a Arc<Topic>,
    },
    Deleted(&'a Arc<Topic>),
}

impl<'a> TopicChange<'a> {
    /// Returns the topic as of the later image, or as of the earlier one if it was deleted.
    pub fn topic(self) -> &'a Arc<Topic> {
        match self {
            Self::Created(topic) | Self::Altered { after: topic, .. } | Self::Deleted(topic) => topic,
        }
    }

    /// Returns the partitions that were added, changed or deleted, in ascending order.
    pub fn partitions(self) -> Vec<PartitionIndex> {
        match self {
            Self::Created(topic) | Self::Deleted(topic) => topic.indexes().collect(),
            Self::Altered { before, after } => after.partitions.differences_from(&before.partitions),
        }
    }
}

impl Image {
    /// Returns the topics that differ from those in `earlier`, in the order of their names. A topic that was deleted
    /// and created again under the same name appears twice, with the deletion first.
    pub fn topic_changes_since<'a>(&'a self, earlier: &'a Image) -> Vec<TopicChange<'a>> {
        let mut changes = Vec::new();
        for difference in earlier.topics.diff(&self.topics) {
            match difference {
                DiffItem::Add(_, topic) => changes.push(TopicChange::Created(topic)),
                DiffItem::Remove(_, topic) => changes.push(TopicChange::Deleted(topic)),
                DiffItem::Update {
                    old: (_, before),
                    new: (_, after),
                } => match before.id == after.id {
                    true => changes.push(TopicChange::Altered { before, after }),
                    false => changes.extend([TopicChange::Deleted(before), TopicChange::Created(after)]),
                },
            }
        }
        changes
    }

    /// Returns the partitions that were added, changed or deleted since `earlier`.
    pub fn partitions_changed_since(&self, earlier: &Image) -> Vec<TopicIdPartition> {
        let mut keys = Vec::new();
        for change in self.topic_changes_since(earlier) {
            let indexes = change.partitions().into_iter();
            keys.extend(indexes.map(|index| change.topic().key(index)));
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::metadata::{Partition, PartitionChange, Record, Replica, TopicCreation, TopicDeletion};
    use crate::protocol::ids::{NodeId, ShardId, Uuid};

    /// Creates or deletes a topic, or adds or changes one partition.
    fn change_at_random(image: &mut Image, random: &mut fastrand::Rng) {
        // Half of the changes go to one topic that is never deleted, so that it gets many partitions.
        let number = if random.bool() { 0 } else { random.usize(..600) };
        let name = format!("topic.{number}");
        let record: Record = match image.topics.get(name.as_str()) {
            None => {
                TopicCreation::new(Uuid(random.u128(..).to_be_bytes()), &name, &Default::default()).into()
            }
            Some(topic) if number > 0 && random.usize(..4) == 0 => TopicDeletion { id: topic.id }.into(),
            Some(topic) => {
                let count = topic.partitions.len();
                let replicas = (0..random.u16(1..4)).map(|node| Replica {
                    node: NodeId(node),
                    shard: ShardId(random.u16(..3)),
                });
                let partition = Partition {
                    replicas: replicas.collect(),
                    partition_epoch: random.i32(..),
                    ..Partition::default()
                };
                PartitionChange {
                    topic_id: topic.id,
                    index: PartitionIndex::at(random.usize(..=count + count / 4).min(count)),
                    partition,
                }
                .into()
            }
        };
        image.replay(&record).unwrap();
    }

    fn all_partitions(image: &Image) -> BTreeMap<TopicIdPartition, &Partition> {
        let by_topic = image.topics.values().map(|topic| {
            let partitions = topic.indexed_partitions();
            partitions.map(|(index, partition)| (topic.key(index), partition))
        });
        by_topic.flatten().collect()
    }

    fn assert_finds_the_changes(earlier: &Image, later: &Image) {
        let before = all_partitions(earlier);
        let after = all_partitions(later);
        let keys = before.keys().chain(after.keys()).copied();
        let expected: BTreeSet<_> = keys.filter(|key| before.get(key) != after.get(key)).collect();
        let mut found = later.partitions_changed_since(earlier);
        found.sort();
        assert_eq!(found, Vec::from_iter(expected));
    }

    #[test]
    fn the_changes_are_those_that_a_comparison_of_every_partition_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut image = Image::default();
        for _ in 0..200 {
            let earlier = image.clone();
            let count = if random.bool() { 1 } else { random.usize(..80) };
            (0..count).for_each(|_| change_at_random(&mut image, &mut random));
            assert_finds_the_changes(&earlier, &image);
        }
    }

    #[test]
    fn a_change_to_one_partition_copies_no_other_topic_or_partition() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut image = Image::default();
        (0..1000).for_each(|_| change_at_random(&mut image, &mut random));
        let earlier = image.clone();
        let topic = &earlier.topics["topic.0"];
        let index = PartitionIndex(20);
        let change = PartitionChange {
            topic_id: topic.id,
            index,
            partition: topic.partitions[0].clone(),
        };
        image.replay(&change.into()).unwrap();
        let before = all_partitions(&earlier);
        let mut copied = all_partitions(&image);
        copied.retain(|key, partition| !std::ptr::eq(*partition, before[key]));
        assert_eq!(Vec::from_iter(copied.into_keys()), [topic.key(index)]);
    }

    #[test]
    fn an_image_from_a_snapshot_has_the_same_indexes_and_only_its_real_changes() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut image = Image::default();
        (0..3000).for_each(|_| change_at_random(&mut image, &mut random));
        let mut restored = Image::default();
        for record in image.snapshot_records() {
            restored.replay(&record).unwrap();
        }
        assert_eq!(restored, image);
        assert_eq!(restored.topic_changes_since(&image), []);
        (0..50).for_each(|_| change_at_random(&mut restored, &mut random));
        assert_finds_the_changes(&image, &restored);
    }
}
