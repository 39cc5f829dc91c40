//! Finds remote segments and their indexes for readers. An index is downloaded once, and is then kept for a while.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::downloads::PartSource;
use super::outcome::Outcome;
use super::part::PartLayout;
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::runtime::env::{Budget, Disk, StoreError, StoreErrorKind};
use crate::storage::bucket::Bucket;
use crate::storage::log::Log;
use crate::storage::remote::{ManifestCache, ObjectKind, ObjectName, RemoteLog, RemoteSegment, SegmentIndex};

/// The most manifests and indexes that a shard's readers download at once.
const LOOKUPS_AT_ONCE: usize = 32;
/// The memory for a shard's indexes. A usual index takes about 2 KiB.
const INDEX_CACHE_BYTES: usize = 16 << 20;

type IndexKey = (TopicIdPartition, ObjectName);
type IndexDownload = Rc<Outcome<Rc<SegmentIndex>>>;

pub(super) struct SegmentFinder<D: Disk> {
    bucket: Rc<Bucket<D>>,
    manifests: Rc<ManifestCache>,
    lookups: Budget,
    /// The indexes that are cached or being downloaded.
    indexes: RefCell<FxHashMap<IndexKey, IndexDownload>>,
    /// The cached indexes with their memory, oldest first.
    eviction_order: RefCell<VecDeque<(IndexKey, usize)>>,
    index_bytes: Cell<usize>,
}

impl<D: Disk> SegmentFinder<D> {
    pub fn new(bucket: Rc<Bucket<D>>, manifests: Rc<ManifestCache>) -> Self {
        Self {
            bucket,
            manifests,
            lookups: Budget::new(LOOKUPS_AT_ONCE),
            indexes: RefCell::default(),
            eviction_order: RefCell::default(),
            index_bytes: Cell::new(0),
        }
    }

    fn remote_log(&self, log: &Log<D>) -> RemoteLog<'_, Bucket<D>> {
        RemoteLog {
            store: &*self.bucket,
            cache: &self.manifests,
            key: log.id().key(),
            tiered: log.tiered().unwrap_or_default(),
        }
    }

    /// Returns the first segment that ends after `from` and has a timestamp of at least `timestamp_ms`.
    pub async fn segment_at_time(
        &self,
        log: &Log<D>,
        from: Offset,
        timestamp_ms: i64,
    ) -> Result<Option<RemoteSegment>, StoreError> {
        // The lookups of recent times end here, and so do not queue behind requests that hang.
        if (log.tiered()).is_none_or(|tiered| tiered.extent.max_timestamp_ms < timestamp_ms) {
            return Ok(None);
        }
        let _permit = self.lookups.take(1).await;
        loop {
            let remote = self.remote_log(log);
            match remote.segment_at_time(from, timestamp_ms).await {
                // The leader has replaced the manifest meanwhile.
                Err(error)
                    if error.kind == StoreErrorKind::NotFound && log.tiered() != Some(remote.tiered) =>
                {
                    if log.tiered().is_none() {
                        return Ok(None);
                    }
                }
                found => return found,
            }
        }
    }

    /// Returns the first segment that ends after `offset`.
    pub async fn segment_at(
        &self,
        log: &Log<D>,
        offset: Offset,
    ) -> Result<Option<RemoteSegment>, StoreError> {
        self.segment_at_time(log, offset, i64::MIN).await
    }

    /// Returns the download of a segment's index, and starts it if necessary.
    pub fn index(self: &Rc<Self>, log: &Rc<Log<D>>, segment: RemoteSegment) -> IndexDownload {
        let start = || {
            let download = IndexDownload::default();
            let (finder, log, outcome) = (self.clone(), log.clone(), download.clone());
            D::spawn(async move { outcome.finish(finder.download_index(&log, &segment).await) });
            download
        };
        (self
            .indexes
            .borrow_mut()
            .entry(key_of(log, &segment))
            .or_insert_with(start))
        .clone()
    }

    async fn download_index(
        &self,
        log: &Log<D>,
        segment: &RemoteSegment,
    ) -> Result<Rc<SegmentIndex>, StoreError> {
        let _permit = self.lookups.take(1).await;
        let result = self.remote_log(log).index(segment).await;
        match &result {
            Ok(index) => self.keep(key_of(log, segment), index),
            Err(_) => drop(self.indexes.borrow_mut().remove(&key_of(log, segment))),
        }
        result.map(Rc::new)
    }

    /// Counts an index as cached, and forgets the oldest ones to make room for it.
    fn keep(&self, key: IndexKey, index: &SegmentIndex) {
        const FIXED_BYTES: usize = 512;
        let bytes = FIXED_BYTES
            + size_of_val(&*index.chunks)
            + size_of_val(&*index.epochs)
            + size_of_val(&*index.aborted);
        let mut order = self.eviction_order.borrow_mut();
        self.index_bytes.update(|total| total + bytes);
        while self.index_bytes.get() > INDEX_CACHE_BYTES
            && let Some((oldest, bytes)) = order.pop_front()
        {
            self.indexes.borrow_mut().remove(&oldest);
            self.index_bytes.update(|total| total - bytes);
        }
        order.push_back((key, bytes));
    }

    /// Returns the first part of a segment that ends after `offset`.
    pub fn part_at(
        &self,
        log: &Log<D>,
        segment: &RemoteSegment,
        index: &SegmentIndex,
        offset: Offset,
    ) -> Option<PartSource> {
        Some(PartSource {
            log: log.id(),
            layout: PartLayout::at(index, offset)?,
            object: self.remote_log(log).path_of(segment.object(ObjectKind::Log)),
        })
    }
}

fn key_of<D: Disk>(log: &Log<D>, segment: &RemoteSegment) -> IndexKey {
    (log.id().key(), segment.object(ObjectKind::Index))
}
