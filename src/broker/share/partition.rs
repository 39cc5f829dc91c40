//! One share group in one partition, for as long as this shard leads that in one leader epoch and with one open log.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::fetch_queue::FetchQueue;
use super::partitions::ShareSettings;
use crate::broker::replicas::{OnlineReplica, RequiredShareVersion, Role};
use crate::coordinator::share::Deliveries;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::{Env, race};
use crate::storage::delivery_state::StoredState;

/// How long a change may wait for followers. Clients give a request up after 30 seconds.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct SharePartition<E: Env> {
    pub group: Rc<str>,
    pub leader: OnlineReplica<E>,
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) state_epoch: i64,
    /// Whether `share.auto.offset.reset` has been applied. Nothing is acquired before that.
    pub(super) is_started: Cell<bool>,
    /// Change this only through `SharePartitions::update`.
    pub(super) deliveries: RefCell<Deliveries>,
    pub(super) fetches: FetchQueue,
    /// Whether a task is writing the dead letters, or is about to.
    pub(super) has_dead_letter_writer: Cell<bool>,
    /// Whether the group's state in the partition has been reset or deleted.
    is_replaced: Cell<bool>,
}

impl<E: Env> SharePartition<E> {
    /// Loads a group's state from the log. Returns `None` if there is none that can be read.
    pub(super) fn load(leader: OnlineReplica<E>, group: &str) -> Option<Self> {
        let entry = leader.log.share_state(group)?;
        let stored = StoredState::decode(&entry.value).ok()?;
        let valid_below = entry.valid_below.min(leader.log.end_offset());
        let leader_epoch = leader.replica.state().leader_epoch;
        Some(Self {
            group: group.into(),
            leader,
            leader_epoch,
            state_epoch: stored.state_epoch,
            is_started: stored.is_started.into(),
            deliveries: Deliveries::from_stored(&stored, valid_below).into(),
            fetches: FetchQueue::default(),
            has_dead_letter_writer: Cell::new(false),
            is_replaced: Cell::new(false),
        })
    }

    /// Returns whether this is still the group's state. Once it is not, it never is again, and must not be stored.
    pub fn is_current(&self) -> bool {
        let OnlineReplica { replica, log } = &self.leader;
        !self.is_replaced.get()
            && replica
                .log_even_if_offline()
                .is_some_and(|open| Rc::ptr_eq(&open, log))
            && log.is_online()
            && replica.state().leader_epoch == self.leader_epoch
            && self.leader.role() != Role::Follower
    }

    pub fn is_started(&self) -> bool {
        self.is_started.get()
    }

    pub fn start_offset(&self) -> Offset {
        self.deliveries.borrow().start_offset()
    }

    /// Returns whether records may be handed out. They are not while their acknowledgements would fail, for lack of
    /// replicas or because the leader is about to change. That would only use up their deliveries.
    pub fn may_acquire(&self) -> bool {
        let replica = &self.leader.replica;
        self.is_current()
            && self.leader.role() != Role::LeaderUnderMinIsr
            && !replica.refuses_producers()
            && replica.has_lease()
    }

    /// Returns the offsets that hold the next `max_records` available records, if there are any.
    pub fn offsets_to_read(&self, max_records: i64, settings: &ShareSettings) -> Option<Range<Offset>> {
        if !self.is_started() {
            return None;
        }
        let readable_end = match settings.reads_committed {
            true => self.leader.log.last_stable_offset(),
            false => self.leader.log.high_watermark(),
        };
        (self.deliveries.borrow()).offsets_to_read(max_records, readable_end, &settings.rules)
    }

    pub(super) fn has_dead_letters(&self) -> bool {
        self.deliveries.borrow().dead_letters().next().is_some()
    }

    pub(super) fn mark_replaced(&self) {
        self.is_replaced.set(true);
        self.fetches.wake_first();
    }

    /// Puts the deliveries into the log's share state if they have changed. After a failure, the next call tries again.
    pub(super) fn store(&self) -> Result<(), ApiError> {
        let mut deliveries = self.deliveries.borrow_mut();
        if deliveries.needs_storing {
            put_state(&self.leader, &self.group, &deliveries.to_stored(self.state_epoch))?;
            deliveries.needs_storing = false;
        }
        Ok(())
    }
}

pub(super) fn put_state<E: Env>(
    leader: &OnlineReplica<E>,
    group: &str,
    state: &StoredState,
) -> Result<RequiredShareVersion, ApiError> {
    let mut value = Vec::with_capacity(64);
    state.encode(&mut value);
    leader.put_share_state(group, &value)
}

/// Waits until the changes up to `version` are committed. As with a produce, a sole replica never times out.
pub async fn until_committed<E: Env>(
    leader: &OnlineReplica<E>,
    version: RequiredShareVersion,
) -> Result<(), ErrorCode> {
    let committed = leader.until_share_committed(version);
    if leader.role() == Role::SoleReplica {
        return committed.await;
    }
    (race(committed, E::sleep(COMMIT_TIMEOUT)).await).unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT))
}
