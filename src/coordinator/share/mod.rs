//! The state machine that decides which records of one partition go to which member of one share group, like Kafka's
//! `SharePartition`. The partition's leader runs it (`broker/share`), and it does no I/O.
//!
//! A record is *available* until a member *acquires* it, which locks it for a time. If the member releases it, leaves
//! or lets the lock expire, it is available again. If the member accepts it, it is *done*. If the member rejects it, or
//! its deliveries are used up, it is done once its *dead letter* is written, or at once in a group without those.

mod acknowledge;
mod acquire;
mod runs;
mod stored;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use acquire::{Demand, LogBatch};
pub use runs::DeadLetterCause;

use self::runs::{ALL_OFFSETS, Delivery, Runs, Status};
use crate::protocol::ids::Offset;

/// The settings of a group that govern deliveries. They may change between two calls.
#[derive(Clone, Copy, Debug)]
pub struct DeliveryRules {
    pub lock_duration: Duration,
    pub delivery_count_limit: u8,
    /// How far beyond the start offset records may be acquired. This bounds the size of the state.
    pub max_record_locks: usize,
    pub allows_renewal: bool,
    pub has_dead_letter_topic: bool,
}

/// How many records have had each event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeliveryCounts {
    pub delivered: u64,
    /// The deliveries that were not a record's first.
    pub redelivered: u64,
    pub accepted: u64,
    /// The records whose lock expired.
    pub expired: u64,
    pub dead_lettered: u64,
    /// The records that were rejected or used up their deliveries, in a group without a dead-letter topic.
    pub discarded: u64,
}

/// Consecutive records that await their dead letters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetters {
    pub offsets: Range<Offset>,
    pub cause: DeadLetterCause,
    pub delivery_count: u8,
}

/// The deliveries of one partition's records to one share group.
pub struct Deliveries {
    runs: Runs,
    /// The events since the deliveries were created or loaded.
    pub counts: DeliveryCounts,
    /// Whether the stored form may have changed since the owner last cleared this. Locks are not part of that form.
    pub needs_storing: bool,
}

impl Deliveries {
    pub fn starting_at(start: Offset) -> Self {
        Self {
            runs: Runs::new(start, std::iter::empty()),
            counts: DeliveryCounts::default(),
            needs_storing: true,
        }
    }

    /// Returns the first offset that is not done, which Kafka calls the share-partition start offset.
    pub fn start_offset(&self) -> Offset {
        self.runs.start()
    }

    /// Returns how many of `offsets` are not done.
    pub fn unfinished_in(&self, offsets: Range<Offset>) -> u64 {
        let unfinished = self.runs.iter().filter(|(_, run)| run.status != Status::Done);
        let overlap = |run: Range<Offset>| run.end.min(offsets.end) - run.start.max(offsets.start);
        unfinished.map(|(run, _)| overlap(run).max(0) as u64).sum()
    }

    pub fn acquired_count(&self) -> u64 {
        let acquired = (self.runs.iter()).filter(|(_, run)| matches!(run.status, Status::Acquired { .. }));
        acquired.map(|(run, _)| (run.end - run.start) as u64).sum()
    }

    /// Returns the time at which the next lock expires.
    pub fn next_expiry(&self) -> Option<Instant> {
        let expiries = self.runs.iter().filter_map(|(_, run)| match run.status {
            Status::Acquired { until, .. } => Some(until),
            _ => None,
        });
        expiries.min()
    }

    /// Takes back the records whose locks have expired.
    pub fn expire_locks(&mut self, now: Instant, rules: &DeliveryRules) {
        self.counts.expired += self.take_back(rules, |_, until| until <= now);
    }

    /// Takes back the records that `member` holds.
    pub fn release_all_of(&mut self, member: &str, rules: &DeliveryRules) {
        self.take_back(rules, |holder, _| holder == member);
    }

    /// Takes back the acquired records whose holder and expiry time pass `is_due`, and returns their number.
    fn take_back(&mut self, rules: &DeliveryRules, is_due: impl Fn(&str, Instant) -> bool) -> u64 {
        let mut total = 0;
        self.runs.change([(ALL_OFFSETS, ())], |delivery, (), count| {
            if matches!(&delivery.status, Status::Acquired { member, until } if is_due(member, *until)) {
                release(delivery, count, rules, &mut self.counts);
                total += count;
            }
        });
        self.needs_storing |= total > 0;
        total
    }

    /// Gives up the available records that the log no longer has. An acquired one can still be acknowledged.
    pub fn skip_below(&mut self, log_start: Offset) {
        self.runs.change([(Offset(0)..log_start, ())], |delivery, (), _| {
            if delivery.status == Status::Available {
                *delivery = Delivery::DONE;
                self.needs_storing = true;
            }
        });
    }

    /// Returns the records that await their dead letters, in the order of their offsets.
    pub fn dead_letters(&self) -> impl Iterator<Item = DeadLetters> {
        self.runs.iter().filter_map(|(offsets, run)| match run.status {
            Status::DeadLetter(cause) => Some(DeadLetters {
                offsets,
                cause,
                delivery_count: run.count,
            }),
            _ => None,
        })
    }

    /// Marks records as done that [`Self::dead_letters`] has returned. `were_written` is false if the group has no
    /// dead-letter topic any more.
    pub fn finish_dead_letters(&mut self, offsets: impl Iterator<Item = Range<Offset>>, were_written: bool) {
        let counter = match were_written {
            true => &mut self.counts.dead_lettered,
            false => &mut self.counts.discarded,
        };
        self.runs
            .change(offsets.map(|range| (range, ())), |delivery, (), count| {
                *delivery = Delivery::DONE;
                *counter += count;
            });
        self.needs_storing = true;
    }
}

/// Makes `count` acquired records available again, unless their deliveries are used up.
fn release(delivery: &mut Delivery, count: u64, rules: &DeliveryRules, counts: &mut DeliveryCounts) {
    if delivery.count < rules.delivery_count_limit {
        delivery.status = Status::Available;
    } else {
        give_up(delivery, DeadLetterCause::Exhausted, count, rules, counts);
    }
}

/// Ends the deliveries of `count` records that no member has accepted.
fn give_up(
    delivery: &mut Delivery,
    cause: DeadLetterCause,
    count: u64,
    rules: &DeliveryRules,
    counts: &mut DeliveryCounts,
) {
    if rules.has_dead_letter_topic {
        delivery.status = Status::DeadLetter(cause);
    } else {
        counts.discarded += count;
        *delivery = Delivery::DONE;
    }
}

#[cfg(test)]
mod tests;
