//! Converts between sets of partitions and the lists by topic that requests and records use.

use std::collections::BTreeSet;

use crate::metadata::Image;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::consumer_protocol::NamedPartitions;
use crate::protocol::wire::{AssignedTopic, DescribedAssignment, TopicPartitions};

/// Returns the set of all partitions in `topics`.
pub fn flatten(topics: &[TopicPartitions]) -> BTreeSet<TopicIdPartition> {
    topics
        .iter()
        .flat_map(|topic| {
            topic.partitions.iter().map(|&index| TopicIdPartition {
                topic_id: topic.topic_id,
                index: PartitionIndex(index),
            })
        })
        .collect()
}

/// Groups partitions by topic id. The partitions must be sorted.
pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a TopicIdPartition>) -> Vec<TopicPartitions> {
    let mut topics: Vec<TopicPartitions> = Vec::new();
    for &TopicIdPartition { topic_id, index } in partitions {
        match topics.last_mut().filter(|last| last.topic_id == topic_id) {
            Some(last) => last.partitions.push(index.0),
            None => topics.push(TopicPartitions {
                topic_id,
                partitions: vec![index.0],
            }),
        }
    }
    topics
}

/// Groups sorted partitions by topic, for describing a member. Those of deleted topics are left out.
pub fn described<'a>(
    partitions: impl IntoIterator<Item = &'a TopicIdPartition>,
    image: &Image,
) -> DescribedAssignment {
    let topics = by_topic(partitions)
        .into_iter()
        .filter_map(|TopicPartitions { topic_id, partitions }| {
            Some(AssignedTopic {
                topic_id,
                topic_name: image.topic_by_id(topic_id)?.name.to_string(),
                partitions,
            })
        });
    DescribedAssignment {
        topic_partitions: topics.collect(),
    }
}

/// Groups sorted partitions by topic name, for the classic protocol. Those of deleted topics are left out.
pub fn with_topic_names<'a>(
    partitions: impl IntoIterator<Item = &'a TopicIdPartition>,
    image: &Image,
) -> Vec<NamedPartitions> {
    let topics = by_topic(partitions)
        .into_iter()
        .filter_map(|TopicPartitions { topic_id, partitions }| {
            Some(NamedPartitions {
                topic: image.topic_by_id(topic_id)?.name.to_string(),
                partitions,
            })
        });
    topics.collect()
}

/// Converts the classic protocol's partitions, which name their topics, to a set. Those of unknown topics are left out.
pub fn with_topic_ids(topics: &[NamedPartitions], image: &Image) -> BTreeSet<TopicIdPartition> {
    let mut partitions = BTreeSet::new();
    for listed in topics {
        if let Some(topic) = image.topics.get(listed.topic.as_str()) {
            partitions.extend(
                listed
                    .partitions
                    .iter()
                    .map(|&index| topic.key(PartitionIndex(index))),
            );
        }
    }
    partitions
}
