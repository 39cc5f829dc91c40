//! What crosses shards for the metadata: operations on their way to the controller, and images on their
//! way back.

use std::sync::Arc;

use super::{Phase, Shard};
use crate::broker::replicas::UnclosedLog;
use crate::metadata::Image;
use crate::metadata::controller::{CreateInternalTopic, Envelope, Posted, ReserveProducerIds};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ApiError, Bytes, ErrorCode};
use crate::runtime::env::Env;
use crate::storage::log::Held;

pub struct Job {
    pub envelope: Envelope,
    /// Gets the reply once every shard of this node has applied the operation's records.
    pub reply_to: flume::Sender<Bytes>,
}

/// An image reaches the shards in stages. So a log is closed on one shard before another opens it, and
/// this node tells no client of a partition before it has opened that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Only before the first image: take note of what the logs held when the node last ran.
    TakeInventory(Arc<[Held]>),
    /// Close the logs that leave the shard.
    Release,
    /// Open those that come, but for the ones that did not close whole.
    Prepare(Vec<UnclosedLog>),
    /// Answer metadata requests from it.
    Publish,
}

pub struct Update {
    pub image: Arc<Image>,
    pub stage: Stage,
    /// Gets the logs that did not close whole, and is dropped when the shard is done.
    pub done: flume::Sender<Vec<UnclosedLog>>,
}

impl<E: Env> Shard<E> {
    /// Has the controller run `operation`. After an error, it may or may not have.
    pub async fn control<O: Posted>(&self, operation: &O) -> Result<O::Reply, ApiError> {
        let asked = async {
            let controller = self.controller.borrow().clone()?;
            let (reply_to, replies) = flume::bounded(1);
            self.counters.cross_shard_messages.add(1);
            E::across_shards(controller.into_send_async(Job { envelope: operation.envelope(), reply_to }))
                .await
                .ok()?;
            O::read_reply(&E::across_shards(replies.recv_async()).await.ok()?).ok()
        };
        let reason =
            "the controller did not answer; most of the nodes in --peers must be up and reach each other";
        asked.await.ok_or_else(|| ErrorCode::REQUEST_TIMED_OUT.because(reason))
    }

    /// Creates one of the internal topics if it is missing. Should that fail, the client asks again.
    pub async fn create_internal_topic(&self, name: &str) {
        if !self.image().topics.contains_key(name) {
            let _ = self.control(&CreateInternalTopic { name: name.to_owned() }).await;
        }
    }

    /// The node's link to the controller ends once every shard has done this.
    pub fn leave_controller(&self) {
        self.controller.take();
    }

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let _reserving = self.reserving_ids.hold().await;
        if self.producer_ids.borrow().is_empty() {
            let first = self.control(&ReserveProducerIds {}).await.ok()?.0;
            // Nobody gets the id 0, because some clients send it for "none" and would pass for its owner.
            self.producer_ids.replace(first.max(1)..first + ReserveProducerIds::BLOCK);
        }
        self.producer_ids.borrow_mut().next().map(ProducerId)
    }

    /// Applies images until there are no more. This task never sends to the controller, so the two
    /// cannot wait on each other's queues.
    pub async fn follow(&self, updates: flume::Receiver<Update>) {
        while let Ok(Update { image, stage, done }) = E::across_shards(updates.recv_async()).await {
            self.counters.cross_shard_messages.add(1);
            match stage {
                Stage::TakeInventory(held) => self.take_inventory(&image, &held),
                Stage::Release => drop(done.try_send(self.release(&image).await)),
                Stage::Prepare(broken) => self.host(&image, &broken).await,
                Stage::Publish => {
                    self.publish(image);
                    self.enter(Phase::Serving);
                }
            }
        }
        self.enter(Phase::Stopping);
    }
}
