//! Reports one group's members and committed offsets, for the dashboard.

use std::ops::Bound;
use std::sync::Arc;

use super::group_offsets::{TopicOffsets, shortened, start_of_shortened};
use super::{Coordinator, Group, Membership};
use crate::metadata::Image;
use crate::protocol::wire::{
    DecodeError, DescribedConsumerGroup, DescribedGroup, DescribedShareGroup, ErrorCode, Reader, Wire,
    Writer, one_of, structs,
};

/// The limits on a group that is reported, since its report is built without yielding.
const MAX_MEMBERSHIP_BYTES: usize = 16 << 20;
const MAX_OFFSETS: usize = 100_000;
/// The most ids with the same start that are compared with a shortened name.
const MAX_SIMILAR_IDS: usize = 100;

/// A Kafka structure in the encoding of `VERSION`. Messages between nodes have version 0, which lacks later fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InVersion<T, const VERSION: i16>(pub T);

impl<T: Wire, const VERSION: i16> Wire for InVersion<T, VERSION> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        let outer = std::mem::replace(&mut from.version, VERSION);
        let result = self.0.read(from);
        from.version = outer;
        result
    }

    fn write(&self, to: &mut Writer<'_>) {
        let outer = std::mem::replace(&mut to.version, VERSION);
        self.0.write(to);
        to.version = outer;
    }
}

type Classic = InVersion<DescribedGroup, 6>;
type Consumer = InVersion<DescribedConsumerGroup, 1>;
type Share = InVersion<DescribedShareGroup, 1>;

one_of!(
    /// A group's state and members, as the Kafka API for its protocol describes them.
    GroupDescription, "kind of group" {
        0 => Classic,
        1 => Consumer,
        2 => Share,
    }
);

structs! {
    /// One group's whole id, its members and its committed offsets.
    GroupDetails { id: String, description: GroupDescription, topics: Vec<TopicOffsets> }
}

impl Coordinator {
    /// Reports the group whose id is `name`, or is shortened to `name` in the listing of all groups.
    pub fn details(&self, name: &str, image: &Image) -> Result<GroupDetails, ErrorCode> {
        let found = self
            .groups
            .get_key_value(name)
            .filter(|(_, group)| !group.is_blank());
        let (id, group) =
            (found.or_else(|| self.group_shortened_to(name))).ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?;
        let offset_count: usize = group.offsets.by_topic.values().map(|offsets| offsets.len()).sum();
        if group.membership_bytes > MAX_MEMBERSHIP_BYTES || offset_count > MAX_OFFSETS {
            return Err(ErrorCode::MESSAGE_TOO_LARGE);
        }
        let description = match &group.membership {
            Membership::Classic(classic) => GroupDescription::Classic(InVersion(classic.describe())),
            Membership::Consumer(consumer) => GroupDescription::Consumer(InVersion(consumer.describe(image))),
            Membership::Share(share) => GroupDescription::Share(InVersion(share.describe(image))),
        };
        Ok(GroupDetails {
            id: id.to_string(),
            description,
            topics: group.report_offsets(id, image).topics,
        })
    }

    fn group_shortened_to(&self, name: &str) -> Option<(&Arc<str>, &Group)> {
        let start = start_of_shortened(name)?;
        (self
            .groups
            .range::<str, _>((Bound::Included(start), Bound::Unbounded)))
        .take_while(|(id, _)| id.starts_with(start))
        .take(MAX_SIMILAR_IDS)
        .find(|(id, _)| shortened(id) == name)
    }
}
