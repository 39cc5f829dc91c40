//! One partition on one shard: its log, and what it does for the other replicas.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::followers::{Followers, Marks, Progress};
use super::handover_steps::Handover;
use super::health::Health;
use super::leadership::{Leadership, Role, SoleReplica};
use super::node_lease::Lease;
use super::online_replica::OnlineReplica;
use crate::metadata::controller::ReplicaReport;
use crate::metadata::{LogEnd, NodeInEpoch, Partition};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, Uuid};
use crate::runtime::env::{Disk, Lock, Signal};
use crate::storage::log::{Log, LogError, LogOwner, Storage};

/// A topic's id and a partition's index.
pub type PartitionKey = (Uuid, u32);

/// The partitions that a connection between two replicas should look at again.
#[derive(Default)]
pub struct Agenda {
    keys: RefCell<BTreeSet<PartitionKey>>,
    pub filled: Signal,
}

impl Agenda {
    pub fn add(&self, key: PartitionKey) {
        if self.keys.borrow_mut().insert(key) {
            self.filled.notify();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.borrow().is_empty()
    }

    pub fn take(&self) -> BTreeSet<PartitionKey> {
        self.keys.take()
    }
}

pub struct Replica<D: Disk> {
    pub key: PartitionKey,
    broker_id: BrokerId,
    /// `None` if it failed to open, and once it has left the shard.
    log: RefCell<Option<Rc<Log<D>>>>,
    state: RefCell<Partition>,
    pub(in crate::broker) leadership: Leadership,
    pub(in crate::broker) health: Health,
    /// Of a leader that has any.
    pub(in crate::broker) followers: RefCell<Option<Followers>>,
    /// Its node's.
    pub(in crate::broker) lease: Arc<Lease>,
    pub(in crate::broker) handover: Cell<Handover>,
    /// A follower's latest word on its leader's high watermark.
    leader_committed: Cell<Offset>,
    /// And on its leader's start, which it takes as far as its own high watermark has come.
    leader_start: Cell<Offset>,
    /// One for each connection that carries the partition.
    agendas: RefCell<Vec<Weak<Agenda>>>,
    /// Held while the log is replaced or closed, during which the role must not change.
    changing: Lock,
    has_left: Cell<bool>,
}

impl<D: Disk> Replica<D> {
    pub(in crate::broker) fn new(
        key: PartitionKey,
        broker_id: BrokerId,
        lease: Arc<Lease>,
        log: Option<Rc<Log<D>>>,
    ) -> Rc<Self> {
        let (state, followers, leader_committed, leader_start, agendas, changing) = Default::default();
        Rc::new(Self {
            key,
            broker_id,
            log: log.into(),
            state,
            leadership: Leadership::default(),
            health: Health::default(),
            followers,
            lease,
            handover: Cell::default(),
            leader_committed,
            leader_start,
            agendas,
            changing,
            has_left: Cell::new(false),
        })
    }

    #[inline]
    pub fn state(&self) -> Ref<'_, Partition> {
        self.state.borrow()
    }

    /// The log, unless it has failed or is being cut.
    #[inline]
    pub fn log(&self) -> Option<Rc<Log<D>>> {
        self.log.borrow().clone().filter(|log| log.is_online())
    }

    #[inline]
    pub fn online(self: &Rc<Self>) -> Option<OnlineReplica<D>> {
        Some(OnlineReplica { log: self.log()?, replica: self.clone() })
    }

    /// Unlike [`Self::log`], it does not touch the log's memory.
    #[inline]
    pub fn log_even_if_offline(&self) -> Option<Ref<'_, Rc<Log<D>>>> {
        Ref::filter_map(self.log.borrow(), Option::as_ref).ok()
    }

    pub(in crate::broker) fn is_open_or_opening(&self) -> bool {
        self.log.borrow().is_some() || self.is_changing() || self.health.awaits_salvage.get()
    }

    /// The log, which is not open, has lost records.
    pub(in crate::broker) fn note_lost(&self, storage: &Storage<D>, remaining_bytes: u64) {
        self.health.remaining_bytes.set(remaining_bytes);
        self.health.lost_end.set(Some(storage.inventory.get(self.key).unwrap_or_default().end));
        storage.damage_stats.note_change();
    }

    /// Has the log salvaged if it needs that, the first time that `partition` names it the leader after a loss.
    pub(in crate::broker) fn note_accepted_loss(&self, partition: &Partition, storage: &Storage<D>) {
        let needs_it = match self.log() {
            Some(log) => log.is_damaged() || !log.can_skip_to(partition.resume_at()),
            None => self.health.lost_end.get().is_some(),
        };
        if needs_it && self.state().leader_epoch != partition.leader_epoch {
            self.health.awaits_salvage.set(true);
            storage.damage_stats.note_change();
        }
    }

    /// Closes a log whose damage cannot be repaired in place, so that it is copied afresh.
    pub async fn give_up_log(&self, why: &str) {
        let epoch = self.state().leader_epoch;
        let _changing = self.changing.acquire().await;
        if let Some(log) = self.log().filter(|_| self.state().leader_epoch == epoch) {
            tracing::warn!("giving up the damaged log in {}, since {why}", log.dir().display());
            self.log.take();
            self.step_down(&log);
            log.close().await.unwrap_or_else(|error| tracing::error!("{error}"));
            self.note_lost(log.storage(), log.size_bytes());
        }
    }

    /// Hands the log, if it is open, to `reopen`, and takes the one that comes back.
    pub(in crate::broker) async fn reopen_log(
        &self,
        reopen: impl AsyncFnOnce(Option<Rc<Log<D>>>) -> Result<Rc<Log<D>>, LogError>,
    ) -> Result<(), LogError> {
        let _changing = self.changing.acquire().await;
        if self.has_left.get() {
            return Ok(());
        }
        let old = self.log.take().inspect(|log| self.step_down(log));
        self.health.lost_end.set(None);
        self.health.is_reopening.set(true);
        let reopened = reopen(old).await;
        self.health.is_reopening.set(false);
        self.log.replace(Some(reopened?));
        Ok(())
    }

    #[inline]
    pub fn leads(&self) -> bool {
        self.state().leader_broker() == self.broker_id
    }

    /// Whether it leads in `epoch`, with a replica on the node `follower`.
    pub fn leads_for(&self, follower: NodeId, epoch: LeaderEpoch) -> bool {
        let state = self.state();
        self.leads() && state.leader_epoch == epoch && state.has_replica_on(follower)
    }

    pub(in crate::broker) fn node(&self) -> NodeId {
        self.broker_id.split().map_or(NodeId::NONE, |(node, _)| node)
    }

    /// Whether the partition's state still puts a replica on this shard.
    pub fn is_here(&self) -> bool {
        self.state().broker_on(self.node()) == self.broker_id
    }

    /// Whether its log is being cut or closed, and so is not offline for a fault.
    pub fn is_changing(&self) -> bool {
        self.changing.is_held()
    }

    /// Takes the role that `partition` gives it.
    pub(in crate::broker) async fn assign(self: &Rc<Self>, partition: &Partition) {
        // The node's other partitions must not wait for a log that is being reopened. It gets its role afterwards.
        let _changing =
            if self.health.is_reopening.get() { None } else { Some(self.changing.acquire().await) };
        self.take_role(partition);
    }

    /// Gives a log that has been opened again its role.
    pub(in crate::broker) async fn assign_again(self: &Rc<Self>) {
        let _changing = self.changing.acquire().await;
        let partition = self.state().clone();
        self.take_role(&partition);
    }

    fn take_role(self: &Rc<Self>, partition: &Partition) {
        let before = self.state.replace(partition.clone());
        let is_alone = partition.replicas.len() == 1;
        let mut followers = self.followers.take();
        if before.leader_epoch != partition.leader_epoch {
            followers = None;
            self.leader_committed.set(Offset(0));
            self.leader_start.set(Offset(0));
        }
        if partition.isr.contains(&self.node()) {
            self.health.remove_replaced_dir::<D>();
        }
        if before.partition_epoch != partition.partition_epoch {
            // The controller now refuses any offer that was made in the earlier state.
            self.handover.take();
        }
        if self.leads() && !is_alone {
            followers.get_or_insert_default().reassign(&before, partition);
            self.followers.replace(followers);
        }
        let Some(log) = self.log() else { return };
        let role = match self.leads() {
            true if is_alone => Role::Alone,
            true if partition.is_under_min_isr() => Role::ShortLeader,
            true => Role::Leader,
            false => Role::Follower,
        };
        match role {
            Role::Follower => self.leadership.follow(&log),
            _ => self.leadership.lead(&log, partition.leader_epoch, role),
        }
        match role {
            Role::Alone => SoleReplica::lead(&log, partition.leader_epoch),
            _ => log.set_owner(Rc::new(OneOfSeveral(Rc::downgrade(self)))),
        }
        if role != Role::Follower {
            if before.isr.contains(&before.leader) && before.leader != partition.leader {
                self.leadership.inherit_promises(&log);
            }
            log.skip_to(partition.resume_at());
        }
        self.commit(&log);
    }

    /// Gives up the log, with the partition's new state if it has one. `None` means that it has failed.
    pub(in crate::broker) async fn leave(&self, partition: Option<&Partition>) -> Option<Rc<Log<D>>> {
        let _changing = self.changing.acquire().await;
        if let Some(partition) = partition {
            self.state.replace(partition.clone());
        }
        self.followers.take();
        self.has_left.set(true);
        self.health.remove_replaced_dir::<D>();
        self.log.take().inspect(|log| self.step_down(log))
    }

    /// A lone log finishes the appends that it has accepted.
    fn step_down(&self, log: &Log<D>) {
        if self.leadership.role() != Role::Alone {
            self.leadership.follow(log);
        }
    }

    /// Puts the partition on `agenda` whenever its log or its high watermark moves.
    pub fn listen(&self, agenda: &Rc<Agenda>) {
        let mut agendas = self.agendas.borrow_mut();
        if !agendas.iter().any(|known| known.as_ptr() == Rc::as_ptr(agenda)) {
            agendas.retain(|known| known.strong_count() > 0);
            agendas.push(Rc::downgrade(agenda));
        }
    }

    fn tell_agendas(&self) {
        self.agendas.borrow().iter().filter_map(Weak::upgrade).for_each(|agenda| agenda.add(self.key));
    }

    /// Raises the high watermark if it may, and says whether it did.
    fn commit(&self, log: &Log<D>) -> bool {
        let allowed = self.followers.borrow().as_ref().map(|followers| followers.committable(&self.state()));
        let has_risen = log.raise_high_watermark(allowed.unwrap_or(self.leader_committed.get()));
        let start = self.leader_start.get().max(self.state().deleted_below);
        log.raise_start(start.min(log.high_watermark()));
        has_risen
    }

    /// As the leader, takes a follower's report. It says whether the controller should hear of it.
    pub fn hear_follower(&self, log: &Log<D>, node: NodeInEpoch, is_live: bool, progress: Progress) -> bool {
        let own = Marks {
            start: log.start_offset(),
            epoch_start: log.epoch_start(),
            high_watermark: log.high_watermark(),
            end: log.end_offset(),
        };
        let start_before = self.lowest_start(log);
        let is_news = self.followers.borrow_mut().as_mut().is_some_and(|followers| {
            let is_news = followers.hear(node, is_live, progress, &self.state(), own);
            log.note_all_compacted_below(
                followers.all_clean_below().unwrap_or_default().min(log.clean_below()),
            );
            is_news
        });
        if self.commit(log) {
            self.tell_agendas();
        } else if self.lowest_start(log) != start_before {
            log.progress().notify();
        }
        is_news
    }

    /// Whether `node` is being filled by a reassignment, and nothing waits for it.
    pub fn may_throttle(&self, node: NodeId) -> bool {
        let state = self.state();
        state.is_new_replica_catching_up(node)
            && !self.followers.borrow().as_ref().is_some_and(|it| it.is_awaited(node, &state))
    }

    /// As the leader, whether the follower on `node` has last reported a log that can be read from `offset`.
    pub fn follower_holds(&self, node: NodeId, offset: Offset) -> bool {
        self.followers.borrow().as_ref().is_some_and(|followers| followers.holds(node, offset))
    }

    /// The lowest start offset among the replicas that are in sync.
    pub fn lowest_start(&self, log: &Log<D>) -> Offset {
        let of_followers = self.followers.borrow().as_ref().and_then(|it| it.lowest_start(&self.state()));
        of_followers.map_or(log.start_offset(), |start| start.min(log.start_offset()))
    }

    /// As a follower whose log is known to be a prefix of the leader's, takes its start and high watermark.
    pub fn hear_leader(&self, log: &Log<D>, start: Offset, committed: Offset) {
        self.leader_start.set(start);
        self.leader_committed.update(|known| known.max(committed));
        self.commit(log);
    }

    /// As a follower in `epoch`, swaps `log` for what `replace` makes of it. Nothing happens if it has been swapped
    /// meanwhile, as by a connection to the leader's earlier run that has yet to end.
    pub async fn replace_log(
        self: &Rc<Self>,
        (log, epoch): (&Rc<Log<D>>, LeaderEpoch),
        replace: impl AsyncFnOnce(&Log<D>) -> Result<Rc<Log<D>>, LogError>,
    ) {
        let _changing = self.changing.acquire().await;
        let is_current = |old: &Rc<Log<D>>| Rc::ptr_eq(old, log) && self.state().leader_epoch == epoch;
        let Some(old) = self.log().filter(is_current) else { return };
        match Box::pin(replace(&old)).await {
            Ok(new) => {
                new.set_owner(Rc::new(OneOfSeveral(Rc::downgrade(self))));
                self.log.replace(Some(new));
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

    /// Whether the log has lost records, and so is not open.
    pub(in crate::broker) fn is_lost(&self) -> bool {
        self.health.lost_end.get().is_some()
    }

    /// What the controller should hear of this replica, if anything.
    pub fn review(&self, now: Instant, max_lag: Duration) -> Option<ReplicaReport> {
        let state = self.state();
        let node = self.node();
        let log = self.log();
        if self.changing.is_held() || self.health.awaits_salvage.get() || !self.is_here() {
            return None;
        }
        let has_failed = log.is_none() && state.is_electable(node) && state.replicas.len() > 1;
        let mut report = ReplicaReport { has_failed, ..ReplicaReport::default() };
        self.health.review(node, &state, log.as_deref(), &mut report);
        if let (Some(log), Some(followers)) = (&log, &mut *self.followers.borrow_mut()) {
            report.new_isr = followers.review(&state, log.end_offset(), now, max_lag);
        }
        report.hands_over_to = self.handover.get().offered_to().unwrap_or(NodeId::NONE);
        if state.replicas.len() > 1 && log.as_ref().is_some_and(|log| self.commit(log)) {
            self.tell_agendas();
        }
        if !state.has_leader() {
            let size_bytes = log.as_ref().map_or(self.health.remaining_bytes.get(), |log| log.size_bytes());
            let (epoch, offset) =
                log.map_or((LeaderEpoch::NONE, Offset::NONE), |log| (log.last_epoch(), log.end_offset()));
            report.log_end =
                Some(LogEnd { node, epoch, offset, size_bytes }).filter(|end| !state.log_ends.contains(end));
        }
        let (topic_id, index) = self.key;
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
}

/// Owns the log of a partition that has other replicas, which then have a say in the high watermark.
struct OneOfSeveral<D: Disk>(Weak<Replica<D>>);

impl<D: Disk> LogOwner<D> for OneOfSeveral<D> {
    fn log_advanced(&self, _: &Log<D>) {
        let Some(replica) = self.0.upgrade() else { return };
        // A replica that has left the shard has given up its log, and commits nothing more.
        if let Some(log) = replica.log() {
            replica.commit(&log);
        }
        replica.tell_agendas();
    }

    fn has_other_replicas(&self) -> bool {
        true
    }
}
