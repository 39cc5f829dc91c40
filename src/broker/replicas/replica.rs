//! One partition's replica on one shard, like Kafka's `Partition`. It holds the log, takes the role that the metadata
//! gives it, and decides the high watermark. `lease_checks.rs` and `handover.rs` have its methods for leases and for
//! planned changes of leader.

use std::cell::{Cell, Ref, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::activity::Activity;
use super::damage_state::DamageState;
use super::dirty_partitions::DirtyPartitions;
use super::followers::{FollowerOffsets, Followers, LeaderLogOffsets, ReplicaEnd};
use super::handover_steps::Handover;
use super::leadership::{Leadership, Role, SoleReplica};
use super::node_lease::Lease;
use super::online_replica::OnlineReplica;
use crate::metadata::controller::ReplicaReport;
use crate::metadata::{LogEnd, NodeInEpoch, Partition};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, TopicIdPartition};
use crate::runtime::env::{Disk, Lock};
use crate::storage::log::{Log, LogError, LogOwner, Storage};

/// This shard's copy of one partition, as its leader or as a follower.
pub struct Replica<D: Disk> {
    pub key: TopicIdPartition,
    broker_id: BrokerId,
    /// The log. It is `None` if it failed to open or was given up as lost, while it is being reopened, and after the
    /// replica has left the shard.
    log: RefCell<Option<Rc<Log<D>>>>,
    /// The partition's metadata, as this replica last applied it.
    state: RefCell<Partition>,
    pub(in crate::broker) leadership: Leadership,
    pub(super) damage: DamageState,
    /// The followers' progress. Only the leader of a partition with several replicas has this.
    pub(super) followers: RefCell<Option<Followers>>,
    /// The lease of this replica's node.
    pub(super) lease: Arc<Lease>,
    /// The current step of a planned change of leader.
    pub(super) handover: Cell<Handover>,
    pub(super) activity: Activity,
    /// Whether the log is about to be closed for a move to another data directory.
    pub(super) is_changing_dir: Cell<bool>,
    /// On a follower, whether its fetches are put off because its disk is full.
    pub(in crate::broker) awaits_disk_space: Cell<bool>,
    /// On a follower, the highest high watermark that the leader has sent in this leader epoch.
    leader_high_watermark: Cell<Offset>,
    /// On a follower, the leader's log start offset. The follower adopts it only up to its own high watermark.
    leader_start: Cell<Offset>,
    /// The dirty set of each replication connection that carries this partition.
    subscribers: RefCell<Vec<Weak<DirtyPartitions>>>,
    /// The lock that is held while the log is replaced or closed. [`Self::assign`] waits for it, so that a follower
    /// cannot become the leader in the middle of a truncation. `assign` does not wait for [`Self::reopen_log`].
    changing: Lock,
    /// Whether the replica has left the shard, after which its log must not be reopened.
    has_left: Cell<bool>,
}

impl<D: Disk> Replica<D> {
    /// Creates a replica, which is a follower until [`Self::assign`] gives it its role.
    pub(in crate::broker) fn new(
        key: TopicIdPartition,
        broker_id: BrokerId,
        lease: Arc<Lease>,
        log: Option<Rc<Log<D>>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            key,
            broker_id,
            log: log.into(),
            state: RefCell::default(),
            leadership: Leadership::default(),
            damage: DamageState::default(),
            followers: RefCell::default(),
            lease,
            handover: Cell::default(),
            activity: Activity::default(),
            is_changing_dir: Cell::new(false),
            awaits_disk_space: Cell::new(false),
            leader_high_watermark: Cell::default(),
            leader_start: Cell::default(),
            subscribers: RefCell::default(),
            changing: Lock::default(),
            has_left: Cell::new(false),
        })
    }

    /// Returns the partition's metadata, as this replica last applied it.
    #[inline]
    pub fn state(&self) -> Ref<'_, Partition> {
        self.state.borrow()
    }

    /// Returns the log, or `None` if it has failed, is closed or is being truncated.
    #[inline]
    pub fn log(&self) -> Option<Rc<Log<D>>> {
        self.log.borrow().clone().filter(|log| log.is_online())
    }

    /// Returns the replica together with its log, if the log is online.
    #[inline]
    pub fn online(self: &Rc<Self>) -> Option<OnlineReplica<D>> {
        Some(OnlineReplica {
            log: self.log()?,
            replica: self.clone(),
        })
    }

    /// Returns the log without checking that it is online. Unlike [`Self::log`], this reads no field of the `Log`, so
    /// it causes no CPU cache miss on one.
    #[inline]
    pub fn log_even_if_offline(&self) -> Option<Ref<'_, Rc<Log<D>>>> {
        Ref::filter_map(self.log.borrow(), Option::as_ref).ok()
    }

    /// Returns whether the replica has a log, or is about to get one back from a repair or a salvage.
    pub(in crate::broker) fn is_open_or_opening(&self) -> bool {
        self.log.borrow().is_some() || self.is_changing() || self.damage.awaits_salvage.get()
    }

    /// Records that the log, which is not open, has lost records. The next report tells the controller.
    /// `remaining_bytes` is the size of the files that are left.
    pub(in crate::broker) fn note_lost(&self, storage: &Storage<D>, remaining_bytes: u64) {
        self.damage.remaining_bytes.set(remaining_bytes);
        self.damage
            .lost_end
            .set(Some(storage.inventory.get(self.key).unwrap_or_default().end));
        storage.damage_stats.note_change();
    }

    /// Schedules a salvage, in which `LogRepairer` rewrites the log so that only its intact batches remain. The caller
    /// has checked that `partition` makes this replica the leader after an accepted loss (`docs/damage.md`). A salvage
    /// is scheduled once for each such leader epoch, if the log has lost records, is damaged, or ends too far before
    /// the partition's `resume_at` for `Log::skip_to` to fill the gap.
    pub(in crate::broker) fn note_accepted_loss(&self, partition: &Partition, storage: &Storage<D>) {
        let needs_salvage = match self.log() {
            Some(log) => log.is_damaged() || !log.can_skip_to(partition.resume_at()),
            None => self.damage.lost_end.get().is_some(),
        };
        if needs_salvage && self.state().leader_epoch != partition.leader_epoch {
            self.damage.awaits_salvage.set(true);
            storage.damage_stats.note_change();
        }
    }

    /// Closes a log whose damage cannot be repaired in place, and marks it as lost so that it is copied again from a
    /// leader. `why` goes into the log message. Does nothing if the leader epoch changes while this waits for the lock.
    pub async fn close_as_lost(&self, why: &str) {
        let epoch = self.state().leader_epoch;
        let _changing = self.changing.acquire().await;
        if let Some(log) = self.log().filter(|_| self.state().leader_epoch == epoch) {
            tracing::warn!(
                "giving up the damaged log in {}, since {why}",
                log.dir().display()
            );
            self.log.take();
            self.step_down(&log);
            log.close()
                .await
                .unwrap_or_else(|error| tracing::error!("{error}"));
            self.note_lost(log.storage(), log.size_bytes());
        }
    }

    /// Takes the log offline without touching its disk, and marks it as lost. Does nothing unless `is_still_due` holds
    /// once any other change to the log has ended. `syncs_always` says that acknowledged records are on the disk.
    pub(super) async fn give_up_with_disk(
        &self,
        storage: &Storage<D>,
        syncs_always: bool,
        is_still_due: impl Fn() -> bool,
    ) {
        let _changing = self.changing.acquire().await;
        if self.has_left.get() || self.damage.awaits_salvage.get() || !is_still_due() {
            return;
        }
        if let Some(log) = self.log.take() {
            if syncs_always {
                // Should the loss be accepted, these offsets must not be given out again.
                storage
                    .inventory
                    .update(self.key, |entry| entry.raise_end(log.local_ack_offset()));
            }
            self.step_down(&log);
            log.take_offline();
        }
        self.note_lost(storage, 0);
    }

    /// Returns whether the replica should leave the ISR, because its disk is full and the partition can go on without
    /// it. `DirMover` meanwhile makes room. If the node's other disks are full too, so are probably the other nodes.
    fn should_leave_isr(&self, log: &Log<D>, state: &Partition) -> bool {
        let is_held_up = match self.leads() {
            true => !self.leadership.has_uncommitted_acks(log),
            false => self.awaits_disk_space.get(),
        };
        log.storage().is_full_alone.get() && is_held_up && state.isr.len() > state.min_isr.into()
    }

    /// Replaces the log with the one that `reopen` returns. `reopen` is given the old log if there is one, and must
    /// close it. Does nothing if the replica has left the shard. Call [`Self::assign_again`] afterwards.
    pub(in crate::broker) async fn reopen_log(
        &self,
        reopen: impl AsyncFnOnce(Option<Rc<Log<D>>>) -> Result<Rc<Log<D>>, LogError>,
    ) -> Result<(), LogError> {
        let _changing = self.changing.acquire().await;
        if self.has_left.get() {
            return Ok(());
        }
        let old = self.log.take().inspect(|log| self.step_down(log));
        self.damage.lost_end.set(None);
        self.damage.is_reopening.set(true);
        let reopened = reopen(old).await;
        self.damage.is_reopening.set(false);
        self.set_log(reopened?);
        Ok(())
    }

    /// Makes a log that has just been opened this replica's log.
    fn set_log(&self, log: Rc<Log<D>>) {
        log.set_tiered(self.state().tiered.as_deref());
        self.log.replace(Some(log));
    }

    /// Returns whether the metadata names this replica as the leader.
    #[inline]
    pub fn leads(&self) -> bool {
        self.state().leader_broker() == self.broker_id
    }

    /// Returns whether this replica is the leader in `epoch`, and the node `follower` has a replica of the partition.
    pub fn leads_for(&self, follower: NodeId, epoch: LeaderEpoch) -> bool {
        let state = self.state();
        self.leads() && state.leader_epoch == epoch && state.has_replica_on(follower)
    }

    pub(in crate::broker) fn node(&self) -> NodeId {
        self.broker_id.split().map_or(NodeId::NONE, |(node, _)| node)
    }

    /// Returns whether the partition's metadata still assigns a replica to this shard.
    pub fn is_assigned_here(&self) -> bool {
        self.state().broker_on(self.node()) == self.broker_id
    }

    /// Returns whether the log is being truncated, reopened or closed. Such a log is offline on purpose, and has not
    /// failed.
    pub fn is_changing(&self) -> bool {
        self.changing.is_held()
    }

    /// Applies the partition's new metadata, and takes the role that it gives this replica.
    pub(in crate::broker) async fn assign(self: &Rc<Self>, partition: &Partition) {
        // Reopening a log can take minutes, and waiting for it would hold up the metadata of the node's other
        // partitions. The reopened log gets its role from `assign_again`.
        let _changing = if self.damage.is_reopening.get() {
            None
        } else {
            Some(self.changing.acquire().await)
        };
        self.take_role(partition);
    }

    /// Applies the current role to a log that has just been reopened.
    pub(in crate::broker) async fn assign_again(self: &Rc<Self>) {
        let _changing = self.changing.acquire().await;
        let partition = self.state().clone();
        self.take_role(&partition);
    }

    /// Stores the partition's new metadata, and makes the replica a leader or a follower accordingly.
    fn take_role(self: &Rc<Self>, partition: &Partition) {
        let before = self.state.replace(partition.clone());
        self.update_replication_state(&before, partition);
        let Some(log) = self.log() else { return };
        log.set_tiered(partition.tiered.as_deref());
        let role = self.role_in(partition);
        match role {
            Role::Follower => self.leadership.follow(&log),
            _ => self.leadership.lead(&log, partition.leader_epoch, role),
        }
        match role {
            Role::SoleReplica => SoleReplica::lead(&log, partition.leader_epoch),
            _ => log.set_owner(Rc::new(ReplicatedLogOwner(Rc::downgrade(self)))),
        }
        if role != Role::Follower {
            let replaces_other_leader =
                before.isr.contains(&before.leader) && before.leader != partition.leader;
            if replaces_other_leader {
                self.leadership.inherit_leader_only_acks(&log);
            }
            log.skip_to(partition.resume_at());
            log.begin_share_epoch(partition.leader_epoch);
        }
        self.advance_high_watermark(&log);
    }

    /// Discards the state that belonged to an earlier leader epoch or partition epoch, and updates a leader's list of
    /// followers. Once this replica is in the ISR, this also deletes any damaged files that its log has replaced.
    fn update_replication_state(&self, before: &Partition, partition: &Partition) {
        let mut followers = self.followers.take();
        if before.leader_epoch != partition.leader_epoch {
            followers = None;
            self.leader_high_watermark.set(Offset(0));
            self.leader_start.set(Offset(0));
        }
        if partition.isr.contains(&self.node()) {
            self.damage.remove_replaced_dir::<D>();
        }
        if before.partition_epoch != partition.partition_epoch {
            // The controller refuses a handover that was offered in an earlier partition epoch, so start again.
            self.handover.take();
        }
        let is_sole_replica = partition.replicas.len() == 1;
        if self.leads() && !is_sole_replica {
            followers.get_or_insert_default().reassign(before, partition);
            self.followers.replace(followers);
        }
    }

    /// Returns the role that this replica has in `partition`, which must be its current state.
    fn role_in(&self, partition: &Partition) -> Role {
        if !self.leads() {
            Role::Follower
        } else if partition.replicas.len() == 1 {
            Role::SoleReplica
        } else if partition.is_under_min_isr() {
            Role::LeaderUnderMinIsr
        } else {
            Role::Leader
        }
    }

    /// Takes the replica off this shard, and returns its log for the caller to close. Returns `None` if it has no log.
    /// `partition` is the partition's new metadata, if there is any.
    pub(in crate::broker) async fn leave(&self, partition: Option<&Partition>) -> Option<Rc<Log<D>>> {
        let _changing = self.changing.acquire().await;
        if let Some(partition) = partition {
            self.state.replace(partition.clone());
        }
        self.followers.take();
        self.has_left.set(true);
        self.damage.remove_replaced_dir::<D>();
        self.log.take().inspect(|log| self.step_down(log))
    }

    /// Stops leading, and so fails the appends that are not committed yet. Call it before the log is closed. A sole
    /// replica keeps its role, so that its accepted appends are still acknowledged once they are stored locally.
    fn step_down(&self, log: &Log<D>) {
        if self.leadership.role() != Role::SoleReplica {
            self.leadership.follow(log);
        }
    }

    /// Adds this partition to `dirty` from now on, whenever its log or its high watermark advances.
    pub fn subscribe(&self, dirty: &Rc<DirtyPartitions>) {
        let mut subscribers = self.subscribers.borrow_mut();
        if !subscribers
            .iter()
            .any(|known| known.as_ptr() == Rc::as_ptr(dirty))
        {
            // Forget the connections that have ended.
            subscribers.retain(|known| known.strong_count() > 0);
            subscribers.push(Rc::downgrade(dirty));
        }
    }

    pub(super) fn notify_subscribers(&self) {
        self.subscribers
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|dirty| dirty.add(self.key));
    }

    /// Raises the high watermark as far as the followers allow, or on a follower as far as the leader's, but never
    /// past what this log has stored locally. Then raises the log start offset, but never past the high watermark.
    /// A leader also commits changes of the share state. Returns whether the high watermark rose.
    fn advance_high_watermark(&self, log: &Log<D>) -> bool {
        if log.has_share_state()
            && let Some(followers) = &*self.followers.borrow()
        {
            log.commit_share_changes(followers.share_commit_limit(&self.state()));
        }
        let limit = match &*self.followers.borrow() {
            Some(followers) => followers.high_watermark_limit(&self.state()),
            None => self.leader_high_watermark.get(),
        };
        let has_risen = log.raise_high_watermark(limit);
        let state = self.state();
        let expired_below = state
            .tiered
            .as_ref()
            .map_or(Offset(0), |tiered| tiered.extent.base);
        let start = self
            .leader_start
            .get()
            .max(state.deleted_below)
            .max(expired_below);
        log.raise_start(start.min(log.high_watermark()));
        has_risen
    }

    /// On the leader, records the offsets from a follower's replica fetch, and raises the high watermark if they allow
    /// it. Returns whether the follower can now join the ISR, which the caller must report to the controller.
    pub fn record_follower_offsets(
        &self,
        log: &Log<D>,
        node: NodeInEpoch,
        is_live: bool,
        progress: FollowerOffsets,
    ) -> bool {
        let leader = LeaderLogOffsets {
            start: log.start_offset(),
            epoch_start: log.epoch_start(),
            high_watermark: log.high_watermark(),
            share_version_needed_in_isr: log.share_version_needed_in_isr(),
            end: replica_end(log),
        };
        let start_before = self.lowest_start(log);
        let joins_isr = self.followers.borrow_mut().as_mut().is_some_and(|followers| {
            let joins_isr = followers.record_offsets(node, is_live, progress, &self.state(), leader);
            log.note_all_compacted_below(
                followers
                    .all_compacted_below()
                    .unwrap_or_default()
                    .min(log.compacted_below()),
            );
            joins_isr
        });
        if self.advance_high_watermark(log) {
            self.notify_subscribers();
        } else if self.lowest_start(log) != start_before {
            // A DeleteRecords request may be waiting for the lowest start offset to rise.
            log.changed().notify();
        }
        joins_isr
    }

    /// Returns whether replication to `node` may be throttled, which is the case while a reassignment is copying the
    /// log to that node. A follower that the high watermark already waits for is exempt, since throttling it would slow
    /// producers down.
    pub fn may_throttle(&self, node: NodeId) -> bool {
        let state = self.state();
        state.is_new_replica_catching_up(node)
            && !self
                .followers
                .borrow()
                .as_ref()
                .is_some_and(|followers| followers.is_awaited(node, &state))
    }

    /// On the leader, returns whether the log that the follower on `node` last reported can be read from `offset`.
    pub fn follower_holds(&self, node: NodeId, offset: Offset) -> bool {
        self.followers
            .borrow()
            .as_ref()
            .is_some_and(|followers| followers.holds(node, offset))
    }

    /// Returns the lowest log start offset in the ISR, which DeleteRecords calls the low watermark.
    pub fn lowest_start(&self, log: &Log<D>) -> Offset {
        let followers_start = self
            .followers
            .borrow()
            .as_ref()
            .and_then(|followers| followers.lowest_start(&self.state()));
        followers_start.map_or(log.start_offset(), |start| start.min(log.start_offset()))
    }

    /// On a follower, adopts the leader's log start offset and high watermark. Call this only when `log` is known to be
    /// a prefix of the leader's, or records that have diverged would count as committed.
    pub fn record_leader_offsets(&self, log: &Log<D>, start: Offset, high_watermark: Offset) {
        self.leader_start.set(start);
        self.leader_high_watermark
            .update(|known| known.max(high_watermark));
        self.advance_high_watermark(log);
    }

    /// On a follower in `epoch`, replaces `log` with the log that `replace` returns, such as a truncated one.
    ///
    /// Does nothing if the leader epoch has changed or the log has been replaced meanwhile. After a leader restarts,
    /// the follower can briefly have two connections to it, and the task of the other connection may have replaced the
    /// log.
    pub async fn replace_log(
        self: &Rc<Self>,
        (log, epoch): (&Rc<Log<D>>, LeaderEpoch),
        replace: impl AsyncFnOnce(&Log<D>) -> Result<Rc<Log<D>>, LogError>,
    ) {
        let _changing = self.changing.acquire().await;
        let is_current = |old: &Rc<Log<D>>| Rc::ptr_eq(old, log) && self.state().leader_epoch == epoch;
        let Some(old) = self.log().filter(is_current) else {
            return;
        };
        match Box::pin(replace(&old)).await {
            Ok(new) => {
                new.set_owner(Rc::new(ReplicatedLogOwner(Rc::downgrade(self))));
                self.set_log(new);
            }
            Err(error) if error.is_damage() => {
                tracing::error!("{error}; the partition is copied from its leader again");
                self.log.take();
                self.note_lost(old.storage(), old.size_bytes());
            }
            Err(error) => tracing::error!(
                "{error}; the partition in {} is offline until a restart",
                old.dir().display()
            ),
        }
    }

    /// Returns whether the log has lost records, in which case it is not open.
    pub(in crate::broker) fn is_lost(&self) -> bool {
        self.damage.lost_end.get().is_some()
    }

    /// Returns the report that the controller needs about this replica, or `None` if the partition's metadata needs no
    /// change. There is also no report while the log is being replaced or awaits a salvage, or after the replica has
    /// moved away.
    ///
    /// `replication/reports.rs` calls this periodically. On a leader it also proposes to remove the followers that have
    /// lagged for `max_lag` from the ISR, and raises the high watermark if a slow joining follower was holding it back.
    pub fn report_for_controller(&self, now: Instant, max_lag: Duration) -> Option<ReplicaReport> {
        let state = self.state();
        let node = self.node();
        let log = self.log();
        if self.changing.is_held() || self.damage.awaits_salvage.get() || !self.is_assigned_here() {
            return None;
        }
        let is_unusable = log.as_ref().is_none_or(|log| self.should_leave_isr(log, &state));
        let has_failed = is_unusable && state.is_electable(node) && state.replicas.len() > 1;
        let mut report = ReplicaReport {
            has_failed,
            ..ReplicaReport::default()
        };
        self.damage
            .add_to_report(node, &state, log.as_deref(), &mut report);
        if let (Some(log), Some(followers)) = (&log, &mut *self.followers.borrow_mut()) {
            report.new_isr = followers.propose_isr(&state, replica_end(log), now, max_lag);
        }
        report.hands_over_to = self.handover.get().offered_to().unwrap_or(NodeId::NONE);
        if state.replicas.len() > 1 && log.as_ref().is_some_and(|log| self.advance_high_watermark(log)) {
            self.notify_subscribers();
        }
        if !state.has_leader() {
            report.log_end = Some(self.log_end(log.as_deref())).filter(|end| !state.log_ends.contains(end));
        }
        let TopicIdPartition { topic_id, index } = self.key;
        let leader_epoch = state.leader_epoch;
        let partition_epoch = state.partition_epoch;
        (report != ReplicaReport::default()).then_some(ReplicaReport {
            topic_id,
            index,
            leader_epoch,
            partition_epoch,
            ..report
        })
    }

    /// Describes the end of the log, so that the replicas of a partition without a leader can be compared.
    fn log_end(&self, log: Option<&Log<D>>) -> LogEnd {
        let node = self.node();
        match log {
            Some(log) => LogEnd {
                node,
                epoch: log.last_epoch(),
                offset: log.end_offset(),
                size_bytes: log.size_bytes(),
                share_version: log.stored_share_version(),
            },
            None => {
                let size_bytes = self.damage.remaining_bytes.get();
                LogEnd {
                    node,
                    epoch: LeaderEpoch::NONE,
                    offset: Offset::NONE,
                    size_bytes,
                    ..LogEnd::default()
                }
            }
        }
    }
}

fn replica_end<D: Disk>(log: &Log<D>) -> ReplicaEnd {
    ReplicaEnd {
        offset: log.end_offset(),
        share_version: log.share_version(),
    }
}

/// The owner of a log whose partition has several replicas. When the log advances, it lets the replica decide the high
/// watermark, which also depends on the other replicas.
struct ReplicatedLogOwner<D: Disk>(Weak<Replica<D>>);

impl<D: Disk> LogOwner<D> for ReplicatedLogOwner<D> {
    fn log_advanced(&self, _: &Log<D>) {
        let Some(replica) = self.0.upgrade() else { return };
        // A replica that has left the shard has no log any more, and must not raise its high watermark.
        if let Some(log) = replica.log() {
            replica.advance_high_watermark(&log);
        }
        replica.notify_subscribers();
    }

    fn has_other_replicas(&self) -> bool {
        true
    }

    fn leads_with_lease(&self) -> bool {
        (self.0.upgrade()).is_some_and(|replica| replica.leads() && replica.has_lease())
    }
}
