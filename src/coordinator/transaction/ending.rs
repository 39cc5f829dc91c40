//! Deciding a transaction, and completing it once its markers are written.

use super::record::Txn;
use super::{Coordinator, Ending, LAST_EPOCH, Producer, Refusal, State, Turn};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::ErrorCode;

/// The clients for which every transaction has an epoch of its own (KIP-890).
const EPOCH_PER_TRANSACTION: i16 = 2;

impl Coordinator {
    /// EndTxn. It gives the id and epoch for the producer's next transaction, which are new ones if it
    /// `bumps`. Then no request that was delayed from this transaction can touch the next.
    pub fn end(
        &mut self,
        id: &str,
        producer: Producer,
        commits: bool,
        bumps: bool,
        turn: &mut Turn<'_>,
    ) -> Result<Producer, Refusal> {
        self.check_not_renaming(id, producer)?;
        let known =
            self.get(id).filter(|txn| [txn.producer_id, txn.previous_producer_id].contains(&producer.0));
        let txn =
            known.filter(|_| producer.0 != ProducerId::NONE).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        let is_current = producer == (txn.producer_id, txn.epoch) && txn.epoch != LAST_EPOCH;
        let is_decided = ![State::Empty, State::Ongoing].contains(&txn.state);
        let is_repeat = is_decided && if bumps { txn.was_succeeded_from(producer) } else { is_current };
        if is_repeat && txn.state.commits() != commits {
            // If the coordinator aborted it for its timeout, the producer should know that it is behind.
            let has_timed_out = bumps && txn.client_version != EPOCH_PER_TRANSACTION;
            return Err(if has_timed_out {
                ErrorCode::PRODUCER_FENCED
            } else {
                ErrorCode::INVALID_TXN_STATE
            }
            .into());
        } else if is_repeat {
            return txn.successor().ok_or(ErrorCode::PRODUCER_FENCED.into());
        } else if !is_current {
            return Err(ErrorCode::PRODUCER_FENCED.into());
        } else if txn.state.is_ending() {
            return Err(ErrorCode::CONCURRENT_TRANSACTIONS.into());
        } else if txn.state != State::Ongoing && (commits || !bumps) {
            // A producer that cannot tell whether its first write arrived may abort nothing, for the new epoch.
            return Err(ErrorCode::INVALID_TXN_STATE.into());
        }
        let state = if commits { State::PrepareCommit } else { State::PrepareAbort };
        // An abort of nothing is a transaction of its own, which begins now.
        let begun_ms = if txn.state == State::Ongoing { txn.begun_ms } else { turn.wall_ms };
        let mut next = Txn { state, client_version: 0, begun_ms, ..txn.clone() };
        if bumps {
            (next.epoch, next.last_epoch, next.client_version) =
                (txn.epoch + 1, txn.epoch, EPOCH_PER_TRANSACTION);
            if next.epoch == LAST_EPOCH {
                next.next_producer_id = turn.take_id()?;
            }
        }
        let successor = next.successor().ok_or(ErrorCode::PRODUCER_FENCED)?;
        self.store(id, Some(next), turn);
        self.start_ending(id, turn);
        Ok(successor)
    }

    /// A producer whose epoch ran out is told its next id before that is in force, and must wait for it.
    pub(super) fn check_not_renaming(&self, id: &str, producer: Producer) -> Result<(), ErrorCode> {
        let is_early = producer.0 != ProducerId::NONE
            && self.get(id).is_some_and(|txn| txn.next_producer_id == producer.0);
        if is_early { Err(ErrorCode::CONCURRENT_TRANSACTIONS) } else { Ok(()) }
    }

    /// Aborts an open transaction under a higher epoch, so that its producer can add nothing more.
    pub(super) fn abort_and_fence(&mut self, id: &str, txn: Txn, turn: &mut Turn<'_>) {
        let next =
            Txn { state: State::PrepareAbort, epoch: txn.epoch.saturating_add(1), client_version: 0, ..txn };
        self.store(id, Some(next), turn);
        self.start_ending(id, turn);
    }

    pub(super) fn start_ending(&mut self, id: &str, turn: &mut Turn<'_>) {
        let Some(id) = self.entries.get_key_value(id).map(|(id, _)| id.clone()) else { return };
        self.entries.entry(id.clone()).and_modify(|entry| {
            entry.deadline.take().inspect(|&deadline| _ = self.deadlines.remove(&(deadline, id.clone())));
            let txn = &entry.txn;
            let producer = (entry.txn.producer_id, entry.txn.epoch);
            turn.endings.push(Ending {
                id,
                producer,
                commits: txn.state.commits(),
                topics: txn.topics().to_vec(),
            });
        });
    }

    /// Every partition of the id's [`Ending`] has committed its marker.
    pub fn complete(&mut self, id: &str, turn: &mut Turn<'_>) {
        let Some(txn) = self.get(id).filter(|txn| txn.state.is_ending()) else { return };
        let state = if txn.state.commits() { State::CompleteCommit } else { State::CompleteAbort };
        let mut next = Txn { state, topics: Some(Vec::new()), next_producer_id: ProducerId::NONE, ..*txn };
        if txn.next_producer_id != ProducerId::NONE {
            (next.previous_producer_id, next.producer_id, next.epoch) =
                (txn.producer_id, txn.next_producer_id, 0);
        }
        self.store(id, Some(next), turn);
    }
}

impl Txn {
    /// What the producer goes on with. `None` if a timeout has used up the last epoch.
    fn successor(&self) -> Option<Producer> {
        match self.next_producer_id {
            ProducerId::NONE => (self.epoch != LAST_EPOCH).then_some((self.producer_id, self.epoch)),
            next => Some((next, 0)),
        }
    }

    /// Whether it is known to have committed what was written in `epoch`. An older client's transactions
    /// share an epoch, so for them nobody can tell.
    pub(super) fn has_committed(&self, epoch: i16) -> bool {
        self.state == State::CompleteCommit
            && self.client_version == EPOCH_PER_TRANSACTION
            && self.last_epoch == epoch
    }
}
