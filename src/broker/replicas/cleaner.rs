//! The background tasks that reclaim and measure disk space: retention, compaction and the free-space monitor.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::replica_manager::ReplicaManager;
use crate::broker::state::{MetadataCache, Phase, WarningLimiter};
use crate::config::loggers;
use crate::runtime::env::{Env, race};
use crate::storage::dirs::DataDir;
use crate::storage::log::{Log, LogError};

/// The longest pause between two checks of the free space. Appends that use up the disk budget cause earlier checks.
const SPACE_CHECK_PAUSE: Duration = Duration::from_secs(1);
/// The pause between two checks while the disk is full, so that appends resume soon after space is freed.
const FULL_DISK_PAUSE: Duration = Duration::from_millis(100);

/// Logs the failure of `task` on a log, unless the log is offline or its damage is already known. New damage also
/// causes a scrub of the log. Returns whether the task succeeded.
fn report_outcome<E: Env>(task: &str, log: &Log<E>, outcome: Result<(), LogError>) -> bool {
    match &outcome {
        Ok(()) | Err(LogError::Offline) => {}
        // The log has already reported its damage. The task resumes once the damage is repaired.
        Err(error) if error.is_damage() && log.is_damaged() => {}
        Err(error) if error.is_damage() => {
            tracing::error!("{task} of {} has met damage: {error}", log.dir().display());
            log.request_scrub();
        }
        Err(error) => tracing::error!("{task} of {} will be tried again: {error}", log.dir().display()),
    }
    outcome.is_ok()
}

/// Runs the tasks that reclaim and measure a shard's disk space.
pub struct Cleaner<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Cleaner<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Waits for `pause` or until the shard begins to stop. Returns whether the shard is still running.
    async fn wait_unless_stopping(&self, pause: impl Future) -> bool {
        race(pause, self.replicas.lifecycle.reached(Phase::Stopping)).await;
        !self.replicas.lifecycle.is_stopping()
    }

    /// Applies retention to every log periodically, until the shard stops.
    pub async fn run_retention(self) {
        let interval = Duration::from_millis(self.replicas.config.settings.retention_check_ms);
        let limiter = WarningLimiter::default();
        while self.wait_unless_stopping(E::sleep(interval)).await {
            for log in self
                .replicas
                .logs()
                .iter()
                .take_while(|_| !self.replicas.lifecycle.is_stopping())
            {
                let outcome = log.apply_retention().await;
                if let Ok(Some(deleted)) = &outcome
                    && limiter.may_warn(E::now())
                {
                    tracing::info!(
                        target: loggers::CLEANER,
                        partition = %log.dir().display(),
                        segments = deleted.count,
                        bytes = deleted.size_bytes,
                        first_offset = deleted.offsets.start.0,
                        last_offset = deleted.offsets.end.0 - 1,
                        cause = deleted.cause,
                        "retention deleted segments"
                    );
                }
                report_outcome("retention", log, outcome.map(drop));
                E::yield_if_needed().await;
            }
            if let Some(partitions) = limiter.take_left_out() {
                let shard = self.replicas.shard_id.0;
                tracing::info!(target: loggers::CLEANER, shard, partitions, "retention also deleted from further partitions");
            }
        }
    }

    /// Compacts logs until the shard stops. It backs off when no log is due, and after a failure.
    pub async fn run_compaction(self) {
        let backoff = Duration::from_millis(self.replicas.config.settings.cleaner_backoff_ms);
        let mut pause = backoff;
        while self.wait_unless_stopping(E::sleep(pause)).await {
            let due = self.logs_due_for_compaction();
            let mut should_back_off = due.is_empty();
            // Logs are compacted one at a time, so that the shard needs memory for only one map from keys to offsets.
            for log in due {
                should_back_off |= !self.compact(&log).await;
            }
            pause = if should_back_off { backoff } else { Duration::ZERO };
        }
    }

    /// Returns the logs that are due for compaction, the one with the highest dirty ratio first.
    fn logs_due_for_compaction(&self) -> Vec<Rc<Log<E>>> {
        let logs = self.replicas.logs().into_iter();
        let mut due: Vec<_> = logs
            .filter_map(|log| Some((log.compaction_due()?, log)))
            .collect();
        due.sort_by(|(left_ratio, _), (right_ratio, _)| right_ratio.total_cmp(left_ratio));
        due.into_iter().map(|(_, log)| log).collect()
    }

    /// Compacts one log, and returns whether that succeeded.
    async fn compact(&self, log: &Rc<Log<E>>) -> bool {
        let start = E::now();
        let before_bytes = log.size_bytes();
        let outcome = log.compact(&|| self.replicas.lifecycle.is_stopping()).await;
        let has_succeeded = report_outcome("compaction", log, outcome);
        if has_succeeded {
            let after_bytes = log.size_bytes();
            let took_ms = (E::now() - start).as_millis() as u64;
            tracing::info!(target: loggers::CLEANER, partition = %log.dir().display(), before_bytes, after_bytes, took_ms, "compacted");
        }
        has_succeeded
    }

    /// Renews the shard's disk budget in each data directory, which is its share of the free space, until the shard
    /// stops. Producers' appends are refused while their directory's budget is used up.
    pub async fn run_space_monitor(self, metadata: &MetadataCache) {
        self.replicas.lifecycle.reached(Phase::Serving).await;
        let dirs = self.replicas.disks.dirs.online();
        join_all(dirs.map(|dir| self.monitor_space(dir, metadata))).await;
    }

    async fn monitor_space(&self, dir: &DataDir, metadata: &MetadataCache) {
        let disks = &self.replicas.disks;
        let storage = disks.storage_in(dir);
        let budget = &storage.disk_budget;
        let shard = self.replicas.shard_id.0;
        let data_dir = dir.path.display();
        while dir.is_online() {
            self.renew_disk_budget(dir, metadata).await;
            let is_full = budget.is_used_up();
            let was_full = storage.is_full.replace(is_full);
            storage
                .is_full_alone
                .set(is_full && disks.dirs.roomiest_besides(dir.index).is_some());
            if is_full && !was_full {
                tracing::warn!(shard, %data_dir, "the disk is nearly full; refusing appends until there is space");
            } else if was_full && !is_full {
                tracing::info!(shard, %data_dir, "the disk has space again");
            }
            let pause = async {
                if is_full {
                    E::sleep(FULL_DISK_PAUSE).await
                } else {
                    race(budget.half_used(), E::sleep(SPACE_CHECK_PAUSE)).await;
                }
            };
            if !self.wait_unless_stopping(pause).await {
                return;
            }
        }
    }

    /// Measures the free space, and gives this shard its share as its disk budget. After a failure it pauses, so that
    /// the caller's loop does not spin.
    async fn renew_disk_budget(&self, dir: &DataDir, metadata: &MetadataCache) {
        let ReplicaManager {
            config,
            disks,
            meters,
            ..
        } = self.replicas;
        let storage = disks.storage_in(dir);
        match E::space(&dir.path).await {
            Ok(space) => {
                disks.dirs.placement().note_space(dir.index, space);
                meters.space.set(disks.dirs.fullest_space());
                let image = metadata.published_image();
                let shard_count = image
                    .nodes
                    .get(&config.node_id)
                    .map_or(1, |node| node.shard_count());
                // Several directories may be on one file system, so each gets only a part of the shard's share.
                let shares = shard_count * disks.storages.len();
                storage.disk_budget.grant(space, shares, storage.tail_bytes());
            }
            Err(error) => {
                tracing::warn!("cannot find out how full the disk is: {error}");
                self.wait_unless_stopping(E::sleep(SPACE_CHECK_PAUSE)).await;
            }
        }
    }
}
