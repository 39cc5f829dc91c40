//! One consumer: a connection with one fetch in flight at a time, which checks every batch that it receives.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::checks::{Cursor, UnreceivedBatches};
use super::fetch_connection::{Answered, FetchConnection};
use super::groups::Positions;
use super::stats::{Latency, ThreadStats};
use super::worker::{Fetcher, ScratchResponses};
use super::{BenchError, FetchSettings, Result};
use crate::client::{MAX_RESPONSE_BYTES, Topic, check};
use crate::protocol::batch::batches;
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::{FetchPartition, FetchRequest, FetchTopic};

/// The batches that the consumers have yet to receive, by partition and producer.
pub type UnreceivedByProducer = FxHashMap<(i32, ProducerId), Arc<Mutex<UnreceivedBatches>>>;

/// How a consumer reads its partitions.
#[derive(Clone)]
pub enum ReadMode {
    /// Reads up to each partition's end, and stops.
    Once,
    /// Starts again at the beginning whenever it reaches a partition's end.
    Repeatedly,
    /// Reads what this run's producers write, and measures the end-to-end latency.
    Following(Arc<UnreceivedByProducer>),
}

/// A partition that a consumer reads, up to the offset `end`.
pub struct AssignedPartition {
    pub cursor: Cursor,
    pub end: Offset,
}

pub struct Consumer {
    connection: FetchConnection,
    read_mode: ReadMode,
    /// Where the consumer leaves its positions for its group to commit, if it has a group.
    group_positions: Option<Arc<Positions>>,
    /// The partitions in order of index.
    assigned: Vec<AssignedPartition>,
    request: FetchRequest,
}

impl Consumer {
    pub fn new(
        connection: FetchConnection,
        topic: &Topic,
        assigned: Vec<AssignedPartition>,
        read_mode: ReadMode,
        group_positions: Option<Arc<Positions>>,
        settings: &FetchSettings,
    ) -> Self {
        let request = FetchRequest {
            max_wait_ms: i32::try_from(settings.fetch_wait.as_millis()).unwrap_or(i32::MAX),
            min_bytes: 1,
            max_bytes: settings.fetch_size.min(MAX_RESPONSE_BYTES / 2) as i32,
            topics: vec![FetchTopic {
                topic: topic.name.clone(),
                topic_id: topic.id,
                partitions: Vec::new(),
            }],
            ..FetchRequest::default()
        };
        Self {
            connection,
            read_mode,
            group_positions,
            assigned,
            request,
        }
    }
}

impl Fetcher for Consumer {
    fn connection(&mut self) -> &mut FetchConnection {
        &mut self.connection
    }

    fn fetch(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        let partition_max_bytes = self.request.max_bytes;
        let partitions = &mut self.request.topics[0].partitions;
        partitions.clear();
        for AssignedPartition { cursor, end } in &mut self.assigned {
            if cursor.next >= *end && matches!(self.read_mode, ReadMode::Repeatedly) {
                cursor.next = cursor.start;
            }
            if cursor.next < *end {
                let partition = cursor.partition;
                let fetch_offset = cursor.next;
                partitions.push(FetchPartition {
                    partition,
                    fetch_offset,
                    partition_max_bytes,
                    ..Default::default()
                });
            }
        }
        if partitions.is_empty() {
            return Ok(());
        }
        // A broker fills its response from the first partitions, so the order rotates to keep the last ones from
        // starving.
        let first = self.connection.correlation_id as usize % partitions.len();
        partitions.rotate_left(first);
        self.connection.send(poller, &self.request)
    }

    fn read(&mut self, scratch: &mut ScratchResponses, stats: &mut ThreadStats) -> Result<()> {
        let response = &mut scratch.fetch;
        let Some(Answered {
            frame,
            sent_ns,
            received_ns: now_ns,
        }) = self.connection.receive::<FetchRequest>(response)?
        else {
            return Ok(());
        };
        check(response.error_code, None, || "fetch".to_owned())?;
        stats.traffic.consumed.requests += 1;
        for fetched in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let partition = fetched.partition_index;
            check(fetched.error_code, None, || {
                format!("fetch from partition {partition}")
            })?;
            let Ok(index) = self
                .assigned
                .binary_search_by_key(&partition, |assigned| assigned.cursor.partition)
            else {
                return Err(self
                    .connection
                    .socket
                    .check_failure("returned a partition that was not asked for"));
            };
            for batch in batches(fetched.records.in_frame(frame)) {
                let (header, bytes) = batch?;
                self.assigned[index].cursor.advance(&header, bytes)?;
                stats.traffic.consumed.records += header.record_count as u64;
                stats.traffic.consumed.bytes += bytes.len() as u64;
                if let ReadMode::Following(unreceived_by_producer) = &self.read_mode {
                    let unreceived = unreceived_by_producer
                        .get(&(partition, header.producer_id))
                        .ok_or_else(|| {
                            BenchError::Check(format!(
                                "partition {partition} has a producer from outside this run"
                            ))
                        })?;
                    let times = unreceived
                        .lock()
                        .expect("no thread panics while it holds the lock")
                        .received(partition, &header)?;
                    stats.record_batch_latencies(times, header.record_count as u32, now_ns);
                }
            }
            if let Some(positions) = &self.group_positions {
                positions.set(partition, self.assigned[index].cursor.next);
            }
        }
        // In an end-to-end run a fetch mostly waits for new records, so its duration says nothing about the broker.
        if !matches!(self.read_mode, ReadMode::Following(_)) {
            stats.record_latency(Latency::Fetch, sent_ns, now_ns);
        }
        self.connection
            .socket
            .throttle(response.throttle_time_ms, now_ns, stats);
        Ok(())
    }
}
