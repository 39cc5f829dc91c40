//! Brings the node's shards up to the latest metadata image. If several images are committed while the shards apply
//! one, only the last of them is published next.

use std::rc::Rc;
use std::sync::Arc;

use super::NodeError;
use super::discovery::check_acls_enforced;
use super::leases::{LeaseGrantor, LeaseHolder};
use super::local_node::LocalNode;
use super::metadata_updates::{MetadataUpdate, Stage};
use super::old_copy::OldCopyGuard;
use super::quorum_view::QuorumView;
use super::recovery::recover_data_dirs;
use crate::broker::replicas::UnclosedLog;
use crate::metadata::Image;
use crate::runtime::env::Env;

pub struct MetadataPublisher<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
    pub lease_holder: Rc<LeaseHolder<E>>,
    pub lease_grantor: Rc<LeaseGrantor<E>>,
}

impl<E: Env> MetadataPublisher<E> {
    /// Publishes images until the metadata service stops. `stored_image` is the image that the node had on its disk
    /// when it started. Returning drops the senders in `shards`, which stops the shards.
    pub async fn run(
        &self,
        stored_image: Arc<Image>,
        shards: Vec<flume::Sender<MetadataUpdate>>,
    ) -> Result<(), NodeError> {
        let mut previous = stored_image;
        loop {
            self.node
                .unless_stopped(self.node.changed.until(|| self.has_image_to_publish()))
                .await;
            if self.node.is_stopped() {
                return Ok(());
            }
            let image = self.view.image();
            let index = self.view.snapshot().applied_index;
            if !self.view.has_published() {
                self.prepare_first_image(&previous, &image, &shards).await?;
            } else {
                // The first image is left out, because each start would otherwise log old entries again.
                let new_entries = image.audit.entries(previous.audit.last_id() + 1..);
                for entry in new_entries {
                    entry.log();
                    E::yield_if_needed().await;
                }
            }
            if !Arc::ptr_eq(&previous, &image) {
                self.publish(&image, index, &shards).await;
            }
            previous = image;
            self.view.set_published_index(index);
        }
    }

    fn has_image_to_publish(&self) -> bool {
        let quorum = self.view.snapshot();
        // Publishing the first image makes the node report that it is ready, so a node in `--peers` first waits until
        // it is a voter. Otherwise all three nodes of a new cluster could be ready while only one votes, and losing
        // that one would stop the quorum.
        let awaits_vote = !self.view.has_published()
            && self.node.config.peers.contains_key(&self.node.id())
            && !quorum.voters.contains(&self.node.raft_id());
        quorum.applied_index > self.view.published_index() && self.view.is_registered() && !awaits_vote
    }

    /// Does the checks and the recovery that must precede the opening of any log.
    async fn prepare_first_image(
        &self,
        stored_image: &Image,
        image: &Arc<Image>,
        shards: &[flume::Sender<MetadataUpdate>],
    ) -> Result<(), NodeError> {
        let config = &self.node.config;
        // A node that is new, or was down when the first ACL was created, learns only now that the cluster has ACLs.
        check_acls_enforced(config, image)?;
        self.old_copy_guard.confirm_run().await?;
        let dirs = &self.node.dirs;
        let inventory =
            recover_data_dirs::<E>(config, dirs, stored_image, image, shards.len() as u16).await?;
        if !inventory.is_empty() {
            run_stage::<E>(shards, image, Stage::TakeInventory(inventory.into())).await;
        }
        Ok(())
    }

    /// Takes all shards through the stages of `image`, which ends at the entry `index`.
    async fn publish(&self, image: &Arc<Image>, index: u64, shards: &[flume::Sender<MetadataUpdate>]) {
        self.lease_grantor.wait_until_may_apply(image, index).await;
        let unclosed = run_stage::<E>(shards, image, Stage::CloseReplicas).await;
        run_stage::<E>(shards, image, Stage::OpenReplicas(unclosed)).await;
        self.lease_holder.on_image_applied(image, index).await;
        run_stage::<E>(shards, image, Stage::Publish).await;
    }
}

/// Sends a stage to every shard, and waits until all have finished it. Returns the logs that failed to close cleanly.
async fn run_stage<E: Env>(
    shards: &[flume::Sender<MetadataUpdate>],
    image: &Arc<Image>,
    stage: Stage,
) -> Vec<UnclosedLog> {
    let (done, results) = flume::bounded(shards.len());
    for shard in shards {
        let update = MetadataUpdate {
            image: image.clone(),
            stage: stage.clone(),
            done: done.clone(),
        };
        // Sending fails only if the shard has ended, and then the node is stopping anyway.
        let _ = E::await_other_thread(shard.send_async(update)).await;
    }
    drop(done);
    let mut unclosed = Vec::new();
    while let Ok(logs) = E::await_other_thread(results.recv_async()).await {
        unclosed.extend(logs);
    }
    unclosed
}
