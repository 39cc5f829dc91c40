//! The non-transactional producers. Idempotent ones use `acks=all`, pipeline their requests and retry. The others use
//! `acks=1` and never retry.

use std::collections::VecDeque;
use std::rc::Rc;

use super::client::{Connection, back_off, retry};
use super::history::{RecordId, TestRecord, UnreplicatedRecord};
use super::{Cluster, Partition, Sim, draw, milestones, one_in, pick};
use crate::protocol::batch::{BatchBuilder, Compression, ProducerSequence};
use crate::protocol::ids::{BrokerId, Offset, ProducerId};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

const MAX_IN_FLIGHT: usize = 5;
const KEYS: usize = 6;

struct Batch {
    records: Vec<TestRecord>,
    bytes: Vec<u8>,
    attempts: u32,
}

struct Producer {
    partition: Partition,
    /// The producer id, or `None` if the producer is not idempotent.
    id: Option<ProducerId>,
    next: RecordId,
    unacknowledged: VecDeque<Batch>,
}

impl Producer {
    fn new(cluster: &Cluster, partition: Partition, id: Option<ProducerId>) -> Self {
        let next = RecordId {
            writer: cluster.history.borrow_mut().register_writer(id),
            sequence: 0,
        };
        Self {
            partition,
            id,
            next,
            unacknowledged: VecDeque::new(),
        }
    }

    /// Queues a batch of one to three random records.
    fn add_batch(&mut self, segment_bytes: u64) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        let mut records = Vec::new();
        let producer = self
            .id
            .map(|id| ProducerSequence::new(id, 0, i32::from(self.next.sequence)));
        for _ in 0..draw(1..4) {
            let is_tombstone = self.partition.is_compacted() && one_in(4);
            let record = TestRecord {
                id: self.next,
                key: draw(0..KEYS) as u8,
                is_tombstone,
            };
            // A few records fill a quarter of a segment. With the largest segment size, that is just over the 24 KiB
            // from which the broker uses `sendfile`.
            let len = if one_in(500) {
                segment_bytes as usize / 4
            } else {
                draw(0..60)
            };
            record.push_to(&mut builder, Sim::wall_ms(), len);
            records.push(record);
            self.next.sequence += 1;
        }
        builder.finish(Compression::None, producer, &mut bytes).unwrap();
        self.unacknowledged.push_back(Batch {
            records,
            bytes,
            attempts: 0,
        });
    }

    /// Sends every unacknowledged batch, and reads the responses. Returns `None` at the first retriable failure.
    async fn flush(&mut self, cluster: &Cluster, connection: &mut Connection) -> Option<()> {
        let committed_end = cluster.history.borrow().committed_end(self.partition);
        self.send_unacknowledged(connection).await?;
        while let Some(batch) = self.unacknowledged.front() {
            let mut response = connection.receive::<ProduceRequest>().await?;
            let reply = response.responses.remove(0).partition_responses.remove(0);
            let broker = connection.broker;
            let id = batch.records[0].id;
            self.check_error_code(cluster, broker, id, &reply)?;
            self.record_acknowledgement(cluster, broker, batch, reply.base_offset, committed_end);
            if batch.attempts > 1 {
                milestones::record("retry acknowledged", id);
            }
            self.unacknowledged.pop_front();
        }
        Some(())
    }

    /// Sends each unacknowledged batch in a request of its own, without waiting for responses.
    async fn send_unacknowledged(&mut self, connection: &mut Connection) -> Option<()> {
        let acks = if self.id.is_some() { -1 } else { 1 };
        let timeout_ms = pick(&[300, 2000]);
        for batch in &mut self.unacknowledged {
            let data = ProducePartition {
                index: self.partition.index,
                records: Records::hole(batch.bytes.len()),
            };
            let topic = ProduceTopic {
                name: self.partition.topic.into(),
                partition_data: vec![data],
                ..Default::default()
            };
            batch.attempts += 1;
            let request = ProduceRequest {
                transactional_id: None,
                acks,
                timeout_ms,
                topic_data: vec![topic],
            };
            connection.send(&request, &batch.bytes).await?;
        }
        Some(())
    }

    /// Returns `Some` if the batch that starts with record `id` was accepted, and `None` if its error is retriable.
    /// Panics at any other error.
    fn check_error_code(
        &self,
        cluster: &Cluster,
        broker: BrokerId,
        id: RecordId,
        reply: &ProducedPartition,
    ) -> Option<()> {
        let partition = self.partition;
        let code = reply.error_code.0;
        tracing::debug!("{partition:?}: {id:?} to {broker}: {code} {}", reply.base_offset);
        match code {
            ErrorCode::NONE => Some(()),
            ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
                milestones::record("too few replicas", partition);
                None
            }
            ErrorCode::NOT_LEADER_OR_FOLLOWER
            | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::REQUEST_TIMED_OUT
            | ErrorCode::KAFKA_STORAGE_ERROR => None,
            // A replaced leader lacks the batches that its successor accepted, so it sees a gap in the sequence.
            ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
                if cluster.history.borrow().latest_leader(partition) != Some(broker) =>
            {
                None
            }
            _ => panic!(
                "lost or reordered: {partition:?} refuses {id:?} with {code}: {:?}",
                reply.error_message
            ),
        }
    }

    /// Adds a batch that was acknowledged at `offset` to the history. `committed_end` is the end of the committed
    /// records from before the batch was sent. An `acks=1` batch is never a retry, so it must not get an offset below
    /// `committed_end`.
    fn record_acknowledgement(
        &self,
        cluster: &Cluster,
        broker: BrokerId,
        batch: &Batch,
        offset: Offset,
        committed_end: Offset,
    ) {
        let partition = self.partition;
        let mut history = cluster.history.borrow_mut();
        if self.id.is_some() {
            for (delta, &record) in (0..).zip(&batch.records) {
                history.record_committed(partition, offset + delta, record);
            }
        } else {
            assert!(
                offset >= committed_end,
                "stale or lost: {broker} gives out offset {offset} of {partition:?} again"
            );
            history.record_appender(batch.records[0].id, broker);
            for (delta, &record) in (0..).zip(&batch.records) {
                history.unreplicated.push(UnreplicatedRecord {
                    partition,
                    offset: offset + delta,
                    record,
                });
            }
        }
    }
}

impl Cluster {
    /// Returns an idempotent producer with a new producer id. Retries until it gets one.
    async fn new_producer(&self, partition: Partition) -> Producer {
        let attempt = async || {
            let response = self.call_any_node(&InitProducerIdRequest::default()).await?;
            (!response.error_code.is_error()).then_some(response.producer_id)
        };
        Producer::new(self, partition, Some(retry(attempt).await))
    }

    /// Runs an idempotent producer. It ends once all its records are acknowledged, the last of them after the faults
    /// have ended.
    pub(super) async fn run_idempotent_producer(self: Rc<Self>, partition: Partition) {
        let mut producer = self.new_producer(partition).await;
        let mut connection = None;
        loop {
            let is_last = self.is_healed.get();
            for _ in producer.unacknowledged.len()..draw(1..MAX_IN_FLIGHT + 1) {
                producer.add_batch(self.scenario.segment_bytes);
            }
            match self.deliver(&mut producer, &mut connection).await {
                None => back_off().await,
                Some(()) if is_last => return,
                Some(()) if self.is_healed.get() || one_in(3) => {}
                Some(()) => {
                    if one_in(10) {
                        producer = self.new_producer(partition).await;
                    }
                    self.idle().await;
                }
            }
        }
    }

    /// Runs a producer with `acks=1` that never retries, until the faults have ended. A leader that is cut off from the
    /// other nodes accepts this producer's records until its lease ends, which makes that leader's log diverge.
    pub(super) async fn run_acks_1_producer(self: Rc<Self>, partition: Partition) {
        let mut producer = Producer::new(&self, partition, None);
        let mut connection = None;
        while !self.is_healed.get() {
            producer.add_batch(self.scenario.segment_bytes);
            self.deliver(&mut producer, &mut connection).await;
            producer.unacknowledged.clear();
            // A bug in a planned change of leader would lose only the records that arrive just before the change. So in
            // a run without faults, the producer rarely pauses.
            if self.scenario.has_faults || one_in(30) {
                self.idle().await;
            }
        }
    }

    /// Flushes the producer on the connection in `kept`, or on a new one to the leader. After a failure the connection
    /// is dropped, so that the next attempt looks the leader up again.
    async fn deliver(&self, producer: &mut Producer, kept: &mut Option<Connection>) -> Option<()> {
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => self.connect_to_leader(producer.partition).await?,
        };
        producer.flush(self, &mut connection).await?;
        *kept = Some(connection);
        Some(())
    }
}
