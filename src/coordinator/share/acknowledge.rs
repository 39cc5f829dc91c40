//! Applies a member's acknowledgements. Either all of those for a partition take effect, or none does.

use std::ops::Range;
use std::time::Instant;

use super::runs::{Delivery, Status};
use super::{DeadLetterCause, Deliveries, DeliveryRules, give_up, release};
use crate::protocol::ids::Offset;
use crate::protocol::wire::acknowledge_type::{ACCEPT, GAP, REJECT, RELEASE, RENEW};
use crate::protocol::wire::{AcknowledgementBatch, ApiError, ErrorCode};

impl Deliveries {
    /// Applies `batches`, all of whose records `member` must hold. `is_renew_ack` is the request's field of that name.
    ///
    /// Kafka ignores offsets below the start offset. That would tell a member that its rejection has made a dead letter of
    /// a record which another member has accepted.
    pub fn acknowledge(
        &mut self,
        member: &str,
        batches: &[AcknowledgementBatch],
        is_renew_ack: bool,
        now: Instant,
        rules: &DeliveryRules,
    ) -> Result<(), ApiError> {
        check_form(batches, is_renew_ack).map_err(|reason| ErrorCode::INVALID_REQUEST.because(reason))?;
        for batch in batches {
            self.check_held(member, batch, rules)?;
        }
        let counts = &mut self.counts;
        let changes = batches.iter().flat_map(ranges_by_type);
        self.runs.change(changes, |delivery, kind, count| {
            self.needs_storing |= kind != RENEW;
            match kind {
                RENEW => {
                    if let Status::Acquired { until, .. } = &mut delivery.status {
                        *until = now + rules.lock_duration;
                    }
                }
                RELEASE => release(delivery, count, rules, counts),
                REJECT => give_up(delivery, DeadLetterCause::Rejected, count, rules, counts),
                ACCEPT => {
                    counts.accepted += count;
                    *delivery = Delivery::DONE;
                }
                _gap => *delivery = Delivery::DONE,
            }
        });
        Ok(())
    }

    fn check_held(
        &self,
        member: &str,
        batch: &AcknowledgementBatch,
        rules: &DeliveryRules,
    ) -> Result<(), ApiError> {
        let offsets = batch.first_offset..batch.last_offset + 1;
        let is_held = |delivery: &Delivery| matches!(&delivery.status, Status::Acquired { member: holder, .. } if **holder == *member);
        let is_in_flight = offsets.start >= self.runs.start() && offsets.end <= self.runs.end();
        if !is_in_flight || !self.runs.within(offsets.clone()).all(is_held) {
            // Kafka has a code of its own for offsets beyond the records in flight, if there are any of those.
            let is_beyond = offsets.end > self.runs.end() && self.runs.end() > self.runs.start();
            let code = match is_beyond {
                true => ErrorCode::INVALID_REQUEST,
                false => ErrorCode::INVALID_RECORD_STATE,
            };
            return Err(code.because(format!(
                "the member does not hold all of the offsets {} to {}; their lock may have expired, or the partition's leader may have changed",
                batch.first_offset, batch.last_offset
            )));
        }
        if !rules.allows_renewal && batch.acknowledge_types.contains(&RENEW) {
            return Err(ErrorCode::INVALID_RECORD_STATE
                .because("the group's share.renew.acknowledge.enable is false, so no lock can be renewed"));
        }
        Ok(())
    }
}

/// Checks what can be checked without the state.
fn check_form(batches: &[AcknowledgementBatch], is_renew_ack: bool) -> Result<(), &'static str> {
    let mut previous_last = Offset::NONE;
    for batch in batches {
        let types = &batch.acknowledge_types;
        if batch.first_offset <= previous_last || batch.last_offset < batch.first_offset {
            return Err("the acknowledged offsets must rise, and must not overlap");
        }
        if types.len() != 1 && types.len() as i64 - 1 != batch.last_offset - batch.first_offset {
            return Err("an acknowledgement needs one type for all of its offsets, or one for each");
        }
        if types.iter().any(|kind| !(GAP..=RENEW).contains(kind)) {
            return Err("an acknowledgement has an unknown type");
        }
        if !is_renew_ack && types.contains(&RENEW) {
            return Err("a lock can be renewed only by a request that sets IsRenewAck");
        }
        previous_last = batch.last_offset;
    }
    Ok(())
}

/// Splits a well-formed batch into ranges of offsets that have the same type.
fn ranges_by_type(batch: &AcknowledgementBatch) -> impl Iterator<Item = (Range<Offset>, i8)> {
    let types = &batch.acknowledge_types;
    let mut start = batch.first_offset;
    types.chunk_by(i8::eq).map(move |equal| {
        let end = match types.len() {
            1 => batch.last_offset + 1,
            _ => start + equal.len() as i64,
        };
        (std::mem::replace(&mut start, end)..end, equal[0])
    })
}
