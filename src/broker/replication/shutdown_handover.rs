//! Hands a shard's partitions to their followers when its node is about to stop.

use std::time::Duration;

use super::Replication;
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::Env;

/// How long the followers get to catch up. If they still lack acknowledged records of a partition after this time, the
/// node tells the controller, which then elects none of them in a clean election.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A shard's ends of the channels through which shard 0 runs the handover.
#[derive(Clone)]
pub struct HandoverChannels {
    /// Closes when the node has begun its controlled shutdown, from which time it refuses producers on replicated
    /// partitions.
    pub begun: flume::Receiver<()>,
    /// Takes the partitions that no other replica should lead, because only this one has all their records.
    pub done: flume::Sender<Vec<TopicIdPartition>>,
}

impl<E: Env> Replication<E> {
    /// Waits for the controlled shutdown, hands over the partitions that the shard then leads, and reports the result.
    pub(super) async fn hand_over_at_shutdown(&self, HandoverChannels { begun, done }: HandoverChannels) {
        let _ = E::await_other_thread(begun.recv_async()).await;
        // Only the partitions that the shard leads at this moment are handed over. A partition that it gains later may
        // come from a leader that is stopping too, and the two nodes could then pass it back and forth for ever. Such a
        // partition refuses producers here.
        let led = self
            .replicas
            .topics()
            .replicas()
            .filter(|replica| replica.leads())
            .map(|replica| replica.key)
            .collect();
        self.handing_over.replace(led);
        for &key in self.handing_over.borrow().iter() {
            self.request_report(key);
        }
        let deadline = E::now() + HANDOVER_TIMEOUT;
        loop {
            self.handing_over
                .borrow_mut()
                .retain(|&key| self.is_handing_over(key));
            if self.handing_over.borrow().is_empty() || E::now() >= deadline {
                break;
            }
            E::sleep(POLL_INTERVAL).await;
        }
        self.handing_over.take();
        let _ = done.try_send(self.unreplicated());
    }

    /// Returns whether this shard still leads the partition, and has a follower that could take it over.
    fn is_handing_over(&self, key: TopicIdPartition) -> bool {
        let topics = self.replicas.topics();
        topics.replica(key).is_some_and(|replica| {
            // In a cluster without leases the controller may ignore an offer of leadership, but it elects a follower
            // when this node stops. So there is nothing more to wait for once the offer is made.
            let is_offer_enough = !topics.applied_image.has_leases() && replica.has_offered_leadership();
            !is_offer_enough && !replica.electable_followers(&topics.applied_image).is_empty()
        })
    }

    /// Returns the partitions that may have acknowledged records above the high watermark, except those that have
    /// already been offered to a successor.
    fn unreplicated(&self) -> Vec<TopicIdPartition> {
        let topics = self.replicas.topics();
        let replicas = topics
            .replicas()
            .filter(|replica| replica.has_unreplicated_records() && !replica.has_offered_leadership());
        replicas.map(|replica| replica.key).collect()
    }
}
