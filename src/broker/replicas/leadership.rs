//! A replica's role, and whether an append that it took as the leader may be acknowledged.

use std::cell::Cell;
use std::rc::Rc;

use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Disk;
use crate::storage::log::{Log, LogOwner};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The only replica. Whatever it holds is committed.
    Alone,
    Leader,
    /// A leader with too few replicas in sync to commit anything.
    ShortLeader,
    #[default]
    Follower,
}

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub end: Offset,
    /// How often the replica had stopped leading by then.
    step_down_count: u32,
    /// Otherwise the leader's own copy is enough.
    needs_replicas: bool,
}

#[derive(Default)]
pub(in crate::broker) struct Leadership {
    role: Cell<Role>,
    step_down_count: Cell<u32>,
    /// The high watermark when the replica last stopped leading.
    committed_at_step_down: Cell<Offset>,
    /// The end of the last append for which the leader's own copy was enough.
    promised_end: Cell<Offset>,
}

impl Leadership {
    #[inline]
    pub fn role(&self) -> Role {
        self.role.get()
    }

    pub fn lead<D: Disk>(&self, log: &Log<D>, epoch: LeaderEpoch, role: Role) {
        log.begin_epoch(epoch);
        self.take_role(log, role);
    }

    /// The previous leader may have acknowledged any of the log's records under `acks=1`.
    pub fn inherit_promises<D: Disk>(&self, log: &Log<D>) {
        self.promised_end.set(log.end_offset());
    }

    /// Stops leading. The offsets that were not committed may come to hold other records.
    pub fn follow<D: Disk>(&self, log: &Log<D>) {
        if self.role() != Role::Follower {
            self.step_down_count.update(|count| count.wrapping_add(1));
            self.committed_at_step_down.set(log.high_watermark());
            self.promised_end.take();
        }
        log.forget_empty_epoch();
        self.take_role(log, Role::Follower);
    }

    fn take_role<D: Disk>(&self, log: &Log<D>, role: Role) {
        if self.role.replace(role) == Role::Alone {
            log.note_all_compacted_below(log.clean_below());
        }
        log.progress().notify();
    }

    #[inline]
    pub fn claim(&self, end: Offset, needs_replicas: bool) -> Claim {
        #[cfg(test)]
        let needs_replicas = needs_replicas && !crate::testing::sim::Bug::AcknowledgesEarly.is_planted();
        if !needs_replicas {
            self.promised_end.update(|promised| promised.max(end));
        }
        Claim { end, step_down_count: self.step_down_count.get(), needs_replicas }
    }

    /// Whether a record may have been acknowledged that is not committed.
    pub fn has_uncommitted_promises<D: Disk>(&self, log: &Log<D>) -> bool {
        self.promised_end.get() > log.high_watermark()
    }

    /// A committed record is safe whoever leads. Any other is acknowledged only by a leader that `has_lease`.
    #[inline]
    pub fn outcome<D: Disk>(
        &self,
        log: &Log<D>,
        claim: Claim,
        has_lease: impl FnOnce() -> bool,
    ) -> Option<ErrorCode> {
        let (committed, is_over) = match self.step_down_count.get().wrapping_sub(claim.step_down_count) {
            0 => (log.high_watermark(), false),
            1 => (self.committed_at_step_down.get(), true),
            _ => (Offset::NONE, true),
        };
        if committed >= claim.end {
            Some(ErrorCode::NONE)
        } else if is_over || !has_lease() {
            Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if !claim.needs_replicas && log.local_ack_offset() >= claim.end {
            Some(ErrorCode::NONE)
        } else if !log.is_online() {
            Some(ErrorCode::KAFKA_STORAGE_ERROR)
        } else {
            let is_short = claim.needs_replicas && self.role() == Role::ShortLeader;
            is_short.then_some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND)
        }
    }
}

/// Owns the log of a partition that has no other replica, and so commits whatever the log has secured.
pub struct SoleReplica;

impl SoleReplica {
    pub fn lead<D: Disk>(log: &Log<D>, epoch: LeaderEpoch) {
        log.set_owner(Rc::new(Self));
        log.begin_epoch(epoch);
        Self.log_advanced(log);
    }
}

impl<D: Disk> LogOwner<D> for SoleReplica {
    fn log_advanced(&self, log: &Log<D>) {
        log.raise_high_watermark(log.local_ack_offset());
    }

    fn has_other_replicas(&self) -> bool {
        false
    }
}
