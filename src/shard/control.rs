//! All that crosses shards: operations on their way to the controller, and images on their way back.

use std::sync::Arc;

use super::{Phase, Shard};
use crate::controller::{Operation, Proposal, ReserveProducerIds};
use crate::env::Env;
use crate::ids::ProducerId;
use crate::metadata::Image;

/// An operation with its type erased. It returns what sends its reply once its records are in force.
pub type Job = Box<dyn FnOnce(&mut Proposal<'_>) -> Box<dyn FnOnce()> + Send>;

/// An image reaches the shards in two stages, so that no client can hear of a partition before its
/// leader has opened it. Otherwise a producer's first batch could be refused and its second stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Open and close logs to match the image.
    Prepare,
    /// Answer metadata requests from it.
    Publish,
}

pub struct Update {
    pub image: Arc<Image>,
    pub stage: Stage,
    /// Dropped when the shard is done.
    pub done: flume::Sender<()>,
}

impl<E: Env> Shard<E> {
    /// Has the controller run `operation`. `None` means that the node is stopping.
    pub async fn control<O: Operation>(&self, operation: O) -> Option<O::Reply> {
        let controller = self.controller.borrow().clone()?;
        let (reply_to, replies) = flume::bounded(1);
        let job: Job = Box::new(move |proposal| {
            let reply = operation.decide(proposal);
            Box::new(move || drop(reply_to.send(reply)))
        });
        self.counters.cross_shard_messages.add(1);
        E::across_shards(controller.into_send_async(job)).await.ok()?;
        E::across_shards(replies.recv_async()).await.ok()
    }

    /// The controller ends once every shard has done this.
    pub fn leave_controller(&self) {
        self.controller.take();
    }

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let _reserving = self.reserving_ids.hold().await;
        if self.producer_ids.borrow().is_empty() {
            self.producer_ids.replace(self.control(ReserveProducerIds).await?);
        }
        self.producer_ids.borrow_mut().next().map(ProducerId)
    }

    /// Applies images until the controller ends. This task never sends to the controller, so the two
    /// cannot wait on each other's queues.
    pub async fn follow(&self, updates: flume::Receiver<Update>) {
        while let Ok(Update { image, stage, done }) = E::across_shards(updates.recv_async()).await {
            self.counters.cross_shard_messages.add(1);
            match stage {
                Stage::Prepare => {
                    self.host(&image).await;
                    self.coordinate(&image);
                }
                Stage::Publish => {
                    self.image.replace(image);
                    self.enter(Phase::Serving);
                }
            }
            drop(done);
        }
        self.enter(Phase::Stopping);
    }
}
