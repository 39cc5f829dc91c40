//! OffsetFetch: reads a group's committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use super::offsets::{Offsets, find_topic};
use super::record::CommittedOffset;
use super::{Coordinator, Group, Membership};
use crate::metadata::Image;
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex};
use crate::protocol::wire::{
    CommittedPartition, CommittedTopic, ErrorCode, OffsetFetchGroup, OffsetFetchTopic,
};

impl Coordinator {
    /// Returns the offsets of the requested partitions, or all of the group's offsets if the request has no list of
    /// topics. An unknown group is treated as one without offsets.
    pub fn fetch_offsets(
        &self,
        request: &OffsetFetchGroup,
        version: i16,
        image: &Image,
    ) -> Result<Vec<CommittedTopic>, ErrorCode> {
        let group = self.groups.get(request.group_id.as_str());
        if let Some(Group {
            membership: Membership::Consumer(consumer),
            ..
        }) = group
        {
            consumer.check_offset_fetch(request.member_id.as_deref(), request.member_epoch)?;
        }
        let no_offsets = Offsets::default();
        let offsets = group.map_or(&no_offsets, |group| &group.offsets);
        Ok(match &request.topics {
            Some(wanted) => fetch_named(offsets, wanted, version, image),
            None => fetch_all(offsets, image),
        })
    }
}

/// Returns every offset whose topic still exists.
fn fetch_all(offsets: &Offsets, image: &Image) -> Vec<CommittedTopic> {
    let mut topics = Vec::new();
    for (name, by_index) in &offsets.by_topic {
        let Some(topic) = image.topics.get(name.as_str()) else {
            continue;
        };
        let partitions: Vec<_> = by_index
            .iter()
            .filter(|(_, value)| value.belongs_to(Some(topic)))
            .map(|(&index, value)| partition_response(index, Ok(Some(value))))
            .collect();
        if !partitions.is_empty() {
            topics.push(CommittedTopic {
                name: name.clone(),
                topic_id: topic.id,
                partitions,
            });
        }
    }
    topics
}

/// Returns the offsets of the `wanted` partitions. A partition that is named repeatedly is answered once, so that a
/// small request cannot ask for a huge response.
fn fetch_named(
    offsets: &Offsets,
    wanted: &[OffsetFetchTopic],
    version: i16,
    image: &Image,
) -> Vec<CommittedTopic> {
    let mut answered = BTreeMap::<_, BTreeSet<_>>::new();
    let topics = wanted.iter().map(
        |OffsetFetchTopic {
             name,
             topic_id,
             partition_indexes,
         }| {
            let topic = find_topic(image, name, *topic_id, version);
            let answered = answered.entry((name, topic_id)).or_default();
            let unanswered = partition_indexes.iter().filter(|&&index| answered.insert(index));
            let partitions = unanswered.copied().map(PartitionIndex).map(|index| {
                let found = match topic {
                    Ok(topic) => Ok(offsets
                        .get(&topic.name, index)
                        .filter(|value| value.belongs_to(Some(topic)))),
                    Err(code @ ErrorCode::UNKNOWN_TOPIC_ID) => Err(code),
                    // An unknown topic name is not an error. Its partitions just have no offsets.
                    Err(_) => Ok(None),
                };
                partition_response(index, found)
            });
            CommittedTopic {
                name: name.clone(),
                topic_id: *topic_id,
                partitions: partitions.collect(),
            }
        },
    );
    topics.collect()
}

/// Builds one partition's part of the response. A partition without an offset gets -1.
fn partition_response(
    index: PartitionIndex,
    found: Result<Option<&CommittedOffset>, ErrorCode>,
) -> CommittedPartition {
    let value = found.unwrap_or_default();
    CommittedPartition {
        partition_index: index.0,
        committed_offset: value.map_or(Offset::NONE, |value| value.offset),
        committed_leader_epoch: value.map_or(LeaderEpoch::NONE, |value| value.leader_epoch),
        metadata: Some(value.map(|value| value.metadata.clone()).unwrap_or_default()),
        error_code: found.err().unwrap_or_default(),
    }
}
