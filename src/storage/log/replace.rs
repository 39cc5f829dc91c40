//! Removes inactive segments from a log, and puts a compacted segment in their place if there is one.
//!
//! A checkpoint that lists the new set of segments commits the change. After a crash, recovery finishes a committed
//! change and discards the files of an uncommitted one.

use std::path::Path;
use std::rc::Rc;

use super::checkpoint::Checkpoint;
use super::segment::{
    ABORT_INDEX, ALL_EXTENSIONS, DRAFT, EXTENSIONS, Segment, SegmentSummary, draft_path, parse_segment_name,
    segment_path,
};
use super::{Log, LogError, State};
use crate::runtime::env::{At, DirEntry, Disk, DiskError, File, sync_dir};

/// The space of a larger segment is freed in steps.
const FREED_AT_ONCE_BYTES: u64 = 16 << 20;

impl<D: Disk> Log<D> {
    /// Replaces the consecutive segments `old` by `new`, or only removes them. The files of `new` must be synced
    /// drafts, and it must start where `old` does.
    pub(in crate::storage) async fn replace_segments(
        &self,
        old: Vec<Rc<Segment<D>>>,
        new: Option<SegmentSummary>,
    ) -> Result<(), LogError> {
        let Some(first) = old.first().map(|first| first.base) else {
            return Ok(());
        };
        let checkpoint_lock = self.checkpoints.lock.acquire().await;
        let index = self.segments.index_of(first);
        let indexes = index..index + old.len();
        if new.is_some() {
            // Keep the first segment's files open for its readers, because its paths are about to lead to the new
            // files.
            old[0].pin(&self.storage).await?;
        }
        let edit = |summaries: &mut Vec<_>| drop(summaries.splice(indexes.clone(), new));
        let committed = async {
            self.store_checkpoint(self.capture_checkpoint(), edit).await?;
            if let Some(summary) = new {
                for extension in EXTENSIONS {
                    let draft = draft_path(&self.dir, &summary, extension);
                    D::rename(&draft, &segment_path(&self.dir, first, extension))
                        .await
                        .at("rename", &draft)?;
                }
                self.storage
                    .files
                    .with_descriptor(sync_dir::<D>(&self.dir))
                    .await?;
            }
            Ok::<_, LogError>(())
        };
        if let Err(error) = committed.await {
            old[0].unpin();
            // If the disk was full before the checkpoint was renamed into place, nothing has changed. After any other
            // failure, only recovery can tell which set of segments counts.
            if !error.left_no_trace() {
                self.fail(&error);
            }
            return Err(error);
        }
        let replacement = new.map(|summary| Rc::new(Segment::stored(&self.storage, &self.dir, summary)));
        self.segments.replace(indexes, replacement);
        drop(checkpoint_lock);

        // Compaction removes aborted records, so the new segment has no `.txnindex` to replace the old one.
        if new.is_some() && old[0].aborts.len() > 0 {
            remove_if_present::<D>(&segment_path(&self.dir, first, ABORT_INDEX)).await?;
        }
        for segment in old {
            let has_files = new.is_none() || segment.base != first;
            self.dispose_of(segment, has_files).await?;
        }
        Ok(self
            .storage
            .files
            .with_descriptor(sync_dir::<D>(&self.dir))
            .await?)
    }

    /// Gets rid of a segment that the checkpoint no longer lists. `has_files` is false if its paths already lead to the
    /// segment that has replaced it.
    async fn dispose_of(&self, segment: Rc<Segment<D>>, has_files: bool) -> Result<(), DiskError> {
        let files = &self.storage.files;
        if has_files {
            self.forget_reservation(&segment);
            if Rc::strong_count(&segment) > 1 {
                // A fetch is still using the segment, so keep its files open.
                segment.pin(&self.storage).await?;
            }
        }
        let large_file = if segment.size_bytes() > FREED_AT_ONCE_BYTES {
            files.get(&segment.file).await.ok()
        } else {
            None
        };
        let base = segment.base;
        drop(segment);
        if has_files {
            for path in ALL_EXTENSIONS.map(|extension| segment_path(&self.dir, base, extension)) {
                remove_if_present::<D>(&path).await?;
            }
        }
        // If a fetch shares the file, its space is freed when that fetch ends.
        if let Some(file) = large_file.and_then(Rc::into_inner) {
            // A stop, a move or a deletion waits for this, so it ends the steps.
            let is_open = || self.state.get() == State::Open;
            files.with_descriptor(file.close_deleted(is_open)).await;
        }
        Ok(())
    }
}

/// Removes a file. A file that is already missing is no error.
pub(in crate::storage) async fn remove_if_present<D: Disk>(path: &Path) -> Result<(), DiskError> {
    match D::remove_file(path).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        other => other.at("remove", path),
    }
}

/// Finishes or undoes a replacement that a crash interrupted, so that the directory agrees with its checkpoint.
/// Committed drafts are renamed into place. Other drafts, and segments that the checkpoint no longer lists, are
/// removed. Returns whether anything changed.
pub(in crate::storage) async fn finish_interrupted<D: Disk>(
    dir: &Path,
    entries: &[DirEntry],
    checkpoint: Option<&Checkpoint>,
) -> Result<bool, DiskError> {
    let listed = |base| {
        let segments = &checkpoint?.segments;
        Some(
            &segments[segments
                .binary_search_by_key(&base, |summary| summary.base)
                .ok()?],
        )
    };
    let mut steps = Vec::new();
    for (entry, (base, extension)) in entries
        .iter()
        .filter_map(|entry| Some((entry, parse_segment_name(&entry.name)?)))
    {
        let path = dir.join(&entry.name);
        if extension.ends_with(DRAFT) {
            let kind = listed(base).and_then(|summary| {
                EXTENSIONS
                    .into_iter()
                    .find(|kind| draft_path(dir, summary, kind) == path)
            });
            steps.push((path, kind.map(|kind| segment_path(dir, base, kind))));
        } else if ALL_EXTENSIONS.contains(&extension)
            && checkpoint.is_some_and(|checkpoint| base < checkpoint.end.segment)
            && listed(base).is_none()
        {
            steps.push((path, None));
        }
    }
    if steps.is_empty() {
        return Ok(false);
    }
    // After `kill -9`, the rename that stored the checkpoint may be only in the page cache. It must be durable before
    // files are changed on its authority.
    sync_dir::<D>(dir).await?;
    for (path, target) in steps {
        match target {
            Some(target) => D::rename(&path, &target).await.at("rename", &path)?,
            None => D::remove_file(&path).await.at("remove", &path)?,
        }
    }
    sync_dir::<D>(dir).await?;
    Ok(true)
}
