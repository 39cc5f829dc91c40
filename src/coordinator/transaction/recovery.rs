//! Fences transactional producers when `raudal cluster recover` recovers a cluster from a replica that may lack the
//! latest records.
//!
//! The lost records may have given out any higher epoch, so bumping the epoch is not enough. Instead the transactional
//! id's next producer gets a new producer id, in the same way as when the epochs run out.

use std::sync::Arc;

use super::record::TxnMetadata;
use super::{LAST_EPOCH, Record, State};
use crate::protocol::ids::ProducerId;

impl Record {
    /// Returns the transactional id.
    pub fn id(&self) -> &Arc<str> {
        &self.id
    }

    pub fn is_tombstone(&self) -> bool {
        self.txn.is_none()
    }

    /// Takes the last record of a transactional id, and returns the record to append in order to fence its producer. An
    /// open transaction is aborted, and a decision that was already made stays.
    pub fn fenced(self, unused_id: impl FnOnce() -> ProducerId) -> Self {
        let txn = self.txn.map(|txn| match txn.state {
            // Keep the epoch here. The lost records may have completed this transaction and begun the producer's next
            // one in a higher epoch. Commit markers with a raised epoch would commit part of that next transaction.
            State::PrepareCommit => TxnMetadata {
                next_producer_id: unused_id(),
                ..txn
            },
            State::Ongoing | State::PrepareAbort => TxnMetadata {
                state: State::PrepareAbort,
                epoch: LAST_EPOCH,
                next_producer_id: ProducerId::NONE,
                client_version: 0,
                ..txn
            },
            State::Empty | State::CompleteCommit | State::CompleteAbort => TxnMetadata {
                epoch: LAST_EPOCH,
                ..txn
            },
        });
        Self { txn, ..self }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::config::Settings;
    use crate::coordinator::transaction::{Coordinator, OperationContext};
    use crate::protocol::ids::ProducerIdAndEpoch;

    #[test]
    fn in_every_state_the_next_producer_gets_a_new_id_and_a_decision_stands() {
        let old = ProducerId(7);
        let settings = Settings::default();
        for state in State::ALL {
            let mut coordinator = Coordinator::default();
            let context = &mut OperationContext {
                now: Instant::now(),
                wall_ms: 0,
                settings: &settings,
                used_bytes: 0,
                new_producer_id: Some(ProducerId(200)),
                records: Vec::new(),
                decisions: Vec::new(),
            };
            let txn = Some(TxnMetadata {
                producer_id: old,
                epoch: 3,
                state,
                ..TxnMetadata::default()
            });

            coordinator.replay(
                Record { id: "id".into(), txn }.fenced(|| ProducerId(100)),
                context,
            );

            coordinator.tick(context);
            let markers: Vec<_> = context
                .decisions
                .iter()
                .map(|decision| (decision.producer, decision.commits))
                .collect();
            match state {
                State::PrepareCommit => assert_eq!(markers, [(ProducerIdAndEpoch::new(old, 3), true)]),
                State::Ongoing | State::PrepareAbort => {
                    assert_eq!(markers, [(ProducerIdAndEpoch::new(old, LAST_EPOCH), false)])
                }
                _ => assert_eq!(markers, []),
            }
            coordinator.complete_transaction("id", context);
            assert_ne!(
                coordinator
                    .init_producer_id("id", 1000, None, context)
                    .unwrap()
                    .id,
                old,
                "{state:?}"
            );
        }
    }
}
