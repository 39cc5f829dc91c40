//! EndTxn: stores the decision to commit or abort a transaction, and completes the transaction once its markers are
//! written.

use super::record::TxnMetadata;
use super::{Coordinator, LAST_EPOCH, OperationContext, State, TxnDecision, TxnError};
use crate::protocol::ids::{ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::ErrorCode;

/// The `client_version` of a transaction that was ended with an epoch bump (KIP-890).
const EPOCH_PER_TRANSACTION: i16 = 2;

impl Coordinator {
    /// Handles EndTxn, and returns the producer id and epoch for the producer's next transaction.
    ///
    /// With `bumps_epoch` (KIP-890) the epoch rises, so that a delayed request from this transaction cannot affect the
    /// next one.
    pub fn end_transaction(
        &mut self,
        id: &str,
        producer: ProducerIdAndEpoch,
        commits: bool,
        bumps_epoch: bool,
        context: &mut OperationContext<'_>,
    ) -> Result<ProducerIdAndEpoch, TxnError> {
        self.check_not_next_producer_id(id, producer)?;
        let producer_id = producer.id;
        let txn = self.get(id).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        let is_known = producer_id == txn.producer_id || producer_id == txn.previous_producer_id;
        if !is_known || producer_id == ProducerId::NONE {
            return Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING.into());
        }
        let is_current = producer == txn.producer() && txn.epoch != LAST_EPOCH;
        let is_decided = !matches!(txn.state, State::Empty | State::Ongoing);
        let has_epoch_of_decision = if bumps_epoch {
            txn.was_bumped_from(producer)
        } else {
            is_current
        };
        if is_decided && has_epoch_of_decision {
            return Ok(txn.result_of_retried_end(commits, bumps_epoch)?);
        }
        if !is_current {
            return Err(ErrorCode::PRODUCER_FENCED.into());
        }
        txn.check_can_end(commits, bumps_epoch)?;
        if commits && self.commits_held_until(context.now).is_some() {
            // Every client retries after this code.
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.into());
        }

        let state = if commits {
            State::PrepareCommit
        } else {
            State::PrepareAbort
        };
        // An abort with no open transaction counts as an empty transaction that begins now.
        let begun_ms = if txn.state == State::Ongoing {
            txn.begun_ms
        } else {
            context.wall_ms
        };
        let mut next = TxnMetadata {
            state,
            client_version: 0,
            begun_ms,
            ..txn.clone()
        };
        if bumps_epoch {
            next.epoch = txn.epoch + 1;
            next.last_epoch = txn.epoch;
            next.client_version = EPOCH_PER_TRANSACTION;
            if next.epoch == LAST_EPOCH {
                next.next_producer_id = context.take_producer_id()?;
            }
        }
        let successor = next.successor().ok_or(ErrorCode::PRODUCER_FENCED)?;
        if commits {
            self.hold.stamp = None;
        }
        self.store(id, Some(next), context);
        self.request_markers(id, context);
        Ok(successor)
    }

    /// Returns `CONCURRENT_TRANSACTIONS` if the producer uses its next producer id too early. When its epochs run out,
    /// EndTxn returns a new id, but that id takes effect only once the markers are written.
    pub(super) fn check_not_next_producer_id(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
    ) -> Result<(), ErrorCode> {
        let is_early = producer.id != ProducerId::NONE
            && self
                .get(id)
                .is_some_and(|txn| txn.next_producer_id == producer.id);
        if is_early {
            Err(ErrorCode::CONCURRENT_TRANSACTIONS)
        } else {
            Ok(())
        }
    }

    /// Aborts an open transaction and bumps the epoch, so that its producer can write nothing more with the old one.
    pub(super) fn abort_and_fence(&mut self, id: &str, txn: TxnMetadata, context: &mut OperationContext<'_>) {
        let next = TxnMetadata {
            state: State::PrepareAbort,
            epoch: txn.epoch.saturating_add(1),
            client_version: 0,
            ..txn
        };
        self.store(id, Some(next), context);
        self.request_markers(id, context);
    }

    /// Asks the runtime to write the markers of a decided transaction. Clears the transaction's deadline, so that a
    /// tick does not ask again.
    pub(super) fn request_markers(&mut self, id: &str, context: &mut OperationContext<'_>) {
        let Some(id) = self.entries.get_key_value(id).map(|(id, _)| id.clone()) else {
            return;
        };
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        if let Some(deadline) = entry.deadline.take() {
            self.deadlines.remove(&(deadline, id.clone()));
        }
        let txn = &entry.txn;
        context.decisions.push(TxnDecision {
            id,
            producer: txn.producer(),
            commits: txn.state.commits(),
            topics: txn.topics().to_vec(),
        });
    }

    /// Stores a transaction as complete. Call this once the marker is committed in every partition of its
    /// [`TxnDecision`]. If the producer's epochs ran out, its next producer id takes effect now.
    pub fn complete_transaction(&mut self, id: &str, context: &mut OperationContext<'_>) {
        let Some(txn) = self.get(id).filter(|txn| txn.state.is_ending()) else {
            return;
        };
        let state = if txn.state.commits() {
            State::CompleteCommit
        } else {
            State::CompleteAbort
        };
        let mut next = TxnMetadata {
            state,
            topics: Some(Vec::new()),
            next_producer_id: ProducerId::NONE,
            ..*txn
        };
        if txn.next_producer_id != ProducerId::NONE {
            next.previous_producer_id = txn.producer_id;
            next.producer_id = txn.next_producer_id;
            next.epoch = 0;
        }
        self.store(id, Some(next), context);
    }
}

impl TxnMetadata {
    /// Returns the result for an EndTxn whose transaction has been decided already.
    fn result_of_retried_end(
        &self,
        commits: bool,
        bumps_epoch: bool,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        if self.state.commits() == commits {
            return self.successor().ok_or(ErrorCode::PRODUCER_FENCED);
        }
        // If this client bumps epochs but did not make the decision, the coordinator aborted the transaction itself, as
        // it does after a timeout. Tell the producer that its epoch is out of date.
        let was_aborted_by_coordinator = bumps_epoch && self.client_version != EPOCH_PER_TRANSACTION;
        Err(if was_aborted_by_coordinator {
            ErrorCode::PRODUCER_FENCED
        } else {
            ErrorCode::INVALID_TXN_STATE
        })
    }

    /// Checks that the state allows the current producer to commit or abort.
    fn check_can_end(&self, commits: bool, bumps_epoch: bool) -> Result<(), ErrorCode> {
        if self.state.is_ending() {
            return Err(ErrorCode::CONCURRENT_TRANSACTIONS);
        }
        // A KIP-890 producer may not know whether its first write arrived and opened a transaction. So it may abort
        // without an open transaction, which gets it a new epoch.
        let is_abort_with_bump = bumps_epoch && !commits;
        if self.state == State::Ongoing || is_abort_with_bump {
            Ok(())
        } else {
            Err(ErrorCode::INVALID_TXN_STATE)
        }
    }

    /// Returns the producer id and epoch for the next transaction. Returns `None` if the epoch has reached
    /// [`LAST_EPOCH`] and no next producer id was allocated, as happens when the bump came from a timeout and not from
    /// EndTxn.
    fn successor(&self) -> Option<ProducerIdAndEpoch> {
        match self.next_producer_id {
            ProducerId::NONE => (self.epoch != LAST_EPOCH).then_some(self.producer()),
            next => Some(ProducerIdAndEpoch::new(next, 0)),
        }
    }

    /// Returns whether the records that were written in `epoch` are known to be committed. The transactions of a client
    /// from before KIP-890 share an epoch, so for those this is always false.
    pub(super) fn has_committed(&self, epoch: i16) -> bool {
        self.state == State::CompleteCommit
            && self.client_version == EPOCH_PER_TRANSACTION
            && self.last_epoch == epoch
    }
}
