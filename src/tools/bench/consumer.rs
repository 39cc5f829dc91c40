//! One consumer: a connection with one fetch open at a time, which checks every batch that it gets.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::checks::{Cursor, InTransit};
use super::link::Link;
use super::tally::{Latency, Tally};
use super::{BenchError, Fetching, Result, system};
use crate::client::{MAX_RESPONSE_BYTES, Topic, check};
use crate::protocol::batch::batches;
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::{FetchPartition, FetchRequest, FetchResponse, FetchTopic, encode_request};

/// What is on its way to the consumers, by partition and producer.
pub type Transits = FxHashMap<(i32, ProducerId), Arc<Mutex<InTransit>>>;

#[derive(Clone)]
pub enum Reading {
    /// Up to each partition's end, and no further.
    Once,
    /// From the start again at each partition's end.
    Repeatedly,
    /// Behind the run's own producers.
    Following(Arc<Transits>),
}

pub struct Consumer {
    pub link: Link,
    client_id: String,
    reading: Reading,
    /// In order of partition, each with the offset at which it ends.
    cursors: Vec<(Cursor, Offset)>,
    request: FetchRequest,
    frame: Vec<u8>,
    correlation_id: i32,
    sent_ns: Option<u64>,
}

impl Consumer {
    pub fn new(
        link: Link,
        client_id: String,
        topic: &Topic,
        cursors: Vec<(Cursor, Offset)>,
        reading: Reading,
        settings: &Fetching,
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
            link,
            client_id,
            reading,
            cursors,
            request,
            frame: Vec::new(),
            correlation_id: 0,
            sent_ns: None,
        }
    }

    pub fn waiting_since_ns(&self) -> Option<u64> {
        self.sent_ns.map(|sent_ns| sent_ns.max(self.link.throttled_until_ns))
    }

    /// Sends the next fetch, unless one is open or nothing is left to read.
    pub fn fetch(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        if self.sent_ns.is_some() {
            return Ok(());
        }
        let partition_max_bytes = self.request.max_bytes;
        let wanted = &mut self.request.topics[0].partitions;
        wanted.clear();
        for (cursor, end) in &mut self.cursors {
            if cursor.next >= *end && matches!(self.reading, Reading::Repeatedly) {
                cursor.next = cursor.start;
            }
            if cursor.next < *end {
                let partition = cursor.partition;
                let fetch_offset = cursor.next;
                wanted.push(FetchPartition {
                    partition,
                    fetch_offset,
                    partition_max_bytes,
                    ..Default::default()
                });
            }
        }
        if wanted.is_empty() {
            return Ok(());
        }
        // A broker fills its reply from the first partitions, so each gets its turn at the front.
        let first = self.correlation_id as usize % wanted.len();
        wanted.rotate_left(first);
        self.correlation_id = self.correlation_id.wrapping_add(1);
        self.frame.clear();
        encode_request(
            &self.request,
            self.link.version,
            self.correlation_id,
            &self.client_id,
            &mut self.frame,
            &mut Vec::new(),
        );
        self.sent_ns = Some(system::now_ns());
        self.write(poller)
    }

    pub fn write(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        self.link.write(poller, &self.frame)
    }

    /// Reads the open fetch's reply, if it is all there. `response` only lends its buffers.
    pub fn read(&mut self, response: &mut FetchResponse, tally: &mut Tally) -> Result<()> {
        self.link.read()?;
        let was_sent = !self.link.is_blocked();
        let Some((correlation_id, frame)) = self.link.response::<FetchRequest>(response)? else {
            return Ok(());
        };
        let now_ns = system::now_ns();
        let Some(sent_ns) = self.sent_ns.take().filter(|_| was_sent && correlation_id == self.correlation_id)
        else {
            return Err(self.link.fault("answered out of turn"));
        };
        check(response.error_code, None, || "fetch".to_owned())?;
        tally.traffic.consumed.requests += 1;
        for answer in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let partition = answer.partition_index;
            check(answer.error_code, None, || format!("fetch from partition {partition}"))?;
            let Ok(at) = self.cursors.binary_search_by_key(&partition, |(cursor, _)| cursor.partition) else {
                return Err(self.link.fault("returned a partition that was not asked for"));
            };
            for batch in batches(answer.records.in_frame(frame)) {
                let (header, bytes) = batch?;
                self.cursors[at].0.advance(&header, bytes)?;
                tally.traffic.consumed.records += header.record_count as u64;
                tally.traffic.consumed.bytes += bytes.len() as u64;
                if let Reading::Following(transits) = &self.reading {
                    let transit = transits.get(&(partition, header.producer_id)).ok_or_else(|| {
                        BenchError::Check(format!(
                            "partition {partition} has a producer from outside this run"
                        ))
                    })?;
                    let intended_ns =
                        transit.lock().expect("no holder panics").received(partition, &header)?;
                    tally.time(Latency::EndToEnd, intended_ns, now_ns);
                }
            }
        }
        // A follower's fetch mostly waits for records, so its duration says nothing.
        if !matches!(self.reading, Reading::Following(_)) {
            tally.time(Latency::Fetch, sent_ns, now_ns);
        }
        self.link.throttle(response.throttle_time_ms, now_ns, tally);
        Ok(())
    }
}
