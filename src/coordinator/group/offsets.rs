//! Holds a group's committed offsets, and looks up the topics and partitions that offset requests name.

use std::collections::{BTreeMap, BTreeSet};

use super::OVERHEAD_BYTES;
use super::record::{Change, CommittedOffset};
use crate::metadata::{Image, Topic};
use crate::protocol::ids::{PartitionIndex, Uuid};
use crate::protocol::wire::ErrorCode;

/// The first version of both OffsetCommit and OffsetFetch that names topics by id.
pub const FIRST_OFFSETS_WITH_TOPIC_IDS: i16 = 10;
/// The estimated size of one offset, apart from its metadata.
pub const OFFSET_BYTES: usize = 128;

/// One group's committed offsets, by topic name and partition index.
#[derive(Default)]
pub struct Offsets {
    pub(super) by_topic: BTreeMap<String, BTreeMap<PartitionIndex, CommittedOffset>>,
    /// The topics that have entered or left `by_topic` since the coordinator last updated its index of groups by topic.
    pub(super) unindexed_topics: BTreeSet<String>,
    bytes: usize,
}

impl CommittedOffset {
    /// Returns an estimate of the memory that the offset takes.
    pub(super) fn bytes(&self) -> usize {
        OFFSET_BYTES + self.metadata.len()
    }

    /// Returns whether the offset was committed for the topic with this id. An offset that was stored without a topic
    /// id matches any.
    pub(super) fn matches_topic_id(&self, topic_id: Uuid) -> bool {
        self.topic_id == topic_id || self.topic_id == Uuid::NONE
    }

    /// Returns whether the offset belongs to `topic`, which is the topic, if any, that now has the name under which the
    /// offset is stored. An offset of a deleted topic does not belong to a new topic of the same name, unless the
    /// offset was stored without a topic id.
    pub(super) fn belongs_to(&self, topic: Option<&Topic>) -> bool {
        topic.is_some_and(|topic| self.matches_topic_id(topic.id))
    }
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.by_topic.len() * OVERHEAD_BYTES
    }

    pub fn get(&self, topic: &str, partition: PartitionIndex) -> Option<&CommittedOffset> {
        self.by_topic.get(topic)?.get(&partition)
    }

    /// Stores a partition's offset, or removes it if `value` is `None`.
    pub fn set(&mut self, topic: &str, partition: PartitionIndex, value: Option<CommittedOffset>) {
        let partitions = match self.by_topic.get_mut(topic) {
            Some(partitions) => partitions,
            None => {
                self.unindexed_topics.insert(topic.to_owned());
                self.by_topic.entry(topic.to_owned()).or_default()
            }
        };
        self.bytes += value.as_ref().map_or(0, CommittedOffset::bytes);
        let before = match value {
            Some(value) => partitions.insert(partition, value),
            None => partitions.remove(&partition),
        };
        self.bytes -= before.as_ref().map_or(0, CommittedOffset::bytes);
        if partitions.is_empty() {
            self.by_topic.remove(topic);
            self.unindexed_topics.insert(topic.to_owned());
        }
    }

    /// Returns each offset with its topic name and partition index.
    pub fn iter(&self) -> impl Iterator<Item = (&String, PartitionIndex, &CommittedOffset)> {
        self.by_topic.iter().flat_map(|(topic, partitions)| {
            partitions
                .iter()
                .map(move |(&index, value)| (topic, index, value))
        })
    }

    /// Returns a tombstone for each offset that `should_remove` selects. The offsets stay until those are applied.
    pub fn tombstones(&self, should_remove: impl Fn(&str, &CommittedOffset) -> bool) -> Vec<Change> {
        self.iter()
            .filter(|(topic, _, value)| should_remove(topic, value))
            .map(|(topic, partition, _)| Change::Offset(topic.clone(), partition, None))
            .collect()
    }
}

/// Looks up a request's topic by id or by name, depending on the request's version.
pub fn find_topic<'a>(image: &'a Image, name: &str, id: Uuid, version: i16) -> Result<&'a Topic, ErrorCode> {
    let found = match version {
        FIRST_OFFSETS_WITH_TOPIC_IDS.. => image.topic_by_id(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID),
        _ => image
            .topics
            .get(name)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    };
    found.map(AsRef::as_ref)
}

/// Returns the topic if it was found and has a partition with this index.
pub fn check_partition(topic: Result<&Topic, ErrorCode>, index: PartitionIndex) -> Result<&Topic, ErrorCode> {
    let topic = topic?;
    topic
        .partition(index)
        .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
    Ok(topic)
}
