//! Hands out producer ids from blocks that the controller reserves, like Kafka's `ProducerIdManager`.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::{ControllerClient, MetadataCache};
use crate::metadata::controller::{ReserveProducerIds, SKIPPED_PRODUCER_IDS};
use crate::protocol::ids::ProducerId;
use crate::runtime::env::{Env, Lock};

pub struct ProducerIds<E: Env> {
    controller: Rc<ControllerClient<E>>,
    metadata: Rc<MetadataCache>,
    unused: RefCell<Range<i64>>,
    /// Keeps concurrent requests from each reserving a block of their own.
    reserving: Lock,
}

impl<E: Env> ProducerIds<E> {
    pub(super) fn new(controller: Rc<ControllerClient<E>>, metadata: Rc<MetadataCache>) -> Self {
        Self {
            controller,
            metadata,
            unused: RefCell::default(),
            reserving: Lock::default(),
        }
    }

    /// Returns an id that has never been used, or `None` if a new block is needed and the controller does not answer.
    pub async fn allocate(&self) -> Option<ProducerId> {
        let _reserving = self.reserving.acquire().await;
        // The ids of a block from before a restore may belong to the producers of the cluster that was backed up.
        let next_unreserved = self.metadata.borrow_published_image().next_producer_id;
        let predates_restore = next_unreserved.0 - self.unused.borrow().start >= SKIPPED_PRODUCER_IDS;
        if predates_restore || self.unused.borrow().is_empty() {
            let first = self.controller.call(&ReserveProducerIds {}).await.ok()?.0;
            // The id 0 is skipped, because some clients send it for "none" and would be mistaken for its owner.
            self.unused
                .replace(first.max(1)..first + ReserveProducerIds::BLOCK);
        }
        self.unused.borrow_mut().next().map(ProducerId)
    }
}
