//! Hosts the transaction coordinator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::coordinator_log::Stored;
use super::{Host, Machine, Scene};
use crate::broker::state::Shard;
use crate::broker::transactions;
use crate::config::Settings;
use crate::coordinator::group::Sweep;
use crate::coordinator::transaction::{Coordinator, Ending, Record, Refusal, Turn};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::wire::{DecodeError, ErrorCode};
use crate::runtime::env::{Env, race};

/// How long a request waits for the previous transaction's markers, which is quicker than a client's retry.
const ENDING_PATIENCE: Duration = Duration::from_secs(1);

impl Machine for Coordinator {
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;
    type Turn<'a> = Turn<'a>;
    type Record = Record;
    type Notice = Ending;
    type Desk = ();

    fn turn(Scene { clock: (now, wall_ms), settings, used_bytes, .. }: Scene<'_>) -> Turn<'_> {
        Turn { now, wall_ms, settings, used_bytes, fresh_id: None, records: Vec::new(), endings: Vec::new() }
    }

    fn effects(turn: Turn<'_>) -> (Vec<Record>, Vec<Ending>) {
        (turn.records, turn.endings)
    }

    fn act_on<E: Env>(ending: Ending, host: &Host<Self, E>) {
        let Some(shard) = host.shard() else { return };
        if let Ok(host) = shard.transactions.host_of(&ending.id) {
            let decision = host.log.claim();
            E::spawn(async move {
                _ = race(transactions::complete(&shard, &host, ending, decision), host.resigned()).await
            });
        }
    }

    fn encode(record: &Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        record.encode(key, value)
    }

    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Record>, DecodeError> {
        Record::decode(key, value)
    }

    fn load(&mut self, stored: Stored<Record>, turn: &mut Turn<'_>) {
        if let Stored::Record(record, _) = stored {
            self.replay(record, turn);
        }
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline()
    }

    fn tick(&mut self, turn: &mut Turn<'_>) -> bool {
        self.tick(turn)
    }

    fn expiry_pause_ms(settings: &Settings) -> u64 {
        settings.transactional_id_check_ms
    }

    fn sweep(&mut self, sweep: Sweep, after: Option<&str>, turn: &mut Turn<'_>) -> Option<Arc<str>> {
        // A deleted topic's partitions are passed over when the markers are written.
        (sweep == Sweep::Expired).then(|| self.sweep(after, turn)).flatten()
    }
}

impl<E: Env> Shard<E> {
    /// Runs an operation on the coordinator of a transactional id, and gives its reply once that is
    /// committed. It runs again when it has got what it lacked: a producer id, or the end of the previous
    /// transaction.
    pub async fn transact<T>(
        &self,
        id: &str,
        operation: impl Fn(&mut Coordinator, &mut Turn<'_>) -> Result<T, Refusal>,
    ) -> Result<T, ErrorCode> {
        self.transact_or_look(id, operation, |_| false).await
    }

    /// A coordinator may have been replaced without knowing it, and what it remembers would then acknowledge a
    /// commit that never happened, or fence a live producer. So an answer that stores nothing waits for a record
    /// of its own, unless it `may_be_stale`.
    pub async fn transact_or_look<T>(
        &self,
        id: &str,
        operation: impl Fn(&mut Coordinator, &mut Turn<'_>) -> Result<T, Refusal>,
        may_be_stale: impl Fn(&T) -> bool,
    ) -> Result<T, ErrorCode> {
        let host = self.transactions.host_of(id)?;
        let mut fresh_id = None;
        let mut has_waited = false;
        host.loaded().await?;
        loop {
            let outcome = host.apply(None, |coordinator, turn| {
                turn.fresh_id = fresh_id.take();
                let outcome = operation(coordinator, turn);
                let is_final = match &outcome {
                    Ok(reply) => !may_be_stale(reply),
                    Err(Refusal::NeedsProducerId | Refusal::Error(ErrorCode::CONCURRENT_TRANSACTIONS)) => {
                        false
                    }
                    Err(_) => true,
                };
                if is_final && turn.records.is_empty() {
                    coordinator.prove_leadership(turn);
                }
                outcome
            });
            match outcome? {
                Err(Refusal::NeedsProducerId) => {
                    fresh_id =
                        Some(self.next_producer_id().await.ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?);
                }
                Err(Refusal::Error(ErrorCode::CONCURRENT_TRANSACTIONS))
                    if !std::mem::replace(&mut has_waited, true) =>
                {
                    race(host.as_long_as(|coordinator| coordinator.is_ending(id)), E::sleep(ENDING_PATIENCE))
                        .await;
                }
                Err(Refusal::Error(code)) => return host.committed().await.and(Err(code)),
                Ok(reply) => return host.committed().await.map(|()| reply),
            }
        }
    }
}
