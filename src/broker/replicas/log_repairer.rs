//! Closes a damaged log, repairs its files and opens it again, while the shard goes on serving its other logs.

use std::rc::Rc;
use std::sync::Arc;

use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::protocol::ids::{NodeId, TopicIdPartition};
use crate::runtime::env::{Env, race};
use crate::storage::journal::LogId;
use crate::storage::log::{Log, LogError, partition_dir, salvage};

/// The background task for the repairs that need a log to be closed.
pub struct LogRepairer<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> LogRepairer<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Runs until the shard stops, and looks for work whenever damage is found or the metadata changes. It rebuilds
    /// damaged indexes of aborted transactions. It also *salvages* the logs whose loss has been accepted, which means
    /// rewriting them so that only their intact batches remain.
    pub async fn run(self) {
        let damage_stats = &self.replicas.storage.damage_stats;
        let mut changes = 0;
        let mut image = self.replicas.applied_image();
        while !self.replicas.lifecycle.is_stopping() {
            let seen_changes = std::mem::replace(&mut changes, damage_stats.changes());
            let seen_image = std::mem::replace(&mut image, self.replicas.applied_image());
            // A shard that has never found damage need not look at its replicas.
            if changes > 0 {
                let replicas = match changes == seen_changes {
                    true => self.replicas.topics().replicas_affected_since(&seen_image),
                    false => self.replicas.topics().replicas().cloned().collect(),
                };
                Box::pin(self.repair_all(&replicas)).await;
            }
            drop(seen_image);
            let has_new_image = || !Arc::ptr_eq(&self.replicas.topics().applied_image, &image);
            let next_change = race(
                damage_stats.changed_since(changes),
                self.replicas.image_applied.until(has_new_image),
            );
            race(next_change, self.replicas.lifecycle.reached(Phase::Stopping)).await;
        }
    }

    /// Repairs the logs of `replicas` that need it, and then closes those whose damage blocks their followers.
    async fn repair_all(&self, replicas: &[Rc<Replica<E>>]) {
        let due = replicas.iter().filter(|replica| self.needs_repair(replica));
        for replica in due.take_while(|_| !self.replicas.lifecycle.is_stopping()) {
            self.repair(replica).await;
        }
        for replica in replicas.iter().filter(|replica| self.blocks_followers(replica)) {
            replica
                .close_as_lost("no follower can copy the records at its end")
                .await;
            self.replicas.notify_leadership_change();
        }
    }

    /// Returns whether the log must be salvaged, or its index of aborted transactions rebuilt. A rebuild takes the log
    /// offline, so it waits until the controller knows of the damage and has moved the leadership if it can.
    fn needs_repair(&self, replica: &Replica<E>) -> bool {
        let is_known_to_controller = replica
            .state()
            .damaged_replicas
            .contains(&self.replicas.config.node_id);
        let is_handing_over = replica.leads() && !replica.state().successors.is_empty();
        let may_rebuild = is_known_to_controller && !is_handing_over;
        replica.damage.awaits_salvage.get()
            || (may_rebuild && replica.log().is_some_and(|log| log.has_damaged_abort_index()))
    }

    /// Returns whether this replica leads alone in the ISR, and should give up its log because a damaged range
    /// includes uncommitted records. No follower can copy those records in order to rejoin the ISR. This also requires
    /// a live, undamaged follower in the ELR or the last known ELR. Nothing has been committed since that follower left
    /// the ISR, so it can lead instead.
    fn blocks_followers(&self, replica: &Replica<E>) -> bool {
        let state = replica.state();
        let topics = self.replicas.topics();
        let is_live_and_undamaged =
            |node: &NodeId| topics.applied_image.is_live(*node) && !state.damaged_replicas.contains(node);
        let has_uncommitted_damage = |log: Rc<Log<E>>| log.first_damage_from(log.high_watermark()).is_some();
        replica.leads()
            && state.isr.len() == 1
            && state.damaged_replicas.contains(&self.replicas.config.node_id)
            && state
                .elr
                .iter()
                .chain(&state.last_known_elr)
                .any(is_live_and_undamaged)
            && replica.log().is_some_and(has_uncommitted_damage)
    }

    /// Closes the replica's log, reopens it with its files repaired, and gives it its role again.
    async fn repair(&self, replica: &Rc<Replica<E>>) {
        let reopen = async |old: Option<Rc<Log<E>>>| {
            // Make any coordinator on this partition release the old log before it is closed.
            self.replicas.notify_leadership_change();
            if let Some(old) = old {
                old.close().await?;
            }
            self.reopen(replica).await
        };
        if let Err(error) = replica.reopen_log(reopen).await {
            tracing::error!("{error}; the partition is offline");
            if error.is_damage() {
                replica.note_lost(&self.replicas.storage, replica.damage.remaining_bytes.get());
            }
        }
        replica.damage.awaits_salvage.set(false);
        replica.assign_again().await;
        self.replicas.reconfigure(replica);
        self.replicas.notify_leadership_change();
        self.replicas.storage.damage_stats.note_change();
    }

    /// Opens the replica's log, after salvaging its files if a loss was accepted. Opening rebuilds a damaged index.
    async fn reopen(&self, replica: &Replica<E>) -> Result<Rc<Log<E>>, LogError> {
        let image = self.replicas.applied_image();
        let TopicIdPartition { topic_id, index } = replica.key;
        let topic = image.topic_by_id(topic_id).ok_or(LogError::Offline)?;
        let defaults = image
            .layers(self.replicas.config.node_id, &self.replicas.config.settings)
            .settings();
        let disks = &self.replicas.disks;
        let home = match disks.dirs.online_home(replica.key) {
            Some(home) => home,
            // The accepted loss is that of a whole disk, so the log starts again on another.
            None if replica.damage.awaits_salvage.get() => {
                let home = disks
                    .dirs
                    .place(replica.key, &topic.name)
                    .ok_or(LogError::Offline)?;
                self.replicas.enter_in_inventory(replica.key, &replica.state());
                self.replicas.storage.inventory.store::<E>().await?;
                home
            }
            None => return Err(LogError::Offline),
        };
        let storage = disks.storage_in(home);
        let dir = partition_dir(&home.path, &topic.name, index);
        let id = storage
            .journal
            .void_entries_of(LogId::first(topic_id, index))
            .await?;
        if replica.damage.awaits_salvage.get() {
            let epoch = replica.state().leader_epoch;
            let resume_at = replica.state().resume_at();
            tracing::warn!(
                "going on with what is left of {}, since its loss was accepted",
                dir.display()
            );
            salvage(storage, &dir, id, epoch, resume_at).await?;
        }
        Log::open(storage, dir, id, topic.log_settings(&defaults)).await
    }
}
