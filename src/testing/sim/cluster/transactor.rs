//! Transactional producers of both generations. Each is a member of one group, and in each transaction
//! writes to every partition of a topic and commits an offset.

use std::rc::Rc;

use super::client::{Connection, back_off};
use super::scenario::{TRANSACTED, TRANSACTED_PARTITIONS};
use super::transactions::{Intent, TxnId};
use super::{Cluster, Partition, Sim, draw, milestones, one_in, sleep_ms};
use crate::coordinator::transaction::Producer;
use crate::protocol::batch::{BatchBuilder, Compression, Header};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

pub const GROUP: &str = "transactors";

struct Transactor<'a> {
    cluster: &'a Cluster,
    /// Also the partition that it commits offsets for.
    index: u8,
    /// It adds partitions itself, and keeps its epoch from one transaction to the next.
    is_old: bool,
    member_epoch: i32,
    owned: Vec<TopicPartitions>,
}

fn ok(code: ErrorCode) -> Option<()> {
    (!code.is_error()).then_some(())
}

impl Transactor<'_> {
    fn name(&self) -> String {
        format!("transactor-{}", self.index)
    }

    async fn coordinator(&self, key: String, key_type: i8) -> Option<Connection> {
        Some(self.cluster.connect_to_coordinator(key, key_type).await?.speaking_as(self.is_old))
    }

    /// Any failure ends its epoch, as a restart of the client would. It gives `Some` after a commit to the
    /// healed cluster.
    async fn live_one_epoch(&mut self) -> Option<()> {
        let mut coordinator = self.coordinator(self.name(), 1).await?;
        let request = InitProducerIdRequest {
            transactional_id: Some(self.name()),
            transaction_timeout_ms: 3000,
            ..Default::default()
        };
        let given = coordinator.call(&request).await.filter(|given| !given.error_code.is_error())?;
        let mut producer = (given.producer_id, given.producer_epoch);
        let mut sequence = 0;
        loop {
            let is_last = self.cluster.is_healed.get();
            let id = self.cluster.transactions.borrow_mut().begin(self.index);
            self.write(&mut coordinator, producer, sequence, id).await?;
            if !is_last && one_in(12) {
                milestones::note("transaction left to time out", id);
                sleep_ms(2000..5000).await;
            }
            let committed = is_last || !one_in(3);
            let next = self.end(&mut coordinator, producer, id, committed).await?;
            (producer, sequence) = if self.is_old { (producer, sequence + 1) } else { (next, 0) };
            if is_last {
                return Some(());
            } else if one_in(2) {
                self.cluster.idle().await;
            }
        }
    }

    async fn write(
        &mut self,
        coordinator: &mut Connection,
        producer: Producer,
        sequence: i32,
        id: TxnId,
    ) -> Option<()> {
        let (producer_id, producer_epoch) = producer;
        let transactional_id = self.name();
        if self.is_old {
            let request = AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: self.name(),
                v3_and_below_producer_id: producer_id,
                v3_and_below_producer_epoch: producer_epoch,
                v3_and_below_topics: vec![TopicToAdd {
                    name: TRANSACTED.into(),
                    partitions: (0..TRANSACTED_PARTITIONS).collect(),
                }],
            };
            ok(coordinator.call(&request).await?.results_by_topic_v3_and_below[0].results_by_partition[0]
                .partition_error_code)?;
            let request = AddOffsetsToTxnRequest {
                transactional_id,
                producer_id,
                producer_epoch,
                group_id: GROUP.into(),
            };
            ok(coordinator.call(&request).await?.error_code)?;
        }
        for index in 0..TRANSACTED_PARTITIONS {
            let attempt =
                async || self.produce(Partition { topic: TRANSACTED, index }, producer, sequence, id).await;
            if attempt().await.is_none() {
                back_off().await;
                attempt().await?;
            }
        }
        let mut groups = self.coordinator(GROUP.into(), 0).await?;
        self.heartbeat(&mut groups).await?;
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
                name: TRANSACTED.into(),
                partitions: vec![partition],
                ..Default::default()
            }],
        };
        ok(groups.call(&request).await?.topics[0].partitions[0].error_code)
    }

    /// The key is the transaction's own, so that compaction must keep every committed record.
    async fn produce(
        &self,
        partition: Partition,
        (producer_id, epoch): Producer,
        sequence: i32,
        id: TxnId,
    ) -> Option<()> {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        builder.push(Sim::wall_ms(), Some(&id.key()), Some(&vec![0; draw(0..300)]), &[]);
        let header =
            builder.finish(Compression::None, Some((producer_id, epoch, sequence)), &mut batch).unwrap();
        let header = header.in_transaction().sealed(&batch[Header::LEN..]);
        batch[..Header::LEN].copy_from_slice(&header.encode());
        let partition_data =
            vec![ProducePartition { index: partition.index, records: Records::hole(batch.len()) }];
        let topic_data = vec![ProduceTopic { name: TRANSACTED.into(), partition_data, ..Default::default() }];
        let request =
            ProduceRequest { transactional_id: Some(self.name()), acks: -1, timeout_ms: 1000, topic_data };
        let mut leader = self.cluster.connect_to_leader(partition).await?.speaking_as(self.is_old);
        leader.send(&request, &batch).await?;
        let code = leader.receive::<ProduceRequest>().await?.responses[0].partition_responses[0].error_code.0;
        tracing::debug!("{id:?} to {partition:?} on {}: {code}", leader.broker);
        ok(code)
    }

    async fn heartbeat(&mut self, groups: &mut Connection) -> Option<()> {
        let request = ConsumerGroupHeartbeatRequest {
            group_id: GROUP.into(),
            member_id: self.name(),
            member_epoch: self.member_epoch,
            rebalance_timeout_ms: 2000,
            subscribed_topic_names: Some(vec![TRANSACTED.into()]),
            topic_partitions: Some(self.owned.clone()),
            ..Default::default()
        };
        let response = groups.call(&request).await?;
        if [ErrorCode::UNKNOWN_MEMBER_ID, ErrorCode::FENCED_MEMBER_EPOCH, ErrorCode::GROUP_ID_NOT_FOUND]
            .contains(&response.error_code)
        {
            (self.member_epoch, self.owned) = Default::default();
        }
        ok(response.error_code)?;
        (self.member_epoch, self.owned) = (response.member_epoch, response.assignment?.topic_partitions);
        for &partition in self.owned.iter().flat_map(|topic| &topic.partitions) {
            self.cluster.transactions.borrow_mut().owns(self.index, partition, self.member_epoch);
        }
        Some(())
    }

    async fn end(
        &self,
        coordinator: &mut Connection,
        (producer_id, producer_epoch): Producer,
        id: TxnId,
        committed: bool,
    ) -> Option<Producer> {
        let request = EndTxnRequest { transactional_id: self.name(), producer_id, producer_epoch, committed };
        if committed {
            self.cluster.transactions.borrow_mut().set(id, Intent::CommitSent);
        }
        let mut response =
            coordinator.call(&request).await.filter(|response| !response.error_code.is_error());
        // For an older client, a repeat that is held up could end its next transaction.
        if response.is_none() && !self.is_old {
            back_off().await;
            *coordinator = self.coordinator(self.name(), 1).await?;
            response = coordinator.call(&request).await;
        }
        let response = response.filter(|response| !response.error_code.is_error())?;
        milestones::note(if committed { "transaction committed" } else { "transaction aborted" }, id);
        if committed {
            self.cluster.transactions.borrow_mut().set(id, Intent::Committed);
        }
        Some((response.producer_id, response.producer_epoch))
    }
}

impl Cluster {
    /// Ends after a commit to the healed cluster.
    pub(super) async fn keep_transacting(self: Rc<Self>, index: u8) {
        let mut transactor =
            Transactor { cluster: &self, index, is_old: one_in(2), member_epoch: 0, owned: Vec::new() };
        while transactor.live_one_epoch().await.is_none() {
            back_off().await;
        }
    }
}
