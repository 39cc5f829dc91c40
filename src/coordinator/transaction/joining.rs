//! Giving a transactional producer its id and epoch, and adding partitions to its transaction.

use std::collections::{BTreeMap, BTreeSet};

use super::record::Txn;
use super::{Coordinator, LAST_EPOCH, OVERHEAD_BYTES, Producer, Refusal, State, Turn};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ErrorCode, TransactionTopic};

impl Coordinator {
    /// InitProducerId. A producer that names what it `has` wants a new epoch for itself. One that does not
    /// takes the id over from whoever has it.
    pub fn init(
        &mut self,
        id: &str,
        timeout_ms: i32,
        has: Option<Producer>,
        turn: &mut Turn<'_>,
    ) -> Result<Producer, Refusal> {
        if !(1..=turn.settings.max_transaction_timeout_ms).contains(&timeout_ms) {
            return Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT.into());
        }
        has.map_or(Ok(()), |has| self.check_not_renaming(id, has))?;
        // What a producer names for an unknown id proves nothing: some clients send zeros for "none". If it
        // were stored, the next such client would be taken for a repeat of this one, and share its epoch.
        let has = has.filter(|_| self.get(id).is_some());
        let last_epoch = has.map_or(-1, |(_, epoch)| epoch);
        let mut next = Txn { timeout_ms, last_epoch, ..Txn::default() };
        match self.get(id) {
            None => {
                turn.check_room(OVERHEAD_BYTES + id.len())?;
                next.producer_id = turn.take_id()?;
            }
            Some(txn) => {
                let is_repeat =
                    has.is_some_and(|has| txn.was_succeeded_from(has)) && txn.state != State::Ongoing;
                if has.is_some_and(|has| has != (txn.producer_id, txn.epoch)) && !is_repeat {
                    return Err(ErrorCode::PRODUCER_FENCED.into());
                }
                if txn.state == State::Ongoing {
                    self.abort_and_fence(id, Txn { last_epoch, ..txn.clone() }, turn);
                    return Err(ErrorCode::CONCURRENT_TRANSACTIONS.into());
                } else if txn.state.is_ending() {
                    return Err(ErrorCode::CONCURRENT_TRANSACTIONS.into());
                }
                // A repeat gets the epoch that its first attempt made, or that a timeout did.
                let epoch = if is_repeat { txn.epoch } else { txn.epoch.saturating_add(1) };
                (next.producer_id, next.epoch) = (txn.producer_id, epoch);
                if epoch == LAST_EPOCH {
                    (next.producer_id, next.epoch) = (turn.take_id()?, 0);
                }
            }
        }
        next.previous_producer_id =
            has.map(|has| has.0).filter(|old| *old != next.producer_id).unwrap_or(ProducerId::NONE);
        let producer = (next.producer_id, next.epoch);
        self.store(id, Some(next), turn);
        Ok(producer)
    }

    fn current(&self, id: &str, (producer_id, epoch): Producer) -> Result<&Txn, ErrorCode> {
        let txn = self.get(id).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        if txn.state.is_ending() && [txn.producer_id, txn.next_producer_id].contains(&producer_id) {
            Err(ErrorCode::CONCURRENT_TRANSACTIONS)
        } else if txn.producer_id != producer_id {
            Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
        } else if txn.epoch != epoch || epoch == LAST_EPOCH {
            Err(ErrorCode::PRODUCER_FENCED)
        } else {
            Ok(txn)
        }
    }

    /// Adds partitions to the producer's transaction, and begins one if there is none.
    pub fn add(
        &mut self,
        id: &str,
        producer: Producer,
        topics: &[TransactionTopic],
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let txn = self.current(id, producer)?;
        if self.verify(id, producer, topics)?.iter().all(|is_held| *is_held) {
            return Ok(());
        }
        let mut all = BTreeMap::<&str, BTreeSet<i32>>::new();
        txn.topics()
            .iter()
            .chain(topics)
            .for_each(|it| all.entry(&it.topic).or_default().extend(&it.partitions));
        let all = all.into_iter().map(|(topic, partitions)| TransactionTopic {
            topic: topic.to_owned(),
            partitions: Vec::from_iter(partitions),
        });
        let begun_ms = if txn.state == State::Ongoing { txn.begun_ms } else { turn.wall_ms };
        let next =
            Txn { state: State::Ongoing, topics: Some(all.collect()), begun_ms, last_epoch: -1, ..*txn };
        turn.check_room(next.bytes(id).saturating_sub(txn.bytes(id)))?;
        self.store(id, Some(next), turn);
        Ok(())
    }

    /// Says for each partition whether it is part of the producer's open transaction.
    pub fn verify(
        &self,
        id: &str,
        producer: Producer,
        topics: &[TransactionTopic],
    ) -> Result<Vec<bool>, ErrorCode> {
        let txn = self.current(id, producer)?;
        let partitions = topics
            .iter()
            .flat_map(|it| it.partitions.iter().map(|&partition| txn.holds(&it.topic, partition)));
        Ok(partitions.collect())
    }
}

impl Txn {
    /// Whether the current epoch was made for the producer that has `earlier`.
    pub(super) fn was_succeeded_from(&self, (producer_id, epoch): Producer) -> bool {
        let has_raised_epoch = producer_id == self.producer_id && (0..self.epoch).contains(&epoch);
        let has_used_up_id =
            producer_id == self.previous_producer_id && epoch >= LAST_EPOCH - 1 && self.epoch == 0;
        (has_raised_epoch || has_used_up_id) && epoch == self.last_epoch
    }
}
