//! Closes a harmed log, works on its files and opens it again, while the shard goes on serving the others.

use std::rc::Rc;
use std::sync::Arc;

use super::replica::Replica;
use crate::broker::state::{Phase, Shard};
use crate::config::TopicSettings;
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Env, race};
use crate::storage::journal::LogId;
use crate::storage::log::{Log, LogError, partition_dir, salvage};

impl<E: Env> Shard<E> {
    /// Salvages the logs whose loss has been accepted, and rebuilds damaged indexes of aborted transactions.
    pub async fn keep_mending(&self) {
        let findings = &self.storage.findings;
        while !self.is_stopping() {
            let changes = findings.changes();
            let image = self.topics().image.clone();
            // A shard that has never found anything is spared the walk through its replicas.
            if changes > 0 {
                Box::pin(self.mend_all()).await;
            }
            let has_new_image = || !Arc::ptr_eq(&self.topics().image, &image);
            let news = race(findings.changed_since(changes), self.topics_changed.until(has_new_image));
            race(news, self.reached(Phase::Stopping)).await;
        }
    }

    async fn mend_all(&self) {
        let due = Vec::from_iter(self.topics().replicas().filter(|it| self.needs_mending(it)).cloned());
        for replica in due.iter().take_while(|_| !self.is_stopping()) {
            self.mend(replica).await;
        }
        let stuck = Vec::from_iter(self.topics().replicas().filter(|it| self.is_stuck(it)).cloned());
        for replica in stuck {
            replica.give_up_log("no follower can copy the records at its end").await;
            self.coordinators.on_leadership_change(&self.topics());
        }
    }

    /// A rebuild waits until the controller knows of the damage, and so has moved the leadership if it can.
    fn needs_mending(&self, replica: &Replica<E>) -> bool {
        let is_known = replica.state().damaged.contains(&self.config.node_id);
        let is_handing_over = replica.leads() && !replica.state().successors.is_empty();
        replica.health.awaits_salvage.get()
            || is_known && !is_handing_over && replica.log().is_some_and(|log| log.has_damaged_abort_index())
    }

    /// Whether a leader has damage in records that may be on no other replica, which keeps all of those out of sync.
    /// Nothing has been committed since they dropped out, so one of them that is up can lead instead.
    fn is_stuck(&self, replica: &Replica<E>) -> bool {
        let state = replica.state();
        let topics = self.topics();
        let is_sound_and_up = |node: &NodeId| topics.image.is_live(*node) && !state.damaged.contains(node);
        let is_uncommitted =
            |log: Rc<Log<E>>| log.first_damage().is_some_and(|it| it.to.offset > log.high_watermark());
        replica.leads()
            && state.in_sync.len() == 1
            && state.damaged.contains(&self.config.node_id)
            && state.eligible.iter().chain(&state.last_known).any(is_sound_and_up)
            && replica.log().is_some_and(is_uncommitted)
    }

    async fn mend(&self, replica: &Rc<Replica<E>>) {
        let reopen = async |old: Option<Rc<Log<E>>>| {
            // A coordinator must let go of the old log.
            self.coordinators.on_leadership_change(&self.topics());
            if let Some(old) = old {
                old.close().await?;
            }
            self.reopen(replica).await
        };
        if let Err(error) = replica.reopen_log(reopen).await {
            tracing::error!("{error}; the partition is offline");
            if error.is_damage() {
                replica.note_lost(&self.storage, replica.health.remaining_bytes.get());
            }
        }
        replica.health.awaits_salvage.set(false);
        replica.assign_again().await;
        self.coordinators.on_leadership_change(&self.topics());
        self.storage.findings.note_change();
    }

    async fn reopen(&self, replica: &Replica<E>) -> Result<Rc<Log<E>>, LogError> {
        let image = self.topics().image.clone();
        let (topic_id, index) = replica.key;
        let topic = image.topic_by_id(topic_id).ok_or(LogError::Offline)?;
        let defaults = image.layers(self.config.node_id, &self.config.settings).settings();
        let dir = partition_dir(&self.config.data_dir, &topic.name, index as usize);
        let id = self.storage.journal.void_entries_of(LogId::first(topic_id, index)).await?;
        if replica.health.awaits_salvage.get() {
            let epoch = replica.state().leader_epoch;
            let resume_at = replica.state().resume_at();
            tracing::warn!("going on with what is left of {}, since its loss was accepted", dir.display());
            salvage(&self.storage, &dir, id, epoch, resume_at).await?;
        }
        Log::open(&self.storage, dir, id, TopicSettings::new(&defaults, &topic.overrides)).await
    }
}
