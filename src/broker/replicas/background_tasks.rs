//! The shard's periodic round: background syncs, checkpoints and forgetting what has gone unused.

use std::cmp::Reverse;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::assignment::LOGS_AT_ONCE;
use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::config::Fsync;
use crate::runtime::env::{Env, race};

/// A checkpoint costs several syncs, so a round takes only those that spare recovery the most.
const CHECKPOINTS_PER_ROUND: usize = 16;
const LONGEST_PRODUCER_SWEEP: Duration = Duration::from_secs(600);
const PRODUCER_WARNING_PAUSE: Duration = Duration::from_secs(60);

/// Syncs and checkpoints the logs in the background.
pub struct Flusher<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Flusher<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Runs until the shard stops. The pause starts when a round ends, so rounds never pile up.
    pub async fn run(self) {
        let settings = &self.replicas.config.settings;
        let pause = Duration::from_millis(settings.sync_interval_ms);
        let sweep_pause =
            Duration::from_millis(settings.producer_expiration_ms as u64).min(LONGEST_PRODUCER_SWEEP);
        let mut next_sweep = E::now();
        let mut next_warning = E::now();
        while race(E::sleep(pause), self.replicas.lifecycle.reached(Phase::Stopping)).await.is_some() {
            self.flush_logs().await;
            match self.replicas.storage.inventory.store::<E>().await {
                Err(error) if !error.is_full() => tracing::error!("{error}; that is tried again"),
                _ => {}
            }
            self.replicas.storage.journal.tick(E::now());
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
            if E::now() >= next_sweep {
                for log in self.replicas.logs() {
                    log.expire_producers();
                    E::yield_if_needed().await;
                }
                next_sweep = E::now() + sweep_pause;
            }
        }
    }

    async fn flush_logs(&self) {
        let mut due = Vec::new();
        for log in self.replicas.topics().logs() {
            let spared_bytes = log.tick().filter(|_| self.replicas.config.fsync != Fsync::Never);
            if spared_bytes.is_some() || log.wants_sync() {
                due.push((spared_bytes, log));
            }
        }
        due.sort_by_key(|(spared_bytes, _)| Reverse(*spared_bytes));
        let flushes = stream::iter(due.iter().enumerate()).for_each_concurrent(
            LOGS_AT_ONCE,
            async |(rank, (spared_bytes, log))| {
                if !self.replicas.lifecycle.is_stopping() {
                    log.flush(spared_bytes.is_some() && rank < CHECKPOINTS_PER_ROUND).await;
                }
            },
        );
        flushes.await;
    }
}
