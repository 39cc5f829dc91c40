//! Makes the leader's changes to one partition's remote segments.
//!
//! Each change has three steps. It stores new objects and a new manifest, has the controller commit that manifest, and
//! only then deletes the objects that the manifest no longer names. A failure at any point leaves only orphans.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::UploadStats;
use super::upload_memory::UploadMemory;
use crate::broker::replicas::OnlineReplica;
use crate::broker::state::{ControllerClient, WarningLimiter};
use crate::config::{NodeConfig, loggers};
use crate::metadata::controller::CommitManifest;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::{Env, StoreError, StoreErrorKind};
use crate::storage::bucket::Bucket;
use crate::storage::log::LogError;
use crate::storage::remote::{
    ManifestCache, ManifestEdit, ObjectId, RemoteLog, RemoteReader, RemoteSegment, StoredManifest, TieredLog,
    is_unreadable, partition_dir,
};

/// The most segments of one partition that are uploaded at once.
const CONCURRENT_SEGMENTS: usize = 8;
/// A manifest is committed after this many new segments or bytes, so that a long backlog is confirmed in steps.
const MAX_SEGMENTS_PER_COMMIT: usize = 256;
const MAX_BYTES_PER_COMMIT: u64 = 512 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum TieringError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the controller has not confirmed the new manifest")]
    Unconfirmed,
}

/// The parts of the shard that its writers share.
pub(super) struct WriterContext<E: Env> {
    pub config: Arc<NodeConfig>,
    pub bucket: Rc<Bucket<E>>,
    pub manifests: Rc<ManifestCache>,
    pub reader: Rc<RemoteReader<E>>,
    pub controller: Rc<ControllerClient<E>>,
    pub stats: Rc<UploadStats>,
    pub memory: UploadMemory,
    /// Limits the log lines about the remote segments that retention deletes.
    pub retention_lines: WarningLimiter,
}

/// Changes the remote segments of a partition that this shard leads in `epoch`.
pub(super) struct RemoteWriter<E: Env> {
    pub context: Rc<WriterContext<E>>,
    pub leader: OnlineReplica<E>,
    pub epoch: LeaderEpoch,
}

impl<E: Env> RemoteWriter<E> {
    pub fn still_leads(&self) -> bool {
        let replica = &self.leader.replica;
        replica.leads() && replica.state().leader_epoch == self.epoch && self.leader.log.is_online()
    }

    /// Returns the remote segments as they are now.
    fn remote_log(&self) -> RemoteLog<'_, Bucket<E>> {
        RemoteLog {
            store: &*self.context.bucket,
            cache: &self.context.manifests,
            key: self.leader.replica.key,
            tiered: self.leader.replica.state().tiered_or_default(),
        }
    }

    /// Returns a new id for the manifest that follows `tiered`, and for the objects that are written for it.
    fn next_id(&self, tiered: &TieredLog) -> ObjectId {
        ObjectId {
            sequence: tiered.manifest.sequence.saturating_add(1),
            leader_epoch: self.epoch,
            random: E::random(),
        }
    }

    /// Uploads unconfirmed batches below `below`, and has them confirmed. If a segment fails, those before it still are.
    pub async fn upload(&self, below: Offset) -> Result<(), TieringError> {
        let mut remote = self.remote_log();
        remote.tiered.supersedes_below = self.leader.log.superseded_below(&remote.tiered);
        let id = self.next_id(&remote.tiered);
        let mut edit = ManifestEdit::begin(&remote, id).await?;
        let mut segments = Vec::new();
        let outcome = self.upload_segments(id, below, &mut segments).await;
        if !self.still_leads() {
            // The controller has not heard of these segments, so nothing can name them.
            remote
                .delete(segments.iter().flat_map(RemoteSegment::objects))
                .await?;
        } else if !segments.is_empty() {
            let WriterContext { config, stats, .. } = &*self.context;
            edit.append(&segments, config.settings.manifest_page_segments)
                .await?;
            let StoredManifest { tiered, replaced } = edit.store().await?;
            self.commit(&remote, tiered).await?;
            let size_bytes: u64 = segments.iter().map(|segment| segment.extent.size_bytes).sum();
            stats.segments.update(|count| count + segments.len() as u64);
            stats.bytes.update(|bytes| bytes + size_bytes);
            stats.overdue.borrow_mut().remove(&remote.key);
            remote.delete(replaced).await?;
        }
        outcome
    }

    /// Copies and uploads segments, and adds each to `uploaded` once it and all before it are stored. The next segment
    /// is copied while earlier ones are on their way.
    async fn upload_segments(
        &self,
        id: ObjectId,
        below: Offset,
        uploaded: &mut Vec<RemoteSegment>,
    ) -> Result<(), TieringError> {
        let WriterContext {
            config,
            bucket,
            memory,
            ..
        } = &*self.context;
        let log = &self.leader.log;
        let dir = &partition_dir(self.leader.replica.key);
        // Rounding gives buffers few different sizes, so that they can be used again.
        let segment_bytes = (config.settings.remote_segment_bytes)
            .min(log.settings().segment_bytes)
            .min(log.unconfirmed_bytes().next_power_of_two()) as usize;
        let start = (log.first_unconfirmed_offset(), 0, 0);
        let copies = stream::unfold(start, |(from, count, total_bytes)| async move {
            let is_full = count >= MAX_SEGMENTS_PER_COMMIT || total_bytes >= MAX_BYTES_PER_COMMIT;
            if from >= below || is_full || !self.still_leads() {
                return None;
            }
            let (buffer, share) = memory.take(segment_bytes).await;
            let copy = log.copy_for_upload(id, from..below, segment_bytes, buffer).await;
            let next = match copy.as_ref().map(|segment| segment.entry.extent) {
                Ok(extent) => (extent.end, count + 1, total_bytes + extent.size_bytes),
                Err(_) => (below, count, total_bytes),
            };
            // A failed copy is reported in its turn, so that the uploads before it can finish.
            let upload = async move {
                let segment = copy?;
                segment.upload(&**bucket, dir).await?;
                memory.give_back(segment.batches, share, E::now());
                Ok::<_, TieringError>(segment.entry)
            };
            Some((upload, next))
        });
        let mut uploads = pin!(copies.buffered(CONCURRENT_SEGMENTS));
        while let Some(segment) = uploads.try_next().await? {
            uploaded.push(segment);
        }
        Ok(())
    }

    /// Commits a manifest without the remote segments that are below the log start offset or beyond the retention.
    pub async fn expire(&self) -> Result<(), TieringError> {
        let remote = self.remote_log();
        let log = &self.leader.log;
        let id = self.next_id(&remote.tiered);
        let mut edit = match ManifestEdit::begin(&remote, id).await {
            // This lets DeleteRecords get a partition past a manifest that is lost.
            Err(error) if is_unreadable(&error) && remote.tiered.extent.end <= log.start_offset() => {
                ManifestEdit::empty(&remote, id)
            }
            edit => edit?,
        };
        edit.remove_first(log.start_offset(), log.remote_retention(&remote.tiered))
            .await?;
        let StoredManifest { tiered, replaced } = edit.store().await?;
        self.commit(&remote, tiered).await?;
        self.log_expiry(&remote.tiered, &tiered);
        Ok(remote.delete(replaced).await?)
    }

    fn log_expiry(&self, before: &TieredLog, after: &TieredLog) {
        let limiter = &self.context.retention_lines;
        if after.segment_count < before.segment_count && limiter.may_warn(E::now()) {
            tracing::info!(
                target: loggers::CLEANER,
                partition = %self.leader.log.dir().display(),
                segments = before.segment_count - after.segment_count,
                bytes = before.extent.size_bytes.saturating_sub(after.extent.size_bytes),
                first_offset = before.extent.base.0,
                last_offset = after.extent.base.0 - 1,
                left_out = limiter.take_left_out(),
                "retention deleted remote segments"
            );
        }
    }

    /// Gives up all remote segments, after tiering was turned off. This reads no manifest, so it works even if that is
    /// damaged.
    pub async fn give_up_all(&self) -> Result<(), TieringError> {
        let remote = self.remote_log();
        let tiered = TieredLog {
            manifest: self.next_id(&remote.tiered),
            ..TieredLog::default()
        };
        self.commit(&remote, tiered).await?;
        self.delete_orphans().await
    }

    pub async fn delete_orphans(&self) -> Result<(), TieringError> {
        let leader_epoch = self.leader.replica.state().leader_epoch;
        let count = self.remote_log().delete_orphans(leader_epoch).await?;
        if count > 0 {
            let partition = self.leader.log.dir().display();
            tracing::info!(%partition, count, "deleted unused objects");
        }
        Ok(())
    }

    /// Continues after the objects that the metadata does not know, if it has gone back in time, and keeps them. That
    /// shows as a manifest that is gone. Only a partition without remote segments needs a listing to rule it out.
    pub async fn catch_up_with_store(&self) -> Result<(), TieringError> {
        let remote = self.remote_log();
        let is_lost = (remote.manifest().await).is_err_and(|error| error.kind == StoreErrorKind::NotFound);
        if !is_lost && !remote.tiered.is_empty() {
            return Ok(());
        }
        let Some(later) = remote.find_later_objects().await? else {
            return Ok(());
        };
        // A leader that has been replaced finds its successor's objects, and must not take them for a lost future.
        if !self.still_leads() || !self.leader.replica.has_lease() {
            return Err(TieringError::Unconfirmed);
        }
        let tiered = remote
            .store_manifest_after(later, self.next_id(&remote.tiered))
            .await?;
        self.commit(&remote, tiered).await?;
        tracing::warn!(
            "the object store is ahead of the metadata of {}. Its segments from offset {} on are not served, but stay \
             in {} until the topic is deleted",
            self.leader.log.dir().display(),
            remote.tiered.extent.end,
            partition_dir(remote.key)
        );
        Ok(())
    }

    /// Has the controller replace the manifest of `remote` by that of `tiered`. After a failure that may still happen,
    /// so the caller must then delete nothing that either of them names.
    async fn commit(&self, remote: &RemoteLog<'_, Bucket<E>>, tiered: TieredLog) -> Result<(), TieringError> {
        let request = CommitManifest {
            key: remote.key,
            previous: remote.tiered.manifest,
            tiered,
        };
        // The reply comes once this shard has applied the change, so the replica's state shows the outcome.
        let _ = self.context.controller.call(&request).await;
        let is_committed = self.remote_log().tiered.manifest == tiered.manifest;
        is_committed.then_some(()).ok_or(TieringError::Unconfirmed)
    }
}
