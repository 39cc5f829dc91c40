//! Describes for the audit trail what an administrative request would do to a group. Nothing here changes the group.

use std::sync::Arc;

use super::offset_commit::{check_size, reserve_room};
use super::offsets::{check_partition, find_topic};
use super::{Coordinator, Membership, OperationContext};
use crate::metadata::audit::{Action, Change, FieldChange, Kind};
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::{OffsetCommitRequest, OffsetDeleteRequest};

/// A commit that a client may make without being a member, and that would change some offsets.
pub struct OutsideCommit {
    /// The group's generation or epoch, which rises whenever members join, or `None` if it never had any.
    pub group_epoch: Option<i32>,
    moves: Vec<OffsetMove>,
}

struct OffsetMove {
    topic: Arc<str>,
    index: PartitionIndex,
    old: Option<Offset>,
    new: Offset,
}

impl OutsideCommit {
    /// Returns whether the commit moves any offset back.
    pub fn rewinds(&self) -> bool {
        (self.moves.iter()).any(|it| it.old.is_some_and(|old| it.new < old))
    }

    pub fn as_change(&self, group_id: &str, action: Action) -> Change {
        let fields = (self.moves.iter()).map(|it| offset_field(&it.topic, it.index, it.old, Some(it.new)));
        Change::new(Kind::Group, group_id, action).with_fields(fields)
    }
}

pub(super) fn offset_field(
    topic: &str,
    index: PartitionIndex,
    old: Option<impl ToString>,
    new: Option<Offset>,
) -> FieldChange {
    FieldChange::new(format!("{topic}-{index}"), old, new)
}

impl Coordinator {
    /// Describes [`Self::delete_group`], unless that would fail.
    pub fn describe_deletion(&self, id: &str) -> Option<Change> {
        let group = self
            .groups
            .get(id)
            .filter(|group| group.check_deletable().is_ok())?;
        let offsets = group.offsets.iter();
        let fields =
            offsets.map(|(topic, index, value)| offset_field(topic, index, Some(value.offset), None));
        Some(Change::new(Kind::Group, id, Action::Delete).with_fields(fields))
    }

    /// Describes [`Self::delete_offsets`], unless that would delete none.
    pub fn describe_offset_deletion(&self, request: &OffsetDeleteRequest) -> Option<Change> {
        let group = self.groups.get(request.group_id.as_str())?;
        let subscribed = group.subscribed_topics()?;
        let topics = (request.topics.iter()).filter(|topic| !subscribed.contains(&topic.name));
        let fields = topics.flat_map(|topic| {
            topic.partitions.iter().filter_map(|partition| {
                let index = PartitionIndex(partition.partition_index);
                let old = group.offsets.get(&topic.name, index)?.offset;
                Some(offset_field(&topic.name, index, Some(old), None))
            })
        });
        let change = Change::new(Kind::Group, &request.group_id, Action::DeleteOffsets);
        change.with_fields(fields).unless_empty()
    }

    /// Describes [`Self::commit_offsets`], if the commit is no member's and changes an offset. The offsets that would be
    /// refused are left out.
    pub fn describe_outside_commit(
        &self,
        request: &OffsetCommitRequest,
        version: i16,
        context: &OperationContext<'_>,
    ) -> Option<OutsideCommit> {
        if request.generation_id_or_member_epoch >= 0 || check_size(request).is_err() {
            return None;
        }
        let group = self.groups.get(request.group_id.as_str());
        if group.is_some_and(|group| group.has_members() || matches!(group.membership, Membership::Share(_)))
        {
            return None;
        }
        let mut moves = Vec::new();
        let mut free_bytes = context.free_bytes;
        for wanted in &request.topics {
            let topic = find_topic(context.image, &wanted.name, wanted.topic_id, version);
            for partition in &wanted.partitions {
                let index = PartitionIndex(partition.partition_index);
                let Ok(topic) = check_partition(topic, index) else {
                    continue;
                };
                let stored = group.and_then(|group| group.offsets.get(&topic.name, index));
                if reserve_room(partition, stored, context.settings, &mut free_bytes).is_err() {
                    continue;
                }
                let old = (stored.filter(|it| it.matches_topic_id(topic.id))).map(|it| it.offset);
                let new = partition.committed_offset;
                if old != Some(new) {
                    let topic = topic.name.clone();
                    moves.push(OffsetMove {
                        topic,
                        index,
                        old,
                        new,
                    });
                }
            }
        }
        let group_epoch = group.and_then(|group| match &group.membership {
            Membership::Classic(classic) => (!classic.is_blank()).then_some(classic.generation),
            Membership::Consumer(consumer) => Some(consumer.epoch),
            Membership::Share(_) => None,
        });
        (!moves.is_empty()).then_some(OutsideCommit { group_epoch, moves })
    }
}
