//! A log's role among its replicas, its high watermark, and what becomes of an append that waits for it.

use std::rc::Weak;

use super::Log;
use crate::env::Disk;
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::ErrorCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The only replica. Whatever it holds is committed.
    Alone,
    Leader,
    /// A leader with too few replicas in sync to commit anything.
    ShortLeader,
    Follower,
}

/// Hears at once when a log has written or synced more, or has moved its start.
pub trait Watcher {
    fn log_advanced(&self);
}

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub end: Offset,
    /// Counts the times that the log had stopped leading. `None` if the leader's own copy is enough.
    reign: Option<u32>,
}

impl<D: Disk> Log<D> {
    pub fn role(&self) -> Role {
        self.role.get()
    }

    /// Everything below this is committed, and may be read.
    #[inline]
    pub fn high_watermark(&self) -> Offset {
        self.committed.get()
    }

    /// Everything below this is as safe on this node as its settings ask.
    #[inline]
    pub fn secured_offset(&self) -> Offset {
        self.secured.get().offset
    }

    pub fn watch(&self, watcher: Weak<dyn Watcher>) {
        self.watcher.replace(Some(watcher));
    }

    pub(super) fn tell_watcher(&self) {
        if let Some(watcher) = self.watcher.borrow().as_ref().and_then(Weak::upgrade) {
            watcher.log_advanced();
        }
    }

    /// Stamps the batches from here on with `epoch`.
    pub fn lead(&self, epoch: LeaderEpoch, role: Role) {
        if self.epochs().latest() != epoch {
            self.epochs.borrow_mut().begin(epoch, self.end_offset());
        }
        self.take_role(role);
    }

    /// Stops leading. The offsets that were not committed may come to hold other records.
    pub fn follow(&self) {
        if self.role() != Role::Follower {
            self.reign.update(|reign| reign.wrapping_add(1));
            self.last_reign_committed.set(self.high_watermark());
        }
        self.epochs.borrow_mut().forget_from(self.end_offset());
        self.take_role(Role::Follower);
    }

    fn take_role(&self, role: Role) {
        if self.role.replace(role) == Role::Alone {
            self.note_all_compacted_below(self.clean_below());
        }
        if role == Role::Alone {
            self.commit(self.secured_offset());
        }
        self.progress.notify();
    }

    /// Raises the high watermark, as far as this replica has the records. It says whether it rose.
    #[inline]
    pub fn commit(&self, offset: Offset) -> bool {
        let offset = offset.min(self.secured_offset());
        let rises = offset > self.high_watermark();
        if rises {
            self.committed.set(offset);
            self.progress.notify();
        }
        rises
    }

    /// Where the current leader epoch began. Until the high watermark is there, an earlier leader's may
    /// have been higher.
    pub fn epoch_start(&self) -> Offset {
        self.epochs().latest_start()
    }

    #[inline]
    pub fn claim(&self, end: Offset, needs_replicas: bool) -> Claim {
        #[cfg(test)]
        let needs_replicas = needs_replicas && !crate::sim::Bug::AcknowledgesEarly.is_planted();
        Claim { end, reign: needs_replicas.then(|| self.reign.get()) }
    }

    /// The error code of an append, or `None` while that is open. [`Self::progress`] tells of a change.
    #[inline]
    pub fn outcome(&self, claim: Claim) -> Option<ErrorCode> {
        let (reached, is_over) = match claim.reign.map(|reign| self.reign.get().wrapping_sub(reign)) {
            None => (self.secured_offset(), false),
            Some(0) => (self.high_watermark(), false),
            Some(1) => (self.last_reign_committed.get(), true),
            Some(_) => (Offset::NONE, true),
        };
        if reached >= claim.end {
            Some(ErrorCode::NONE)
        } else if is_over {
            Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if !self.is_online() {
            Some(ErrorCode::KAFKA_STORAGE_ERROR)
        } else {
            let is_short = claim.reign.is_some() && self.role() == Role::ShortLeader;
            is_short.then_some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND)
        }
    }
}
