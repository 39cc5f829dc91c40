//! Brings the node's shards up to the latest image. Those that come meanwhile are skipped.

use std::rc::Rc;
use std::sync::Arc;

use super::NodeError;
use super::metadata_service::Control;
use super::metadata_updates::{MetadataUpdate, Stage};
use crate::broker::replicas::UnclosedLog;
use crate::metadata::{Image, Topic};
use crate::runtime::env::Env;
use crate::storage::journal;
use crate::storage::log::{
    Assignment, InventoryEntry, add_journal_ends, clean_data_dir, load_inventories, partition_dir,
    remove_partitions_of,
};

impl<E: Env> Control<E> {
    /// `stored` is the image that the node started with.
    pub(super) async fn keep_publishing(
        self: &Rc<Self>,
        stored: Arc<Image>,
        mailboxes: Vec<flume::Sender<MetadataUpdate>>,
    ) -> Result<(), NodeError> {
        // A cluster that reports ready must already survive the loss of any node.
        let wants_vote = self.config.peers.contains_key(&self.config.node_id);
        let is_due = || {
            let view = self.view.borrow();
            let has_its_place =
                self.published.get() > 0 || !wants_vote || view.voters.contains(&self.raft_id());
            view.applied > self.published.get() && self.is_registered() && has_its_place
        };
        let mut before = stored;
        while self.unless_over(self.changed.until(is_due)).await.is_some() && !self.is_over() {
            let (image, index) = {
                let view = self.view.borrow();
                (view.image.clone(), view.applied)
            };
            if self.published.get() == 0 {
                // A node that is new or was away learns only now of the cluster's ACLs.
                self.check_acls_enforced(&image)?;
                self.confirm_run().await?;
                self.clear_away(&before, &image).await?;
                let held = self.replay_journals(&image, mailboxes.len() as u16).await?;
                if !held.is_empty() {
                    tell::<E>(&mailboxes, &image, Stage::TakeInventory(held)).await;
                }
            }
            if !Arc::ptr_eq(&before, &image) {
                self.keep_promises_before(&image, index).await;
                let broken = tell::<E>(&mailboxes, &image, Stage::CloseReplicas).await;
                tell::<E>(&mailboxes, &image, Stage::OpenReplicas(broken)).await;
                self.base_lease_on(&image, index).await;
                tell::<E>(&mailboxes, &image, Stage::Publish).await;
            }
            before = image;
            self.published.set(index);
            self.changed.notify();
        }
        Ok(())
    }

    /// Restores from the last run's journals the partitions that the node still has, and gives what each
    /// of its logs is known to have held.
    async fn replay_journals(
        &self,
        image: &Image,
        shard_count: u16,
    ) -> Result<Arc<[InventoryEntry]>, NodeError> {
        let dir = &self.config.data_dir;
        let node = self.config.node_id;
        let dir_if_held = |topic_id, index| {
            let topic = image.topic_by_id(topic_id)?;
            let is_held = topic.partitions.get(index as usize)?.has_replica_on(node);
            is_held.then(|| partition_dir(dir, &topic.name, index as usize))
        };
        let max_open_files = self.config.open_files_per_shard * usize::from(shard_count);
        let missing = Box::pin(journal::replay::<E>(dir, shard_count, max_open_files, &dir_if_held)).await?;
        let mut held = load_inventories::<E>(dir, shard_count).await?;
        add_journal_ends(&mut held, missing);
        Ok(held.into_values().collect())
    }

    /// Deletes what was deleted or moved away while the node was down, and sets aside what nothing explains.
    async fn clear_away(&self, stored: &Image, image: &Image) -> Result<(), NodeError> {
        let dir = &self.config.data_dir;
        let node = self.config.node_id;
        let holds = |topic: Option<&Arc<Topic>>, index: usize| {
            topic.and_then(|it| it.partitions.get(index)).is_some_and(|it| it.has_replica_on(node))
        };
        let gone = stored.topics.values().flat_map(|topic| {
            let indexes = (0..topic.partitions.len())
                .filter(|&index| holds(Some(topic), index) && !holds(image.topic_by_id(topic.id), index));
            indexes.map(|index| (partition_dir(dir, &topic.name, index), topic.id))
        });
        remove_partitions_of::<E>(dir, gone.collect()).await?;
        let assignment = |name: &str, index| match image.topics.get(name) {
            Some(topic) if holds(Some(topic), index) => match holds(stored.topic_by_id(topic.id), index) {
                true => Assignment::Kept,
                false => Assignment::New,
            },
            _ => Assignment::Unknown,
        };
        Ok(clean_data_dir::<E>(dir, assignment).await?)
    }
}

/// Waits until every shard is done, and gives the logs that they could not close whole.
async fn tell<E: Env>(
    mailboxes: &[flume::Sender<MetadataUpdate>],
    image: &Arc<Image>,
    stage: Stage,
) -> Vec<UnclosedLog> {
    let (done, all_done) = flume::bounded(mailboxes.len());
    let mut broken = Vec::new();
    for mailbox in mailboxes {
        // Only a shard that is gone fails to take it, and then the node is stopping anyway.
        let _ = E::await_other_thread(mailbox.send_async(MetadataUpdate {
            image: image.clone(),
            stage: stage.clone(),
            done: done.clone(),
        }))
        .await;
    }
    drop(done);
    while let Ok(keys) = E::await_other_thread(all_done.recv_async()).await {
        broken.extend(keys);
    }
    broken
}
