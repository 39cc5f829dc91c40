//! One producer: a connection that writes to its partitions in turn and checks each acknowledgement.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use super::checks::{Acknowledged, InTransit, sequence_after};
use super::link::Link;
use super::tally::{Counts, Latency, Tally};
use super::template::{Stamp, Template};
use super::{Produce, Result, system};
use crate::client::check;
use crate::protocol::batch::Header;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ProduceRequest, ProduceResponse};

/// One producer's dealings with one partition.
#[derive(Default)]
pub struct Lane {
    pub partition: i32,
    pub sent_records: i64,
    pub acknowledged: Acknowledged,
    /// Shared with the partition's consumer, in an end-to-end run.
    pub transit: Option<Arc<Mutex<InTransit>>>,
    sequence: i32,
}

struct Unanswered {
    correlation_id: i32,
    intended_ns: u64,
}

pub struct Producer {
    pub link: Link,
    /// In order of partition.
    pub lanes: Vec<Lane>,
    next_lane: usize,
    /// The latest request, kept in case its write has to be resumed.
    stamp: Stamp,
    /// At most `max_in_flight`, and empty with `acks=0`.
    unanswered: VecDeque<Unanswered>,
    max_in_flight: usize,
    expects_answers: bool,
    batch: Header,
}

impl Producer {
    pub fn new(
        link: Link,
        mut partitions: Vec<i32>,
        id: Option<(ProducerId, i16)>,
        batch: Header,
        settings: &Produce,
    ) -> Self {
        partitions.sort_unstable();
        let batches = vec![(0, 0); settings.partitions_per_request as usize];
        Self {
            link,
            lanes: partitions.into_iter().map(|partition| Lane { partition, ..Lane::default() }).collect(),
            next_lane: 0,
            stamp: Stamp { producer: id, batches, ..Stamp::default() },
            unanswered: VecDeque::with_capacity(settings.in_flight as usize),
            max_in_flight: settings.in_flight as usize,
            expects_answers: settings.acks != 0,
            batch,
        }
    }

    pub fn id(&self) -> ProducerId {
        self.stamp.producer.map_or(ProducerId::NONE, |(id, _)| id)
    }

    pub fn has_room(&self) -> bool {
        !self.link.is_blocked() && self.unanswered.len() < self.max_in_flight
    }

    pub fn is_idle(&self) -> bool {
        !self.link.is_blocked() && self.unanswered.is_empty()
    }

    /// When the oldest request that is still open was meant to be sent, or a throttle ended.
    pub fn waiting_since_ns(&self) -> Option<u64> {
        self.unanswered.front().map(|request| request.intended_ns.max(self.link.throttled_until_ns))
    }

    pub fn send(
        &mut self,
        poller: BorrowedFd<'_>,
        template: &mut Template,
        intended_ns: u64,
        tally: &mut Tally,
    ) -> Result<()> {
        let records = self.batch.record_count;
        let lane_count = self.lanes.len();
        self.stamp.correlation_id = self.stamp.correlation_id.wrapping_add(1);
        self.stamp.timestamp_ms = system::wall_clock_ms();
        for batch in &mut self.stamp.batches {
            let lane = &mut self.lanes[self.next_lane];
            self.next_lane = (self.next_lane + 1) % lane_count;
            *batch = (lane.partition, lane.sequence);
            if let Some(transit) = &lane.transit {
                transit.lock().expect("no holder panics").sent(lane.partition, lane.sequence, intended_ns)?;
            }
            lane.sequence = sequence_after(lane.sequence, records);
            lane.sent_records += i64::from(records);
        }
        if self.expects_answers {
            self.unanswered.push_back(Unanswered { correlation_id: self.stamp.correlation_id, intended_ns });
        } else {
            self.count_request(tally);
        }
        self.write(poller, template)
    }

    pub fn write(&mut self, poller: BorrowedFd<'_>, template: &mut Template) -> Result<()> {
        self.link.write(poller, template.stamped(&self.stamp))
    }

    /// Reads acknowledgements. `response` only lends its buffers.
    pub fn read(&mut self, response: &mut ProduceResponse, tally: &mut Tally) -> Result<()> {
        self.link.read()?;
        let now_ns = system::now_ns();
        while let Some((correlation_id, _)) = self.link.response::<ProduceRequest>(response)? {
            let request =
                self.unanswered.pop_front().filter(|request| request.correlation_id == correlation_id);
            let request = request.ok_or_else(|| self.link.fault("answered out of turn"))?;
            let mut batches = 0;
            for answer in response.responses.iter().flat_map(|topic| &topic.partition_responses) {
                let partition = answer.index;
                check(answer.error_code.0, answer.error_message.as_deref(), || {
                    format!("produce to partition {partition}")
                })?;
                let lane = self.lanes.binary_search_by_key(&partition, |lane| lane.partition);
                let lane =
                    lane.map_err(|_| self.link.fault("acknowledged a partition that it was not sent"))?;
                self.lanes[lane].acknowledged.note(partition, answer.base_offset, self.batch.record_count)?;
                batches += 1;
            }
            if batches != self.stamp.batches.len() {
                return Err(self.link.fault("did not answer for every batch of a request"));
            }
            self.link.throttle(response.throttle_time_ms, now_ns, tally);
            tally.time(Latency::Ack, request.intended_ns, now_ns);
            self.count_request(tally);
        }
        Ok(())
    }

    fn count_request(&self, tally: &mut Tally) {
        let batches = self.stamp.batches.len() as u64;
        let records = batches * self.batch.record_count as u64;
        let bytes = batches * self.batch.size_bytes as u64;
        tally.traffic.produced = tally.traffic.produced.plus(Counts { requests: 1, records, bytes });
    }
}
