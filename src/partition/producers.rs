//! Idempotence: each producer's last batches, so that a retry is recognised and a gap refused.

use rustc_hash::FxHashMap;

use crate::batch::Header;
use crate::ids::{Offset, ProducerId};
use crate::wire::{ApiError, ErrorCode, structs};

/// As many as an idempotent producer may have in flight.
const REMEMBERED: usize = 5;

structs! {
    /// A producer as a checkpoint holds it.
    StoredProducer { id: ProducerId, epoch: i16, last_append_ms: i64, batches: Vec<Batch> }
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
}

impl Producer {
    fn batches(&self) -> &[Batch] {
        &self.batches[..self.batch_count.into()]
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
}

impl Producers {
    pub fn new(limit: usize, stored: &[StoredProducer]) -> Self {
        let mut by_id = FxHashMap::<_, Producer>::default();
        for producer in stored {
            for batch in producer.batches.iter().rev() {
                by_id.entry(producer.id).or_default().remember(
                    producer.epoch,
                    *batch,
                    producer.last_append_ms,
                );
            }
        }
        Self { by_id, limit }
    }

    pub fn stored(&self) -> Vec<StoredProducer> {
        let stored = self.by_id.iter().map(|(&id, producer)| StoredProducer {
            id,
            epoch: producer.epoch,
            last_append_ms: producer.last_append_ms,
            batches: producer.batches().to_vec(),
        });
        stored.collect()
    }

    pub fn knows(&self, id: ProducerId) -> bool {
        self.by_id.contains_key(&id)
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
            let latest = producer.batches[0];
            // Sequence numbers wrap from the largest to zero.
            expected = latest.base_sequence.wrapping_add(latest.last_offset_delta).wrapping_add(1) & i32::MAX;
        }
        if base_sequence != expected {
            let reason = format!("producer {id} sent sequence {base_sequence} where {expected} comes next");
            return Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER.because(reason));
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
        self.by_id
            .get(&header.producer_id)
            .is_some_and(|producer| producer.batches[0].base_offset == header.base_offset)
    }

    /// Notes a batch that is now in the log.
    pub fn remember(&mut self, header: &Header, now_ms: i64) {
        if !header.has_producer() {
            return;
        }
        if self.by_id.len() >= self.limit && !self.by_id.contains_key(&header.producer_id) {
            self.make_room();
        }
        let Header { base_sequence, last_offset_delta, base_offset, max_timestamp_ms, .. } = *header;
        let batch = Batch { base_sequence, last_offset_delta, base_offset, max_timestamp_ms };
        self.by_id.entry(header.producer_id).or_default().remember(header.producer_epoch, batch, now_ms);
    }

    /// Forgets the eighth that have been silent longest, so that the search is paid for rarely.
    fn make_room(&mut self) {
        let mut latest: Vec<_> =
            self.by_id.values().map(|producer| producer.batches[0].base_offset).collect();
        let surplus = latest.len() - self.limit + self.limit / 8;
        let cut = *latest.select_nth_unstable(surplus).1;
        self.by_id.retain(|_, producer| producer.batches[0].base_offset > cut);
    }

    pub fn forget_silent_since(&mut self, cutoff_ms: i64) {
        self.by_id.retain(|_, producer| producer.last_append_ms > cutoff_ms);
        self.by_id.shrink_to(2 * self.by_id.len());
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
        let mut producers = Producers::new(10, &[]);
        (0..6).for_each(|index| producers.remember(&batch(1, 3, 2 * index, 100 + i64::from(index)), 0));
        let producers = Producers::new(10, &producers.stored());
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
    fn sequence_numbers_wrap() {
        let mut producers = Producers::new(10, &[]);
        producers.remember(&batch(1, 0, i32::MAX, 0), 0);
        assert_eq!(check(&producers, 1, 0, 1), Ok(None));
        assert!(check(&producers, 1, 0, 0).is_err());
    }

    #[test]
    fn the_longest_silent_producers_are_forgotten_first() {
        let mut producers = Producers::new(16, &[]);
        for id in 0..100 {
            producers.remember(&batch(id, 0, 0, id), id);
            assert!(producers.by_id.len() <= 16);
        }
        assert!((87..100).all(|id| check(&producers, id, 0, 0) == Ok(Some(id))));
        producers.forget_silent_since(98);
        assert_eq!(producers.by_id.keys().collect::<Vec<_>>(), [&ProducerId(99)]);
    }
}
