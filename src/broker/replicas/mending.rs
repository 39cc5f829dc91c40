//! Closes a harmed log, works on its files and opens it again, while the shard goes on serving the others.

use std::rc::Rc;
use std::sync::Arc;

use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::config::TopicSettings;
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Env, race};
use crate::storage::journal::LogId;
use crate::storage::log::{Log, LogError, partition_dir, salvage};

/// Reopens the logs that need work on their files.
pub struct LogRepairer<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> LogRepairer<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Salvages the logs whose loss has been accepted, and rebuilds damaged indexes of aborted transactions.
    pub async fn run(self) {
        let findings = &self.replicas.storage.damage_stats;
        while !self.replicas.lifecycle.is_stopping() {
            let changes = findings.changes();
            let image = self.replicas.applied_image();
            // A shard that has never found anything is spared the walk through its replicas.
            if changes > 0 {
                Box::pin(self.mend_all()).await;
            }
            let has_new_image = || !Arc::ptr_eq(&self.replicas.topics().applied_image, &image);
            let news =
                race(findings.changed_since(changes), self.replicas.image_applied.until(has_new_image));
            race(news, self.replicas.lifecycle.reached(Phase::Stopping)).await;
        }
    }

    async fn mend_all(&self) {
        let due =
            Vec::from_iter(self.replicas.topics().replicas().filter(|it| self.needs_mending(it)).cloned());
        for replica in due.iter().take_while(|_| !self.replicas.lifecycle.is_stopping()) {
            self.mend(replica).await;
        }
        let stuck = Vec::from_iter(self.replicas.topics().replicas().filter(|it| self.is_stuck(it)).cloned());
        for replica in stuck {
            replica.give_up_log("no follower can copy the records at its end").await;
            self.replicas.notify_leadership_change();
        }
    }

    /// A rebuild waits until the controller knows of the damage, and so has moved the leadership if it can.
    fn needs_mending(&self, replica: &Replica<E>) -> bool {
        let is_known = replica.state().damaged_replicas.contains(&self.replicas.config.node_id);
        let is_handing_over = replica.leads() && !replica.state().successors.is_empty();
        replica.health.awaits_salvage.get()
            || is_known && !is_handing_over && replica.log().is_some_and(|log| log.has_damaged_abort_index())
    }

    /// Whether a leader has damage in records that may be on no other replica, which keeps all of those out of sync.
    /// Nothing has been committed since they dropped out, so one of them that is up can lead instead.
    fn is_stuck(&self, replica: &Replica<E>) -> bool {
        let state = replica.state();
        let topics = self.replicas.topics();
        let is_sound_and_up =
            |node: &NodeId| topics.applied_image.is_live(*node) && !state.damaged_replicas.contains(node);
        let is_uncommitted =
            |log: Rc<Log<E>>| log.first_damage().is_some_and(|it| it.to.offset > log.high_watermark());
        replica.leads()
            && state.isr.len() == 1
            && state.damaged_replicas.contains(&self.replicas.config.node_id)
            && state.elr.iter().chain(&state.last_known_elr).any(is_sound_and_up)
            && replica.log().is_some_and(is_uncommitted)
    }

    async fn mend(&self, replica: &Rc<Replica<E>>) {
        let reopen = async |old: Option<Rc<Log<E>>>| {
            // A coordinator must let go of the old log.
            self.replicas.notify_leadership_change();
            if let Some(old) = old {
                old.close().await?;
            }
            self.reopen(replica).await
        };
        if let Err(error) = replica.reopen_log(reopen).await {
            tracing::error!("{error}; the partition is offline");
            if error.is_damage() {
                replica.note_lost(&self.replicas.storage, replica.health.remaining_bytes.get());
            }
        }
        replica.health.awaits_salvage.set(false);
        replica.assign_again().await;
        self.replicas.notify_leadership_change();
        self.replicas.storage.damage_stats.note_change();
    }

    async fn reopen(&self, replica: &Replica<E>) -> Result<Rc<Log<E>>, LogError> {
        let image = self.replicas.applied_image();
        let (topic_id, index) = replica.key;
        let topic = image.topic_by_id(topic_id).ok_or(LogError::Offline)?;
        let defaults = image.layers(self.replicas.config.node_id, &self.replicas.config.settings).settings();
        let dir = partition_dir(&self.replicas.config.data_dir, &topic.name, index as usize);
        let id = self.replicas.storage.journal.void_entries_of(LogId::first(topic_id, index)).await?;
        if replica.health.awaits_salvage.get() {
            let epoch = replica.state().leader_epoch;
            let resume_at = replica.state().resume_at();
            tracing::warn!("going on with what is left of {}, since its loss was accepted", dir.display());
            salvage(&self.replicas.storage, &dir, id, epoch, resume_at).await?;
        }
        Log::open(&self.replicas.storage, dir, id, TopicSettings::new(&defaults, &topic.overrides)).await
    }
}
