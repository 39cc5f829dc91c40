//! Reports changes in the shard's replicas to the controller, like Kafka's AlterPartition.
//!
//! A report names followers that have caught up or fallen behind, a successor that is ready to lead, a log that has
//! failed or is damaged, or the log end offset of a partition that has no leader.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replication;
use super::share_state_copy::share_state_source;
use crate::broker::replicas::Replica;
use crate::metadata::Image;
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{Env, race};

/// The longest time between two checks of all replicas. Only such a check notices that a follower has fallen behind.
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between two checks, in which changes accumulate so that they share one request.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const REPLICAS_PER_YIELD: usize = 256;

impl<E: Env> Replication<E> {
    /// Has a partition's replica checked as soon as [`MIN_CHECK_INTERVAL`] allows.
    pub(super) fn request_report(&self, key: TopicIdPartition) {
        self.reports_due.add(key);
    }

    /// Checks the replicas for which something may have changed, and sends their reports to the controller. All
    /// replicas are checked periodically, and whenever damage is found.
    pub(super) async fn run_reports(&self) {
        let max_lag = Duration::from_millis(self.config.settings.max_replica_lag_ms);
        let mut image = self.image();
        let mut damage_changes = 0;
        let mut next_full_check = Some(E::now());
        loop {
            let seen_damage_changes =
                std::mem::replace(&mut damage_changes, self.storage.damage_stats.changes());
            let is_full_check = next_full_check.take_if(|at| *at <= E::now()).is_some()
                || damage_changes != seen_damage_changes;
            let replicas = self.replicas_to_check(is_full_check, &image);
            image = self.image();
            let reports = self.check_replicas(replicas, &image, max_lag).await;
            // A standalone node has no followers. Unless it has found damage, it can sleep until something changes.
            let needs_timer = !self.config.is_standalone() || damage_changes > 0 || !reports.is_empty();
            self.send_reports(reports, &image).await;
            if needs_timer {
                next_full_check.get_or_insert(E::now() + MAX_CHECK_INTERVAL.min(max_lag / 4));
            }
            E::sleep(MIN_CHECK_INTERVAL).await;
            self.wait_for_reason_to_check(&image, damage_changes, next_full_check)
                .await;
        }
    }

    /// Returns all replicas for a full check. Otherwise returns those for which a report was requested, and those that
    /// the metadata since `seen` affects.
    fn replicas_to_check(&self, is_full_check: bool, seen: &Image) -> Vec<Rc<Replica<E>>> {
        let topics = self.replicas.topics();
        let requested = self.reports_due.take();
        if is_full_check {
            return topics.replicas().cloned().collect();
        }
        let requested = requested.into_iter().filter_map(|key| topics.replica(key));
        let distinct: BTreeMap<_, _> = requested
            .chain(topics.replicas_affected_since(seen))
            .map(|replica| (replica.key, replica))
            .collect();
        distinct.into_values().collect()
    }

    /// Advances each replica's handover, has its share state copied if that is due, and collects the changes that the
    /// controller should make.
    async fn check_replicas(
        &self,
        replicas: Vec<Rc<Replica<E>>>,
        image: &Image,
        max_lag: Duration,
    ) -> Vec<ReplicaReport> {
        let mut reports = Vec::new();
        for chunk in replicas.chunks(REPLICAS_PER_YIELD) {
            let now = E::now();
            for replica in chunk {
                let is_shutting_down = self.handing_over.borrow().contains(&replica.key);
                let are_producers_waiting = replica.advance_handover(image, is_shutting_down, now);
                if are_producers_waiting {
                    self.request_report(replica.key);
                }
                if share_state_source(replica).is_some() {
                    self.share_state_copies_due.add(replica.key);
                }
                reports.extend(replica.report_for_controller(now, max_lag));
            }
            E::yield_if_needed().await;
        }
        reports
    }

    async fn send_reports(&self, reports: Vec<ReplicaReport>, image: &Image) {
        if !reports.is_empty()
            && let Some(sender) = image.node_in_epoch(self.config.node_id)
        {
            let request = ReportReplicas { sender, reports };
            // The reply is ignored, because the next full check finds any change that the controller has not made.
            let _ = self.controller.call(&request).await;
        }
    }

    /// Waits for a requested report, a change in the damage, a new image, or the time of the next full check.
    async fn wait_for_reason_to_check(
        &self,
        seen: &Arc<Image>,
        damage_changes: u64,
        next_full_check: Option<Instant>,
    ) {
        let requested = self.reports_due.added.until(|| !self.reports_due.is_empty());
        let damage_changed = self.storage.damage_stats.changed_since(damage_changes);
        let image_changed = self.replicas.image_applied.until(|| self.has_image_changed(seen));
        let any_change = race(race(requested, damage_changed), image_changed);
        if let Some(at) = next_full_check {
            race(any_change, E::sleep_until(at)).await;
        } else {
            any_change.await;
        }
    }
}
