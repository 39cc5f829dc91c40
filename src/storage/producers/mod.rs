//! The producer state of one partition, like Kafka's `ProducerStateManager`.
//!
//! Each producer's last batches show whether a new batch is a retry or skips a sequence number. Its last transaction
//! marker shows whether a producer or a coordinator has been fenced.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::producer_budget::ProducerBudget;
use super::transactions::{AbortedTxn, StoredTransactions, Transactions};
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{ActiveProducer, ApiError, ErrorCode, structs};

/// How many batches are remembered for each producer. An idempotent producer has at most this many in flight.
const BATCHES_TO_RETAIN: usize = 5;
/// How long a producer in the reserve (see [`Producer::is_in_reserve`]) is remembered. It has no batch to retry, so it
/// only has to outlast delayed copies of its marker.
const RESERVE_EXPIRATION_MS: i64 = 600_000;

structs! {
    /// A producer's state as a checkpoint holds it. The latest batch comes first.
    StoredProducer { id: ProducerId, epoch: i16, last_append_ms: i64, batches: Vec<Batch> } + {
        0 => last_marker: LastMarker [0..],
    }
    /// The offset and the coordinator epoch of a producer's last transaction marker.
    #[derive(Copy)]
    LastMarker { offset: Offset = Offset::NONE, coordinator_epoch: i32 = -1 }
    /// The fields of a stored batch that are needed to recognise a retry of it and to answer that retry.
    #[derive(Copy)]
    Batch { base_sequence: i32, last_offset_delta: i32, base_offset: Offset, max_timestamp_ms: i64 }
}

#[derive(Default)]
struct Producer {
    epoch: i16,
    /// The time of the last append by the broker's clock. A record's own timestamp is no guide, since it may be years
    /// old.
    last_append_ms: i64,
    /// The producer's last batches, latest first. Only the first `batch_count` are valid.
    batches: [Batch; BATCHES_TO_RETAIN],
    batch_count: u8,
    last_marker: LastMarker,
    /// The *decision number* of the last marker: the position in the coordinator's log of the decision to commit or
    /// abort. It is not stored, and is known only if this replica wrote the marker as the leader.
    decision: Option<Offset>,
    /// Whether the producer is in the *reserve* of the [`ProducerBudget`], because it is known only from a marker that
    /// arrived while a limit on producers was reached. Its first batch must still be admitted by the budget.
    is_in_reserve: bool,
}

impl Producer {
    fn batches(&self) -> &[Batch] {
        &self.batches[..self.batch_count.into()]
    }

    /// Returns the offset of the producer's last batch or marker.
    fn latest_offset(&self) -> Offset {
        self.batches[0].base_offset.max(self.last_marker.offset)
    }

    /// Returns the sequence number that the producer's next batch must start with.
    fn next_sequence(&self) -> i32 {
        // Sequence numbers wrap from `i32::MAX` to zero.
        self.batches().first().map_or(0, |latest| {
            latest
                .base_sequence
                .wrapping_add(latest.last_offset_delta)
                .wrapping_add(1)
                & i32::MAX
        })
    }

    /// Takes this producer out of the shard's count.
    fn release(&self, budget: &ProducerBudget) {
        budget.count.update(|count| count - 1);
        budget
            .in_reserve
            .update(|count| count - usize::from(self.is_in_reserve));
    }

    /// Adds `batch` as the latest. A new epoch drops the batches of the old one.
    fn remember(&mut self, epoch: i16, batch: Batch, now_ms: i64) {
        let kept = if epoch == self.epoch {
            self.batch_count.min(BATCHES_TO_RETAIN as u8 - 1)
        } else {
            0
        };
        self.batches.copy_within(..BATCHES_TO_RETAIN - 1, 1);
        self.batches[0] = batch;
        self.epoch = epoch;
        self.batch_count = kept + 1;
        self.last_append_ms = now_ms;
    }

    /// Records `marker`, which is at `offset` and carries the producer epoch `epoch`.
    fn remember_marker(&mut self, epoch: i16, marker: Marker, offset: Offset, now_ms: i64) {
        if epoch > self.epoch {
            self.epoch = epoch;
            self.batch_count = 0;
        }
        let coordinator_epoch = marker.coordinator_epoch.max(self.last_marker.coordinator_epoch);
        if coordinator_epoch != self.last_marker.coordinator_epoch {
            // Decision numbers are compared only within one coordinator epoch.
            self.decision = None;
        }
        self.last_marker = LastMarker {
            offset,
            coordinator_epoch,
        };
        self.last_append_ms = now_ms;
    }

    /// Returns the sequence number of the last record, or -1 if no batch is remembered.
    fn last_sequence(&self) -> i32 {
        if self.batches().is_empty() {
            -1
        } else {
            self.next_sequence().wrapping_sub(1) & i32::MAX
        }
    }

    /// Returns the largest timestamp of the last batch, or the time of the last append if no batch follows the last
    /// marker.
    fn last_timestamp_ms(&self) -> i64 {
        match self.batches().first() {
            Some(latest) if latest.base_offset > self.last_marker.offset => latest.max_timestamp_ms,
            _ => self.last_append_ms,
        }
    }
}

/// The producers and the transactions of one partition.
pub struct Producers {
    by_id: FxHashMap<ProducerId, Producer>,
    budget: Rc<ProducerBudget>,
    /// The batches below this offset were appended longer ago than the producer expiration.
    expired_below: Offset,
    pub transactions: Transactions,
}

impl Producers {
    /// Restores the state that a checkpoint holds, and counts its producers against `budget`.
    pub fn new(
        budget: &Rc<ProducerBudget>,
        stored: &[StoredProducer],
        transactions: &StoredTransactions,
    ) -> Self {
        let restored = stored.iter().map(
            |&StoredProducer {
                 id,
                 epoch,
                 last_append_ms,
                 ref batches,
                 last_marker,
             }| {
                let mut producer = Producer {
                    epoch,
                    last_append_ms,
                    last_marker,
                    ..Producer::default()
                };
                batches
                    .iter()
                    .rev()
                    .for_each(|batch| producer.remember(epoch, *batch, last_append_ms));
                (id, producer)
            },
        );
        let by_id: FxHashMap<_, _> = restored.collect();
        budget.count.update(|count| count + by_id.len());
        Self {
            by_id,
            budget: budget.clone(),
            expired_below: Offset(0),
            transactions: Transactions::new(transactions),
        }
    }

    /// Returns the producers to put in a checkpoint.
    pub fn stored(&self) -> Vec<StoredProducer> {
        let stored = self.by_id.iter().map(|(&id, producer)| StoredProducer {
            id,
            epoch: producer.epoch,
            last_append_ms: producer.last_append_ms,
            batches: producer.batches().to_vec(),
            last_marker: producer.last_marker,
        });
        stored.collect()
    }

    /// Returns whether the partition has admitted this producer. A producer [in the reserve](Producer::is_in_reserve)
    /// does not count.
    pub fn knows(&self, id: ProducerId) -> bool {
        self.by_id
            .get(&id)
            .is_some_and(|producer| !producer.is_in_reserve)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Returns a reference to the producer's state, only so that the caller can prefetch it into the CPU's cache.
    #[inline]
    pub fn state_of(&self, id: ProducerId) -> Option<&impl Sized> {
        self.by_id.get(&id)
    }

    /// Returns whether the partition has seen a later epoch of this producer.
    pub fn is_fenced(&self, ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch) -> bool {
        self.by_id.get(&id).is_some_and(|producer| epoch < producer.epoch)
    }

    /// Returns the offset of the producer's last transaction marker, or `NONE`.
    pub fn last_marker(&self, id: ProducerId) -> Offset {
        self.by_id
            .get(&id)
            .map_or(Offset::NONE, |producer| producer.last_marker.offset)
    }

    /// Returns whether `marker` must be written. It need not be if its producer epoch is old, or if its
    /// [`decision`](Producer::decision) is no later than one that was already applied. Fails if its coordinator has
    /// been replaced, or if its producer is unknown and the budget has no space for it.
    ///
    /// A negative coordinator epoch means that the leader is itself ending a hanging transaction. Such a marker is
    /// checked only against the budget.
    pub fn needs_marker(
        &self,
        ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch,
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        if !self.by_id.contains_key(&id) && !self.budget.can_admit_marker(self.count()) {
            // The coordinator retries after this code. A retry can succeed once producers have left the reserve, which
            // they do after `RESERVE_EXPIRATION_MS`.
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
        }
        let Some(producer) = self.by_id.get(&id).filter(|_| marker.coordinator_epoch >= 0) else {
            return Ok(true);
        };
        if marker.coordinator_epoch < producer.last_marker.coordinator_epoch {
            return Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED);
        }
        let is_repeat = marker.coordinator_epoch == producer.last_marker.coordinator_epoch
            && Some(decision) <= producer.decision;
        Ok(!is_repeat && epoch >= producer.epoch)
    }

    /// Records the [decision number](Producer::decision) of the marker that was just written, unless it is `NONE`.
    pub fn note_decision(&mut self, id: ProducerId, decision: Offset) {
        if decision != Offset::NONE
            && let Some(producer) = self.by_id.get_mut(&id)
        {
            producer.decision = Some(decision);
        }
    }

    /// Returns the producers as DescribeProducers reports them.
    pub fn describe(&self) -> Vec<ActiveProducer> {
        let described = self.by_id.iter().map(|(&producer_id, producer)| ActiveProducer {
            producer_id,
            producer_epoch: producer.epoch.into(),
            last_sequence: producer.last_sequence(),
            last_timestamp: producer.last_timestamp_ms(),
            coordinator_epoch: producer.last_marker.coordinator_epoch,
            current_txn_start_offset: self
                .transactions
                .open_of(producer_id)
                .map_or(Offset::NONE, |open| open.first_offset),
        });
        described.collect()
    }

    /// Checks a batch before it is appended. Returns the offset of the first attempt if the batch is a retry, and
    /// `None` if it should be appended. Fails if its epoch or sequence is wrong, if it is outside its producer's open
    /// transaction, or if its producer is new and over a limit.
    pub fn check(&self, header: &Header) -> Result<Option<Offset>, ApiError> {
        let known = self.by_id.get(&header.producer_id);
        if header.has_producer() && known.is_none_or(|producer| producer.is_in_reserve) {
            self.budget.admit(self.count())?;
        }
        // An unknown producer may be one that has expired here, so any sequence number is accepted.
        let Some(producer) = known else { return Ok(None) };
        let Header {
            producer_id: id,
            producer_epoch: epoch,
            base_sequence,
            last_offset_delta,
            ..
        } = *header;
        if epoch < producer.epoch {
            let reason = format!(
                "producer {id} has epoch {}, which replaced epoch {epoch}",
                producer.epoch
            );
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
            return Err(ErrorCode::INVALID_TXN_STATE.because(format!(
                "producer {id} has a transaction open, and the batch is not part of it"
            )));
        }
        Ok(None)
    }

    /// Returns the producer's remembered batch that has the same base offset as `header`.
    fn remembered_batch(&self, header: &Header) -> Option<&Batch> {
        let batches = self.by_id.get(&header.producer_id)?.batches();
        batches
            .iter()
            .find(|batch| batch.base_offset == header.base_offset)
    }

    /// Returns the largest timestamp of this stored batch, if it is one of its producer's remembered batches.
    pub fn max_timestamp_of(&self, header: &Header) -> Option<i64> {
        self.remembered_batch(header).map(|batch| batch.max_timestamp_ms)
    }

    /// Returns whether this stored batch is one of its producer's remembered batches, which the producer may retry.
    pub fn may_be_retried(&self, header: &Header) -> bool {
        self.remembered_batch(header).is_some()
    }

    /// Updates the state for a batch that is now in the log. `marker` is the batch's content if it is a transaction
    /// marker. Returns the `.txnindex` entry if the batch aborts a transaction.
    pub fn remember(&mut self, header: &Header, marker: Option<Marker>, now_ms: i64) -> Option<AbortedTxn> {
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
        let budget = &self.budget;
        let known = self.by_id.len();
        let producer = self.by_id.entry(producer_id).or_insert_with(|| {
            let is_in_reserve = marker.is_some() && budget.limit_reached(known).is_some();
            budget.count.update(|count| count + 1);
            budget
                .in_reserve
                .update(|count| count + usize::from(is_in_reserve));
            Producer {
                is_in_reserve,
                ..Producer::default()
            }
        });
        if let Some(marker) = marker {
            producer.remember_marker(epoch, marker, base_offset, now_ms);
            return self
                .transactions
                .end(producer_id, base_offset)
                .filter(|_| !marker.commits);
        } else if !header.is_control() {
            if std::mem::take(&mut producer.is_in_reserve) {
                budget.in_reserve.update(|count| count - 1);
            }
            producer.remember(
                epoch,
                Batch {
                    base_sequence,
                    last_offset_delta,
                    base_offset,
                    max_timestamp_ms,
                },
                now_ms,
            );
            if header.is_transactional() {
                self.transactions.note_batch(header, now_ms);
            }
        }
        None
    }

    /// Forgets the producers that have appended nothing for `expiration_ms`, or for [`RESERVE_EXPIRATION_MS`] if they
    /// are in the reserve. A producer with an open transaction is kept. `end` is the log end offset.
    pub fn expire(&mut self, now_ms: i64, expiration_ms: i64, end: Offset) {
        let is_idle = |producer: &Producer, millis| now_ms.saturating_sub(producer.last_append_ms) >= millis;
        let idle = self
            .by_id
            .values()
            .filter(|producer| is_idle(producer, expiration_ms));
        let old_below = idle
            .map(|producer| producer.latest_offset() + 1)
            .max()
            .unwrap_or_default();
        self.forget(|producer| {
            is_idle(producer, expiration_ms)
                || (producer.is_in_reserve && is_idle(producer, RESERVE_EXPIRATION_MS))
        });
        self.expired_below = if self.by_id.is_empty() {
            end
        } else {
            self.expired_below.max(old_below)
        };
    }

    /// Returns the offset below which all batches are known to have been appended longer ago than the expiration.
    pub fn expired_below(&self) -> Offset {
        self.expired_below
    }

    /// On a follower, forgets the producers that have no open transaction, and whose last batch or marker is below the
    /// leader's [`Self::expired_below`]. `end` is the log end offset. A follower that copies an old log would otherwise
    /// keep every producer in it, because by its own clock they have all just written.
    pub fn apply_leader_expiry(&mut self, expired_below: Offset, end: Offset) {
        if expired_below.min(end) > self.expired_below {
            self.forget(|producer| producer.latest_offset() < expired_below);
            self.expired_below = expired_below.min(end);
        }
    }

    /// Forgets the producers whose last batch has a timestamp before `cutoff_ms`, but only if a limit is exceeded.
    ///
    /// Recovery calls this when it reads a log with no checkpoint, where only the records' timestamps tell how old a
    /// producer is. A live producer may send old timestamps, so they are used only as a last resort.
    pub fn expire_by_timestamps(&mut self, cutoff_ms: i64) {
        if self.budget.is_exceeded(self.count()) {
            self.forget(|producer| producer.batches[0].max_timestamp_ms < cutoff_ms);
        }
    }

    fn forget(&mut self, has_expired: impl Fn(&Producer) -> bool) {
        // A producer with an open transaction stays, because its retries must still be recognised.
        let is_gone = |id: &ProducerId, producer: &mut Producer| {
            has_expired(producer) && self.transactions.open_of(*id).is_none()
        };
        self.by_id
            .extract_if(is_gone)
            .for_each(|(_, producer)| producer.release(&self.budget));
        self.by_id.shrink_to_fit();
    }
}

impl Drop for Producers {
    fn drop(&mut self) {
        self.by_id
            .values()
            .for_each(|producer| producer.release(&self.budget));
    }
}

impl StoredProducer {
    /// Undoes the producer's batches from `offset` on, for a truncation. Returns whether the producer should be kept.
    ///
    /// A producer has at most five unacknowledged batches, so every batch that it may retry is still known afterwards.
    pub fn rewind(&mut self, offset: Offset) -> bool {
        let oldest = self.batches.last().copied();
        self.batches.retain(|batch| batch.base_offset < offset);
        let loses_marker = self.last_marker.offset >= offset;
        if loses_marker {
            self.last_marker.offset = Offset::NONE;
        } else if let Some(oldest) = oldest.filter(|_| self.batches.is_empty()) {
            // Every remembered batch was removed, so keep a placeholder of no records that says which sequence number
            // comes next. The producer must then resend the oldest of those batches first. If the producer were
            // forgotten instead, any sequence number would be accepted, and a later batch could be stored ahead of that
            // one.
            self.batches.push(Batch {
                last_offset_delta: -1,
                base_offset: offset + -1,
                ..oldest
            });
        }
        !self.batches.is_empty() || !loses_marker
    }
}

#[cfg(test)]
mod tests;
