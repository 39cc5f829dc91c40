//! Reports each group's committed offsets, from which the metrics endpoint computes consumer lag.

use std::ops::Bound;
use std::sync::Arc;

use super::{Coordinator, Group, Membership};
use crate::metadata::Image;
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::protocol::wire::structs;

/// The longest group name in a report.
const MAX_NAME_BYTES: usize = 255;
/// The length of the tilde and the eight hexadecimal digits that end a shortened name.
const CHECKSUM_SUFFIX_BYTES: usize = 9;

structs! {
    /// One group's state, its number of members and its committed offsets.
    GroupOffsets { name: String, state: String, members: u32, topics: Vec<TopicOffsets> }
    /// A group's committed offsets in one topic.
    TopicOffsets { name: String, partitions: Vec<PartitionOffset> }
    /// A group's committed offset in one partition.
    #[derive(Copy)]
    PartitionOffset { index: PartitionIndex, committed: Offset }
    /// How much more a report of [`GroupOffsets`] may contain.
    #[derive(Copy)]
    GroupOffsetsLimits {
        /// The remaining rows. A group takes one row for each topic that it has offsets in, and at least one.
        rows: u32,
        /// The remaining offsets, in all groups together.
        offsets: u32,
    }
}

impl GroupOffsetsLimits {
    /// Deducts one group's rows and offsets. Returns `None`, and deducts nothing, if either does not fit.
    fn deduct(&mut self, topics: usize, offsets: usize) -> Option<()> {
        let rows = self.rows.checked_sub(topics.max(1).try_into().ok()?)?;
        let offsets = self.offsets.checked_sub(offsets.try_into().ok()?)?;
        *self = Self { rows, offsets };
        Some(())
    }

    /// Deducts the group's rows and offsets if they fit within the limits, and returns whether they did.
    pub fn try_deduct(&mut self, group: &GroupOffsets) -> bool {
        let offsets = group.topics.iter().map(|topic| topic.partitions.len()).sum();
        self.deduct(group.topics.len(), offsets).is_some()
    }
}

/// Cuts a name to [`MAX_NAME_BYTES`]. A name that was cut ends in a checksum of the whole name, so that groups with the
/// same prefix stay distinct.
pub fn shortened(name: &str) -> String {
    if name.len() <= MAX_NAME_BYTES {
        return name.to_owned();
    }
    let start = &name[..name.floor_char_boundary(MAX_NAME_BYTES - CHECKSUM_SUFFIX_BYTES)];
    format!("{start}~{:08x}", crc32fast::hash(name.as_bytes()))
}

/// Returns the start of the id for which `name` stands, if `name` may be the result of [`shortened`].
pub fn start_of_shortened(name: &str) -> Option<&str> {
    let (start, _) = name.rsplit_once('~')?;
    let was_cut = name.len() + char::MAX.len_utf8() > MAX_NAME_BYTES;
    (was_cut && name.len() - start.len() == CHECKSUM_SUFFIX_BYTES).then_some(start)
}

impl Coordinator {
    pub fn group_count(&self) -> usize {
        self.existing_groups().count()
    }

    /// Returns the first group id that follows `after`, with that group's offsets if they fit within `limits`. Returns
    /// `None` after the last group.
    pub fn offsets_of_next_group(
        &self,
        after: Option<&str>,
        image: &Image,
        limits: &mut GroupOffsetsLimits,
    ) -> Option<(Arc<str>, Option<GroupOffsets>)> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut following = self.groups.range::<str, _>((from, Bound::Unbounded));
        let (id, group) = following.find(|(_, group)| !group.is_blank())?;
        let by_topic = &group.offsets.by_topic;
        let offset_count = by_topic.values().map(|partitions| partitions.len()).sum();
        let fits = limits.deduct(by_topic.len(), offset_count).is_some();
        Some((id.clone(), fits.then(|| group.report_offsets(id, image))))
    }
}

impl Group {
    /// Returns the group's entry in a report. Negative offsets and those of deleted topics are left out.
    pub(super) fn report_offsets(&self, id: &str, image: &Image) -> GroupOffsets {
        let (state, members) = match &self.membership {
            Membership::Classic(classic) => (classic.state.name(), classic.members.len()),
            Membership::Consumer(consumer) => (consumer.state_name(), consumer.members.len()),
            Membership::Share(share) => (share.state_name(), share.members.len()),
        };
        let mut topics = Vec::new();
        for (name, offsets) in &self.offsets.by_topic {
            let topic = image.topics.get(name.as_str()).map(|topic| &**topic);
            let partitions: Vec<_> = offsets
                .iter()
                .filter(|(_, value)| value.belongs_to(topic) && value.offset >= Offset(0))
                .map(|(&index, value)| PartitionOffset {
                    index,
                    committed: value.offset,
                })
                .collect();
            if !partitions.is_empty() {
                topics.push(TopicOffsets {
                    name: name.clone(),
                    partitions,
                });
            }
        }
        GroupOffsets {
            name: shortened(id),
            state: state.to_owned(),
            members: members as u32,
            topics,
        }
    }
}
