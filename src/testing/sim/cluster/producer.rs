//! Producers: idempotent ones that pipeline and retry under `acks=all`, and careless ones under `acks=1`.

use std::collections::VecDeque;
use std::rc::Rc;

use super::client::{Connection, back_off};
use super::ledger::{RecordId, Written};
use super::{Cluster, Partition, Sim, draw, milestones, one_in, pick};
use crate::protocol::batch::{BatchBuilder, Compression};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

const MAX_IN_FLIGHT: usize = 5;
const KEYS: usize = 6;

struct Batch {
    records: Vec<Written>,
    bytes: Vec<u8>,
    attempts: u32,
}

struct Producer {
    partition: Partition,
    /// Only an idempotent one has an id.
    id: Option<ProducerId>,
    next: RecordId,
    unacknowledged: VecDeque<Batch>,
}

impl Producer {
    fn new(cluster: &Cluster, partition: Partition, id: Option<ProducerId>) -> Self {
        let next = RecordId { writer: cluster.ledger.borrow_mut().new_writer(id), sequence: 0 };
        Self { partition, id, next, unacknowledged: VecDeque::new() }
    }

    fn add_batch(&mut self, segment_bytes: u64) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        let mut records = Vec::new();
        let producer = self.id.map(|id| (id, 0, i32::from(self.next.sequence)));
        for _ in 0..draw(1..4) {
            let is_tombstone = self.partition.is_compacted() && one_in(4);
            let record = Written { id: self.next, key: draw(0..KEYS) as u8, is_tombstone };
            // A few are large enough to leave by `sendfile`.
            let len = if one_in(500) { segment_bytes as usize / 4 } else { draw(0..60) };
            record.push_to(&mut builder, Sim::wall_ms(), len);
            records.push(record);
            self.next.sequence += 1;
        }
        builder.finish(Compression::None, producer, &mut bytes).unwrap();
        self.unacknowledged.push_back(Batch { records, bytes, attempts: 0 });
    }

    /// Sends all that is unacknowledged, and reads the replies up to the first failure.
    async fn flush(&mut self, cluster: &Cluster, connection: &mut Connection) -> Option<()> {
        let acks = if self.id.is_some() { -1 } else { 1 };
        let timeout_ms = pick(&[300, 2000]);
        let committed_end = cluster.ledger.borrow().committed_end(self.partition);
        for batch in &mut self.unacknowledged {
            let data =
                ProducePartition { index: self.partition.index, records: Records::hole(batch.bytes.len()) };
            let topic = ProduceTopic {
                name: self.partition.topic.into(),
                partition_data: vec![data],
                ..Default::default()
            };
            batch.attempts += 1;
            let request =
                ProduceRequest { transactional_id: None, acks, timeout_ms, topic_data: vec![topic] };
            connection.send(&request, &batch.bytes).await?;
        }
        while let Some(batch) = self.unacknowledged.front() {
            let reply = connection
                .receive::<ProduceRequest>()
                .await?
                .responses
                .remove(0)
                .partition_responses
                .remove(0);
            let partition = self.partition;
            let id = batch.records[0].id;
            let code = reply.error_code.0;
            tracing::debug!("{partition:?}: {id:?} to {}: {code} {}", connection.broker, reply.base_offset);
            match code {
                ErrorCode::NONE => {}
                ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
                    milestones::note("too few replicas", partition);
                    return None;
                }
                ErrorCode::NOT_LEADER_OR_FOLLOWER
                | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                | ErrorCode::REQUEST_TIMED_OUT
                | ErrorCode::KAFKA_STORAGE_ERROR => return None,
                // A leader that does not know of its successor cannot know what that has taken.
                ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
                    if cluster.ledger.borrow().latest_leader(partition) != Some(connection.broker) =>
                {
                    return None;
                }
                _ => panic!(
                    "lost or reordered: {partition:?} refuses {id:?} with {code}: {:?}",
                    reply.error_message
                ),
            }
            let mut ledger = cluster.ledger.borrow_mut();
            if self.id.is_some() {
                for (delta, &record) in (0..).zip(&batch.records) {
                    ledger.committed(partition, reply.base_offset + delta, record);
                }
            } else {
                let broker = connection.broker;
                let offset = reply.base_offset;
                assert!(
                    offset >= committed_end,
                    "stale or lost: {broker} gives out offset {offset} of {partition:?} again"
                );
                ledger.appended_by(id, broker);
                ledger
                    .unreplicated
                    .extend((0..).zip(&batch.records).map(|(delta, &it)| (partition, offset + delta, it)));
            }
            if batch.attempts > 1 {
                milestones::note("retry acknowledged", id);
            }
            self.unacknowledged.pop_front();
        }
        Some(())
    }
}

impl Cluster {
    async fn new_producer(&self, partition: Partition) -> Producer {
        loop {
            match self.ask(&InitProducerIdRequest::default()).await {
                Some(response) if !response.error_code.is_error() => {
                    return Producer::new(self, partition, Some(response.producer_id));
                }
                _ => back_off().await,
            }
        }
    }

    /// Ends once all its records are acknowledged, and the last were written to the healed cluster.
    pub(super) async fn keep_producing(self: Rc<Self>, partition: Partition) {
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

    /// Never retries. A leader that is cut off takes its records until its lease ends, and so its log diverges.
    pub(super) async fn keep_producing_carelessly(self: Rc<Self>, partition: Partition) {
        let mut producer = Producer::new(&self, partition, None);
        let mut connection = None;
        while !self.is_healed.get() {
            producer.add_batch(self.scenario.segment_bytes);
            self.deliver(&mut producer, &mut connection).await;
            producer.unacknowledged.clear();
            // A planned change can lose only a record that comes just before it.
            if self.scenario.has_faults || one_in(30) {
                self.idle().await;
            }
        }
    }

    /// Keeps the connection only if all went well.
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
