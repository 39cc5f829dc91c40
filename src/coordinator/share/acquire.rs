//! Chooses the records for a member's fetch, and locks them.
//!
//! A fetch takes two steps, because only the log knows where batches end and which of them hold records.
//! [`Deliveries::offsets_to_read`] names a range, and [`Deliveries::acquire`] is then given that range's batches.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use super::runs::{Delivery, Status};
use super::{Deliveries, DeliveryRules};
use crate::protocol::ids::Offset;
use crate::protocol::wire::AcquiredRecords;
use crate::util::fault_point::fault_point;

/// How far beyond `share.partition.max.record.locks` a fetch may go to finish a batch. Without this bound, one batch of
/// a million records could make the stored state as large.
pub(super) const MAX_EXTRA_LOCKS: i64 = 10_000;

/// How many records a fetch asks for.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub max_records: i64,
    /// Whether the fetch takes the rest of its last batch too, as in the acquire mode `batch_optimized`.
    pub takes_whole_batches: bool,
}

/// One batch of the log.
#[derive(Clone, Debug)]
pub struct LogBatch {
    pub offsets: Range<Offset>,
    /// False for a transaction marker, a batch that compaction has emptied, and one that the group must not see.
    pub is_deliverable: bool,
}

/// Available offsets that share a batch and a delivery count.
struct Piece<'a> {
    offsets: Range<Offset>,
    delivery_count: u8,
    batch: &'a LogBatch,
    /// The size of the batch, or of the run if that is larger.
    neighbourhood: i64,
}

impl Deliveries {
    /// Returns the shortest range below `readable_end` that holds the first `max_records` records that may be acquired,
    /// or all of them if they are fewer. Returns `None` if there are none.
    pub fn offsets_to_read(
        &self,
        max_records: i64,
        readable_end: Offset,
        rules: &DeliveryRules,
    ) -> Option<Range<Offset>> {
        let limit = readable_end.min(self.lock_limit(rules));
        let mut wanted = max_records;
        let mut range = None;
        for (offsets, _) in self.available() {
            let end = offsets.end.min(limit).min(offsets.start + wanted);
            if end <= offsets.start {
                break;
            }
            wanted -= end - offsets.start;
            range.get_or_insert(offsets).end = end;
        }
        range
    }

    /// Locks available records of `batches` for `member`, and returns them. It also marks the undeliverable batches that
    /// it passes as done. The batches must be consecutive.
    pub fn acquire(
        &mut self,
        member: &Rc<str>,
        demand: Demand,
        batches: &[LogBatch],
        now: Instant,
        rules: &DeliveryRules,
    ) -> Vec<AcquiredRecords> {
        let (acquired, changes) = self.choose(demand, batches, rules);
        self.runs.change(changes, |delivery, is_deliverable, count| {
            if is_deliverable {
                self.counts.delivered += count;
                self.counts.redelivered += if delivery.count > 0 { count } else { 0 };
                delivery.count = delivery.count.saturating_add(1);
                delivery.status = Status::Acquired {
                    member: member.clone(),
                    until: now + rules.lock_duration,
                };
            } else {
                *delivery = Delivery::DONE;
                self.needs_storing = true;
            }
        });
        acquired
    }

    /// Returns the records to acquire, and the ranges to change with whether each is deliverable.
    fn choose(
        &self,
        demand: Demand,
        batches: &[LogBatch],
        rules: &DeliveryRules,
    ) -> (Vec<AcquiredRecords>, Vec<(Range<Offset>, bool)>) {
        let limit = self.lock_limit(rules);
        let hard_limit = limit.max(self.runs.start() + rules.max_record_locks as i64 + MAX_EXTRA_LOCKS);
        let mut acquired = Vec::<AcquiredRecords>::new();
        let mut changes = Vec::new();
        let mut wanted = demand.max_records;
        let mut previous: Option<Piece<'_>> = None;
        for piece in self.pieces(batches) {
            let Range { start, end } = piece.offsets;
            if !piece.batch.is_deliverable {
                changes.push((start..end, false));
                continue;
            }
            let failures = repeated_failures(piece.delivery_count, rules);
            match &previous {
                None if failures > 0 => wanted = wanted.min(piece.isolated_size(rules)),
                Some(previous) if repeated_failures(previous.delivery_count, rules) != failures => break,
                _ => {}
            }
            let is_batch_begun =
                (previous.as_ref()).is_some_and(|previous| previous.batch.offsets.end > start);
            let finishes_batch = demand.takes_whole_batches
                && failures == 0
                && (is_batch_begun || (wanted > 0 && start < limit));
            let taken_end = end.min(match finishes_batch {
                true => hard_limit,
                false => limit.min(start + wanted),
            });
            if taken_end > start {
                wanted -= taken_end - start;
                changes.push((start..taken_end, true));
                add_acquired(&mut acquired, start..taken_end, piece.delivery_count);
            }
            if taken_end < end {
                break;
            }
            previous = Some(piece);
        }
        (acquired, changes)
    }

    /// Returns the offset below which records may be acquired.
    fn lock_limit(&self, rules: &DeliveryRules) -> Offset {
        (self.runs.start() + rules.max_record_locks as i64).max(self.runs.end())
    }

    fn available(&self) -> impl Iterator<Item = (Range<Offset>, u8)> {
        let available = self.runs.iter().filter(|(_, run)| match run.status {
            Status::Available => true,
            Status::Acquired { .. } => fault_point!(IgnoresLocks),
            _ => false,
        });
        available.map(|(offsets, run)| (offsets, run.count))
    }

    /// Returns the available offsets of `batches`, in order.
    fn pieces<'a>(&'a self, batches: &'a [LogBatch]) -> impl Iterator<Item = Piece<'a>> {
        self.available().flat_map(move |(run, delivery_count)| {
            let first = batches.partition_point(|batch| batch.offsets.end <= run.start);
            let overlapping =
                (batches[first..].iter()).take_while(move |batch| batch.offsets.start < run.end);
            overlapping.map(move |batch| Piece {
                offsets: run.start.max(batch.offsets.start)..run.end.min(batch.offsets.end),
                delivery_count,
                batch,
                neighbourhood: (batch.offsets.end - batch.offsets.start).max(run.end - run.start),
            })
        })
    }
}

/// Returns how many of a record's deliveries have failed beyond the first half of those that it may have.
///
/// One record that crashes its consumer makes all the records of its fetch fail. So, as in Kafka, records with such
/// failures are delivered apart from others and in ever smaller numbers, and alone in their last attempt. Otherwise
/// they would all become dead letters.
fn repeated_failures(delivery_count: u8, rules: &DeliveryRules) -> u8 {
    let threshold = rules.delivery_count_limit.div_ceil(2).max(2);
    delivery_count.saturating_sub(threshold - 1)
}

impl Piece<'_> {
    /// Returns how many records may be delivered together, if this piece comes first and has [`repeated_failures`].
    fn isolated_size(&self, rules: &DeliveryRules) -> i64 {
        if self.delivery_count >= rules.delivery_count_limit.saturating_sub(1) {
            return 1;
        }
        let halvings = repeated_failures(self.delivery_count, rules);
        self.neighbourhood.unbounded_shr(halvings.into()).max(1)
    }
}

fn add_acquired(acquired: &mut Vec<AcquiredRecords>, offsets: Range<Offset>, earlier_deliveries: u8) {
    let delivery_count = i16::from(earlier_deliveries) + 1;
    let last_offset = offsets.end + -1;
    match acquired.last_mut() {
        Some(last) if last.last_offset + 1 == offsets.start && last.delivery_count == delivery_count => {
            last.last_offset = last_offset;
        }
        _ => acquired.push(AcquiredRecords {
            first_offset: offsets.start,
            last_offset,
            delivery_count,
        }),
    }
}
