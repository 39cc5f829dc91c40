//! Reports changes in the shard's replicas to the controller, like Kafka's AlterPartition.
//!
//! A report names followers that have caught up or fallen behind, a successor that is ready to lead, a log that has
//! failed or is damaged, or the log end offset of a partition that has no leader.

use std::time::Duration;

use super::Replication;
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::metadata::{Image, NodeInEpoch};
use crate::runtime::env::{Env, race};

/// The longest time between two checks of the replicas. Only a check notices that a follower has fallen behind.
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between two checks. Each check visits every replica, so changes are left to accumulate.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const REPLICAS_PER_YIELD: usize = 256;

/// The result of one check of all the shard's replicas.
#[derive(Default)]
struct CheckResult {
    reports: Vec<ReplicaReport>,
    /// Whether a handover is refusing producers until a successor has caught up.
    are_producers_waiting: bool,
}

impl<E: Env> Replication<E> {
    /// Has the replicas checked again as soon as [`MIN_CHECK_INTERVAL`] allows.
    pub(super) fn request_report(&self) {
        self.is_report_due.set(true);
        self.report_requested.notify();
    }

    /// Checks the replicas whenever something may have changed, and sends their reports to the controller.
    pub(super) async fn run_reports(&self) {
        let id = self.config.node_id;
        let max_lag = Duration::from_millis(self.config.settings.max_replica_lag_ms);
        loop {
            let image = self.image();
            let damage_changes = self.storage.damage_stats.changes();
            self.is_report_due.set(false);
            let CheckResult {
                reports,
                are_producers_waiting,
            } = self.check_replicas(&image, max_lag).await;
            // A standalone node has no followers. Unless it has found damage, it can sleep until something changes.
            let needs_timer = !self.config.is_standalone() || damage_changes > 0 || !reports.is_empty();
            if !reports.is_empty()
                && let Some(node) = image.nodes.get(&id)
            {
                let request = ReportReplicas {
                    sender: NodeInEpoch {
                        id,
                        epoch: node.epoch,
                    },
                    reports,
                };
                // The reply is ignored, because the next check finds any change that the controller has not made.
                let _ = self.controller.call(&request).await;
            }
            E::sleep(MIN_CHECK_INTERVAL).await;
            if are_producers_waiting {
                continue;
            }
            let requested = self.report_requested.until(|| self.is_report_due.get());
            let damage_changed = self.storage.damage_stats.changed_since(damage_changes);
            let image_changed = self
                .replicas
                .image_applied
                .until(|| self.has_image_changed(&image));
            let any_change = race(race(requested, damage_changed), image_changed);
            if needs_timer {
                race(any_change, E::sleep(MAX_CHECK_INTERVAL.min(max_lag / 4))).await;
            } else {
                any_change.await;
            }
        }
    }

    /// Advances each replica's handover, and collects the changes that the controller should make.
    async fn check_replicas(&self, image: &Image, max_lag: Duration) -> CheckResult {
        let mut result = CheckResult::default();
        let replicas: Vec<_> = self.replicas.topics().replicas().cloned().collect();
        for chunk in replicas.chunks(REPLICAS_PER_YIELD) {
            let now = E::now();
            for replica in chunk {
                let is_shutting_down = self.handing_over.borrow().contains(&replica.key);
                result.are_producers_waiting |= replica.advance_handover(image, is_shutting_down, now);
            }
            result.reports.extend(
                chunk
                    .iter()
                    .filter_map(|replica| replica.report_for_controller(now, max_lag)),
            );
            E::yield_if_needed().await;
        }
        result
    }
}
