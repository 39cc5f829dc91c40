//! Tells a replication connection which of its partitions have changed, so that it need not scan them all.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::Signal;

/// The partitions that a connection between a leader and a follower must look at again, for example because their log
/// or their high watermark has advanced.
#[derive(Default)]
pub struct DirtyPartitions {
    keys: RefCell<BTreeSet<TopicIdPartition>>,
    /// Wakes the connection's task when a partition is added.
    pub added: Signal,
}

impl DirtyPartitions {
    pub fn add(&self, key: TopicIdPartition) {
        if self.keys.borrow_mut().insert(key) {
            self.added.notify();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.borrow().is_empty()
    }

    /// Returns the partitions, and leaves the set empty.
    pub fn take(&self) -> BTreeSet<TopicIdPartition> {
        self.keys.take()
    }
}
