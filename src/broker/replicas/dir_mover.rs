//! Moves a shard's replicas between the node's data directories, one at a time and while they are in use.
//!
//! A move is asked for by AlterReplicaLogDirs, or begins because a directory is being drained or is short of space. The
//! log's files are copied, the log is closed for the last bytes, and the copy is opened. Storing the copy's directory in
//! the inventory commits the move. Until then a crash leaves the replica where it was.

use std::rc::Rc;
use std::time::Duration;

use super::online_replica::OnlineReplica;
use super::replica_manager::ReplicaManager;
use super::shard_disks::MoveProgress;
use crate::broker::replication::Throttle;
use crate::broker::state::Phase;
use crate::config::{DirUsage, Fsync};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{Env, race};
use crate::storage::dirs::{DataDir, DirIndex, Home};
use crate::storage::log::{Log, LogCopy, LogError, remove_partition_dirs};

/// The pause before the next look for a replica to move.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
const THROTTLE_PAUSE: Duration = Duration::from_millis(10);
/// The log is closed for the rest of the copy once a round has had to copy less than this.
const LAST_ROUND_BYTES: usize = 16 << 20;
/// How long a leader refuses producers so that its last appends are committed before its log is closed. They would fail
/// otherwise, and a producer without idempotence would store them twice.
const MAX_COMMIT_WAIT: Duration = Duration::from_secs(1);
/// With less free space than this, a log may be unable to write its last batches and close.
const MIN_FREE_BYTES_TO_CLOSE: u64 = 1 << 20;

/// Why a replica whose log has been closed for a move cannot use the copy.
enum SwitchError {
    /// The inventory still names the old directory, so the old log can be opened again.
    NotMoved(LogError),
    /// The next start may find either directory in the inventory, so both copies must stay as they are.
    Undecided(LogError),
}

/// The background task that moves replicas between data directories.
pub struct DirMover<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
    throttle: Throttle,
}

impl<'a, E: Env> DirMover<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self {
            replicas,
            throttle: Throttle::default(),
        }
    }

    /// Runs until the shard stops.
    pub async fn run(self) {
        let ReplicaManager { disks, lifecycle, .. } = self.replicas;
        lifecycle.reached(Phase::Serving).await;
        while disks.storages.len() > 1 && !lifecycle.is_stopping() {
            if let Some((moving, to)) = self.next_requested().or_else(|| self.plan_evacuation()) {
                if Box::pin(self.move_replica(&moving, disks.dirs.get(to))).await {
                    continue;
                }
                race(E::sleep(IDLE_PAUSE), lifecycle.reached(Phase::Stopping)).await;
            } else {
                self.give_up_replica_on_full_disk().await;
                let requested = disks.move_requested.until(|| self.next_requested().is_some());
                race(
                    race(requested, E::sleep(IDLE_PAUSE)),
                    lifecycle.reached(Phase::Stopping),
                )
                .await;
            }
        }
    }

    /// Returns whether a directory is so full that its logs may be unable to close.
    fn is_out_of_space(&self, dir: DirIndex) -> bool {
        let space = self.replicas.disks.dirs.placement().space(dir);
        space.is_some_and(|space| space.free_bytes < MIN_FREE_BYTES_TO_CLOSE)
    }

    /// Returns this shard's replica of a partition, if it can be copied now.
    fn movable(&self, key: TopicIdPartition) -> Option<OnlineReplica<E>> {
        let moving = self.replicas.topics().replica(key)?.online()?;
        let can_copy = !moving.replica.is_changing() && !moving.log.is_damaged();
        (can_copy && !self.is_out_of_space(moving.log.storage().dir)).then_some(moving)
    }

    /// Returns a replica whose move has been asked for, and its destination.
    fn next_requested(&self) -> Option<(OnlineReplica<E>, DirIndex)> {
        let moves = self.replicas.disks.dirs.placement().moves().into_iter();
        let mut possible = moves.filter_map(|(key, to)| Some((self.movable(key)?, to)));
        possible.find(|(moving, to)| moving.log.storage().dir != *to)
    }

    /// Chooses the largest replica that should leave its directory and fits into another, and records its move.
    fn plan_evacuation(&self) -> Option<(OnlineReplica<E>, DirIndex)> {
        let dirs = &self.replicas.disks.dirs;
        dirs.online().find_map(|from| {
            let is_draining = from.usage == DirUsage::Draining;
            if !is_draining && !dirs.placement().is_short_of_space(from.index) {
                return None;
            }
            let (to, room_bytes) = dirs.roomiest_besides(from.index)?;
            let is_worth_moving = |log: &Rc<Log<E>>| {
                log.storage().dir == from.index
                    && (is_draining || log.size_bytes() > 0)
                    && log.size_bytes() < room_bytes
            };
            let logs = self.replicas.logs().into_iter().filter(is_worth_moving);
            let movable = logs.filter_map(|log| self.movable(log.id().key()));
            let moving = movable.max_by_key(|moving| moving.log.size_bytes())?;
            dirs.placement()
                .request_move(moving.replica.key, to, moving.log.size_bytes());
            Some((moving, to))
        })
    }

    /// Gives up one follower on a disk that something else has filled to the last byte, so that it is copied from its
    /// leader to another disk. Its files stay until that copy is in sync. The disk with the metadata is left alone,
    /// since the copy could not begin until the inventory on that disk has been stored.
    async fn give_up_replica_on_full_disk(&self) {
        let dirs = &self.replicas.disks.dirs;
        for from in dirs
            .online()
            .filter(|dir| !dir.holds_metadata && self.is_out_of_space(dir.index))
        {
            let Some((_, room_bytes)) = dirs.roomiest_besides(from.index) else {
                continue;
            };
            let can_give_up = |it: &OnlineReplica<E>| {
                it.log.storage().dir == from.index
                    && it.log.size_bytes() < room_bytes
                    && self.replicas.can_copy_again(&it.replica.state())
            };
            let found = (self.replicas.topics().replicas())
                .filter_map(|it| it.online())
                .find(can_give_up);
            if let Some(found) = found {
                tracing::warn!("giving up {}, since its disk is full", found.log.dir().display());
                let syncs_always = self.replicas.config.fsync == Fsync::Always;
                let storage = &self.replicas.storage;
                found
                    .replica
                    .give_up_with_disk(storage, syncs_always, || can_give_up(&found))
                    .await;
            }
        }
    }

    /// Moves a replica, and returns whether it has. A move that was only interrupted stays requested, and one that has
    /// failed does not.
    async fn move_replica(&self, moving: &OnlineReplica<E>, to: &DataDir) -> bool {
        let disks = &self.replicas.disks;
        let key = moving.replica.key;
        let (from_path, to_path) = (moving.log.dir().display(), to.path.display());
        tracing::info!(partition = %from_path, to = %to_path, "moving a replica to another data directory");
        let outcome = match self.copy_in_rounds(moving, to).await {
            Ok(Some(copy)) => self.switch(moving, copy, to).await,
            // The log was closed or replaced during the copy, which may have taken its files away.
            Err(_) if !moving.log.is_online() => Ok(false),
            other => other.map(|_| false),
        };
        disks.move_progress.set(None);
        match outcome {
            Ok(true) => {
                tracing::info!(partition = %from_path, to = %to_path, "moved a replica");
                return true;
            }
            Ok(false) | Err(LogError::Offline) => {}
            Err(error) => {
                tracing::error!("{error}; the move of {from_path} to {to_path} is cancelled");
                if disks.dirs.placement().move_of(key) == Some(to.index) {
                    disks.dirs.placement().cancel_move(key);
                }
                disks.update_inventory(key);
            }
        }
        false
    }

    /// Returns whether the move is still wanted, and the replica still has the log that is being copied.
    fn may_go_on(&self, moving: &OnlineReplica<E>, copy: &LogCopy<E>, to: &DataDir) -> bool {
        let key = moving.replica.key;
        let is_wanted = self.replicas.disks.dirs.placement().move_of(key) == Some(to.index);
        is_wanted
            && !self.replicas.lifecycle.is_stopping()
            && !copy.is_outdated()
            && self
                .movable(key)
                .is_some_and(|now| Rc::ptr_eq(&now.log, &moving.log))
    }

    /// Copies the open log until little is left. Returns `None` if the move is interrupted.
    async fn copy_in_rounds(
        &self,
        moving: &OnlineReplica<E>,
        to: &DataDir,
    ) -> Result<Option<LogCopy<E>>, LogError> {
        let disks = &self.replicas.disks;
        // A start recognises a leftover copy by this entry. And if it cannot be stored, neither could the commit.
        disks.update_inventory(moving.replica.key);
        disks.store_inventory().await?;
        let destination = disks.storage_in(to);
        let final_dir = to.path.join(moving.log.dir().file_name().unwrap_or_default());
        let mut copy = LogCopy::begin(moving.log.clone(), destination.clone(), final_dir).await?;
        loop {
            copy.begin_round().await?;
            let mut round_bytes = 0;
            loop {
                if !self.may_go_on(moving, &copy, to) {
                    return Ok(None);
                }
                if destination.is_full.get() {
                    return Err(LogError::AwaitsDiskSpace);
                }
                let config = &self.replicas.config;
                let image = self.replicas.applied_image();
                let settings = image.layers(config.node_id, &config.settings).settings();
                self.throttle.set_rate(settings.dir_move_throttle_bytes);
                if !self.throttle.has_quota(E::now()) {
                    E::sleep(THROTTLE_PAUSE).await;
                    continue;
                }
                let step_bytes = copy.step(self.throttle.max_chunk_bytes()).await?;
                self.throttle.record(step_bytes, E::now());
                disks.move_progress.set(Some(MoveProgress {
                    key: moving.replica.key,
                    size_bytes: copy.size_bytes(),
                    copied_below: copy.copied_below(),
                }));
                if step_bytes == 0 {
                    break;
                }
                round_bytes += step_bytes;
            }
            if round_bytes < LAST_ROUND_BYTES
                && moving.log.size_bytes() < copy.size_bytes() + LAST_ROUND_BYTES as u64
            {
                return Ok(Some(copy));
            }
        }
    }

    /// Makes the replica use the copy. Returns `false` if the move is interrupted first.
    async fn switch(
        &self,
        moving: &OnlineReplica<E>,
        copy: LogCopy<E>,
        to: &DataDir,
    ) -> Result<bool, LogError> {
        let OnlineReplica { replica, log } = moving;
        replica.is_changing_dir.set(true);
        let is_committed = || !replica.leads() || log.high_watermark() >= log.end_offset();
        race(log.changed().until(is_committed), E::sleep(MAX_COMMIT_WAIT)).await;
        let mut outcome = Ok(false);
        // Nothing awaits between this check and the replica's lock, so `reopen_log` hands over this very log.
        if self.may_go_on(moving, &copy, to) {
            let reopen = async |_| {
                // Make any coordinator on this partition release the old log before it is closed.
                self.replicas.notify_leadership_change();
                log.close().await?;
                // The log's journal entries must not create it again here after a crash.
                let old_id = log.storage().journal.void_entries_of(log.id()).await?;
                let committed = match self.open_copy(log, copy, to).await {
                    Ok(new) => self.commit(log, new, to).await,
                    Err(error) => Err(SwitchError::NotMoved(error)),
                };
                match committed {
                    Ok(new) => {
                        outcome = Ok(true);
                        Ok(new)
                    }
                    Err(SwitchError::NotMoved(error)) => {
                        outcome = Err(error);
                        let storage = &self.replicas.disks.storages[log.storage().dir.0];
                        Log::open(storage, log.dir().to_owned(), old_id, log.settings()).await
                    }
                    Err(SwitchError::Undecided(error)) => Err(error),
                }
            };
            if let Err(error) = replica.reopen_log(reopen).await {
                tracing::error!("{error}; the partition in {} is offline", log.dir().display());
                if error.is_damage() {
                    replica.note_lost(log.storage(), log.size_bytes());
                }
            }
            replica.assign_again().await;
            self.replicas.reconfigure(replica);
            replica.notify_subscribers();
            self.replicas.notify_leadership_change();
            self.replicas.storage.damage_stats.note_change();
        }
        replica.is_changing_dir.set(false);
        outcome
    }

    /// Completes the copy of the closed log `old`, and opens it. Recovery checks it against the inventory.
    async fn open_copy(&self, old: &Log<E>, copy: LogCopy<E>, to: &DataDir) -> Result<Rc<Log<E>>, LogError> {
        let storage = self.replicas.disks.storage_in(to);
        let dir = to.path.join(old.dir().file_name().unwrap_or_default());
        // The destination's journal may have entries from an earlier stay of this log.
        let id = storage.journal.void_entries_of(old.id()).await?;
        copy.finish().await?;
        let opened = Log::open(storage, dir.clone(), id, old.settings()).await;
        if opened.is_err() && to.is_online() {
            remove_partition_dirs::<E>(&to.path, vec![dir]).await;
        }
        opened
    }

    /// Durably makes `new` the replica's log, removes the files of `old`, and returns `new`.
    async fn commit(&self, old: &Log<E>, new: Rc<Log<E>>, to: &DataDir) -> Result<Rc<Log<E>>, SwitchError> {
        let disks = &self.replicas.disks;
        let inventory = &self.replicas.storage.inventory;
        let key = old.id().key();
        let from = disks.dirs.get(old.storage().dir);
        // Another thread may take the directory offline at any moment, and `update_inventory` would then not name it.
        let set_home = |dir: &DataDir| {
            disks.dirs.placement().set_home(key, Home::In(dir.index));
            disks.update_inventory(key);
            inventory.update(key, |entry| entry.directory = dir.id().unwrap_or(entry.directory));
        };
        if !to.is_online() {
            new.abandon().await;
            return Err(SwitchError::NotMoved(LogError::Offline));
        }
        set_home(to);
        if let Err(error) = disks.store_inventory().await {
            if inventory.is_file_in_doubt() {
                new.abandon().await;
                return Err(SwitchError::Undecided(error.into()));
            }
            // This comes before any await, or another task could store the destination after all.
            set_home(from);
            new.abandon().await;
            remove_partition_dirs::<E>(&to.path, vec![new.dir().to_owned()]).await;
            return Err(SwitchError::NotMoved(error.into()));
        }
        // If the destination has failed meanwhile, the old files may be the only readable ones.
        if to.is_online() {
            remove_partition_dirs::<E>(&from.path, vec![old.dir().to_owned()]).await;
        }
        Ok(new)
    }
}
