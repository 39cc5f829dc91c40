//! The history of the transactional producers, and the `read_committed` consumers that check the cluster against it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::client::{Connection, back_off, retry};
use super::scenario::{TRANSACTIONAL, TRANSACTIONAL_PARTITIONS};
use super::transactional_producer::GROUP;
use super::{Cluster, Partition, milestones, pick};
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::*;

/// The unique id of one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TxnId {
    /// The index of the transactional producer.
    producer_index: u8,
    number: u16,
}

impl TxnId {
    /// Returns the key of the records that this transaction writes.
    pub fn key(self) -> [u8; 3] {
        let [high, low] = self.number.to_be_bytes();
        [self.producer_index, high, low]
    }

    /// Returns the offset that this transaction commits for the group.
    pub fn offset(self) -> Offset {
        Offset(self.number.into())
    }
}

/// How far a producer got with committing a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitStatus {
    /// The producer never asked to commit, so no `read_committed` consumer may see the records.
    NoCommit,
    /// The producer asked to commit and got no acknowledgement, so either outcome is allowed.
    CommitSent,
    /// The commit was acknowledged, so the records must never be lost.
    Committed,
}

/// The facts that the transactional producers and their consumers have learned.
#[derive(Default)]
pub struct TransactionHistory {
    statuses: BTreeMap<TxnId, CommitStatus>,
    /// The offset at which each transaction's record was read, by transaction and partition index.
    read: BTreeMap<(TxnId, i32), Offset>,
    /// The producer that the group assigned each partition to, by partition index and member epoch.
    owners: BTreeMap<(i32, i32), u8>,
}

impl TransactionHistory {
    pub fn begin(&mut self, producer_index: u8) -> TxnId {
        let id = TxnId {
            producer_index,
            number: self.statuses.len() as u16,
        };
        self.set_status(id, CommitStatus::NoCommit);
        id
    }

    pub fn set_status(&mut self, id: TxnId, status: CommitStatus) {
        self.statuses.insert(id, status);
    }

    /// Returns the number of transactions whose producers have asked to commit.
    pub fn commits_sent(&self) -> usize {
        let statuses = self.statuses.values();
        statuses
            .filter(|status| **status != CommitStatus::NoCommit)
            .count()
    }

    /// Records that a producer owns a partition in a member epoch. Panics if another owned it in the same epoch.
    pub fn record_owner(&mut self, producer_index: u8, partition: i32, epoch: i32) {
        let first = *self.owners.entry((partition, epoch)).or_insert(producer_index);
        assert_eq!(
            first, producer_index,
            "two owners: partition {partition} in the group's epoch {epoch}"
        );
    }

    /// Records that a consumer got a transaction's record. Panics if no commit was ever sent, or if the record is
    /// duplicated.
    fn record_read(&mut self, id: TxnId, partition: i32, offset: Offset) {
        assert_ne!(
            self.statuses[&id],
            CommitStatus::NoCommit,
            "exposed: {id:?} at {offset} of partition {partition}"
        );
        let first = *self.read.entry((id, partition)).or_insert(offset);
        assert_eq!(first, offset, "duplicated: {id:?} in partition {partition}");
    }
}

/// The result of reading one replica up to its last stable offset.
struct CommittedRead {
    transactions: BTreeSet<TxnId>,
    /// Whether the read reached the high watermark, which means that no transaction was open.
    reached_high_watermark: bool,
}

impl Cluster {
    /// Reads a replica from its start to its last stable offset, as a `read_committed` consumer would.
    async fn read_committed(&self, broker: BrokerId, index: i32) -> Option<CommittedRead> {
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
            let topics = vec![FetchTopic {
                topic: TRANSACTIONAL.into(),
                partitions: vec![wanted],
                ..Default::default()
            }];
            let request = FetchRequest {
                isolation_level: READ_COMMITTED,
                topics,
                ..Default::default()
            };
            let mut response = connection.call(&request).await?;
            let reply = response.responses.pop()?.partitions.pop()?;
            if reply.error_code.is_error() {
                return None;
            }
            let mut aborted = reply
                .aborted_transactions
                .expect("a reader of committed records gets the list");
            for (header, batch) in batches(reply.records.in_frame(&connection.frame)).map_while(Result::ok) {
                assert!(
                    header.next_offset() <= reply.last_stable_offset,
                    "exposed: {broker} serves beyond its last stable offset"
                );
                offset = header.next_offset();
                let covers = |transaction: &AbortedTransaction| {
                    transaction.producer_id == header.producer_id
                        && transaction.first_offset <= header.base_offset
                };
                if header.is_control() {
                    aborted.retain(|transaction| !covers(transaction));
                } else if aborted.iter().any(covers) {
                    milestones::record("aborted batch passed over", offset);
                } else if let Some(record) = RecordIter::new(&header, &batch[Header::LEN..]).next() {
                    let &[producer_index, high, low] = record.unwrap().key.unwrap() else {
                        panic!("nobody wrote this key")
                    };
                    let id = TxnId {
                        producer_index,
                        number: u16::from_be_bytes([high, low]),
                    };
                    self.transactions
                        .borrow_mut()
                        .record_read(id, index, header.base_offset);
                    found.insert(id);
                }
            }
            if offset >= reply.last_stable_offset {
                let reached_high_watermark = offset == reply.high_watermark;
                return Some(CommittedRead {
                    transactions: found,
                    reached_high_watermark,
                });
            }
        }
    }

    /// Runs a `read_committed` consumer that reads random replicas, until the faults have ended.
    pub(super) async fn run_read_committed_consumer(self: Rc<Self>) {
        while !self.is_healed.get() {
            let index = pick(&Vec::from_iter(0..TRANSACTIONAL_PARTITIONS));
            if let Some(found) = self
                .partition_metadata(Partition {
                    topic: TRANSACTIONAL,
                    index,
                })
                .await
            {
                self.read_committed(pick(&found.replica_nodes), index).await;
            }
            self.idle().await;
        }
    }

    /// Waits until no transaction is open. Then checks that each transaction is in every replica of every partition or
    /// in none, that no committed one is lost, and that the group has the right offsets.
    pub(super) async fn verify_transactions(&self) {
        let mut agreed = None;
        for index in 0..TRANSACTIONAL_PARTITIONS {
            for (broker, found) in retry(async || self.read_all_replicas(index).await).await {
                assert_eq!(
                    *agreed.get_or_insert_with(|| found.clone()),
                    found,
                    "not atomic: partition {index} on {broker}"
                );
            }
        }
        let found = agreed.expect("the topic has replicas");
        for (id, status) in &self.transactions.borrow().statuses {
            assert!(
                *status != CommitStatus::Committed || found.contains(id),
                "lost: {id:?} was committed"
            );
        }
        assert!(
            self.transactions
                .borrow()
                .read
                .keys()
                .all(|(id, _)| found.contains(id)),
            "lost: a transaction that was read"
        );
        // A producer ends only after a commit, so its last transaction has committed. The group must end up with
        // exactly the offsets of those transactions.
        let last: BTreeMap<_, _> = found
            .iter()
            .map(|id| (i32::from(id.producer_index), id.offset()))
            .collect();
        while self.stable_offsets().await.as_ref() != Some(&last) {
            back_off().await;
        }
    }

    /// Returns the committed transactions in each replica of a partition. Returns `None` while a replica has an open
    /// transaction, or lacks the last transaction of some producer.
    async fn read_all_replicas(&self, index: i32) -> Option<Vec<(BrokerId, BTreeSet<TxnId>)>> {
        let last_of_each: BTreeMap<_, _> = self
            .transactions
            .borrow()
            .statuses
            .keys()
            .map(|&id| (id.producer_index, id))
            .collect();
        let mut replicas = Vec::new();
        for broker in self
            .partition_metadata(Partition {
                topic: TRANSACTIONAL,
                index,
            })
            .await?
            .replica_nodes
        {
            let read = self.read_committed(broker, index).await?;
            let has_last_transactions = last_of_each.values().all(|id| read.transactions.contains(id));
            if !(read.reached_high_watermark && has_last_transactions) {
                return None;
            }
            replicas.push((broker, read.transactions));
        }
        Some(replicas)
    }

    /// Fetches the group's offsets with `require_stable`, and returns them by partition index.
    async fn stable_offsets(&self) -> Option<BTreeMap<i32, Offset>> {
        let request = OffsetFetchRequest {
            group_id: GROUP.into(),
            require_stable: true,
            ..Default::default()
        };
        let topic = self
            .connect_to_coordinator(GROUP.into(), 0)
            .await?
            .call(&request)
            .await?
            .topics
            .pop()?;
        Some(
            topic
                .partitions
                .iter()
                .map(|partition| (partition.partition_index, partition.committed_offset))
                .collect(),
        )
    }
}
