//! Describes for the audit trail what a request would do to a share group's start offsets. Only the partitions' leaders
//! know the present ones, so the caller passes those in as `old`.

use std::collections::{BTreeMap, BTreeSet};

use crate::coordinator::group::audit::offset_field;
use crate::coordinator::group::{Coordinator, Group, Membership};
use crate::metadata::Image;
use crate::metadata::audit::{Action, Change, FieldChange, Kind};
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest, SharePartitionOffset, ShareTopicOffsets,
};

/// Returns a partition's start offset as the trail shows it.
fn start_text(partition: &SharePartitionOffset) -> String {
    match partition.start_offset {
        _ if partition.error_code.is_error() => "unknown".to_owned(),
        Offset::NONE => "not started".to_owned(),
        offset => offset.to_string(),
    }
}

/// Returns a field for the removal of each start offset in `topics`.
pub fn removed_share_offsets<'a>(
    topics: impl IntoIterator<Item = &'a ShareTopicOffsets>,
) -> impl Iterator<Item = FieldChange> {
    topics.into_iter().flat_map(|topic| {
        topic.partitions.iter().map(|partition| {
            let index = PartitionIndex(partition.partition_index);
            offset_field(&topic.topic_name, index, Some(start_text(partition)), None)
        })
    })
}

fn is_empty_share_group(group: &Group) -> bool {
    matches!(group.membership, Membership::Share(_)) && !group.has_members()
}

impl Coordinator {
    /// Describes [`Self::alter_share_offsets`], unless that would set no offset. Setting the present offset again is a
    /// change too, since the group then forgets its acknowledgements beyond that offset.
    pub fn describe_share_reset(
        &self,
        request: &AlterShareGroupOffsetsRequest,
        old: &[ShareTopicOffsets],
        image: &Image,
    ) -> Option<Change> {
        let group = self.groups.get(request.group_id.as_str());
        if group.is_some_and(|group| !group.is_blank() && !is_empty_share_group(group)) {
            return None;
        }
        let mut old_starts = BTreeMap::new();
        for topic in old {
            let starts = topic.partitions.iter();
            old_starts.extend(starts.map(|it| ((&topic.topic_name, it.partition_index), it)));
        }
        let old_starts = &old_starts;
        let fields = request.topics.iter().flat_map(|topic| {
            let name = &topic.topic_name;
            topic.partitions.iter().filter_map(move |wanted| {
                let index = PartitionIndex(wanted.partition_index);
                let old = old_starts.get(&(name, index.0)).copied().map(start_text);
                (image.has_partition(name, index) && wanted.start_offset >= Offset::NONE)
                    .then(|| offset_field(name, index, old, Some(wanted.start_offset)))
            })
        });
        let change = Change::new(Kind::Group, &request.group_id, Action::ResetOffsets);
        change.with_fields(fields).unless_empty()
    }

    /// Describes [`Self::delete_share_offsets`], unless that would delete none.
    pub fn describe_share_offset_deletion(
        &self,
        request: &DeleteShareGroupOffsetsRequest,
        old: &[ShareTopicOffsets],
        image: &Image,
    ) -> Option<Change> {
        let group = self
            .groups
            .get(request.group_id.as_str())
            .filter(|group| is_empty_share_group(group))?;
        // The group may have gained state since `old` was read, so its topics decide whether there is a change.
        let deleted: BTreeSet<_> = (request.topics.iter())
            .filter_map(|wanted| image.topics.get(wanted.topic_name.as_str()))
            .filter(|topic| group.share_topics.partitions(topic.id).next().is_some())
            .map(|topic| topic.id)
            .collect();
        let fields = removed_share_offsets(old.iter().filter(|topic| deleted.contains(&topic.topic_id)));
        let change = Change::new(Kind::Group, &request.group_id, Action::DeleteOffsets);
        (!deleted.is_empty()).then(|| change.with_fields(fields))
    }
}
