//! Finds a partition's remote segments by offset and by time.

use std::rc::Rc;

use super::manifest_cache::Cached;
use super::{
    Extent, MAX_METADATA_OBJECT_BYTES, Manifest, ManifestCache, ObjectKind, ObjectName, Page, PageRef,
    RemoteSegment, SegmentIndex, TieredLog, partition_dir,
};
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::runtime::env::{ObjectStore, StoreError};

/// A partition's remote segments as of one manifest, on a leader or a follower.
///
/// The leader deletes a manifest once the next one is confirmed. So after `NotFound`, try again with the partition's
/// current [`TieredLog`].
pub struct RemoteLog<'a, S> {
    pub store: &'a S,
    pub cache: &'a ManifestCache,
    pub key: TopicIdPartition,
    pub tiered: TieredLog,
}

impl<S: ObjectStore> RemoteLog<'_, S> {
    /// Returns the whole name of one of the partition's objects.
    pub fn path_of(&self, name: ObjectName) -> String {
        name.in_dir(&partition_dir(self.key))
    }

    /// Returns the first segment that ends after `offset`. It begins after `offset` if records were lost there.
    pub async fn segment_at(&self, offset: Offset) -> Result<Option<RemoteSegment>, StoreError> {
        self.segment_at_time(offset, i64::MIN).await
    }

    /// Returns the first segment that ends after `from` and has a timestamp of at least `timestamp_ms`. That timestamp
    /// may belong to a record before `from`.
    pub async fn segment_at_time(
        &self,
        from: Offset,
        timestamp_ms: i64,
    ) -> Result<Option<RemoteSegment>, StoreError> {
        let matches = |extent: &Extent| extent.end > from && extent.max_timestamp_ms >= timestamp_ms;
        if !matches(&self.tiered.extent) {
            return Ok(None);
        }
        let first_in = |segments: &[RemoteSegment]| {
            let first = segments.partition_point(|segment| segment.extent.end <= from);
            (segments[first..].iter().copied()).find(|segment| matches(&segment.extent))
        };
        let manifest = self.manifest().await?;
        let first_page = manifest.pages.partition_point(|page| page.extent.end <= from);
        for page in (manifest.pages[first_page..].iter()).filter(|page| matches(&page.extent)) {
            if let Some(found) = first_in(&self.page(page).await?.segments) {
                return Ok(Some(found));
            }
        }
        Ok(first_in(&manifest.latest))
    }

    /// Downloads and checks a segment's index. Indexes are not cached here.
    pub async fn index(&self, segment: &RemoteSegment) -> Result<SegmentIndex, StoreError> {
        let path = self.path_of(segment.object(ObjectKind::Index));
        let bytes = self.store.get(&path, MAX_METADATA_OBJECT_BYTES).await?;
        SegmentIndex::decode(&path, &bytes, segment)
    }

    /// Returns the manifest, which is empty if the partition has no remote segments.
    pub async fn manifest(&self) -> Result<Rc<Manifest>, StoreError> {
        match self.tiered.manifest_object() {
            Some(name) => self.manifest_named(name).await,
            None => Ok(Rc::default()),
        }
    }

    pub(super) async fn manifest_named(&self, name: ObjectName) -> Result<Rc<Manifest>, StoreError> {
        let _claim = self.cache.claim(self.key, name).await;
        if let Some(Cached::Manifest(manifest)) = self.cache.get(self.key, name) {
            return Ok(manifest);
        }
        let path = self.path_of(name);
        let bytes = self.store.get(&path, MAX_METADATA_OBJECT_BYTES).await?;
        let manifest = Rc::new(Manifest::decode(&path, &bytes, name)?);
        self.cache
            .insert(self.key, name, Cached::Manifest(manifest.clone()));
        Ok(manifest)
    }

    pub async fn page(&self, reference: &PageRef) -> Result<Rc<Page>, StoreError> {
        let name = reference.object();
        let _claim = self.cache.claim(self.key, name).await;
        if let Some(Cached::Page(page)) = self.cache.get(self.key, name) {
            return Ok(page);
        }
        let path = self.path_of(name);
        let bytes = self.store.get(&path, MAX_METADATA_OBJECT_BYTES).await?;
        let page = Rc::new(Page::decode(&path, &bytes, reference)?);
        self.cache.insert(self.key, name, Cached::Page(page.clone()));
        Ok(page)
    }
}
