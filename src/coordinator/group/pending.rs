//! Offsets that were committed inside a transaction, and wait for its marker.

use std::collections::BTreeMap;

use super::record::Committed;
use super::{Coordinator, OVERHEAD_BYTES, Turn};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};
use crate::protocol::wire::{CommittedTopic, ErrorCode};

/// For each partition, in the order of the log. The later of two records wins whenever their transactions
/// end, since that is the one that compaction keeps.
#[derive(Default)]
pub struct Pending {
    by_partition: BTreeMap<(String, i32), Vec<(ProducerId, Committed)>>,
    bytes: usize,
}

fn bytes_of(commits: &[(ProducerId, Committed)]) -> usize {
    commits.iter().map(|(_, value)| OVERHEAD_BYTES + value.metadata.len()).sum()
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, topic: &str, partition: i32, producer_id: ProducerId, value: Committed) {
        let commits = self.by_partition.entry((topic.to_owned(), partition)).or_default();
        self.bytes -= bytes_of(commits);
        commits.retain(|(other, _)| *other != producer_id);
        commits.push((producer_id, value));
        self.bytes += bytes_of(commits);
    }

    /// A record outside any transaction has come after them.
    pub fn supersede(&mut self, topic: &str, partition: i32) {
        if !self.is_empty() {
            self.bytes -=
                bytes_of(&self.by_partition.remove(&(topic.to_owned(), partition)).unwrap_or_default());
        }
    }

    /// Gives the offsets that are now in force.
    pub(super) fn end(&mut self, producer_id: ProducerId, commits: bool) -> Vec<((String, i32), Committed)> {
        let mut in_force = Vec::new();
        self.by_partition.retain(|key, waiting| {
            if let Some(place) = waiting.iter().position(|(other, _)| *other == producer_id) {
                let mut ended: Vec<_> = waiting.drain(if commits { 0 } else { place }..=place).collect();
                self.bytes -= bytes_of(&ended);
                in_force.extend(ended.pop().filter(|_| commits).map(|(_, value)| (key.clone(), value)));
            }
            !waiting.is_empty()
        });
        in_force
    }
}

impl Coordinator {
    /// A marker is in the log. It writes no records.
    pub fn end_transaction(&mut self, producer_id: ProducerId, commits: bool, turn: &mut Turn<'_>) {
        for id in self.in_transaction.remove(&producer_id).unwrap_or_default() {
            self.with_group(&id, turn, |group, _| {
                for ((topic, partition), value) in group.pending.end(producer_id, commits) {
                    group.offsets.set(&topic, partition, Some(value));
                }
            });
        }
    }

    /// Withholds the offsets that a transaction is about to replace, from a reader that needs the last word.
    pub fn withhold_unstable(&self, group_id: &str, topics: &mut [CommittedTopic], turn: &Turn<'_>) {
        let Some(group) = self.groups.get(group_id).filter(|group| !group.pending.is_empty()) else { return };
        for topic in topics {
            let mut key = (
                turn.image
                    .topic_by_id(topic.topic_id)
                    .map_or_else(|| topic.name.clone(), |it| it.name.to_string()),
                0,
            );
            for partition in &mut topic.partitions {
                key.1 = partition.partition_index;
                if group.pending.by_partition.contains_key(&key) {
                    (partition.committed_offset, partition.committed_leader_epoch) =
                        (Offset::NONE, LeaderEpoch::NONE);
                    (partition.metadata, partition.error_code) =
                        (Some(String::new()), ErrorCode::UNSTABLE_OFFSET_COMMIT);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a producer and the offset that it commits, all for one partition.
    fn pending(commits: &[(i64, i64)]) -> Pending {
        let mut pending = Pending::default();
        for &(id, offset) in commits {
            pending.add(
                "orders",
                0,
                ProducerId(id),
                Committed { offset: Offset(offset), ..Committed::default() },
            );
        }
        pending
    }

    fn end(pending: &mut Pending, id: i64, commits: bool) -> Vec<i64> {
        pending.end(ProducerId(id), commits).into_iter().map(|(_, value)| value.offset.0).collect()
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
        pending.supersede("orders", 0);
        assert_eq!((end(&mut pending, 1, true).len(), pending.bytes()), (0, 0));
    }
}
