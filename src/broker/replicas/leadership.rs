//! Tracks a replica's role, and decides whether an append that it accepted as the leader may be acknowledged.

use std::cell::Cell;
use std::rc::Rc;

use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Disk;
use crate::storage::log::{Log, LogOwner};
use crate::storage::share_state::ShareVersion;
use crate::util::fault_point::fault_point;

/// The role of a replica in its partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The leader of a partition with no other replica. A record is committed as soon as it is stored locally.
    SoleReplica,
    /// The leader of a partition with several replicas and a large enough ISR.
    Leader,
    /// A leader whose ISR is below `min.insync.replicas`. Its high watermark stands still.
    LeaderUnderMinIsr,
    #[default]
    Follower,
}

/// The condition for acknowledging an append, like `requiredOffset` in Kafka's `DelayedProduce`.
#[derive(Clone, Copy, Debug)]
pub struct RequiredOffset {
    /// The offset after the append's last record.
    pub end: Offset,
    /// The number of times that the replica had stopped leading before the append. If the number has risen since, the
    /// append's offsets may hold another leader's records.
    step_down_count: u32,
    /// Whether the high watermark must reach `end`, as with `acks=all`. Otherwise the leader's own copy is enough.
    needs_replicas: bool,
}

/// A replica's role, and the history of its leadership that acknowledgements depend on.
#[derive(Default)]
pub(in crate::broker) struct Leadership {
    role: Cell<Role>,
    /// The number of times that the replica has stopped leading. This is not the leader epoch.
    step_down_count: Cell<u32>,
    /// The high watermark when the replica last stopped leading.
    high_watermark_at_step_down: Cell<Offset>,
    /// The end of the last append that may have been acknowledged from a leader's copy alone, as with `acks=1`.
    leader_only_ack_end: Cell<Offset>,
}

impl Leadership {
    #[inline]
    pub fn role(&self) -> Role {
        self.role.get()
    }

    pub fn step_down_count(&self) -> u32 {
        self.step_down_count.get()
    }

    /// Makes the replica the leader in `epoch`. `role` is one of the leaders' roles.
    pub fn lead<D: Disk>(&self, log: &Log<D>, epoch: LeaderEpoch, role: Role) {
        log.begin_epoch(epoch);
        self.set_role(log, role);
    }

    /// Treats the whole log as acknowledged, because the previous leader may have acknowledged any of its records under
    /// `acks=1`.
    pub fn inherit_leader_only_acks<D: Disk>(&self, log: &Log<D>) {
        self.leader_only_ack_end.set(log.end_offset());
    }

    /// Makes the replica a follower. Its uncommitted offsets may later hold other records, so the appends that wait for
    /// them will fail.
    pub fn follow<D: Disk>(&self, log: &Log<D>) {
        if self.role() != Role::Follower {
            self.step_down_count.update(|count| count.wrapping_add(1));
            self.high_watermark_at_step_down.set(log.high_watermark());
            self.leader_only_ack_end.take();
        }
        log.forget_empty_epoch();
        self.set_role(log, Role::Follower);
    }

    /// Stores the role, and wakes the appends that wait on the log so that they see it.
    fn set_role<D: Disk>(&self, log: &Log<D>, role: Role) {
        if self.role.replace(role) == Role::SoleReplica {
            log.note_all_compacted_below(log.compacted_below());
        }
        log.changed().notify();
    }

    /// Returns the condition for acknowledging the records below `end`. If that needs no replicas, it also remembers
    /// that records up to `end` may be acknowledged while only this leader has them.
    #[inline]
    pub fn required_offset(&self, end: Offset, needs_replicas: bool) -> RequiredOffset {
        let needs_replicas = needs_replicas && !fault_point!(AcknowledgesEarly);
        if !needs_replicas {
            self.leader_only_ack_end.update(|known| known.max(end));
        }
        RequiredOffset {
            end,
            step_down_count: self.step_down_count.get(),
            needs_replicas,
        }
    }

    /// Returns whether a record above the high watermark may have been acknowledged.
    pub fn has_uncommitted_acks<D: Disk>(&self, log: &Log<D>) -> bool {
        self.leader_only_ack_end.get() > log.high_watermark()
    }

    /// Returns the error code with which to answer an append, or `None` if the append must go on waiting.
    ///
    /// A committed record is safe whoever leads. An uncommitted record is acknowledged only while `has_lease` is true,
    /// because another replica may otherwise have become the leader without that record.
    #[inline]
    pub fn ack_status<D: Disk>(
        &self,
        log: &Log<D>,
        required: RequiredOffset,
        has_lease: impl FnOnce() -> bool,
    ) -> Option<ErrorCode> {
        // After a step-down, the log's high watermark may cover another leader's records. So the append is compared
        // with the high watermark at the first step-down after it. A second step-down overwrites that value, and the
        // append then fails even if it was committed.
        let (high_watermark, has_stepped_down) =
            match self.step_down_count.get().wrapping_sub(required.step_down_count) {
                0 => (log.high_watermark(), false),
                1 => (self.high_watermark_at_step_down.get(), true),
                _ => (Offset::NONE, true),
            };
        if high_watermark >= required.end {
            Some(ErrorCode::NONE)
        } else if has_stepped_down || !has_lease() {
            Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if !required.needs_replicas && log.local_ack_offset() >= required.end {
            Some(ErrorCode::NONE)
        } else if !log.is_online() {
            Some(ErrorCode::KAFKA_STORAGE_ERROR)
        } else {
            let lacks_replicas = required.needs_replicas && self.role() == Role::LeaderUnderMinIsr;
            lacks_replicas.then_some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND)
        }
    }
}

/// The owner of a log whose partition has no other replica. It commits every record as soon as that is stored locally.
pub struct SoleReplica;

impl SoleReplica {
    /// Makes `log` the partition's only log, and its leader in `epoch`.
    pub fn lead<D: Disk>(log: &Log<D>, epoch: LeaderEpoch) {
        log.set_owner(Rc::new(Self));
        log.begin_epoch(epoch);
        Self.log_advanced(log);
    }
}

impl<D: Disk> LogOwner<D> for SoleReplica {
    fn log_advanced(&self, log: &Log<D>) {
        log.raise_high_watermark(log.local_ack_offset());
        log.commit_share_changes(ShareVersion::MAX);
    }

    fn has_other_replicas(&self) -> bool {
        false
    }

    fn leads_with_lease(&self) -> bool {
        true
    }
}
