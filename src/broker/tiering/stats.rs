//! What a shard counts about its uploads, for metrics.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Instant;

use crate::protocol::ids::TopicIdPartition;

#[derive(Default)]
pub struct UploadStats {
    /// The number of remote segments that were uploaded and confirmed.
    pub segments: Cell<u64>,
    /// The size of those segments' batches.
    pub bytes: Cell<u64>,
    /// The number of attempts to upload, expire or delete remote segments that have failed.
    pub failures: Cell<u64>,
    /// The time of each led partition's last progress, for those that have an upload due.
    pub(super) overdue: RefCell<BTreeMap<TopicIdPartition, Instant>>,
    /// The error of each led partition whose last turn has failed.
    pub(super) last_failures: RefCell<BTreeMap<TopicIdPartition, String>>,
}

impl UploadStats {
    /// Returns since when an upload of the partition has been due without any being confirmed.
    pub fn overdue_since(&self, key: TopicIdPartition) -> Option<Instant> {
        self.overdue.borrow().get(&key).copied()
    }
}
