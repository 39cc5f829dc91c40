//! Idempotence: each producer's last batches, so that a retry is recognised and a gap refused, and
//! its last marker, so that a producer or a coordinator that has been replaced is.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::producer_budget::ProducerRoom;
use super::transactions::{Aborted, StoredTransactions, Transactions};
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::{ActiveProducer, ApiError, ErrorCode, structs};

/// As many as an idempotent producer may have in flight.
const REMEMBERED: usize = 5;
/// A producer in the reserve has no batch to retry, and need only outlast the delayed copies of its marker.
const RESERVE_EXPIRATION_MS: i64 = 600_000;

structs! {
    /// A producer as a checkpoint holds it.
    StoredProducer { id: ProducerId, epoch: i16, last_append_ms: i64, batches: Vec<Batch> } + {
        0 => marked: Marked [0..],
    }
    /// The last marker.
    #[derive(Copy)]
    Marked { offset: Offset = Offset::NONE, coordinator_epoch: i32 = -1 }
    #[derive(Copy)]
    Batch { base_sequence: i32, last_offset_delta: i32, base_offset: Offset, max_timestamp_ms: i64 }
}

#[derive(Default)]
struct Producer {
    epoch: i16,
    /// By the broker's clock. A record's own timestamp may be years old.
    last_append_ms: i64,
    /// The latest comes first.
    batches: [Batch; REMEMBERED],
    batch_count: u8,
    marked: Marked,
    /// The number that its coordinator gave that marker, if this log was leading.
    decision: Option<Offset>,
    /// It is known only by a marker that came while there was no room, and its first batch still needs some.
    is_in_reserve: bool,
}

impl Producer {
    fn batches(&self) -> &[Batch] {
        &self.batches[..self.batch_count.into()]
    }

    fn latest_offset(&self) -> Offset {
        self.batches[0].base_offset.max(self.marked.offset)
    }

    fn next_sequence(&self) -> i32 {
        // Sequence numbers wrap from the largest to zero.
        self.batches().first().map_or(0, |latest| {
            latest.base_sequence.wrapping_add(latest.last_offset_delta).wrapping_add(1) & i32::MAX
        })
    }

    fn leave(&self, room: &ProducerRoom) {
        room.count.update(|count| count - 1);
        room.in_reserve.update(|count| count - usize::from(self.is_in_reserve));
    }

    fn remember(&mut self, epoch: i16, batch: Batch, now_ms: i64) {
        let kept = if epoch == self.epoch { self.batch_count.min(REMEMBERED as u8 - 1) } else { 0 };
        self.batches.copy_within(..REMEMBERED - 1, 1);
        self.batches[0] = batch;
        (self.epoch, self.batch_count, self.last_append_ms) = (epoch, kept + 1, now_ms);
    }
}

pub struct Producers {
    by_id: FxHashMap<ProducerId, Producer>,
    room: Rc<ProducerRoom>,
    /// See [`Self::expired_below`].
    expired_below: Offset,
    pub transactions: Transactions,
}

impl Producers {
    pub fn new(
        room: &Rc<ProducerRoom>,
        stored: &[StoredProducer],
        transactions: &StoredTransactions,
    ) -> Self {
        let restored =
            stored.iter().map(|&StoredProducer { id, epoch, last_append_ms, ref batches, marked }| {
                let mut producer = Producer { epoch, last_append_ms, marked, ..Producer::default() };
                batches.iter().rev().for_each(|batch| producer.remember(epoch, *batch, last_append_ms));
                (id, producer)
            });
        let by_id: FxHashMap<_, _> = restored.collect();
        room.count.update(|count| count + by_id.len());
        Self {
            by_id,
            room: room.clone(),
            expired_below: Offset(0),
            transactions: Transactions::new(transactions),
        }
    }

    pub fn stored(&self) -> Vec<StoredProducer> {
        let stored = self.by_id.iter().map(|(&id, producer)| StoredProducer {
            id,
            epoch: producer.epoch,
            last_append_ms: producer.last_append_ms,
            batches: producer.batches().to_vec(),
            marked: producer.marked,
        });
        stored.collect()
    }

    pub fn knows(&self, id: ProducerId) -> bool {
        self.by_id.get(&id).is_some_and(|producer| !producer.is_in_reserve)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// For a caller that wants to prefetch it.
    #[inline]
    pub fn state_of(&self, id: ProducerId) -> Option<&impl Sized> {
        self.by_id.get(&id)
    }

    pub fn is_fenced(&self, (id, epoch): (ProducerId, i16)) -> bool {
        self.by_id.get(&id).is_some_and(|producer| epoch < producer.epoch)
    }

    pub fn last_marker(&self, id: ProducerId) -> Offset {
        self.by_id.get(&id).map_or(Offset::NONE, |producer| producer.marked.offset)
    }

    /// Whether a marker should be written. One with no coordinator's epoch is the log's own.
    pub fn is_news(
        &self,
        (id, epoch): (ProducerId, i16),
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        if !self.by_id.contains_key(&id) && !self.room.has_room_for_marker(self.count()) {
            // The coordinator tries again, and the reserve empties within minutes.
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
        }
        let Some(producer) = self.by_id.get(&id).filter(|_| marker.coordinator_epoch >= 0) else {
            return Ok(true);
        };
        if marker.coordinator_epoch < producer.marked.coordinator_epoch {
            return Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED);
        }
        let is_repeat = marker.coordinator_epoch == producer.marked.coordinator_epoch
            && Some(decision) <= producer.decision;
        Ok(!is_repeat && epoch >= producer.epoch)
    }

    pub fn note_decision(&mut self, id: ProducerId, decision: Offset) {
        self.by_id.entry(id).and_modify(|producer| {
            producer.decision = Some(decision).filter(|it| *it != Offset::NONE).or(producer.decision)
        });
    }

    pub fn describe(&self) -> Vec<ActiveProducer> {
        let described = self.by_id.iter().map(|(&producer_id, producer)| ActiveProducer {
            producer_id,
            producer_epoch: producer.epoch.into(),
            last_sequence: producer
                .batches()
                .first()
                .map_or(-1, |_| producer.next_sequence().wrapping_sub(1) & i32::MAX),
            last_timestamp: match producer
                .batches()
                .first()
                .filter(|latest| latest.base_offset > producer.marked.offset)
            {
                Some(latest) => latest.max_timestamp_ms,
                None => producer.last_append_ms,
            },
            coordinator_epoch: producer.marked.coordinator_epoch,
            current_txn_start_offset: self
                .transactions
                .open_of(producer_id)
                .map_or(Offset::NONE, |open| open.first),
        });
        described.collect()
    }

    /// Refuses a batch that is out of turn, or whose producer is new and finds no room. For a retry, it gives the
    /// offset of the first attempt.
    pub fn check(&self, header: &Header) -> Result<Option<Offset>, ApiError> {
        let known = self.by_id.get(&header.producer_id);
        if header.has_producer() && known.is_none_or(|producer| producer.is_in_reserve) {
            self.room.admit(self.count())?;
        }
        // A producer that is not known may have expired, so it may start anywhere.
        let Some(producer) = known else { return Ok(None) };
        let Header { producer_id: id, producer_epoch: epoch, base_sequence, last_offset_delta, .. } = *header;
        if epoch < producer.epoch {
            let reason = format!("producer {id} has epoch {}, which replaced epoch {epoch}", producer.epoch);
            return Err(ErrorCode::INVALID_PRODUCER_EPOCH.because(reason));
        }
        let mut expected = 0;
        if epoch == producer.epoch {
            let same = |old: &&Batch| {
                (old.base_sequence, old.last_offset_delta) == (base_sequence, last_offset_delta)
            };
            if let Some(first_attempt) = producer.batches().iter().find(same) {
                return Ok(Some(first_attempt.base_offset));
            }
            expected = producer.next_sequence();
        }
        if base_sequence != expected {
            let reason = format!("producer {id} sent sequence {base_sequence} where {expected} comes next");
            return Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER.because(reason));
        }
        if !header.is_transactional() && self.transactions.open_of(id).is_some() {
            return Err(ErrorCode::INVALID_TXN_STATE
                .because(format!("producer {id} has a transaction open, and the batch is not part of it")));
        }
        Ok(None)
    }

    /// The largest timestamp of the remembered batch at this one's offset.
    pub fn max_timestamp_of(&self, header: &Header) -> Option<i64> {
        let batches = self.by_id.get(&header.producer_id)?.batches();
        Some(batches.iter().find(|batch| batch.base_offset == header.base_offset)?.max_timestamp_ms)
    }

    /// Whether this stored batch is the last of a producer that is remembered.
    pub fn is_latest(&self, header: &Header) -> bool {
        self.by_id.get(&header.producer_id).is_some_and(|producer| {
            producer.batches().first().is_some_and(|it| it.base_offset == header.base_offset)
        })
    }

    /// Notes a batch that is now in the log. For a marker that aborts, it gives what readers must be told.
    pub fn remember(&mut self, header: &Header, marker: Option<Marker>, now_ms: i64) -> Option<Aborted> {
        if !header.has_producer() {
            return None;
        }
        let Header {
            producer_id,
            producer_epoch: epoch,
            base_sequence,
            last_offset_delta,
            base_offset,
            max_timestamp_ms,
            ..
        } = *header;
        let room = &self.room;
        let known = self.by_id.len();
        let producer = self.by_id.entry(producer_id).or_insert_with(|| {
            let is_in_reserve = marker.is_some() && room.shortage(known).is_some();
            room.count.update(|count| count + 1);
            room.in_reserve.update(|count| count + usize::from(is_in_reserve));
            Producer { is_in_reserve, ..Producer::default() }
        });
        if let Some(Marker { commits, coordinator_epoch }) = marker {
            if epoch > producer.epoch {
                (producer.epoch, producer.batch_count) = (epoch, 0);
            }
            let coordinator_epoch = coordinator_epoch.max(producer.marked.coordinator_epoch);
            producer.decision.take_if(|_| coordinator_epoch != producer.marked.coordinator_epoch);
            (producer.marked, producer.last_append_ms) =
                (Marked { offset: base_offset, coordinator_epoch }, now_ms);
            return self.transactions.end(producer_id, base_offset).filter(|_| !commits);
        } else if !header.is_control() {
            if std::mem::take(&mut producer.is_in_reserve) {
                room.in_reserve.update(|count| count - 1);
            }
            producer.remember(
                epoch,
                Batch { base_sequence, last_offset_delta, base_offset, max_timestamp_ms },
                now_ms,
            );
            if header.is_transactional() {
                self.transactions.extend(header, now_ms);
            }
        }
        None
    }

    /// Forgets the producers that have been silent for `expiration_ms`, in a log that ends at `end`.
    pub fn expire(&mut self, now_ms: i64, expiration_ms: i64, end: Offset) {
        let is_silent =
            |producer: &Producer, millis| now_ms.saturating_sub(producer.last_append_ms) >= millis;
        let silent = self.by_id.values().filter(|producer| is_silent(producer, expiration_ms));
        let old_below = silent.map(|producer| producer.latest_offset() + 1).max().unwrap_or_default();
        self.forget(|it| {
            is_silent(it, expiration_ms) || it.is_in_reserve && is_silent(it, RESERVE_EXPIRATION_MS)
        });
        self.expired_below = if self.by_id.is_empty() { end } else { self.expired_below.max(old_below) };
    }

    /// The batches below this offset are known to have been appended longer ago than the expiration.
    pub fn expired_below(&self) -> Offset {
        self.expired_below
    }

    /// Takes over the leader's [`Self::expired_below`], in a log that ends at `end`. A follower that copies an old
    /// log would otherwise hold every producer in its history, since to it they have all just written.
    pub fn follow_expiry(&mut self, expired_below: Offset, end: Offset) {
        if expired_below.min(end) > self.expired_below {
            self.forget(|producer| producer.latest_offset() < expired_below);
            self.expired_below = expired_below.min(end);
        }
    }

    /// For a log that is read from its start with no checkpoint, where only the records tell how old a producer is.
    /// They may understate it, so they are believed only if the history has more producers than the bounds allow.
    pub fn expire_by_timestamps(&mut self, cutoff_ms: i64) {
        if self.room.is_exceeded(self.count()) {
            self.forget(|producer| producer.batches[0].max_timestamp_ms < cutoff_ms);
        }
    }

    fn forget(&mut self, has_expired: impl Fn(&Producer) -> bool) {
        // A retry inside an open transaction must still be recognised.
        let is_gone = |id: &ProducerId, producer: &mut Producer| {
            has_expired(producer) && self.transactions.open_of(*id).is_none()
        };
        self.by_id.extract_if(is_gone).for_each(|(_, producer)| producer.leave(&self.room));
        self.by_id.shrink_to_fit();
    }
}

impl Drop for Producers {
    fn drop(&mut self) {
        self.by_id.values().for_each(|producer| producer.leave(&self.room));
    }
}

impl StoredProducer {
    /// Undoes the batches from `offset` on, and says whether anything is left to know.
    ///
    /// A producer has at most five batches unacknowledged, so each that it may retry is still known.
    pub fn rewind(&mut self, offset: Offset) -> bool {
        let oldest = self.batches.last().copied();
        self.batches.retain(|batch| batch.base_offset < offset);
        let loses_marker = self.marked.offset >= offset;
        if loses_marker {
            self.marked.offset = Offset::NONE;
        } else if let Some(oldest) = oldest.filter(|_| self.batches.is_empty()) {
            // A batch of no records says which sequence number comes next, or a later retry could overtake it.
            self.batches.push(Batch { last_offset_delta: -1, base_offset: offset + -1, ..oldest });
        }
        !self.batches.is_empty() || !loses_marker
    }
}

#[cfg(test)]
mod tests;
