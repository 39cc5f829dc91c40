//! A shard's periodic flush. It syncs and checkpoints the logs, frees spare buffers and expires idle producers.

use std::cmp::Reverse;
use std::time::Duration;

use futures_util::{StreamExt, future, stream};

use super::assignment::LOGS_AT_ONCE;
use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::config::Fsync;
use crate::runtime::env::{Env, race};
use crate::storage::log::Storage;

/// A checkpoint costs several syncs, so each round takes only this many: those that save recovery the most reading.
const CHECKPOINTS_PER_ROUND: usize = 16;
/// Checkpoints that save less reading than this cost more time than a recovery would spend on that reading. A shard with
/// thousands of slow partitions always has some due, so they get only [`SMALL_CHECKPOINTS_PER_ROUND`] of a round.
const SMALL_CHECKPOINT_BYTES: u64 = 4 << 20;
const SMALL_CHECKPOINTS_PER_ROUND: usize = 4;
/// The longest time between two searches for expired producers.
const LONGEST_PRODUCER_EXPIRY_PAUSE: Duration = Duration::from_secs(600);
/// The shortest time between two warnings that new producers are being refused.
const PRODUCER_WARNING_PAUSE: Duration = Duration::from_secs(60);

/// The background task that syncs and checkpoints a shard's logs.
pub struct Flusher<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Flusher<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Runs until the shard stops. Each data directory has rounds of its own, so that a slow disk delays no other.
    pub async fn run(self) {
        let storages = self.replicas.disks.storages.iter();
        future::join_all(storages.map(|storage| self.run_rounds(storage))).await;
    }

    /// Runs one round in each flush interval. The pause starts when a round ends, so rounds never pile up.
    async fn run_rounds(&self, storage: &Storage<E>) {
        let settings = &self.replicas.config.settings;
        let pause = Duration::from_millis(settings.sync_interval_ms);
        let expiry_pause =
            Duration::from_millis(settings.producer_expiration_ms as u64).min(LONGEST_PRODUCER_EXPIRY_PAUSE);
        let mut next_expiry = E::now();
        let mut next_warning = E::now();
        while race(E::sleep(pause), self.replicas.lifecycle.reached(Phase::Stopping))
            .await
            .is_some()
        {
            self.flush_logs(storage).await;
            // The first directory's rounds also do the work that concerns the whole shard.
            if storage.dir != self.replicas.storage.dir {
                storage.journal.tick(E::now());
                continue;
            }
            match self.replicas.storage.inventory.store::<E>().await {
                Err(error) if !error.is_full() => tracing::error!("{error}; that is tried again"),
                _ => {}
            }
            storage.journal.tick(E::now());
            self.replicas.storage.buffers.trim();
            if E::now() >= next_warning
                && let Some(reason) = self.replicas.storage.producer_budget.unreported.take()
            {
                tracing::warn!(
                    shard = self.replicas.shard_id.0,
                    "refusing new producers, since {reason}; raise that, lower producer.id.expiration.ms, or let \
                     applications keep their producers for longer"
                );
                next_warning = E::now() + PRODUCER_WARNING_PAUSE;
            }
            if E::now() >= next_expiry {
                for log in self.replicas.logs() {
                    log.expire_producers();
                    E::yield_if_needed().await;
                }
                next_expiry = E::now() + expiry_pause;
            }
        }
    }

    /// Syncs the logs that need it, and checkpoints those for which that is most useful.
    async fn flush_logs(&self, storage: &Storage<E>) {
        let mut due = Vec::new();
        for log in self
            .replicas
            .topics()
            .logs()
            .filter(|log| log.storage().dir == storage.dir)
        {
            let saved_recovery_bytes = log.tick().filter(|_| self.replicas.config.fsync != Fsync::Never);
            if saved_recovery_bytes.is_some() || log.wants_sync() {
                due.push((saved_recovery_bytes, log));
            }
        }
        due.sort_by_key(|(saved_recovery_bytes, _)| Reverse(*saved_recovery_bytes));
        let chosen = due
            .iter()
            .enumerate()
            .filter_map(|(rank, (saved_recovery_bytes, log))| {
                let with_checkpoint =
                    saved_recovery_bytes.is_some_and(|bytes| is_worth_a_checkpoint(rank, bytes));
                // A log that must wait for its checkpoint needs no sync meanwhile, unless it has asked for one.
                (with_checkpoint || log.wants_sync()).then_some((log, with_checkpoint))
            });
        let flushes =
            stream::iter(chosen).for_each_concurrent(LOGS_AT_ONCE, async |(log, with_checkpoint)| {
                if !self.replicas.lifecycle.is_stopping() {
                    log.flush(with_checkpoint).await;
                }
            });
        flushes.await;
    }
}

/// Returns whether this round takes a checkpoint. `rank` counts the logs whose checkpoints would save more reading.
fn is_worth_a_checkpoint(rank: usize, saved_recovery_bytes: u64) -> bool {
    match saved_recovery_bytes < SMALL_CHECKPOINT_BYTES {
        true => rank < SMALL_CHECKPOINTS_PER_ROUND,
        false => rank < CHECKPOINTS_PER_ROUND,
    }
}
