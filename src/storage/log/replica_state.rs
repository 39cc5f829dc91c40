//! What the owning replica tells its log: the high watermark, the leader epoch and whether other replicas exist. The
//! log decides none of this, but needs it to know what consumers may read, and what retention and compaction may touch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Log;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::Disk;

/// The replica that a log belongs to.
pub trait LogOwner<D: Disk> {
    /// Called synchronously when the log has more batches to replicate or to acknowledge, or has raised its start
    /// offset.
    fn log_advanced(&self, log: &Log<D>);
    /// Returns whether the partition has replicas on other nodes.
    fn has_other_replicas(&self) -> bool;
    /// Returns whether the replica leads, and cannot have been replaced without knowing it.
    fn leads_with_lease(&self) -> bool;
}

pub(super) struct ReplicaState<D: Disk> {
    owner: RefCell<Option<Rc<dyn LogOwner<D>>>>,
    high_watermark: Cell<Offset>,
    /// Whether [`Log::may_have_missed_tombstones`] has been called since the log was opened.
    has_checked_against_leader: Cell<bool>,
}

impl<D: Disk> ReplicaState<D> {
    pub fn new(high_watermark: Offset) -> Self {
        Self {
            owner: RefCell::new(None),
            high_watermark: high_watermark.into(),
            has_checked_against_leader: Cell::new(false),
        }
    }
}

impl<D: Disk> Log<D> {
    pub fn set_owner(&self, owner: Rc<dyn LogOwner<D>>) {
        self.replica.owner.replace(Some(owner));
    }

    #[inline]
    pub(super) fn notify_owner(&self) {
        if let Some(owner) = &*self.replica.owner.borrow() {
            owner.log_advanced(self);
        }
    }

    /// Returns whether the partition has other replicas. A log that has no owner yet assumes that it does, so that it
    /// removes no tombstone that another replica may still need.
    pub(super) fn has_other_replicas(&self) -> bool {
        self.replica
            .owner
            .borrow()
            .as_ref()
            .is_none_or(|owner| owner.has_other_replicas())
    }

    /// Returns whether another replica may be the leader, and so may have deleted remote objects that this log's metadata
    /// still names.
    pub fn may_have_another_leader(&self) -> bool {
        let owner = self.replica.owner.borrow();
        owner.as_ref().is_none_or(|owner| !owner.leads_with_lease())
    }

    /// Returns the offset below which every batch is committed and may be read by consumers.
    #[inline]
    pub fn high_watermark(&self) -> Offset {
        self.replica.high_watermark.get()
    }

    /// Raises the high watermark to `offset`, or only as far as this log has stored locally. Returns whether it rose.
    #[inline]
    pub fn raise_high_watermark(&self, offset: Offset) -> bool {
        let offset = offset.min(self.local_ack_offset());
        let rises = offset > self.high_watermark();
        if rises {
            self.replica.high_watermark.set(offset);
            self.changed.notify();
        }
        rises
    }

    /// Returns the offset below which every replica is known to have compacted its log.
    pub fn all_compacted_below(&self) -> Offset {
        self.cleanup.borrow().all_compacted_below
    }

    /// Records that every replica has compacted its log below `offset`. Tombstones stay until then. Otherwise a replica
    /// that was away could miss a tombstone, keep the record that it deletes, and bring that record back when it
    /// becomes the leader.
    pub fn note_all_compacted_below(&self, offset: Offset) {
        let known = &mut self.cleanup.borrow_mut().all_compacted_below;
        *known = offset.max(*known);
    }

    /// Returns whether this follower's log ends before the offset that its leader believes every replica has compacted.
    /// The log is then an old or unfinished copy, and the tombstones and markers for its records may no longer exist.
    /// Only the first call after the log was opened can return `true`.
    pub fn may_have_missed_tombstones(&self, all_compacted_below: Offset) -> bool {
        let end = self.end_offset();
        !self.replica.has_checked_against_leader.replace(true)
            && self.local_start_offset() < end
            && end < all_compacted_below
    }

    /// Begins leader epoch `epoch` at the log end offset, so that later batches are stamped with it.
    pub fn begin_epoch(&self, epoch: LeaderEpoch) {
        if self.epochs().latest() != epoch {
            self.epochs.borrow_mut().begin(epoch, self.end_offset());
        }
    }

    /// Forgets a leader epoch in which nothing was appended, so that another leader's batches can follow.
    pub fn forget_empty_epoch(&self) {
        self.epochs.borrow_mut().forget_from(self.end_offset());
    }

    /// Returns the offset at which the current leader epoch began. Until the high watermark reaches it, an earlier
    /// leader's high watermark may have been higher than this one's.
    pub fn epoch_start(&self) -> Offset {
        self.epochs().latest_start()
    }
}
