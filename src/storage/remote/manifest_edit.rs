//! Derives a partition's next manifest from its current one, and stores it.

use std::rc::Rc;

use super::manifest_cache::Cached;
use super::{
    Extent, Manifest, ObjectId, ObjectName, Page, RemoteLog, RemoteSegment, TieredLog, is_unreadable,
};
use crate::protocol::ids::Offset;
use crate::runtime::env::{ObjectStore, StoreError};

/// The most segments that one edit removes, which bounds the list of objects to delete.
const MAX_REMOVED_SEGMENTS: usize = 4096;

/// The next manifest, while it is being made. It counts only once the controller has committed it.
pub struct ManifestEdit<'a, S> {
    log: &'a RemoteLog<'a, S>,
    manifest: Manifest,
    /// The objects that the current manifest needs and the next one does not.
    replaced: Vec<ObjectName>,
}

/// A manifest that is in the object store, and is ready to be committed.
pub struct StoredManifest {
    pub tiered: TieredLog,
    /// The objects to delete once the manifest is committed.
    pub replaced: Vec<ObjectName>,
}

impl<'a, S: ObjectStore> ManifestEdit<'a, S> {
    /// Starts the manifest `id` as a copy of the current one.
    pub async fn begin(log: &'a RemoteLog<'a, S>, id: ObjectId) -> Result<Self, StoreError> {
        Ok(Self::copy_of(log, &*log.manifest().await?, id))
    }

    /// Starts the manifest `id` with no segments, without reading the current one.
    pub fn empty(log: &'a RemoteLog<'a, S>, id: ObjectId) -> Self {
        Self::copy_of(log, &Manifest::default(), id)
    }

    pub(super) fn copy_of(log: &'a RemoteLog<'a, S>, manifest: &Manifest, id: ObjectId) -> Self {
        Self {
            log,
            replaced: Vec::from_iter(manifest.object()),
            manifest: Manifest {
                id,
                ..manifest.clone()
            },
        }
    }

    /// Adds segments at the end. Whenever `page_segments` of them have collected, they move into a page.
    pub async fn append(
        &mut self,
        segments: &[RemoteSegment],
        page_segments: usize,
    ) -> Result<(), StoreError> {
        self.manifest.latest.extend(segments);
        while self.manifest.latest.len() > page_segments {
            let segments = self.manifest.latest.drain(..page_segments).collect();
            let page = self.store_page(segments).await?;
            self.manifest.pages.push(page.reference());
        }
        Ok(())
    }

    /// Removes segments from the start for as long as `is_due` holds. It sees each segment once, in order. A
    /// missing or damaged page is removed too if it lies below `log_start`, which leaves its segments as orphans.
    pub async fn remove_first(
        &mut self,
        log_start: Offset,
        mut is_due: impl FnMut(&RemoteSegment) -> bool,
    ) -> Result<(), StoreError> {
        let mut removed_count = 0;
        while let Some(&first) = self.manifest.pages.first() {
            let page = match self.log.page(&first).await {
                Err(error) if is_unreadable(&error) && first.extent.end <= log_start => {
                    self.manifest.pages.remove(0);
                    // This keeps the test's count of the remaining bytes right.
                    is_due(&RemoteSegment {
                        extent: first.extent,
                        ..RemoteSegment::default()
                    });
                    continue;
                }
                page => page?,
            };
            let count = page.segments.iter().take_while(|segment| is_due(segment)).count();
            if count == 0 {
                return Ok(());
            }
            let (removed, kept) = page.segments.split_at(count);
            self.replaced.push(first.object());
            self.replaced
                .extend(removed.iter().flat_map(RemoteSegment::objects));
            if !kept.is_empty() {
                self.manifest.pages[0] = self.store_page(kept.to_vec()).await?.reference();
                return Ok(());
            }
            self.manifest.pages.remove(0);
            removed_count += count;
            if removed_count >= MAX_REMOVED_SEGMENTS {
                return Ok(());
            }
        }
        let latest = &mut self.manifest.latest;
        let count = latest.iter().take_while(|segment| is_due(segment)).count();
        self.replaced
            .extend(latest.drain(..count).flat_map(|segment| segment.objects()));
        Ok(())
    }

    /// Removes the segments that end after `end`. Their objects stay.
    pub(super) async fn remove_after(&mut self, end: Offset) -> Result<(), StoreError> {
        let count = self.manifest.pages.partition_point(|page| page.extent.end <= end);
        if let Some(page) = self.manifest.pages.get(count) {
            self.manifest.latest = self.log.page(page).await?.segments.clone();
        }
        self.manifest.pages.truncate(count);
        self.manifest.latest.retain(|segment| segment.extent.end <= end);
        Ok(())
    }

    async fn store_page(&self, segments: Vec<RemoteSegment>) -> Result<Rc<Page>, StoreError> {
        let id = self.manifest.id;
        let page = Rc::new(Page { id, segments });
        let name = page.reference().object();
        self.log
            .store
            .put(&self.log.path_of(name), page.encode().into())
            .await?;
        self.log
            .cache
            .insert(self.log.key, name, Cached::Page(page.clone()));
        Ok(page)
    }

    /// Stores the manifest, unless it has no segments left.
    pub async fn store(self) -> Result<StoredManifest, StoreError> {
        let Self {
            log,
            manifest,
            replaced,
        } = self;
        let before = log.tiered;
        let oldest = match manifest.pages.first() {
            // An upload does not read the first page, so that it goes on even if that page is damaged.
            Some(page) if !before.is_empty() && page.extent.base == before.extent.base => Some(before.oldest),
            Some(page) => log.page(page).await?.segments.first().copied(),
            None => manifest.latest.first().copied(),
        };
        let nothing = Extent {
            base: before.extent.end,
            end: before.extent.end,
            ..Extent::default()
        };
        let tiered = TieredLog {
            manifest: manifest.id,
            segment_count: manifest.segment_count(),
            extent: manifest.extent().unwrap_or(nothing),
            // `append` always leaves the last segment in `latest`.
            last_epoch: manifest
                .latest
                .last()
                .map_or(before.last_epoch, |last| last.last_epoch),
            oldest: oldest.unwrap_or_default(),
            supersedes_below: before.supersedes_below,
            keeps_below_sequence: before.keeps_below_sequence,
        };
        if let Some(name) = manifest.object() {
            log.store
                .put(&log.path_of(name), manifest.encode().into())
                .await?;
            log.cache
                .insert(log.key, name, Cached::Manifest(Rc::new(manifest)));
        }
        Ok(StoredManifest { tiered, replaced })
    }
}
