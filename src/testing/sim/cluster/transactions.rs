//! What the transactors have done, and the readers of committed records that hold the cluster to it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::client::{Connection, back_off};
use super::scenario::{TRANSACTED, TRANSACTED_PARTITIONS};
use super::transactor::GROUP;
use super::{Cluster, Partition, milestones, pick};
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TxnId {
    transactor: u8,
    number: u16,
}

impl TxnId {
    pub fn key(self) -> [u8; 3] {
        let [high, low] = self.number.to_be_bytes();
        [self.transactor, high, low]
    }

    /// What it commits for the group.
    pub fn offset(self) -> Offset {
        Offset(self.number.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    NoCommit,
    CommitSent,
    Committed,
}

#[derive(Default)]
pub struct Transactions {
    intents: BTreeMap<TxnId, Intent>,
    /// Where each transaction's record was read in each partition.
    read: BTreeMap<(TxnId, i32), Offset>,
    /// By partition and member epoch.
    owners: BTreeMap<(i32, i32), u8>,
}

impl Transactions {
    pub fn begin(&mut self, transactor: u8) -> TxnId {
        let id = TxnId { transactor, number: self.intents.len() as u16 };
        self.set(id, Intent::NoCommit);
        id
    }

    pub fn set(&mut self, id: TxnId, intent: Intent) {
        self.intents.insert(id, intent);
    }

    pub fn owns(&mut self, transactor: u8, partition: i32, epoch: i32) {
        let first = *self.owners.entry((partition, epoch)).or_insert(transactor);
        assert_eq!(first, transactor, "two owners: partition {partition} in the group's epoch {epoch}");
    }

    fn was_read(&mut self, id: TxnId, partition: i32, offset: Offset) {
        assert_ne!(
            self.intents[&id],
            Intent::NoCommit,
            "exposed: {id:?} at {offset} of partition {partition}"
        );
        let first = *self.read.entry((id, partition)).or_insert(offset);
        assert_eq!(first, offset, "duplicated: {id:?} in partition {partition}");
    }
}

impl Cluster {
    /// Reads a replica from its start to its last stable offset, as a client would. It gives the
    /// transactions that it found, and whether that offset was the end.
    async fn read_committed(&self, broker: BrokerId, index: i32) -> Option<(BTreeSet<TxnId>, bool)> {
        let mut connection = Connection::open(broker).await?;
        let mut found = BTreeSet::new();
        let mut offset = Offset(0);
        loop {
            let wanted = FetchPartition {
                partition: index,
                fetch_offset: offset,
                partition_max_bytes: pick(&[500, 100_000]),
                ..Default::default()
            };
            let topics =
                vec![FetchTopic { topic: TRANSACTED.into(), partitions: vec![wanted], ..Default::default() }];
            let request = FetchRequest { isolation_level: READ_COMMITTED, topics, ..Default::default() };
            let reply = connection
                .call(&request)
                .await?
                .responses
                .pop()?
                .partitions
                .pop()
                .filter(|it| !it.error_code.is_error())?;
            let mut aborted =
                reply.aborted_transactions.expect("a reader of committed records gets the list");
            for (header, batch) in batches(reply.records.in_frame(&connection.frame)).map_while(Result::ok) {
                assert!(
                    header.next_offset() <= reply.last_stable_offset,
                    "exposed: {broker} serves beyond its last stable offset"
                );
                offset = header.next_offset();
                let covers = |it: &AbortedTransaction| {
                    it.producer_id == header.producer_id && it.first_offset <= header.base_offset
                };
                if header.is_control() {
                    aborted.retain(|it| !covers(it));
                } else if aborted.iter().any(covers) {
                    milestones::note("aborted batch passed over", offset);
                } else if let Some(record) = RecordIter::new(&header, &batch[Header::LEN..]).next() {
                    let &[transactor, high, low] = record.unwrap().key.unwrap() else {
                        panic!("nobody wrote this key")
                    };
                    let id = TxnId { transactor, number: u16::from_be_bytes([high, low]) };
                    self.transactions.borrow_mut().was_read(id, index, header.base_offset);
                    found.insert(id);
                }
            }
            if offset >= reply.last_stable_offset {
                return Some((found, offset == reply.high_watermark));
            }
        }
    }

    pub(super) async fn keep_reading_committed(self: Rc<Self>) {
        while !self.is_healed.get() {
            let index = pick(&Vec::from_iter(0..TRANSACTED_PARTITIONS));
            if let Some(found) = self.locate(Partition { topic: TRANSACTED, index }).await {
                self.read_committed(pick(&found.replica_nodes), index).await;
            }
            self.idle().await;
        }
    }

    /// Waits until no transaction is open anywhere, and checks that each is in every replica or in none.
    pub(super) async fn judge_transactions(&self) {
        let mut verdict = None;
        for index in 0..TRANSACTED_PARTITIONS {
            let replicas = loop {
                match self.read_all_replicas(index).await {
                    Some(replicas) => break replicas,
                    None => back_off().await,
                }
            };
            for (broker, found) in replicas {
                assert_eq!(
                    *verdict.get_or_insert_with(|| found.clone()),
                    found,
                    "not atomic: partition {index} on {broker}"
                );
            }
        }
        let found = verdict.expect("the topic has replicas");
        for (id, intent) in &self.transactions.borrow().intents {
            assert!(*intent != Intent::Committed || found.contains(id), "lost: {id:?} was committed");
        }
        assert!(
            self.transactions.borrow().read.keys().all(|(id, _)| found.contains(id)),
            "lost: a transaction that was read"
        );
        // Each transactor's last transaction committed, so any other offset is one that should not count.
        let last: BTreeMap<_, _> = found.iter().map(|id| (i32::from(id.transactor), id.offset())).collect();
        while self.stable_offsets().await.as_ref() != Some(&last) {
            back_off().await;
        }
    }

    /// `None` while a replica has a transaction open, or has yet to hear of the last ones.
    async fn read_all_replicas(&self, index: i32) -> Option<Vec<(BrokerId, BTreeSet<TxnId>)>> {
        let last_of_each: BTreeMap<_, _> =
            self.transactions.borrow().intents.keys().map(|&id| (id.transactor, id)).collect();
        let mut replicas = Vec::new();
        for broker in self.locate(Partition { topic: TRANSACTED, index }).await?.replica_nodes {
            let (found, is_all) = self.read_committed(broker, index).await?;
            replicas.push(
                (is_all && last_of_each.values().all(|id| found.contains(id))).then_some((broker, found))?,
            );
        }
        Some(replicas)
    }

    async fn stable_offsets(&self) -> Option<BTreeMap<i32, Offset>> {
        let request =
            OffsetFetchRequest { group_id: GROUP.into(), require_stable: true, ..Default::default() };
        let topic = self.connect_to_coordinator(GROUP.into(), 0).await?.call(&request).await?.topics.pop()?;
        Some(topic.partitions.iter().map(|it| (it.partition_index, it.committed_offset)).collect())
    }
}
