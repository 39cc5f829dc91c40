//! Tells the controller what the shard's replicas have found: followers that have caught up or fallen
//! behind, successors that are ready, logs that have failed or are damaged, and where the logs of partitions
//! without a leader end.

use std::time::Duration;

use super::Replication;
use crate::metadata::NodeInEpoch;
use crate::metadata::controller::ReportReplicas;
use crate::runtime::env::{Env, race};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Lets proposals gather, since each round looks at every replica.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

impl<E: Env> Replication<E> {
    pub(super) fn note_proposal(&self) {
        self.has_proposals.set(true);
        self.proposed.notify();
    }

    pub(super) async fn keep_reporting(&self) {
        let id = self.config.node_id;
        let max_lag = Duration::from_millis(self.config.settings.max_replica_lag_ms);
        loop {
            let image = self.image();
            let mut reports = Vec::new();
            let mut are_producers_waiting = false;
            let findings = self.storage.damage_stats.changes();
            self.has_proposals.set(false);
            let replicas: Vec<_> = self.replicas.topics().replicas().cloned().collect();
            for some in replicas.chunks(256) {
                let now = E::now();
                for replica in some {
                    let is_departing = self.departing.borrow().contains(&replica.key);
                    are_producers_waiting |= replica.advance_handover(&image, is_departing, now);
                }
                reports.extend(some.iter().filter_map(|replica| replica.review(now, max_lag)));
                E::yield_if_needed().await;
            }
            // With nothing ever found, a standalone node has no reason to wake up.
            let needs_clock = !self.config.is_standalone() || findings > 0 || !reports.is_empty();
            if let Some(node) = image.nodes.get(&id).filter(|_| !reports.is_empty()) {
                // Whatever is not granted comes up again in the next round.
                let _ = self
                    .controller
                    .call(&ReportReplicas { sender: NodeInEpoch { id, epoch: node.epoch }, reports })
                    .await;
            }
            E::sleep(SHORTEST_PAUSE).await;
            if are_producers_waiting {
                continue;
            }
            let news = race(
                race(
                    self.proposed.until(|| self.has_proposals.get()),
                    self.storage.damage_stats.changed_since(findings),
                ),
                self.replicas.image_applied.until(|| self.has_other_image(&image)),
            );
            if needs_clock {
                race(news, E::sleep(LONGEST_PAUSE.min(max_lag / 4))).await;
            } else {
                news.await;
            }
        }
    }
}
