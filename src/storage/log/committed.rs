//! What a log is told about its place among the replicas. The log decides none of it, but needs it to
//! know what consumers may read, and what retention and compaction may touch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Log;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::Disk;

/// The replica that a log belongs to.
pub trait LogOwner<D: Disk> {
    /// Called at once when the log has more to send or to acknowledge, or has moved its start.
    fn log_advanced(&self, log: &Log<D>);
    fn has_other_replicas(&self) -> bool;
}

pub(super) struct Committed<D: Disk> {
    owner: RefCell<Option<Rc<dyn LogOwner<D>>>>,
    high_watermark: Cell<Offset>,
    has_heard_leader: Cell<bool>,
}

impl<D: Disk> Committed<D> {
    pub fn new(high_watermark: Offset) -> Self {
        Self {
            owner: RefCell::new(None),
            high_watermark: high_watermark.into(),
            has_heard_leader: Cell::new(false),
        }
    }
}

impl<D: Disk> Log<D> {
    pub fn set_owner(&self, owner: Rc<dyn LogOwner<D>>) {
        self.committed.owner.replace(Some(owner));
    }

    #[inline]
    pub(super) fn tell_owner(&self) {
        if let Some(owner) = &*self.committed.owner.borrow() {
            owner.log_advanced(self);
        }
    }

    /// A log that has no owner yet must assume that there are others.
    pub(super) fn has_other_replicas(&self) -> bool {
        self.committed.owner.borrow().as_ref().is_none_or(|owner| owner.has_other_replicas())
    }

    /// Everything below this is committed, and may be read.
    #[inline]
    pub fn high_watermark(&self) -> Offset {
        self.committed.high_watermark.get()
    }

    /// Takes the high watermark from the replica, as far as this log has the records. It says whether it rose.
    #[inline]
    pub fn raise_high_watermark(&self, offset: Offset) -> bool {
        let offset = offset.min(self.secured_offset());
        let rises = offset > self.high_watermark();
        if rises {
            self.committed.high_watermark.set(offset);
            self.progress.notify();
        }
        rises
    }

    pub fn all_compacted_below(&self) -> Offset {
        self.history.borrow().all_compacted_below
    }

    /// Tombstones stay until every replica has compacted past them. Otherwise one that was away could
    /// miss a tombstone, keep the record that it deletes, and bring that back as the leader.
    pub fn note_all_compacted_below(&self, offset: Offset) {
        let known = &mut self.history.borrow_mut().all_compacted_below;
        *known = offset.max(*known);
    }

    /// Whether the log, as it was opened, ends before what its leader takes every replica to have compacted. It is then
    /// an old or unfinished copy, and the tombstones and markers for its records may no longer exist.
    pub fn may_have_missed_tombstones(&self, all_compacted_below: Offset) -> bool {
        let end = self.end_offset();
        !self.committed.has_heard_leader.replace(true)
            && self.start_offset() < end
            && end < all_compacted_below
    }

    /// Stamps the batches from here on with `epoch`.
    pub fn begin_epoch(&self, epoch: LeaderEpoch) {
        if self.epochs().latest() != epoch {
            self.epochs.borrow_mut().begin(epoch, self.end_offset());
        }
    }

    /// Forgets a leader epoch in which nothing was appended, so that another leader's batches can follow.
    pub fn forget_empty_epoch(&self) {
        self.epochs.borrow_mut().forget_from(self.end_offset());
    }

    /// Where the current leader epoch began. Until the high watermark is there, an earlier leader's may
    /// have been higher.
    pub fn epoch_start(&self) -> Offset {
        self.epochs().latest_start()
    }
}
