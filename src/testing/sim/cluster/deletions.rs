//! Uses DeleteRecords. It must remove no more than it was asked to, and what it has removed must never come back.

use super::scenario::TRIMMED;
use super::{Cluster, Partition, draw, milestones};
use crate::protocol::ids::Offset;
use crate::protocol::wire::*;

const PARTITION: Partition = Partition { topic: TRIMMED, index: 0 };

/// The bounds of the partition's start offset.
#[derive(Clone, Copy, Default)]
pub struct Deletions {
    pub highest_acknowledged: Offset,
    pub highest_requested: Offset,
}

impl Cluster {
    pub(super) async fn delete_records(&self) -> Option<()> {
        if !self.scenario.partitions.contains(&PARTITION) {
            return None;
        }
        let mut leader = self.connect_to_leader(PARTITION).await?;
        let end = self.ledger.borrow().committed_end(PARTITION);
        let offset = Offset(draw(end.0 as usize / 2..end.0 as usize + 1) as i64);
        self.deletions.update(|it| Deletions { highest_requested: it.highest_requested.max(offset), ..it });
        let partitions = vec![PartitionToTrim { partition_index: PARTITION.index, offset }];
        let topics = vec![TopicToTrim { name: TRIMMED.into(), partitions }];
        let mut response = leader.call(&DeleteRecordsRequest { topics, timeout_ms: 2000 }).await?;
        if !response.topics.pop()?.partitions.pop()?.error_code.is_error() {
            milestones::note("records deleted", offset);
            self.deletions
                .update(|it| Deletions { highest_acknowledged: it.highest_acknowledged.max(offset), ..it });
        }
        Some(())
    }
}
