//! Reads a log's remote segments for consumers, through a cache on the shard's disk.
//!
//! Segments are downloaded in *parts* of a few mebibytes, each of which is checked and becomes a file in the cache. A
//! read never waits for the store. It returns what the cache has, or else a [`Miss`], which the fetch can wait for
//! together with its other partitions.

mod by_time;
mod cache;
mod cache_dir;
mod downloads;
mod miss;
mod outcome;
mod part;
mod read_ahead;
mod segments;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

pub use by_time::FirstTimestamp;
pub use miss::Miss;
pub use part::CachedParts;

use self::cache::Need;
use self::cache_dir::CacheDir;
use self::downloads::Downloads;
use self::miss::Misses;
use self::part::{Boundary, Part};
use self::read_ahead::READ_AHEADS_AT_ONCE;
use self::segments::SegmentFinder;
use super::{ManifestCache, is_unreadable};
use crate::config::NodeConfig;
use crate::protocol::ids::{Offset, ShardId};
use crate::runtime::env::{Budget, Disk, StoreError, StoreErrorKind, TaskLimit};
use crate::storage::AbortedTxn;
use crate::storage::bucket::Bucket;
use crate::storage::journal::LogId;
use crate::storage::log::{Log, LogError, Slice, Storage};

/// The most parts that one read returns, which matters where segments are small.
const MAX_PARTS_PER_READ: usize = 16;

/// The outcome of [`RemoteReader::read`].
pub enum RemoteRead<D: Disk> {
    Found {
        /// The batches, or `None` if the first one is over the size limit.
        slice: Option<Slice<D>>,
        /// The aborted transactions that overlap the batches.
        aborted: Vec<AbortedTxn>,
    },
    /// The batches are not in the cache.
    Missing(Rc<Miss>),
}

/// The metrics of a shard's remote reads.
#[derive(Clone, Default)]
pub struct RemoteReadStats {
    /// The bytes that reads have found in the cache.
    pub read_bytes: Cell<u64>,
    pub misses: Cell<u64>,
    pub failures: Cell<u64>,
    /// The attempts that met a missing or damaged object.
    pub damaged_objects: Cell<u64>,
    pub cache_bytes: u64,
}

/// One shard's reader of remote segments.
pub struct RemoteReader<D: Disk> {
    storage: Rc<Storage<D>>,
    segments: Rc<SegmentFinder<D>>,
    downloads: Rc<Downloads<D>>,
    misses: Misses,
    queued_aborts: Budget,
    read_aheads: TaskLimit<READ_AHEADS_AT_ONCE>,
    part_searches: Budget,
    /// The answers that [`Self::first_timestamp_from`] has found.
    known_timestamps: RefCell<BTreeMap<(LogId, Offset), i64>>,
    stats: RemoteReadStats,
}

impl<D: Disk> RemoteReader<D> {
    pub fn new(
        config: &NodeConfig,
        shard: ShardId,
        storage: Rc<Storage<D>>,
        bucket: Rc<Bucket<D>>,
        manifests: Rc<ManifestCache>,
    ) -> Rc<Self> {
        Rc::new(Self {
            segments: Rc::new(SegmentFinder::new(bucket.clone(), manifests)),
            downloads: Rc::new(Downloads::new(
                storage.clone(),
                bucket,
                CacheDir::new(config, shard),
            )),
            storage,
            misses: Misses::default(),
            queued_aborts: Budget::new(miss::QUEUED_ABORTS_BYTES),
            read_aheads: TaskLimit::default(),
            part_searches: Budget::new(by_time::PART_SEARCHES_AT_ONCE),
            known_timestamps: RefCell::default(),
            stats: RemoteReadStats::default(),
        })
    }

    /// Maintains the cache. Nothing is downloaded unless this is running. It never returns.
    pub async fn run(&self) {
        self.downloads.run().await;
    }

    pub fn stats(&self) -> RemoteReadStats {
        RemoteReadStats {
            cache_bytes: self.downloads.cache.borrow().used_bytes(),
            ..self.stats.clone()
        }
    }

    /// Finds the batches in `offsets`, starting with the one that holds its start. They end at `max_bytes`, or where the
    /// cache has no more. With `at_least_one`, the first batch is returned whatever its size.
    pub async fn read(
        self: &Rc<Self>,
        log: &Rc<Log<D>>,
        offsets: Range<Offset>,
        max_bytes: usize,
        at_least_one: bool,
    ) -> RemoteRead<D> {
        loop {
            let first = match self.find(log, offsets.start) {
                Ok(part) => part,
                Err(miss) => return RemoteRead::Missing(miss),
            };
            // A failure has closed a part, which is then no longer found.
            if let Ok(found) = (self.read_from(log, first, &offsets, max_bytes as u64, at_least_one)).await {
                return found;
            }
        }
    }

    /// Returns the cached part in which a read from `offset` starts, or else sees to its download.
    fn find(self: &Rc<Self>, log: &Rc<Log<D>>, offset: Offset) -> Result<Rc<Part<D>>, Rc<Miss>> {
        let cached = self.downloads.cache.borrow_mut().get(log.id(), offset);
        cached.ok_or_else(|| self.miss(log, offset))
    }

    async fn read_from(
        self: &Rc<Self>,
        log: &Rc<Log<D>>,
        first: Rc<Part<D>>,
        offsets: &Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Result<RemoteRead<D>, LogError> {
        let note = |part: &Part<D>, need| self.downloads.note(log.id(), part, need);
        note(&first, Need::Wanted);
        let nothing = RemoteRead::Found {
            slice: None,
            aborted: Vec::new(),
        };
        if max_bytes == 0 && !at_least_one {
            return Ok(nothing);
        }
        let holds_start = |end: Boundary| end.offset > offsets.start;
        let Some(batch) = first.first_batch(&self.storage, holds_start).await? else {
            return Ok(nothing);
        };
        // The bytes are counted from the start of the first part.
        let limit_byte = (batch.start.byte + max_bytes).max(if at_least_one { batch.end.byte } else { 0 });
        if batch.end.byte > limit_byte || batch.end.offset > offsets.end {
            return Ok(nothing);
        }
        let mut end = Boundary {
            byte: 0,
            ..batch.start
        };
        let mut parts = Vec::new();
        let mut read_to = None;
        let mut next = Some(first);
        while let Some(part) = next.take() {
            let part_byte = end.byte;
            let is_too_far = |end: Boundary| part_byte + end.byte > limit_byte || end.offset > offsets.end;
            let left_out = part.first_batch(&self.storage, is_too_far).await?;
            let end_in_part = left_out.map_or(part.end(), |batch| batch.start);
            if end_in_part.byte > 0 {
                end.offset = end_in_part.offset;
                end.byte += end_in_part.byte;
            }
            let goes_on = log.is_remote(end.offset);
            let is_read = end_in_part == part.end() || !goes_on;
            note(&part, if is_read { Need::Read } else { Need::Wanted });
            parts.push(part);
            if is_read && goes_on {
                read_to = Some(end.offset);
                if parts.len() < MAX_PARTS_PER_READ {
                    next = self.downloads.cache.borrow_mut().get(log.id(), end.offset);
                }
            }
        }
        if let Some(from) = read_to {
            self.read_ahead(log, from);
        }
        let len = end.byte - batch.start.byte;
        self.stats.read_bytes.update(|bytes| bytes + len);
        let aborted = aborted_in(&parts, offsets.start..end.offset);
        let slice = Slice::cached(
            self.storage.clone(),
            CachedParts(parts),
            batch.start.byte..end.byte,
            end.offset,
        );
        Ok(RemoteRead::Found {
            slice: Some(slice),
            aborted,
        })
    }

    fn note_failure(&self, log: &Log<D>, error: &StoreError) {
        self.stats.failures.update(|count| count + 1);
        if is_unreadable(error) {
            self.note_unreadable(log, error);
        } else {
            self.misses.log(error, D::now());
        }
    }

    /// Counts and logs that one of the log's objects is missing or damaged.
    pub fn note_unreadable(&self, log: &Log<D>, error: &StoreError) {
        // A replica that is cut off from the controller still looks for objects that the leader has since replaced.
        if error.kind == StoreErrorKind::NotFound && log.may_have_another_leader() {
            let reason = format!("{error}; this replica's metadata may be out of date");
            return (self.misses).log(&StoreErrorKind::Unavailable.because(reason), D::now());
        }
        self.stats.damaged_objects.update(|count| count + 1);
        self.misses.log(error, D::now());
    }
}

/// Returns the aborted transactions that overlap `offsets`, which lie in `parts`, in the order of their markers.
fn aborted_in<D: Disk>(parts: &[Rc<Part<D>>], offsets: Range<Offset>) -> Vec<AbortedTxn> {
    let overlaps = |txn: &&AbortedTxn| txn.marker_offset >= offsets.start && txn.first_offset < offsets.end;
    let listed = parts.iter().flat_map(|part| &part.layout.aborted);
    let mut aborted: Vec<_> = listed.filter(overlaps).copied().collect();
    // A transaction is listed in each part that it overlaps.
    aborted.sort_by_key(|txn| txn.marker_offset);
    aborted.dedup();
    aborted
}

#[cfg(test)]
mod tests;
