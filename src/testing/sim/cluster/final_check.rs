//! The check at the end of a run. Once the faults have ended, it reads every replica of the partitions in
//! `Scenario::partitions`, and compares each with the history.

use std::collections::BTreeMap;

use super::client::{Connection, retry};
use super::deletions::Deletions;
use super::history::TestRecord;
use super::{Cluster, Partition, milestones, pick};
use crate::protocol::batch::batches;
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::special_timestamp;

/// Returns the last record of each key, without the keys that end in a tombstone. Compaction must not change this
/// result.
fn latest_by_key<'a>(records: impl Iterator<Item = &'a TestRecord>) -> BTreeMap<u8, TestRecord> {
    let mut latest_by_key: BTreeMap<_, _> = records.map(|record| (record.key, *record)).collect();
    latest_by_key.retain(|_, record| !record.is_tombstone);
    latest_by_key
}

impl Cluster {
    /// Compares every replica of `partition` with the history, and retries until all of them can be read.
    pub(super) async fn verify_partition(&self, partition: Partition) {
        retry(async || self.verify_replicas(partition).await).await;
    }

    /// Makes one attempt at the comparison. Returns `None` if a replica cannot be read yet.
    async fn verify_replicas(&self, partition: Partition) -> Option<()> {
        let found = self.partition_metadata(partition).await?;
        let mut leader = Connection::open(found.leader_id).await?;
        let start = leader.offset_at(partition, special_timestamp::EARLIEST).await?;
        if partition.is_trimmed() {
            let Deletions {
                highest_acknowledged,
                highest_requested,
            } = self.deletions.get();
            assert!(
                start <= highest_requested,
                "lost: {partition:?} starts at {start}"
            );
            assert!(
                start >= highest_acknowledged,
                "brought back: {partition:?} starts at {start}"
            );
        }
        for broker in found.replica_nodes {
            // Retention may have deleted more on a follower than on the leader, and a follower does not answer
            // ListOffsets. So start at a random offset, and try again if that is out of range.
            let end = start.max(self.history.borrow().committed_end(partition) + -1);
            let may_be_ahead = partition.expires() && broker != found.leader_id;
            let skipped = if may_be_ahead {
                pick(&[0, (end - start) / 2, end - start])
            } else {
                0
            };
            // A deletion that was never acknowledged may have reached only some of the replicas.
            let deleted = if partition.is_trimmed() {
                self.deletions.get().highest_requested
            } else {
                Offset(0)
            };
            let held = self
                .read_all(broker, partition, deleted.max(start + skipped))
                .await?;
            let committed = &self.history.borrow().records[&partition];
            if partition.is_compacted() {
                assert_eq!(
                    latest_by_key(held.values()),
                    latest_by_key(committed.values()),
                    "lost: {partition:?} on {broker}"
                );
                if held.len() < committed.len() {
                    milestones::record("compacted replica", broker);
                }
            } else if partition.is_trimmed() {
                let kept = self.deletions.get().highest_requested..;
                assert!(
                    held.range(kept.clone()).eq(committed.range(kept)),
                    "lost: {partition:?} on {broker}"
                );
            } else if !partition.expires() {
                assert_eq!(&held, committed, "lost: {partition:?} on {broker}");
            }
        }
        Some(())
    }

    /// Reads a replica from `offset` to the last committed record. Returns `None` if the replica cannot yet serve them
    /// all.
    async fn read_all(
        &self,
        broker: BrokerId,
        partition: Partition,
        mut offset: Offset,
    ) -> Option<BTreeMap<Offset, TestRecord>> {
        let mut connection = Connection::open(broker).await?;
        let mut held = BTreeMap::new();
        while offset < self.history.borrow().committed_end(partition) {
            let read = self.read(&mut connection, partition, offset).await?;
            let whole = batches(&read.records).map_while(Result::ok);
            held.extend(whole.flat_map(|(header, batch)| TestRecord::all_in(header, batch)));
            offset = read.next;
        }
        Some(held)
    }
}
