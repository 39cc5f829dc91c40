//! InitProducerId: gives a transactional producer its producer id and epoch, and fences the previous producer.

use super::record::TxnMetadata;
use super::{Coordinator, LAST_EPOCH, OVERHEAD_BYTES, OperationContext, State, TxnError};
use crate::protocol::ids::{ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::ErrorCode;

impl Coordinator {
    /// Handles InitProducerId, and returns the producer id and epoch to use.
    ///
    /// A producer that sends its `current` id and epoch asks for a new epoch for itself. One that sends none takes the
    /// transactional id over from any other producer. An open transaction is aborted first, and the request must then
    /// be retried.
    pub fn init_producer_id(
        &mut self,
        id: &str,
        timeout_ms: i32,
        current: Option<ProducerIdAndEpoch>,
        context: &mut OperationContext<'_>,
    ) -> Result<ProducerIdAndEpoch, TxnError> {
        if !(1..=context.settings.max_transaction_timeout_ms).contains(&timeout_ms) {
            return Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT.into());
        }
        if let Some(current) = current {
            self.check_not_next_producer_id(id, current)?;
        }
        // For an unknown transactional id, ignore the producer in the request, because some clients send zeros to mean
        // "none". If those were stored, the next such client would look like a retry of this one, and share its epoch.
        let current = current.filter(|_| self.get(id).is_some());
        let last_epoch = current.map_or(-1, |current| current.epoch);
        let producer = match self.get(id) {
            None => {
                context.check_memory(OVERHEAD_BYTES + id.len())?;
                ProducerIdAndEpoch::new(context.take_producer_id()?, 0)
            }
            Some(txn) => {
                let is_retry = txn.state != State::Ongoing
                    && current.is_some_and(|current| txn.was_bumped_from(current));
                let is_stale = current.is_some_and(|current| current != txn.producer());
                if is_stale && !is_retry {
                    return Err(ErrorCode::PRODUCER_FENCED.into());
                }
                if txn.state == State::Ongoing {
                    self.abort_and_fence(
                        id,
                        TxnMetadata {
                            last_epoch,
                            ..txn.clone()
                        },
                        context,
                    );
                    return Err(ErrorCode::CONCURRENT_TRANSACTIONS.into());
                }
                if txn.state.is_ending() {
                    return Err(ErrorCode::CONCURRENT_TRANSACTIONS.into());
                }
                // For a retry, the epoch has been bumped already, by the first attempt or by a timeout.
                let epoch = if is_retry {
                    txn.epoch
                } else {
                    txn.epoch.saturating_add(1)
                };
                if epoch == LAST_EPOCH {
                    ProducerIdAndEpoch::new(context.take_producer_id()?, 0)
                } else {
                    ProducerIdAndEpoch::new(txn.producer_id, epoch)
                }
            }
        };
        let previous_producer_id = match current {
            Some(old) if old.id != producer.id => old.id,
            _ => ProducerId::NONE,
        };
        let next = TxnMetadata {
            producer_id: producer.id,
            epoch: producer.epoch,
            timeout_ms,
            last_epoch,
            previous_producer_id,
            ..TxnMetadata::default()
        };
        self.store(id, Some(next), context);
        Ok(producer)
    }
}
