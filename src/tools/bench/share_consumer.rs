//! One share session of a queue run. It has one fetch in flight at a time, which accepts the records of the previous
//! one, as Kafka's consumer does by default.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use super::fetch_connection::{Answered, FetchConnection};
use super::stats::{Counts, Latency, ThreadStats};
use super::worker::{Fetcher, ScratchResponses};
use super::{BenchError, Result};
use crate::client::check;
use crate::client::share::{FetchLimits, ShareSession};
use crate::protocol::batch::{BatchError, batches};
use crate::protocol::ids::Offset;
use crate::protocol::wire::acknowledge_type::ACCEPT;
use crate::protocol::wire::{
    AcknowledgementBatch, AcquiredRecords, ShareFetchRequest, ShareFetchedPartition,
    SharePartitionAcknowledgements,
};

/// The offsets of one partition that no consumer has acquired yet, as the ends of ranges by their starts.
pub struct Undelivered(BTreeMap<Offset, Offset>);

impl Undelivered {
    pub fn new(offsets: Range<Offset>) -> Self {
        Self(BTreeMap::from_iter(
            (!offsets.is_empty()).then_some((offsets.start, offsets.end)),
        ))
    }

    /// Removes `offsets`. Returns `false` if any of them was not there.
    fn take(&mut self, offsets: Range<Offset>) -> bool {
        let around = self.0.range(..=offsets.start).next_back();
        let Some((&start, &end)) = around.filter(|&(_, &end)| !offsets.is_empty() && offsets.end <= end)
        else {
            return false;
        };
        self.0.remove(&start);
        let rests = [start..offsets.start, offsets.end..end];
        self.0.extend(
            rests
                .into_iter()
                .filter(|rest| !rest.is_empty())
                .map(|rest| (rest.start, rest.end)),
        );
        true
    }
}

pub struct ShareConsumer {
    connection: FetchConnection,
    session: ShareSession,
    limits: FetchLimits,
    /// What all consumers together have left to acquire, by partition.
    undelivered: Arc<[Mutex<Undelivered>]>,
    /// The acknowledgements for the next fetch to carry.
    acknowledgements: Vec<SharePartitionAcknowledgements>,
    /// The records and bytes of the latest response. They count once their acknowledgement has been answered.
    unacknowledged: Counts,
}

impl ShareConsumer {
    pub fn new(
        connection: FetchConnection,
        session: ShareSession,
        limits: FetchLimits,
        undelivered: Arc<[Mutex<Undelivered>]>,
    ) -> Self {
        Self {
            connection,
            session,
            limits,
            undelivered,
            acknowledgements: Vec::new(),
            unacknowledged: Counts::default(),
        }
    }

    /// Checks what one partition returned, and prepares its acknowledgement.
    fn accept(&mut self, fetched: &ShareFetchedPartition, batch_offsets: &[Range<Offset>]) -> Result<()> {
        let partition = fetched.partition_index;
        let fail = |problem: String| Err(BenchError::Check(format!("partition {partition} {problem}")));
        if !self.session.partitions().contains(&partition) {
            return fail("was returned although it was not asked for".to_owned());
        }
        let mut acknowledgement_batches = Vec::with_capacity(fetched.acquired_records.len());
        for &AcquiredRecords {
            first_offset,
            last_offset,
            ..
        } in &fetched.acquired_records
        {
            let offsets = first_offset..last_offset + 1;
            if !(batch_offsets.iter()).any(|sent| sent.start <= offsets.start && offsets.end <= sent.end) {
                return fail(format!(
                    "delivered offsets {first_offset} to {last_offset} without their records"
                ));
            }
            self.unacknowledged.records += (offsets.end - offsets.start) as u64;
            if !lock(&self.undelivered[partition as usize]).take(offsets) {
                return fail(format!(
                    "delivered one of offsets {first_offset} to {last_offset} twice, or from outside this run"
                ));
            }
            acknowledgement_batches.push(AcknowledgementBatch {
                first_offset,
                last_offset,
                acknowledge_types: vec![ACCEPT],
            });
        }
        self.acknowledgements.push(SharePartitionAcknowledgements {
            partition_index: partition,
            acknowledgement_batches,
        });
        Ok(())
    }
}

impl Fetcher for ShareConsumer {
    fn connection(&mut self) -> &mut FetchConnection {
        &mut self.connection
    }

    fn fetch(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        let is_drained = |&partition: &i32| lock(&self.undelivered[partition as usize]).0.is_empty();
        if self.acknowledgements.is_empty() && self.session.partitions().iter().all(is_drained) {
            return Ok(());
        }
        let request = (self.session).fetch(self.limits, std::mem::take(&mut self.acknowledgements));
        self.connection.send(poller, &request)
    }

    fn read(&mut self, scratch: &mut ScratchResponses, stats: &mut ThreadStats) -> Result<()> {
        let response = &mut scratch.share_fetch;
        let Some(Answered {
            frame,
            sent_ns,
            received_ns: now_ns,
        }) = self.connection.receive::<ShareFetchRequest>(response)?
        else {
            return Ok(());
        };
        check(response.error_code, response.error_message.as_deref(), || {
            "fetch".to_owned()
        })?;
        let mut delivering = Vec::new();
        let mut received_bytes = 0;
        for fetched in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let partition = fetched.partition_index;
            check(fetched.error_code, fetched.error_message.as_deref(), || {
                format!("fetch from partition {partition}")
            })?;
            check(
                fetched.acknowledge_error_code,
                fetched.acknowledge_error_message.as_deref(),
                || format!("acknowledge records of partition {partition}"),
            )?;
            if !fetched.acquired_records.is_empty() {
                let bytes = fetched.records.in_frame(frame);
                received_bytes += bytes.len() as u64;
                delivering.push((fetched, offsets_of_batches(bytes)?));
            }
        }
        let next = Counts {
            requests: 0,
            records: 0,
            bytes: received_bytes,
        };
        let acknowledged = std::mem::replace(&mut self.unacknowledged, next);
        stats.traffic.consumed = stats.traffic.consumed.plus(acknowledged);
        stats.traffic.consumed.requests += 1;
        for (fetched, batch_offsets) in delivering {
            self.accept(fetched, &batch_offsets)?;
        }
        // A fetch that got nothing has waited for records, so its duration says nothing about the broker.
        if !self.acknowledgements.is_empty() {
            stats.record_latency(Latency::Fetch, sent_ns, now_ns);
        }
        self.connection
            .socket
            .throttle(response.throttle_time_ms, now_ns, stats);
        Ok(())
    }
}

/// Checks the batches' checksums, and returns their offsets, with neighbouring batches in one range.
fn offsets_of_batches(bytes: &[u8]) -> Result<Vec<Range<Offset>>> {
    let mut ranges = Vec::<Range<Offset>>::new();
    for batch in batches(bytes) {
        let (header, batch) = batch?;
        if !header.checksum_matches(batch) {
            return Err(BatchError::Checksum.into());
        }
        match ranges.last_mut() {
            Some(last) if last.end == header.base_offset => last.end = header.next_offset(),
            _ => ranges.push(header.base_offset..header.next_offset()),
        }
    }
    Ok(ranges)
}

fn lock(undelivered: &Mutex<Undelivered>) -> MutexGuard<'_, Undelivered> {
    undelivered
        .lock()
        .expect("no thread panics while it holds the lock")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_offset_can_be_taken_once_in_any_order() {
        let mut undelivered = Undelivered::new(Offset(10)..Offset(20));
        let mut take = |start, end| undelivered.take(Offset(start)..Offset(end));
        assert!(take(14, 16));
        for (start, end) in [
            (14, 15),
            (13, 15),
            (15, 17),
            (12, 18),
            (9, 11),
            (19, 21),
            (12, 12),
        ] {
            assert!(!take(start, end), "{start} to {end}");
        }
        assert!(take(16, 20) && take(10, 14));
        assert!(undelivered.0.is_empty());
    }
}
