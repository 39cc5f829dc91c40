//! The coordinator's part of describing, altering and deleting a share group's start offsets.

use std::collections::BTreeSet;

use super::topics::no_room_in;
use super::{PartitionStatus, ShareGroup, ShareTopics};
use crate::coordinator::group::{Coordinator, OperationContext};
use crate::metadata::Image;
use crate::protocol::ids::{Offset, PartitionIndex, Uuid};
use crate::protocol::wire::{
    AlterShareGroupOffsetsRequest, AlteredSharePartition, AlteredShareTopic, ApiError,
    DeleteShareGroupOffsetsRequest, DeletedShareTopic, ErrorCode, ShareGroupToDescribe, ShareTopicToAlter,
};
use crate::util::lists::distinct;

/// What the coordinator knows of a group's start offsets in one topic.
pub struct ShareTopicStarts {
    pub name: String,
    /// This is `Uuid::NONE` if there is no such topic.
    pub id: Uuid,
    pub partitions: Vec<(PartitionIndex, PartitionStart)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionStart {
    /// Only the partition's leader knows the start offset.
    AtLeader,
    /// The leader has no current state of the group. The offset is the one that it will be given, or `Offset::NONE`.
    Known(Offset),
}

impl From<Option<PartitionStatus>> for PartitionStart {
    fn from(status: Option<PartitionStatus>) -> Self {
        match status {
            Some(PartitionStatus::Initialized) => Self::AtLeader,
            Some(PartitionStatus::Initializing(start)) => Self::Known(start),
            Some(PartitionStatus::Deleting) | None => Self::Known(Offset::NONE),
        }
    }
}

fn check_empty(share: &ShareGroup) -> Result<(), ApiError> {
    match share.members.is_empty() {
        true => Ok(()),
        false => Err(ErrorCode::NON_EMPTY_GROUP.because("the group has members; stop them first")),
    }
}

impl Coordinator {
    /// Returns the partitions that `wanted` names, or else all in which the group has state. An unknown group is treated
    /// as one without state.
    pub fn share_starts(&self, wanted: &ShareGroupToDescribe, image: &Image) -> Vec<ShareTopicStarts> {
        let no_topics = ShareTopics::default();
        let group = self.groups.get(wanted.group_id.as_str());
        let topics = group.map_or(&no_topics, |group| &group.share_topics);
        let Some(named) = &wanted.topics else {
            let all = topics.ids().into_iter().filter_map(|id| {
                let partitions = topics
                    .partitions(id)
                    .map(|(index, status)| (index, Some(status).into()));
                Some(ShareTopicStarts {
                    name: image.topic_by_id(id)?.name.to_string(),
                    id,
                    partitions: partitions.collect(),
                })
            });
            return all.filter(|topic| !topic.partitions.is_empty()).collect();
        };
        let named = named.iter().map(|wanted| {
            let topic = image.topics.get(wanted.topic_name.as_str());
            let indexes = wanted.partitions.iter().copied().map(PartitionIndex);
            let start_of = |index| topic.and_then(|topic| topics.status(topic.key(index))).into();
            ShareTopicStarts {
                name: wanted.topic_name.clone(),
                id: topic.map_or(Uuid::NONE, |topic| topic.id),
                partitions: indexes.map(|index| (index, start_of(index))).collect(),
            }
        });
        named.collect()
    }

    /// Handles AlterShareGroupOffsets, which creates the group if it does not exist.
    pub fn alter_share_offsets(
        &mut self,
        request: &AlterShareGroupOffsetsRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<Vec<AlteredShareTopic>, ApiError> {
        self.with_share_group(&request.group_id, true, context, |share, topics, context| {
            check_empty(share)?;
            let wanted: Vec<_> = distinct(&request.topics, |topic| &topic.topic_name).collect();
            let existing = (wanted.iter()).filter_map(|it| context.image.topics.get(it.topic_name.as_str()));
            let topics_bytes: usize = existing.map(|topic| topics.bytes_to_track(topic)).sum();
            let group_bytes = if share.epoch == 0 {
                request.group_id.len()
            } else {
                0
            };
            if group_bytes + topics_bytes > context.free_bytes {
                return Err(ErrorCode::POLICY_VIOLATION
                    .because("the group's shard has reached raudal.group.memory.bytes"));
            }
            share.raise_epoch(context);
            let altered = wanted
                .into_iter()
                .map(|wanted| alter_topic(wanted, topics, context));
            let altered = altered.collect();
            topics.request_sync(context);
            Ok(altered)
        })
    }

    /// Adds an error to the reply of [`Self::alter_share_offsets`] for each partition that has had no room for the group.
    pub fn report_full_partitions(&self, group_id: &str, altered: &mut [AlteredShareTopic]) {
        let Some(group) = self.groups.get(group_id) else {
            return;
        };
        for topic in altered {
            let full = BTreeSet::from_iter(group.share_topics.full_partitions(topic.topic_id));
            for partition in &mut topic.partitions {
                if let Some(&index) = full.get(&PartitionIndex(partition.partition_index)) {
                    partition.error_code = ErrorCode::POLICY_VIOLATION;
                    partition.error_message = Some(no_room_in(&topic.topic_name, index));
                }
            }
        }
    }

    /// Handles DeleteShareGroupOffsets.
    pub fn delete_share_offsets(
        &mut self,
        request: &DeleteShareGroupOffsetsRequest,
        context: &mut OperationContext<'_>,
    ) -> Result<Vec<DeletedShareTopic>, ApiError> {
        self.with_share_group(&request.group_id, false, context, |share, topics, context| {
            check_empty(share)?;
            let deleted = distinct(&request.topics, |topic| &topic.topic_name).map(|wanted| {
                let topic = context.image.topics.get(wanted.topic_name.as_str());
                let deleted_id = match topic.map(|topic| topic.id) {
                    None => Err("there is no such topic"),
                    Some(id) if topics.delete(id, context) => Ok(id),
                    Some(_) => Err("the group has no offsets in this topic"),
                };
                let error =
                    (deleted_id.err()).map(|reason| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(reason));
                let (error_code, error_message) = ApiError::parts(error);
                DeletedShareTopic {
                    topic_name: wanted.topic_name.clone(),
                    topic_id: deleted_id.unwrap_or(Uuid::NONE),
                    error_code,
                    error_message,
                }
            });
            let deleted = deleted.collect();
            topics.request_sync(context);
            Ok(deleted)
        })
    }
}

/// Sets the start offsets in one topic. A start offset of -1 has `share.auto.offset.reset` apply again.
fn alter_topic(
    wanted: &ShareTopicToAlter,
    topics: &mut ShareTopics,
    context: &mut OperationContext<'_>,
) -> AlteredShareTopic {
    let topic = context.image.topics.get(wanted.topic_name.as_str());
    let mut starts = Vec::new();
    let partitions = wanted.partitions.iter().map(|partition| {
        let index = PartitionIndex(partition.partition_index);
        let error = if topic.and_then(|topic| topic.partition(index)).is_none() {
            Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.into())
        } else if partition.start_offset < Offset::NONE {
            Some(ErrorCode::INVALID_REQUEST.because("the start offset is below -1"))
        } else {
            starts.push((index, partition.start_offset));
            None
        };
        let (error_code, error_message) = ApiError::parts(error);
        AlteredSharePartition {
            partition_index: index.0,
            error_code,
            error_message,
        }
    });
    let partitions = partitions.collect();
    if let Some(topic) = topic {
        topics.initialize(topic, &starts, context);
    }
    AlteredShareTopic {
        topic_name: wanted.topic_name.clone(),
        topic_id: topic.map_or(Uuid::NONE, |topic| topic.id),
        partitions,
    }
}
