//! Converts deliveries to their stored form and back. As in Kafka, an acquisition is not stored, so that a fetch needs
//! no write. A new leader therefore delivers an acquired record again, with the same delivery count.

use super::runs::{Delivery, Runs, Status};
use super::{DeadLetterCause, Deliveries, DeliveryCounts};
use crate::protocol::ids::Offset;
use crate::storage::delivery_state::{StoredRange, StoredState, StoredStatus};

impl Deliveries {
    /// Loads a state, but forgets what it says of the offsets from `valid_below` on. The log has lost those records, and
    /// gives their offsets to others.
    pub fn from_stored(stored: &StoredState, valid_below: Offset) -> Self {
        let start = stored.start_offset.min(valid_below).max(Offset(0));
        let mut end = stored.start_offset;
        let deliveries = stored.ranges.iter().map(|range| {
            end = end + i64::from(range.len);
            (end.min(valid_below), delivery_of(range))
        });
        Self {
            runs: Runs::new(start, deliveries),
            counts: DeliveryCounts::default(),
            needs_storing: false,
        }
    }

    pub fn to_stored(&self, state_epoch: i64) -> StoredState {
        let mut ranges = Vec::<StoredRange>::new();
        for (offsets, delivery) in self
            .runs
            .iter()
            .take_while(|(run, _)| run.start < self.runs.end())
        {
            let (status, delivery_count) = stored_form_of(delivery);
            let is_alike =
                |last: &mut StoredRange| (last.status, last.delivery_count) == (status, delivery_count);
            let mut rest = (offsets.end - offsets.start) as u64;
            rest += ranges.pop_if(is_alike).map_or(0, |last| u64::from(last.len));
            while rest > 0 {
                let len = u32::try_from(rest).unwrap_or(u32::MAX);
                rest -= u64::from(len);
                ranges.push(StoredRange {
                    len,
                    status,
                    delivery_count,
                });
            }
        }
        ranges.pop_if(|last| delivery_of(last) == Delivery::default());
        StoredState {
            first_dead_letter: (self.dead_letters().next()).map_or(Offset::NONE, |first| first.offsets.start),
            state_epoch,
            is_started: true,
            start_offset: self.runs.start(),
            ranges,
        }
    }
}

impl StoredState {
    /// Forgets what the state says of the offsets from `offset` on.
    pub fn forget_from(&mut self, offset: Offset) {
        *self = Self {
            is_started: self.is_started,
            ..Deliveries::from_stored(self, offset).to_stored(self.state_epoch)
        };
    }
}

fn stored_form_of(delivery: &Delivery) -> (StoredStatus, u8) {
    match delivery.status {
        Status::Available => (StoredStatus::Available, delivery.count),
        Status::Acquired { .. } => (StoredStatus::Available, delivery.count - 1),
        Status::DeadLetter(DeadLetterCause::Rejected) => (StoredStatus::Rejected, delivery.count),
        Status::DeadLetter(DeadLetterCause::Exhausted) => (StoredStatus::Exhausted, delivery.count),
        Status::Done => (StoredStatus::Done, 0),
    }
}

fn delivery_of(range: &StoredRange) -> Delivery {
    let status = match range.status {
        StoredStatus::Available => Status::Available,
        StoredStatus::Rejected => Status::DeadLetter(DeadLetterCause::Rejected),
        StoredStatus::Exhausted => Status::DeadLetter(DeadLetterCause::Exhausted),
        StoredStatus::Done => return Delivery::DONE,
    };
    Delivery {
        status,
        count: range.delivery_count,
    }
}
