//! Accepts batches on the leader: checks them, assigns their offsets, and rolls the segment when that is due.

use std::rc::Rc;

use super::segment::Segment;
use super::write_queue::UNCOPIED_BYTES;
use super::{Log, LogError, Position, State};
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::{Disk, Open, prefetch};

/// The most bytes of the segment's `Tail` to prefetch for a batch. By the time that the copy of a larger batch gets
/// this far, the CPU's own prefetcher has taken over.
const PREFETCHED_BATCH_BYTES: usize = 1024;

impl<D: Disk> Log<D> {
    /// Prefetches into the CPU's cache the memory that appending a small batch from this producer will touch.
    #[inline]
    pub fn prefetch_for_append(&self, producer_id: ProducerId, batch_bytes: usize) {
        self.producers
            .borrow()
            .state_of(producer_id)
            .inspect(|state| prefetch(*state));
        if let Some(active) = self.segments.all().last() {
            prefetch(&**active);
            active.tail.prefetch_end(batch_bytes.min(PREFETCHED_BATCH_BYTES));
        }
    }

    /// Appends a producer's validated batch and returns its base offset. For a retry, it appends nothing and returns
    /// the offset of the first attempt.
    ///
    /// The batch may be acknowledged once the high watermark has passed it or, with `acks=1`, once
    /// [`Self::local_ack_offset`] has.
    pub fn append(self: &Rc<Self>, header: Header, body: &[u8]) -> Result<Offset, ApiError> {
        if self.state.get() != State::Open {
            return Err(LogError::Offline.into());
        }
        let settings = self.settings();
        if header.size_bytes as u64 > settings.segment_bytes {
            let reason = format!(
                "the batch is larger than the segment.bytes of {}",
                settings.segment_bytes
            );
            return Err(ErrorCode::RECORD_LIST_TOO_LARGE.because(reason));
        }
        if let Some(first_attempt) = self.producers.borrow().check(&header)? {
            return Ok(first_attempt);
        }
        if self.storage.disk_budget.is_used_up() {
            return Err(ErrorCode::KAFKA_STORAGE_ERROR.because("the broker's disk is nearly full"));
        }
        Ok(self.assign_offsets_and_accept(header, body))
    }

    /// Appends a batch that the broker itself made, such as a marker. The batch may have any size, and is accepted even
    /// if the shard's `DiskBudget` is used up.
    pub fn append_internal(self: &Rc<Self>, header: Header, body: &[u8]) -> Result<Offset, LogError> {
        if self.state.get() == State::Open {
            Ok(self.assign_offsets_and_accept(header, body))
        } else {
            Err(LogError::Offline)
        }
    }

    /// Stamps the batch with the log end offset and the current leader epoch, accepts it, and returns its base offset.
    fn assign_offsets_and_accept(self: &Rc<Self>, header: Header, body: &[u8]) -> Offset {
        let header = Header {
            base_offset: self.end_offset(),
            leader_epoch: self.epochs().latest(),
            ..header
        };
        self.accept(&header, body);
        header.base_offset
    }

    /// Adds a batch that already has its offsets to the log, after rolling the segment if that is due.
    pub(super) fn accept(self: &Rc<Self>, header: &Header, body: &[u8]) {
        let start = self.writes.accepted();
        let now_ms = D::wall_ms();
        let mut segment = self.segments.at(start.offset);
        if segment.must_roll_for(header, &self.settings(), now_ms) {
            segment = self.roll();
        }
        self.register_batch(&segment, header, body, now_ms);
        self.submit(
            &segment,
            start,
            &header.encode(),
            body,
            body.len() >= UNCOPIED_BYTES,
        );
    }

    /// Updates the indexes, the producer state and the log end for a batch. The caller must pass the batch's bytes to
    /// [`Self::submit`] before any other task runs.
    #[inline]
    pub(super) fn register_batch(&self, segment: &Segment<D>, header: &Header, body: &[u8], now_ms: i64) {
        let settings = self.settings();
        self.storage.disk_budget.take(header.size_bytes as u64);
        segment.index_batch(header, &settings, now_ms);
        let mut producers = self.producers.borrow_mut();
        if let Some(aborted) = producers.remember(header, Marker::parse(header, body), now_ms) {
            segment.index_abort(aborted);
        }
        producers.transactions.forget_replicated(self.high_watermark());
        let end = Position {
            offset: header.next_offset(),
            segment: segment.base,
            byte: segment.size_bytes(),
        };
        self.writes.set_accepted(end);
        self.durability.note_accepted(end.offset, settings.flush_records);
        #[cfg(test)]
        super::end_observer::LogEnds::note_append(self);
    }

    /// Returns the log append time of the batch that was just appended. For a retry, this is the time of its first
    /// attempt.
    pub fn append_time_ms(&self, header: &Header) -> i64 {
        self.producers
            .borrow()
            .max_timestamp_of(header)
            .unwrap_or(header.max_timestamp_ms)
    }

    /// Ends the active segment and returns a new, empty one. The writer task creates the new file.
    fn roll(&self) -> Rc<Segment<D>> {
        self.segments.at(self.end_offset()).on_become_inactive();
        self.checkpoints.at_roll.replace(Some(self.capture_checkpoint()));
        let next = Rc::new(Segment::new(
            &self.storage,
            &self.dir,
            self.end_offset(),
            Open::Create,
        ));
        self.segments.push(next.clone());
        next
    }

    /// Rolls although there is no batch to start the new segment. The active segment must not be empty.
    pub(super) fn roll_now(self: &Rc<Self>) {
        let start = self.writes.accepted();
        let segment = self.roll();
        let end = Position {
            offset: segment.base,
            segment: segment.base,
            byte: 0,
        };
        self.writes.set_accepted(end);
        self.submit(&segment, start, &[], &[], false);
    }
}
