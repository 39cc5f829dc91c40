//! One producer: a connection that writes to its partitions in turn and checks each acknowledgement.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use super::checks::{AcknowledgedOffsets, UnreceivedBatches, sequence_after};
use super::connection::NonblockingConnection;
use super::stats::{Counts, Latency, SendTimes, ThreadStats};
use super::template::{BatchFields, RequestFields, RequestTemplate};
use super::{Produce, Result, system};
use crate::client::check;
use crate::protocol::batch::Header;
use crate::protocol::ids::{ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{ProduceRequest, ProduceResponse};

/// What one producer has sent to one partition, and what the broker has acknowledged.
#[derive(Default)]
pub struct PartitionProgress {
    pub partition: i32,
    pub sent_records: i64,
    pub acknowledged: AcknowledgedOffsets,
    /// For each group, the batches that its consumer has yet to receive. Only an end-to-end run has these queues.
    pub unreceived: Vec<Arc<Mutex<UnreceivedBatches>>>,
    /// The base sequence of the next batch.
    sequence: i32,
}

struct InFlightRequest {
    correlation_id: i32,
    intended_ns: u64,
    sent_ns: u64,
}

pub struct Producer {
    pub connection: NonblockingConnection,
    /// The partitions in order of index.
    pub partitions: Vec<PartitionProgress>,
    /// The position in `partitions` that gets the next batch.
    next_partition: usize,
    /// The fields of the latest request, which are kept in case its write has to be resumed.
    fields: RequestFields,
    /// The requests that await a response, oldest first. It is always empty with `acks=0`.
    in_flight: VecDeque<InFlightRequest>,
    max_in_flight: usize,
    expects_responses: bool,
    /// The header of the batch that every request repeats, for its size and its record count.
    batch: Header,
}

impl Producer {
    pub fn new(
        connection: NonblockingConnection,
        mut partitions: Vec<i32>,
        id: Option<ProducerIdAndEpoch>,
        batch: Header,
        settings: &Produce,
    ) -> Self {
        partitions.sort_unstable();
        let batches = vec![BatchFields::default(); settings.partitions_per_request as usize];
        Self {
            connection,
            partitions: partitions
                .into_iter()
                .map(|partition| PartitionProgress {
                    partition,
                    ..PartitionProgress::default()
                })
                .collect(),
            next_partition: 0,
            fields: RequestFields {
                producer: id,
                batches,
                ..RequestFields::default()
            },
            in_flight: VecDeque::with_capacity(settings.in_flight as usize),
            max_in_flight: settings.in_flight as usize,
            expects_responses: settings.acks != 0,
            batch,
        }
    }

    pub fn id(&self) -> ProducerId {
        self.fields
            .producer
            .map_or(ProducerId::NONE, |producer| producer.id)
    }

    /// Returns whether the producer may send another request now.
    pub fn can_send(&self) -> bool {
        !self.connection.is_blocked() && self.in_flight.len() < self.max_in_flight
    }

    /// Returns whether every request has been written and, unless `acks=0`, acknowledged.
    pub fn is_idle(&self) -> bool {
        !self.connection.is_blocked() && self.in_flight.is_empty()
    }

    /// Returns the time from which the timeout of the oldest request in flight counts: when it was sent, or when
    /// a throttle ended.
    pub fn waiting_since_ns(&self) -> Option<u64> {
        self.in_flight
            .front()
            .map(|request| request.sent_ns.max(self.connection.throttled_until_ns))
    }

    /// Sends a request with one batch for each of the next partitions. Its latency counts from `times`.
    pub fn send(
        &mut self,
        poller: BorrowedFd<'_>,
        template: &mut RequestTemplate,
        times: SendTimes,
        now_ns: u64,
        stats: &mut ThreadStats,
    ) -> Result<()> {
        let records = self.batch.record_count;
        let partition_count = self.partitions.len();
        self.fields.correlation_id = self.fields.correlation_id.wrapping_add(1);
        self.fields.timestamp_ms = system::wall_clock_ms();
        let batch_count = self.fields.batches.len();
        for (index, batch) in self.fields.batches.iter_mut().enumerate() {
            let batch_times = times.of_batch(index, batch_count, records as u32);
            let progress = &mut self.partitions[self.next_partition];
            self.next_partition = (self.next_partition + 1) % partition_count;
            *batch = BatchFields {
                partition: progress.partition,
                base_sequence: progress.sequence,
            };
            for unreceived in &progress.unreceived {
                unreceived
                    .lock()
                    .expect("no thread panics while it holds the lock")
                    .sent(progress.partition, progress.sequence, batch_times)?;
            }
            progress.sequence = sequence_after(progress.sequence, records);
            progress.sent_records += i64::from(records);
        }
        if self.expects_responses {
            self.in_flight.push_back(InFlightRequest {
                correlation_id: self.fields.correlation_id,
                intended_ns: times.intended_ns,
                sent_ns: now_ns,
            });
        } else {
            self.count_request(stats);
        }
        self.write(poller, template)
    }

    /// Writes as much of the latest request as the socket takes. The thread's producers share the template, so the
    /// request is rendered again for each attempt.
    pub fn write(&mut self, poller: BorrowedFd<'_>, template: &mut RequestTemplate) -> Result<()> {
        self.connection.write(poller, template.render(&self.fields))
    }

    /// Reads, checks and counts the acknowledgements that have arrived. `response` is scratch space, passed in so that
    /// its buffers are reused.
    pub fn read(&mut self, response: &mut ProduceResponse, stats: &mut ThreadStats) -> Result<()> {
        self.connection.read()?;
        let now_ns = system::now_ns();
        while let Some(correlation_id) = self.connection.response::<ProduceRequest>(response)? {
            let request = self
                .in_flight
                .pop_front()
                .filter(|request| request.correlation_id == correlation_id);
            let request = request.ok_or_else(|| self.connection.check_failure("answered out of turn"))?;
            let mut batches = 0;
            for result in response
                .responses
                .iter()
                .flat_map(|topic| &topic.partition_responses)
            {
                let partition = result.index;
                check(result.error_code.0, result.error_message.as_deref(), || {
                    format!("produce to partition {partition}")
                })?;
                let index = self
                    .partitions
                    .binary_search_by_key(&partition, |progress| progress.partition)
                    .map_err(|_| {
                        self.connection
                            .check_failure("acknowledged a partition that it was not sent")
                    })?;
                self.partitions[index].acknowledged.record(
                    partition,
                    result.base_offset,
                    self.batch.record_count,
                )?;
                batches += 1;
            }
            if batches != self.fields.batches.len() {
                return Err(self
                    .connection
                    .check_failure("did not answer for every batch of a request"));
            }
            self.connection.throttle(response.throttle_time_ms, now_ns, stats);
            stats.record_latency(Latency::Ack, request.intended_ns, now_ns);
            self.count_request(stats);
        }
        Ok(())
    }

    fn count_request(&self, stats: &mut ThreadStats) {
        let batches = self.fields.batches.len() as u64;
        let records = batches * self.batch.record_count as u64;
        let bytes = batches * self.batch.size_bytes as u64;
        stats.traffic.produced = stats.traffic.produced.plus(Counts {
            requests: 1,
            records,
            bytes,
        });
    }
}
