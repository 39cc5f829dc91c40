//! Reads every replica of the healed cluster from end to end, and compares it with the ledger.

use std::collections::BTreeMap;

use super::client::{Connection, back_off};
use super::deletions::Deletions;
use super::ledger::Written;
use super::{Cluster, Partition, milestones, pick};
use crate::protocol::batch::batches;
use crate::protocol::ids::{BrokerId, Offset};

/// What a reader of all these records ends up with for each key.
fn table<'a>(records: impl Iterator<Item = &'a Written>) -> BTreeMap<u8, Written> {
    let mut table: BTreeMap<_, _> = records.map(|record| (record.key, *record)).collect();
    table.retain(|_, record| !record.is_tombstone);
    table
}

impl Cluster {
    pub(super) async fn judge(&self, partition: Partition) {
        while self.judge_replicas(partition).await.is_none() {
            back_off().await;
        }
    }

    async fn judge_replicas(&self, partition: Partition) -> Option<()> {
        let found = self.locate(partition).await?;
        let mut leader = Connection::open(found.leader_id).await?;
        let start = self.earliest(&mut leader, partition).await?;
        if partition.is_trimmed() {
            let Deletions { highest_acknowledged, highest_requested } = self.deletions.get();
            assert!(start <= highest_requested, "lost: {partition:?} starts at {start}");
            assert!(start >= highest_acknowledged, "brought back: {partition:?} starts at {start}");
        }
        for broker in found.replica_nodes {
            // A follower's own retention may be ahead, and it does not say how far. Later attempts find out.
            let end = self.ledger.borrow().records[&partition]
                .keys()
                .next_back()
                .map_or(start, |&last| last.max(start));
            let may_be_ahead = partition.expires() && broker != found.leader_id;
            let skipped = if may_be_ahead { pick(&[0, (end - start) / 2, end - start]) } else { 0 };
            // A deletion that was never acknowledged may have reached only some of the replicas.
            let deleted =
                if partition.is_trimmed() { self.deletions.get().highest_requested } else { Offset(0) };
            let held = self.read_all(broker, partition, deleted.max(start + skipped)).await?;
            let promised = &self.ledger.borrow().records[&partition];
            if partition.is_compacted() {
                assert_eq!(table(held.values()), table(promised.values()), "lost: {partition:?} on {broker}");
                if held.len() < promised.len() {
                    milestones::note("compacted replica", broker);
                }
            } else if partition.is_trimmed() {
                let kept = self.deletions.get().highest_requested..;
                assert!(held.range(kept.clone()).eq(promised.range(kept)), "lost: {partition:?} on {broker}");
            } else if !partition.expires() {
                assert_eq!(&held, promised, "lost: {partition:?} on {broker}");
            }
        }
        Some(())
    }

    /// Gives `None` if the replica cannot yet serve all that is known to be committed.
    async fn read_all(
        &self,
        broker: BrokerId,
        partition: Partition,
        mut offset: Offset,
    ) -> Option<BTreeMap<Offset, Written>> {
        let mut connection = Connection::open(broker).await?;
        let mut held = BTreeMap::new();
        while self.ledger.borrow().records[&partition].range(offset..).next().is_some() {
            let read = self.read(&mut connection, partition, offset).await?;
            let whole = batches(&read.records).map_while(Result::ok);
            held.extend(whole.flat_map(|(header, batch)| Written::all_in(header, batch)));
            offset = read.next;
        }
        Some(held)
    }
}
