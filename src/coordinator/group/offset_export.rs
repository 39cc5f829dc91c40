//! Lists the committed offsets of all groups, and the partitions of share groups, in pages for a backup.

use std::ops::Bound;

use super::{Coordinator, ExportedShareGroup};
use crate::metadata::Image;
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::protocol::wire::structs;

/// A page ends with the group that takes it to about this size in memory.
const PAGE_BYTES: usize = 1 << 20;

structs! {
    /// The offsets of consecutive groups. Groups that have none are left out.
    OffsetsPage {
        groups: Vec<ExportedGroup>,
        /// The id after which the next page starts, or `None` if this page is the last.
        last_id: Option<String>,
    } + { 0 => share_groups: Vec<ExportedShareGroup> [0..] }
    ExportedGroup { id: String, offsets: Vec<ExportedOffset> }
    ExportedOffset { partition: TopicIdPartition, offset: Offset, metadata: String }
}

impl Coordinator {
    /// Returns the page of groups whose ids follow `after`, and an estimate of its size. It lacks the offsets of open
    /// transactions and of deleted topics.
    pub fn export_offsets(&self, after: Option<&str>, image: &Image) -> (OffsetsPage, usize) {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut page = OffsetsPage::default();
        let mut bytes = 0;
        for (id, group) in self.groups.range::<str, _>((from, Bound::Unbounded)) {
            let offsets = group.offsets.iter().filter_map(|(name, index, value)| {
                let topic = image.topics.get(name.as_str())?;
                value.matches_topic_id(topic.id).then(|| ExportedOffset {
                    partition: topic.key(index),
                    offset: value.offset,
                    metadata: value.metadata.clone(),
                })
            });
            let offsets: Vec<_> = offsets.collect();
            if !offsets.is_empty() {
                let id = id.to_string();
                page.groups.push(ExportedGroup { id, offsets });
            }
            let partitions = group.share_topics.export(image);
            if !partitions.is_empty() {
                let id = id.to_string();
                page.share_groups.push(ExportedShareGroup { id, partitions });
            }
            bytes += super::OVERHEAD_BYTES + id.len() + group.offsets.bytes() + group.share_topics.bytes();
            if bytes >= PAGE_BYTES {
                page.last_id = Some(id.to_string());
                break;
            }
        }
        (page, bytes)
    }
}
