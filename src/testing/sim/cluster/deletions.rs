//! Sends DeleteRecords requests. A deletion must remove no more than was requested, and deleted records must never
//! return.

use super::scenario::TRIMMED;
use super::{Cluster, Partition, draw, milestones};
use crate::protocol::ids::Offset;
use crate::protocol::wire::*;

const PARTITION: Partition = Partition {
    topic: TRIMMED,
    index: 0,
};

/// The bounds on the partition's log start offset, which must end up between these two offsets.
#[derive(Clone, Copy, Default)]
pub struct Deletions {
    pub highest_acknowledged: Offset,
    pub highest_requested: Offset,
}

impl Cluster {
    /// Deletes the records before a random offset in the second half of the log, if the scenario has the topic
    /// [`TRIMMED`].
    pub(super) async fn delete_records(&self) -> Option<()> {
        if !self.scenario.partitions.contains(&PARTITION) {
            return None;
        }
        let mut leader = self.connect_to_leader(PARTITION).await?;
        let end = self.history.borrow().committed_end(PARTITION);
        let offset = Offset(draw(end.0 as usize / 2..end.0 as usize + 1) as i64);
        self.deletions.update(|bounds| Deletions {
            highest_requested: bounds.highest_requested.max(offset),
            ..bounds
        });
        let partitions = vec![PartitionToTrim {
            partition_index: PARTITION.index,
            offset,
        }];
        let topics = vec![TopicToTrim {
            name: TRIMMED.into(),
            partitions,
        }];
        let mut response = leader
            .call(&DeleteRecordsRequest {
                topics,
                timeout_ms: 2000,
            })
            .await?;
        if !response.topics.pop()?.partitions.pop()?.error_code.is_error() {
            milestones::record("records deleted", offset);
            self.deletions.update(|bounds| Deletions {
                highest_acknowledged: bounds.highest_acknowledged.max(offset),
                ..bounds
            });
        }
        Some(())
    }
}
