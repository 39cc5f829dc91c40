//! Batches records and sends them as an idempotent producer, with at most one batch in flight for each
//! partition.

use std::collections::VecDeque;

use super::record::NewRecord;
use crate::cli::retry::{with_leader_retries, with_retries};
use crate::client::{self, ClientError, Cluster, Topic, check};
use crate::protocol::batch::{BatchBuilder, Compression, ProducerSequence};
use crate::protocol::ids::{ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{
    ErrorCode, ProducePartition, ProduceRequest, ProduceTopic, ProducedPartition, Records,
};

/// The number of queued bytes that causes a flush, and the initial limit on the size of a batch. A larger record gets a
/// batch of its own. The value is about half of the default `max.message.bytes`.
const BATCH_BYTES: usize = 512 << 10;

/// A record that the broker has not acknowledged yet.
pub struct PendingRecord {
    /// The number of the input line that the record came from.
    pub line: u64,
    pub record: NewRecord,
}

/// The unacknowledged records of one partition.
#[derive(Default)]
struct PartitionQueue {
    records: VecDeque<PendingRecord>,
    /// The first `batch_len` records, encoded. The batch is kept because a retry must send exactly the same
    /// records for the broker to recognise a duplicate.
    batch: Vec<u8>,
    batch_len: usize,
    /// The sequence number of the first record in `records`.
    sequence: i32,
}

/// An idempotent producer for one topic.
pub struct Sender {
    cluster: Cluster,
    topic: Topic,
    accumulator: Accumulator,
    queued_bytes: usize,
    /// The partition that gets the records for which neither a key nor `--partition` chooses one. It moves on to the
    /// next partition at each flush.
    sticky_partition: usize,
}

/// The queues of all partitions, and the state needed to turn them into batches.
struct Accumulator {
    /// The queue of each partition, indexed by partition.
    queues: Vec<PartitionQueue>,
    producer_id: ProducerId,
    producer_epoch: i16,
    compression: Compression,
    /// The current limit on a batch's size. It shrinks when the broker refuses a batch of several records as too large.
    batch_bytes: usize,
    stored_records: u64,
    /// The earliest line that is too large even by itself. Once there is one, only earlier lines are sent.
    refused: Option<RefusedLine>,
}

/// An input line that the broker will never accept.
struct RefusedLine {
    line: u64,
    error: ClientError,
}

impl Sender {
    /// Gets a producer id from the cluster, and returns a sender with empty queues.
    pub fn new(mut cluster: Cluster, topic: Topic, compression: Compression) -> client::Result<Self> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch: producer_epoch,
        } = with_retries(&mut cluster, Cluster::init_producer_id)?;
        let accumulator = Accumulator {
            queues: topic.leaders.iter().map(|_| PartitionQueue::default()).collect(),
            producer_id,
            producer_epoch,
            compression,
            batch_bytes: BATCH_BYTES,
            stored_records: 0,
            refused: None,
        };
        let sticky_partition = fastrand::usize(..topic.leaders.len());
        Ok(Self {
            cluster,
            topic,
            accumulator,
            queued_bytes: 0,
            sticky_partition,
        })
    }

    pub fn stored_records(&self) -> u64 {
        self.accumulator.stored_records
    }

    /// Queues a record for `partition`, or for the sticky partition if that is `None`. Flushes once enough
    /// bytes are queued.
    pub fn push(&mut self, partition: Option<usize>, pending: PendingRecord) -> Result<(), String> {
        self.queued_bytes += pending.record.size_bytes();
        self.accumulator.queues[partition.unwrap_or(self.sticky_partition)]
            .records
            .push_back(pending);
        if self.queued_bytes >= BATCH_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Sends the queued records, and returns once all are acknowledged. If sending fails, the error names the first
    /// line that was not acknowledged.
    pub fn flush(&mut self) -> Result<(), String> {
        if std::mem::take(&mut self.queued_bytes) == 0 {
            return Ok(());
        }
        self.sticky_partition = (self.sticky_partition + 1) % self.accumulator.queues.len();
        let accumulator = &mut self.accumulator;
        while accumulator
            .encode_batches()
            .map_err(|cause| format!("cannot compress a batch: {cause}"))?
        {
            with_leader_retries(&mut self.cluster, &mut self.topic, |cluster, topic| {
                accumulator.send(cluster, topic)
            })
            .map_err(|error| accumulator.error_message(&error))?;
        }
        match &accumulator.refused {
            Some(refused) => Err(accumulator.error_message(&refused.error)),
            None => Ok(()),
        }
    }
}

impl Accumulator {
    /// Returns the message for `error`, which names the earliest line that is still queued.
    fn error_message(&self, error: &ClientError) -> String {
        let line = self
            .queues
            .iter()
            .filter_map(|queue| Some(queue.records.front()?.line))
            .min()
            .unwrap_or(1);
        super::stopped_at(line, error)
    }

    /// Encodes each partition's next batch, and returns whether there is any batch to send.
    fn encode_batches(&mut self) -> std::io::Result<bool> {
        let end_line = self.refused.as_ref().map_or(u64::MAX, |refused| refused.line);
        let mut builder = BatchBuilder::default();
        for queue in &mut self.queues {
            for PendingRecord { record, .. } in
                queue.records.iter().take_while(|pending| pending.line < end_line)
            {
                if builder.record_count() > 0 && builder.size_bytes() + record.size_bytes() > self.batch_bytes
                {
                    break;
                }
                builder.push_with_byte_headers(
                    record.timestamp_ms,
                    record.key.as_deref(),
                    record.value.as_deref(),
                    &record.headers,
                );
            }
            queue.batch_len = builder.record_count() as usize;
            if queue.batch_len > 0 {
                let producer = ProducerSequence::new(self.producer_id, self.producer_epoch, queue.sequence);
                builder.finish(self.compression, Some(producer), &mut queue.batch)?;
            }
        }
        Ok(self.queues.iter().any(|queue| queue.batch_len > 0))
    }

    /// Sends the encoded batches that have no final answer yet, in one request to each leader. An error code for one
    /// partition does not stop the other partitions or leaders, and the first such error is returned at the end. If a
    /// whole request fails, such as on a lost connection, that error is returned at once and the remaining leaders get
    /// no request.
    fn send(&mut self, cluster: &mut Cluster, topic: &Topic) -> client::Result<()> {
        // The broker gets half of the client's request timeout, so that its timeout error arrives before the client
        // gives up.
        let timeout_ms = i32::try_from(cluster.options().request_timeout.as_millis() / 2).unwrap_or(i32::MAX);
        let mut result = Ok(());
        for (leader, partitions) in topic.partitions_by_leader() {
            let encoded_batch = |&index: &i32| {
                let batch = &self
                    .queues
                    .get(index as usize)
                    .filter(|queue| queue.batch_len > 0)?
                    .batch;
                Some((
                    ProducePartition {
                        index,
                        records: Records::hole(batch.len()),
                    },
                    batch.as_slice(),
                ))
            };
            let (partition_data, batches): (Vec<_>, Vec<_>) =
                partitions.iter().filter_map(encoded_batch).unzip();
            if batches.is_empty() {
                continue;
            }
            let topic_data = vec![ProduceTopic {
                name: topic.name.clone(),
                topic_id: topic.id,
                partition_data,
            }];
            let request = ProduceRequest {
                transactional_id: None,
                acks: -1,
                timeout_ms,
                topic_data,
            };
            let broker = cluster.broker(leader)?;
            let response = broker.call_with_records(&request, &batches)?;
            broker.throttle(response.throttle_time_ms);
            let replies: Vec<_> = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partition_responses)
                .collect();
            for sent in &request.topic_data[0].partition_data {
                let reply = replies.iter().find(|reply| reply.index == sent.index);
                result = result.and(self.handle_response(&topic.name, sent.index as usize, reply.copied()));
            }
        }
        result
    }

    /// Applies the broker's answer for one partition. A batch that is too large is dropped, and its records stay queued
    /// for smaller batches. If it had only one record, that line goes into `refused`. After any other error the batch
    /// stays encoded, so that a retry sends it again.
    fn handle_response(
        &mut self,
        topic: &str,
        index: usize,
        reply: Option<&ProducedPartition>,
    ) -> client::Result<()> {
        let queue = &mut self.queues[index];
        let code = reply.map_or(ErrorCode::UNKNOWN_SERVER_ERROR, |reply| reply.error_code.0);
        let reason = reply.and_then(|reply| reply.error_message.as_deref());
        let too_large = matches!(
            code,
            ErrorCode::MESSAGE_TOO_LARGE | ErrorCode::RECORD_LIST_TOO_LARGE
        );
        match check(code, reason, || format!("write to {topic}-{index}")) {
            Ok(()) => {
                queue.records.drain(..queue.batch_len);
                // As in Kafka, the sequence number wraps from `i32::MAX` to 0.
                queue.sequence = queue.sequence.wrapping_add(queue.batch_len as i32) & i32::MAX;
                self.stored_records += queue.batch_len as u64;
            }
            Err(error) if !too_large => return Err(error),
            Err(_) if queue.batch_len > 1 => {
                let size_bytes: usize = queue
                    .records
                    .iter()
                    .take(queue.batch_len)
                    .map(|pending| pending.record.size_bytes())
                    .sum();
                self.batch_bytes = self.batch_bytes.min(size_bytes / 2);
            }
            Err(error) => {
                let line = queue.records[0].line;
                if self.refused.as_ref().is_none_or(|refused| line <= refused.line) {
                    self.refused = Some(RefusedLine { line, error });
                }
            }
        }
        queue.batch = Vec::new();
        queue.batch_len = 0;
        Ok(())
    }
}
