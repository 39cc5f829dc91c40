//! Idempotence: each producer's last batches, so that a retry is recognised and a gap refused, and
//! its last marker, so that a producer or a coordinator that has been replaced is.

use rustc_hash::FxHashMap;

use super::{Aborted, StoredTransactions, Transactions};
use crate::batch::{Header, Marker};
use crate::ids::{Offset, ProducerId};
use crate::wire::{ActiveProducer, ApiError, ErrorCode, structs};

/// As many as an idempotent producer may have in flight.
const REMEMBERED: usize = 5;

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

    fn remember(&mut self, epoch: i16, batch: Batch, now_ms: i64) {
        let kept = if epoch == self.epoch { self.batch_count.min(REMEMBERED as u8 - 1) } else { 0 };
        self.batches.copy_within(..REMEMBERED - 1, 1);
        self.batches[0] = batch;
        (self.epoch, self.batch_count, self.last_append_ms) = (epoch, kept + 1, now_ms);
    }
}

pub struct Producers {
    by_id: FxHashMap<ProducerId, Producer>,
    limit: usize,
    pub transactions: Transactions,
}

impl Producers {
    pub fn new(limit: usize, stored: &[StoredProducer], transactions: &StoredTransactions) -> Self {
        let restored =
            stored.iter().map(|&StoredProducer { id, epoch, last_append_ms, ref batches, marked }| {
                let mut producer = Producer { epoch, last_append_ms, marked, ..Producer::default() };
                batches.iter().rev().for_each(|batch| producer.remember(epoch, *batch, last_append_ms));
                (id, producer)
            });
        Self { by_id: restored.collect(), limit, transactions: Transactions::new(transactions) }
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
        self.by_id.contains_key(&id)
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

    /// Refuses a batch that is out of turn. For a retry, it gives the offset of the first attempt.
    pub fn check(&self, header: &Header) -> Result<Option<Offset>, ApiError> {
        // A producer that is not known may have been forgotten, so it may start anywhere.
        let Some(producer) = self.by_id.get(&header.producer_id) else { return Ok(None) };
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
        if self.by_id.len() >= self.limit && !self.by_id.contains_key(&header.producer_id) {
            self.make_room();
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
        let producer = self.by_id.entry(producer_id).or_default();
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

    /// Forgets the eighth that have been silent longest, so that the search is paid for rarely.
    fn make_room(&mut self) {
        let mut latest: Vec<_> = self.by_id.values().map(Producer::latest_offset).collect();
        let surplus = latest.len() - self.limit + self.limit / 8;
        let cut = *latest.select_nth_unstable(surplus).1;
        self.by_id.retain(|_, producer| producer.latest_offset() > cut);
    }

    pub fn forget_silent_since(&mut self, cutoff_ms: i64) {
        // A retry inside an open transaction must still be recognised.
        self.by_id.retain(|&id, producer| {
            producer.last_append_ms > cutoff_ms || self.transactions.open_of(id).is_some()
        });
        self.by_id.shrink_to(2 * self.by_id.len());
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
mod tests {
    use super::*;
    use crate::batch::{BatchBuilder, Compression};

    /// A batch of two records.
    fn batch(id: i64, epoch: i16, sequence: i32, offset: i64) -> Header {
        let mut builder = BatchBuilder::default();
        (0..2).for_each(|_| builder.push(0, None, None, &[]));
        let header =
            builder.finish(Compression::None, Some((ProducerId(id), epoch, sequence)), &mut Vec::new());
        Header { base_offset: Offset(offset), ..header.unwrap() }
    }

    fn check(producers: &Producers, id: i64, epoch: i16, sequence: i32) -> Result<Option<i64>, ErrorCode> {
        let verdict = producers.check(&batch(id, epoch, sequence, 0));
        verdict.map(|offset| offset.map(|offset| offset.0)).map_err(|error| error.code)
    }

    #[test]
    fn the_last_five_batches_are_remembered_through_a_checkpoint() {
        let mut producers = Producers::new(10, &[], &Default::default());
        (0..6).for_each(|index| {
            _ = producers.remember(&batch(1, 3, 2 * index, 100 + i64::from(index)), None, 0)
        });
        let producers = Producers::new(10, &producers.stored(), &Default::default());
        assert_eq!(check(&producers, 1, 3, 0), Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
        assert_eq!(check(&producers, 1, 3, 2), Ok(Some(101)));
        assert_eq!(check(&producers, 1, 3, 10), Ok(Some(105)));
        assert_eq!(check(&producers, 1, 3, 12), Ok(None));
        assert_eq!(check(&producers, 1, 3, 13), Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
        assert_eq!(check(&producers, 1, 2, 12), Err(ErrorCode::INVALID_PRODUCER_EPOCH));
        assert_eq!(check(&producers, 1, 4, 12), Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
        assert_eq!(check(&producers, 1, 4, 0), Ok(None));
    }

    #[test]
    fn a_producer_with_an_open_transaction_does_not_expire() {
        let mut producers = Producers::new(10, &[], &Default::default());
        producers.remember(&batch(1, 0, 0, 7).in_transaction(), None, 0);
        producers.forget_silent_since(100);
        assert_eq!(check(&producers, 1, 0, 0), Ok(Some(7)));
    }

    #[test]
    fn sequence_numbers_wrap() {
        let mut producers = Producers::new(10, &[], &Default::default());
        producers.remember(&batch(1, 0, i32::MAX, 0), None, 0);
        assert_eq!(check(&producers, 1, 0, 1), Ok(None));
        assert!(check(&producers, 1, 0, 0).is_err());
    }

    #[test]
    fn a_producer_that_loses_every_remembered_batch_must_go_on_with_the_first_of_them() {
        let mut producers = Producers::new(10, &[], &Default::default());
        (0..7).for_each(|index| _ = producers.remember(&batch(1, 0, 2 * index, index.into()), None, 0));
        let mut stored = producers.stored();
        assert!(stored[0].rewind(Offset(2)));
        let producers = Producers::new(10, &stored, &Default::default());
        assert_eq!(check(&producers, 1, 0, 4), Ok(None));
        assert_eq!(check(&producers, 1, 0, 6), Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    }

    #[test]
    fn the_longest_silent_producers_are_forgotten_first() {
        let mut producers = Producers::new(16, &[], &Default::default());
        for id in 0..100 {
            producers.remember(&batch(id, 0, 0, id), None, id);
            assert!(producers.by_id.len() <= 16);
        }
        assert!((87..100).all(|id| check(&producers, id, 0, 0) == Ok(Some(id))));
        producers.forget_silent_since(98);
        assert_eq!(producers.by_id.keys().collect::<Vec<_>>(), [&ProducerId(99)]);
    }
}
