//! Lists the partitions in which a share group has state, for a backup.

use super::{PartitionStatus, ShareTopics};
use crate::metadata::Image;
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::protocol::wire::structs;

structs! {
    ExportedShareGroup { id: String, partitions: Vec<ExportedSharePartition> }
    ExportedSharePartition {
        partition: TopicIdPartition,
        /// Whether the partition's leader has the group's state.
        is_at_leader: bool,
        /// Where the group starts if the leader has no state of it. With `Offset::NONE`, `share.auto.offset.reset` says.
        start_offset: Offset,
    }
}

impl ShareTopics {
    /// Returns the partitions in which the group has state, and those that have been added to their topics since.
    pub fn export(&self, image: &Image) -> Vec<ExportedSharePartition> {
        let mut exported = Vec::new();
        for topic in self.ids().into_iter().filter_map(|id| image.topic_by_id(id)) {
            let first_added = self.first_partition_count(topic);
            exported.extend(topic.indexes().filter_map(|index| {
                let partition = topic.key(index);
                let status = self.status(partition);
                let start_offset = match status {
                    Some(PartitionStatus::Initializing(start)) => start,
                    Some(PartitionStatus::Initialized) => Offset(0),
                    // A restored group could not tell that the partition was added later, and would skip its records.
                    _ if index.position() >= first_added => Offset(0),
                    _ => return None,
                };
                Some(ExportedSharePartition {
                    partition,
                    is_at_leader: status == Some(PartitionStatus::Initialized),
                    start_offset,
                })
            }));
        }
        exported
    }
}
