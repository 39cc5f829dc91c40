//! Fences the producer of a transactional id whose latest records may have been lost with the other replicas.
//!
//! Any higher epoch may have been given out since the last record that is left. So the id's next producer gets a new
//! producer id, in the same way as when the epochs run out.

use std::sync::Arc;

use super::record::Txn;
use super::{LAST_EPOCH, Record, State};
use crate::protocol::ids::ProducerId;

impl Record {
    pub fn id(&self) -> &Arc<str> {
        &self.id
    }

    pub fn is_tombstone(&self) -> bool {
        self.txn.is_none()
    }

    /// The record that follows this one, which is the last of its id. An open transaction is aborted.
    pub fn fenced(self, unused_id: impl FnOnce() -> ProducerId) -> Self {
        let txn = self.txn.map(|txn| match txn.state {
            // With a higher epoch, its markers could commit a part of the producer's next transaction.
            State::PrepareCommit => Txn { next_producer_id: unused_id(), ..txn },
            State::Ongoing | State::PrepareAbort => Txn {
                state: State::PrepareAbort,
                epoch: LAST_EPOCH,
                next_producer_id: ProducerId::NONE,
                client_version: 0,
                ..txn
            },
            State::Empty | State::CompleteCommit | State::CompleteAbort => Txn { epoch: LAST_EPOCH, ..txn },
        });
        Self { txn, ..self }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::config::Settings;
    use crate::coordinator::transaction::{Coordinator, Turn};

    #[test]
    fn in_every_state_the_next_producer_gets_a_new_id_and_a_decision_stands() {
        let old = ProducerId(7);
        let settings = Settings::default();
        for state in State::ALL {
            let mut coordinator = Coordinator::default();
            let (records, endings) = Default::default();
            let now = Instant::now();
            let fresh_id = Some(ProducerId(200));
            let turn =
                &mut Turn { now, wall_ms: 0, settings: &settings, used_bytes: 0, fresh_id, records, endings };
            let txn = Some(Txn { producer_id: old, epoch: 3, state, ..Txn::default() });

            coordinator.replay(Record { id: "id".into(), txn }.fenced(|| ProducerId(100)), turn);

            coordinator.tick(turn);
            let markers: Vec<_> = turn.endings.iter().map(|it| (it.producer, it.commits)).collect();
            match state {
                State::PrepareCommit => assert_eq!(markers, [((old, 3), true)]),
                State::Ongoing | State::PrepareAbort => assert_eq!(markers, [((old, LAST_EPOCH), false)]),
                _ => assert_eq!(markers, []),
            }
            coordinator.complete("id", turn);
            assert_ne!(coordinator.init("id", 1000, None, turn).unwrap().0, old, "{state:?}");
        }
    }
}
