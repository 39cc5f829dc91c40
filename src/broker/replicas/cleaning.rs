//! The shard's slow background tasks: retention, compaction, and watching the disk's free space.

use std::time::Duration;

use super::replica_manager::ReplicaManager;
use crate::broker::state::{MetadataCache, Phase};
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, LogError};

/// How often free space is looked at when appends are not using it up, and while there is none.
const SPACE_PAUSE: Duration = Duration::from_secs(1);
const FULL_PAUSE: Duration = Duration::from_millis(100);

fn report<E: Env>(task: &str, log: &Log<E>, outcome: Result<(), LogError>) -> bool {
    match &outcome {
        Ok(()) | Err(LogError::Offline) => {}
        // The log has reported its damage already. The task goes on once that is repaired.
        Err(error) if error.is_damage() && log.is_damaged() => {}
        Err(error) if error.is_damage() => {
            tracing::error!("{task} of {} has met damage: {error}", log.dir().display());
            log.request_scrub();
        }
        Err(error) => tracing::error!("{task} of {} will be tried again: {error}", log.dir().display()),
    }
    outcome.is_ok()
}

/// Has the tasks that reclaim and measure disk space.
pub struct Cleaner<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Cleaner<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Says whether the shard is still running after `pause`.
    async fn rest(&self, pause: impl Future) -> bool {
        race(pause, self.replicas.lifecycle.reached(Phase::Stopping)).await;
        !self.replicas.lifecycle.is_stopping()
    }

    pub async fn run_retention(self) {
        while self
            .rest(E::sleep(Duration::from_millis(self.replicas.config.settings.retention_check_ms)))
            .await
        {
            for log in self.replicas.logs().iter().take_while(|_| !self.replicas.lifecycle.is_stopping()) {
                report("retention", log, log.apply_retention().await);
                E::yield_if_needed().await;
            }
        }
    }

    /// Compacts one log at a time, the dirtiest first, so that one key map bounds the shard's memory.
    pub async fn run_compaction(self) {
        let mut pause = Duration::from_millis(self.replicas.config.settings.cleaner_backoff_ms);
        while self.rest(E::sleep(pause)).await {
            let mut due: Vec<_> = self
                .replicas
                .logs()
                .into_iter()
                .filter_map(|log| Some((log.compaction_due()?, log)))
                .collect();
            due.sort_by(|a, b| b.0.total_cmp(&a.0));
            let mut all_went_well = !due.is_empty();
            for (_, log) in due {
                let start = E::now();
                let before_bytes = log.size_bytes();
                if report("compaction", &log, log.compact(&|| self.replicas.lifecycle.is_stopping()).await) {
                    let after_bytes = log.size_bytes();
                    let took_ms = (E::now() - start).as_millis() as u64;
                    tracing::info!(partition = %log.dir().display(), before_bytes, after_bytes, took_ms, "compacted");
                } else {
                    all_went_well = false;
                }
            }
            pause = Duration::from_millis(if all_went_well {
                0
            } else {
                self.replicas.config.settings.cleaner_backoff_ms
            });
        }
    }

    /// Keeps the shard's share of the free space up to date. Appends are refused once it is used up.
    pub async fn run_space_monitor(self, metadata: &MetadataCache) {
        let room = &self.replicas.storage.disk_budget;
        let mut was_full = false;
        self.replicas.lifecycle.reached(Phase::Serving).await;
        loop {
            match E::space(&self.replicas.config.data_dir)
                .await
                .inspect(|space| self.replicas.meters.space.set(Some(*space)))
            {
                Ok(space) => room.grant(
                    space,
                    metadata
                        .published_image()
                        .nodes
                        .get(&self.replicas.config.node_id)
                        .map_or(1, |node| node.shards.len()),
                    self.replicas.storage.tail_bytes(),
                ),
                Err(error) => {
                    tracing::warn!("cannot find out how full the disk is: {error}");
                    self.rest(E::sleep(SPACE_PAUSE)).await;
                }
            }
            match (std::mem::replace(&mut was_full, room.is_used_up()), was_full) {
                (false, true) => tracing::warn!(
                    shard = self.replicas.shard_id.0,
                    "the disk is nearly full; refusing appends until there is room"
                ),
                (true, false) => tracing::info!(shard = self.replicas.shard_id.0, "the disk has room again"),
                _ => {}
            }
            let pause = async {
                if was_full {
                    E::sleep(FULL_PAUSE).await
                } else {
                    race(room.half_used(), E::sleep(SPACE_PAUSE)).await;
                }
            };
            if !self.rest(pause).await {
                return;
            }
        }
    }
}
