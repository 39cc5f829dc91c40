//! Transactional producers, with the protocols from before and after KIP-890. They are all members of one group. Each
//! transaction writes to every partition of one topic and commits an offset.

use std::rc::Rc;

use super::client::{Connection, back_off, retry};
use super::scenario::{TRANSACTIONAL, TRANSACTIONAL_PARTITIONS};
use super::transactions::{CommitStatus, TxnId};
use super::{Cluster, Partition, Sim, draw, milestones, one_in, sleep_ms};
use crate::protocol::batch::{BatchBuilder, Compression, Header, ProducerSequence};
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

pub const GROUP: &str = "transactors";

struct TransactionalProducer<'a> {
    cluster: &'a Cluster,
    /// The producer's number, which is also the index of the partition that it commits offsets for.
    index: u8,
    /// Whether the producer predates KIP-890. Such a producer adds partitions to a transaction itself, and keeps its
    /// epoch from one transaction to the next.
    is_old: bool,
    member_epoch: i32,
    /// The partitions that the group has assigned to this member.
    owned: Vec<TopicPartitions>,
}

/// Returns `None` for an error code, so that `?` gives up on the current attempt.
fn ok(code: ErrorCode) -> Option<()> {
    (!code.is_error()).then_some(())
}

impl TransactionalProducer<'_> {
    fn name(&self) -> String {
        format!("transactor-{}", self.index)
    }

    async fn coordinator(&self, key: String, key_type: i8) -> Option<Connection> {
        Some(
            self.cluster
                .connect_to_coordinator(key, key_type)
                .await?
                .with_old_versions(self.is_old),
        )
    }

    /// Calls InitProducerId and then runs transactions. Returns `None` when a request has failed, in the case of
    /// Produce and a KIP-890 EndTxn after one retry. The caller then starts over as a restarted client would. Returns
    /// `Some` after a commit once the faults have ended.
    async fn run_until_failure(&mut self) -> Option<()> {
        let mut coordinator = self.coordinator(self.name(), 1).await?;
        let request = InitProducerIdRequest {
            transactional_id: Some(self.name()),
            transaction_timeout_ms: 3000,
            ..Default::default()
        };
        let given = coordinator
            .call(&request)
            .await
            .filter(|given| !given.error_code.is_error())?;
        let mut producer = ProducerIdAndEpoch::new(given.producer_id, given.producer_epoch);
        let mut sequence = 0;
        loop {
            let is_last = self.cluster.is_healed.get();
            let id = self.cluster.transactions.borrow_mut().begin(self.index);
            self.write(&mut coordinator, producer, sequence, id).await?;
            if !is_last && one_in(12) {
                milestones::record("transaction left to time out", id);
                sleep_ms(2000..5000).await;
            }
            let committed = is_last || !one_in(3);
            let next = self.end(&mut coordinator, producer, id, committed).await?;
            if self.is_old {
                sequence += 1;
            } else {
                producer = next;
                sequence = 0;
            }
            if is_last {
                return Some(());
            } else if one_in(2) {
                self.cluster.idle().await;
            }
        }
    }

    /// Does the work of one transaction: writes a record to each partition, and commits an offset for the group.
    async fn write(
        &mut self,
        coordinator: &mut Connection,
        producer: ProducerIdAndEpoch,
        sequence: i32,
        id: TxnId,
    ) -> Option<()> {
        if self.is_old {
            self.add_partitions_and_offsets(coordinator, producer).await?;
        }
        for index in 0..TRANSACTIONAL_PARTITIONS {
            let attempt = async || {
                self.produce(
                    Partition {
                        topic: TRANSACTIONAL,
                        index,
                    },
                    producer,
                    sequence,
                    id,
                )
                .await
            };
            if attempt().await.is_none() {
                back_off().await;
                attempt().await?;
            }
        }
        self.commit_offset(producer, id).await
    }

    /// Adds the topic's partitions and the group to the transaction, as a client from before KIP-890 must.
    async fn add_partitions_and_offsets(
        &self,
        coordinator: &mut Connection,
        producer: ProducerIdAndEpoch,
    ) -> Option<()> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch: producer_epoch,
        } = producer;
        let request = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.name(),
            v3_and_below_producer_id: producer_id,
            v3_and_below_producer_epoch: producer_epoch,
            v3_and_below_topics: vec![TopicToAdd {
                name: TRANSACTIONAL.into(),
                partitions: (0..TRANSACTIONAL_PARTITIONS).collect(),
            }],
        };
        let response = coordinator.call(&request).await?;
        ok(response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code)?;
        let request = AddOffsetsToTxnRequest {
            transactional_id: self.name(),
            producer_id,
            producer_epoch,
            group_id: GROUP.into(),
        };
        ok(coordinator.call(&request).await?.error_code)
    }

    /// Sends a heartbeat to learn the member epoch, and commits the transaction's offset in that epoch.
    async fn commit_offset(&mut self, producer: ProducerIdAndEpoch, id: TxnId) -> Option<()> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch: producer_epoch,
        } = producer;
        let mut group_coordinator = self.coordinator(GROUP.into(), 0).await?;
        self.heartbeat(&mut group_coordinator).await?;
        let partition = TxnCommitPartition {
            partition_index: self.index.into(),
            committed_offset: id.offset(),
            ..Default::default()
        };
        let request = TxnOffsetCommitRequest {
            transactional_id: self.name(),
            group_id: GROUP.into(),
            producer_id,
            producer_epoch,
            generation_id: self.member_epoch,
            member_id: self.name(),
            group_instance_id: None,
            topics: vec![TxnCommitTopic {
                name: TRANSACTIONAL.into(),
                partitions: vec![partition],
                ..Default::default()
            }],
        };
        ok(group_coordinator.call(&request).await?.topics[0].partitions[0].error_code)
    }

    /// Writes the transaction's record to one partition. The record's key is unique to the transaction, so compaction
    /// must keep every committed record.
    async fn produce(
        &self,
        partition: Partition,
        ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        }: ProducerIdAndEpoch,
        sequence: i32,
        id: TxnId,
    ) -> Option<()> {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        builder.push(Sim::wall_ms(), Some(&id.key()), Some(&vec![0; draw(0..300)]), &[]);
        let header = builder
            .finish(
                Compression::None,
                Some(ProducerSequence::new(producer_id, epoch, sequence)),
                &mut batch,
            )
            .unwrap();
        let header = header.with_transactional().checksummed(&batch[Header::LEN..]);
        batch[..Header::LEN].copy_from_slice(&header.encode());
        let partition_data = vec![ProducePartition {
            index: partition.index,
            records: Records::hole(batch.len()),
        }];
        let topic_data = vec![ProduceTopic {
            name: TRANSACTIONAL.into(),
            partition_data,
            ..Default::default()
        }];
        let request = ProduceRequest {
            transactional_id: Some(self.name()),
            acks: -1,
            timeout_ms: 1000,
            topic_data,
        };
        let mut leader = self
            .cluster
            .connect_to_leader(partition)
            .await?
            .with_old_versions(self.is_old);
        leader.send(&request, &batch).await?;
        let code = leader.receive::<ProduceRequest>().await?.responses[0].partition_responses[0]
            .error_code
            .0;
        tracing::debug!("{id:?} to {partition:?} on {}: {code}", leader.broker);
        ok(code)
    }

    /// Sends a ConsumerGroupHeartbeat, and records the assignment in the history. After being fenced, the member joins
    /// again with its next heartbeat.
    async fn heartbeat(&mut self, group_coordinator: &mut Connection) -> Option<()> {
        let request = ConsumerGroupHeartbeatRequest {
            group_id: GROUP.into(),
            member_id: self.name(),
            member_epoch: self.member_epoch,
            rebalance_timeout_ms: 2000,
            subscribed_topic_names: Some(vec![TRANSACTIONAL.into()]),
            topic_partitions: Some(self.owned.clone()),
            ..Default::default()
        };
        let response = group_coordinator.call(&request).await?;
        if [
            ErrorCode::UNKNOWN_MEMBER_ID,
            ErrorCode::FENCED_MEMBER_EPOCH,
            ErrorCode::GROUP_ID_NOT_FOUND,
        ]
        .contains(&response.error_code)
        {
            self.member_epoch = 0;
            self.owned = Vec::new();
        }
        ok(response.error_code)?;
        let assignment = response.assignment?;
        self.member_epoch = response.member_epoch;
        self.owned = assignment.topic_partitions;
        for &partition in self.owned.iter().flat_map(|topic| &topic.partitions) {
            self.cluster
                .transactions
                .borrow_mut()
                .record_owner(self.index, partition, self.member_epoch);
        }
        Some(())
    }

    /// Commits or aborts the transaction. Returns the producer id and epoch from the response.
    async fn end(
        &self,
        coordinator: &mut Connection,
        ProducerIdAndEpoch {
            id: producer_id,
            epoch: producer_epoch,
        }: ProducerIdAndEpoch,
        id: TxnId,
        committed: bool,
    ) -> Option<ProducerIdAndEpoch> {
        let request = EndTxnRequest {
            transactional_id: self.name(),
            producer_id,
            producer_epoch,
            committed,
        };
        if committed {
            self.cluster
                .transactions
                .borrow_mut()
                .set_status(id, CommitStatus::CommitSent);
        }
        let mut response = coordinator
            .call(&request)
            .await
            .filter(|response| !response.error_code.is_error());
        // Only a KIP-890 client retries. An older client's transactions share one epoch, so a delayed duplicate of the
        // request could end its next transaction.
        if response.is_none() && !self.is_old {
            back_off().await;
            *coordinator = self.coordinator(self.name(), 1).await?;
            response = coordinator.call(&request).await;
        }
        let response = response.filter(|response| !response.error_code.is_error())?;
        milestones::record(
            if committed {
                "transaction committed"
            } else {
                "transaction aborted"
            },
            id,
        );
        if committed {
            self.cluster
                .transactions
                .borrow_mut()
                .set_status(id, CommitStatus::Committed);
        }
        Some(ProducerIdAndEpoch::new(
            response.producer_id,
            response.producer_epoch,
        ))
    }
}

impl Cluster {
    /// Runs a transactional producer until it has committed a transaction after the faults have ended.
    pub(super) async fn run_transactional_producer(self: Rc<Self>, index: u8) {
        let mut producer = TransactionalProducer {
            cluster: &self,
            index,
            is_old: one_in(2),
            member_epoch: 0,
            owned: Vec::new(),
        };
        retry(async || producer.run_until_failure().await).await;
    }
}
