//! Hands a shard's partitions to their followers when its node is about to stop.

use std::time::Duration;

use super::Replication;
use crate::broker::replicas::PartitionKey;
use crate::metadata::controller::UnreplicatedPartition;
use crate::runtime::env::Env;

/// How long the followers get to catch up. A partition that still has records for them then waits for the node.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(5);

/// A shard's ends of the channels to shard 0.
#[derive(Clone)]
pub struct Departure {
    /// Closes when the node has begun to leave, and so refuses producers.
    pub begun: flume::Receiver<()>,
    /// Gets the partitions that no other replica should lead.
    pub done: flume::Sender<Vec<UnreplicatedPartition>>,
}

impl<E: Env> Replication<E> {
    pub(super) async fn depart(&self, Departure { begun, done }: Departure) {
        let _ = E::await_other_thread(begun.recv_async()).await;
        // A partition that arrives later takes no records here. Passing it on too might never end, since
        // the node that it came from may be stopping as well.
        self.departing
            .replace(self.replicas.topics().replicas().filter(|it| it.leads()).map(|it| it.key).collect());
        self.note_proposal();
        let deadline = E::now() + PATIENCE;
        loop {
            self.departing.borrow_mut().retain(|&key| self.is_handing_over(key));
            if self.departing.borrow().is_empty() || E::now() >= deadline {
                break;
            }
            E::sleep(PAUSE).await;
        }
        self.departing.take();
        let _ = done.try_send(self.unreplicated());
    }

    fn is_handing_over(&self, key: PartitionKey) -> bool {
        let topics = self.replicas.topics();
        topics.replica(key).is_some_and(|replica| {
            // The controller of an older cluster may ignore an offer, and elects a follower when the node stops.
            let is_as_good_as_done = !topics.applied_image.has_leases() && replica.has_offered_leadership();
            !is_as_good_as_done && !replica.electable_followers(&topics.applied_image).is_empty()
        })
    }

    fn unreplicated(&self) -> Vec<UnreplicatedPartition> {
        let topics = self.replicas.topics();
        let replicas =
            topics.replicas().filter(|it| it.has_unreplicated_records() && !it.has_offered_leadership());
        replicas
            .map(|replica| UnreplicatedPartition { topic_id: replica.key.0, index: replica.key.1 })
            .collect()
    }
}
