//! The metadata that a shard tells its clients, like Kafka's `MetadataCache`.
//!
//! A shard has two metadata images. Its replicas act on the *applied* image, which the replica manager holds. Clients
//! are answered from the *published* image, which is here. An image is published only after every shard of the node
//! has applied it, so that no client is sent to a partition whose log is not open yet.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::metadata::Image;
use crate::protocol::ids::NodeId;

/// How long a fenced node counts as recently live. Kafka takes about this long to fence a broker that was killed.
const RECENTLY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct MetadataCache {
    published_image: RefCell<Arc<Image>>,
    /// The time at which each node that is not live in the published image stopped being live.
    fenced_at: RefCell<BTreeMap<NodeId, Instant>>,
}

impl MetadataCache {
    pub fn published_image(&self) -> Arc<Image> {
        self.published_image.borrow().clone()
    }

    /// Borrows the published image. The data path uses this, because cloning the `Arc` would write to a reference
    /// count that all shards share.
    #[inline]
    pub fn borrow_published_image(&self) -> Ref<'_, Arc<Image>> {
        self.published_image.borrow()
    }

    pub(in crate::broker) fn publish(&self, image: Arc<Image>, now: Instant) {
        let previous = self.published_image.replace(image.clone());
        let previously_live = previous.nodes.keys().filter(|node| previous.is_live(**node));
        let mut fenced_at = self.fenced_at.borrow_mut();
        fenced_at.extend(previously_live.map(|node| (*node, now)));
        fenced_at.retain(|node, _| !image.is_live(*node));
    }

    /// Returns whether `node` is no longer live, but was a few seconds ago.
    pub fn was_recently_live(&self, node: NodeId, now: Instant) -> bool {
        self.fenced_at
            .borrow()
            .get(&node)
            .is_some_and(|fenced_at| now < *fenced_at + RECENTLY)
    }
}
