//! Holds the offsets that were committed in a transaction, until the transaction's marker commits or aborts them.

use std::collections::BTreeMap;

use super::offsets::Offsets;
use super::record::CommittedOffset;
use super::{Coordinator, OVERHEAD_BYTES, OperationContext};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, ProducerId};
use crate::protocol::wire::{CommittedTopic, ErrorCode};

/// One group's offsets whose transactions are still open.
///
/// If two commits name the same partition, the one that is later in the log wins, whichever transaction ends first.
/// Compaction keeps only the later record, so any other rule would give a different offset after a reload.
#[derive(Default)]
pub struct PendingOffsets {
    /// Each partition's pending commits, in the order of the log. A producer has at most one.
    by_partition: BTreeMap<TopicPartition, Vec<PendingCommit>>,
    bytes: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TopicPartition {
    topic: String,
    index: PartitionIndex,
}

struct PendingCommit {
    producer_id: ProducerId,
    value: CommittedOffset,
}

fn bytes_of(commits: &[PendingCommit]) -> usize {
    commits
        .iter()
        .map(|commit| OVERHEAD_BYTES + commit.value.metadata.len())
        .sum()
}

impl PendingOffsets {
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    /// Returns an estimate of the memory that the pending offsets take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a producer's offset, which replaces any that the same producer has pending for the partition.
    pub fn add(
        &mut self,
        topic: &str,
        index: PartitionIndex,
        producer_id: ProducerId,
        value: CommittedOffset,
    ) {
        let commits = self
            .by_partition
            .entry(TopicPartition {
                topic: topic.to_owned(),
                index,
            })
            .or_default();
        self.bytes -= bytes_of(commits);
        commits.retain(|commit| commit.producer_id != producer_id);
        commits.push(PendingCommit { producer_id, value });
        self.bytes += bytes_of(commits);
    }

    /// Drops a partition's pending offsets, because a plain commit or a tombstone follows them in the log.
    pub fn supersede(&mut self, topic: &str, index: PartitionIndex) {
        if self.is_empty() {
            return;
        }
        if let Some(commits) = self.by_partition.remove(&TopicPartition {
            topic: topic.to_owned(),
            index,
        }) {
            self.bytes -= bytes_of(&commits);
        }
    }

    /// Removes a producer's pending offsets. If its transaction `commits`, they move to `offsets`.
    pub fn end_transaction(&mut self, producer_id: ProducerId, commits: bool, offsets: &mut Offsets) {
        self.by_partition.retain(|partition, pending| {
            let Some(position) = pending
                .iter()
                .position(|commit| commit.producer_id == producer_id)
            else {
                return true;
            };
            self.bytes -= bytes_of(pending);
            let ended = pending.remove(position);
            if commits {
                // The commits that are earlier in the log can no longer win.
                pending.drain(..position);
                offsets.set(&partition.topic, partition.index, Some(ended.value));
            }
            self.bytes += bytes_of(pending);
            !pending.is_empty()
        });
    }
}

impl Coordinator {
    /// Commits or aborts a producer's pending offsets in all groups. This writes no records, because the transaction's
    /// marker is in the log already.
    pub fn end_transaction(
        &mut self,
        producer_id: ProducerId,
        commits: bool,
        context: &mut OperationContext<'_>,
    ) {
        for id in self.groups_by_producer.remove(&producer_id).unwrap_or_default() {
            self.with_group(&id, context, |group, _| {
                group
                    .pending_offsets
                    .end_transaction(producer_id, commits, &mut group.offsets)
            });
        }
    }

    /// For each partition in `topics` that has a pending commit, replaces the offset with `UNSTABLE_OFFSET_COMMIT`.
    /// This serves an OffsetFetch that requires stable offsets, whose client then retries until the transaction has
    /// ended.
    pub fn withhold_unstable(
        &self,
        group_id: &str,
        topics: &mut [CommittedTopic],
        context: &OperationContext<'_>,
    ) {
        let Some(group) = self
            .groups
            .get(group_id)
            .filter(|group| !group.pending_offsets.is_empty())
        else {
            return;
        };
        for topic in topics {
            let name = match context.image.topic_by_id(topic.topic_id) {
                Some(found) => found.name.to_string(),
                None => topic.name.clone(),
            };
            let mut key = TopicPartition {
                topic: name,
                index: PartitionIndex(0),
            };
            for partition in &mut topic.partitions {
                key.index = PartitionIndex(partition.partition_index);
                if group.pending_offsets.by_partition.contains_key(&key) {
                    partition.committed_offset = Offset::NONE;
                    partition.committed_leader_epoch = LeaderEpoch::NONE;
                    partition.metadata = Some(String::new());
                    partition.error_code = ErrorCode::UNSTABLE_OFFSET_COMMIT;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns pending offsets for one partition. Each pair is a producer id and the offset that it commits.
    fn pending(commits: &[(i64, i64)]) -> PendingOffsets {
        let mut pending = PendingOffsets::default();
        for &(id, offset) in commits {
            pending.add(
                "orders",
                PartitionIndex(0),
                ProducerId(id),
                CommittedOffset {
                    offset: Offset(offset),
                    ..CommittedOffset::default()
                },
            );
        }
        pending
    }

    /// Ends a producer's transaction, and returns the offsets that take effect.
    fn end(pending: &mut PendingOffsets, id: i64, commits: bool) -> Vec<i64> {
        let mut offsets = Offsets::default();
        pending.end_transaction(ProducerId(id), commits, &mut offsets);
        offsets.iter().map(|(_, _, value)| value.offset.0).collect()
    }

    #[test]
    fn a_commit_puts_the_last_offset_of_its_producer_in_force() {
        let mut pending = pending(&[(1, 10), (1, 20)]);
        assert_eq!(end(&mut pending, 1, true), [20]);
        assert_eq!((pending.is_empty(), pending.bytes()), (true, 0));
    }

    #[test]
    fn an_abort_drops_only_its_own_offsets() {
        let mut pending = pending(&[(1, 10), (2, 20)]);
        assert!(end(&mut pending, 2, false).is_empty());
        assert_eq!(end(&mut pending, 1, true), [10]);
    }

    #[test]
    fn the_later_record_wins_even_if_its_transaction_commits_first() {
        let mut pending = pending(&[(1, 10), (2, 20)]);
        assert_eq!(end(&mut pending, 2, true), [20]);
        assert!(end(&mut pending, 1, true).is_empty());
    }

    #[test]
    fn a_later_plain_commit_supersedes_what_is_pending() {
        let mut pending = pending(&[(1, 10)]);
        pending.supersede("orders", PartitionIndex(0));
        assert_eq!((end(&mut pending, 1, true).len(), pending.bytes()), (0, 0));
    }
}
