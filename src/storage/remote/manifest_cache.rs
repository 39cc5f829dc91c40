//! A shard's cache of manifests and their pages. Objects never change, so an entry is never out of date.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::{Manifest, ObjectName, Page, PageRef, RemoteSegment};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::Signal;

const CAPACITY_BYTES: usize = 8 << 20;
/// The memory that an entry takes besides its lists.
const ENTRY_BYTES: usize = 256;

type Key = (TopicIdPartition, ObjectName);

#[derive(Clone)]
pub(super) enum Cached {
    Manifest(Rc<Manifest>),
    Page(Rc<Page>),
}

impl Cached {
    fn size_bytes(&self) -> usize {
        let (pages, segments) = match self {
            Self::Manifest(manifest) => (manifest.pages.len(), manifest.latest.len()),
            Self::Page(page) => (0, page.segments.len()),
        };
        ENTRY_BYTES + pages * size_of::<PageRef>() + segments * size_of::<RemoteSegment>()
    }
}

/// Keeps the latest manifests and pages that were read or written, up to [`CAPACITY_BYTES`].
#[derive(Default)]
pub struct ManifestCache {
    /// The entries, oldest first.
    entries: RefCell<IndexMap<Key, Cached, FxBuildHasher>>,
    size_bytes: Cell<usize>,
    /// The objects that are being downloaded.
    loading: RefCell<FxHashSet<Key>>,
    load_ended: Signal,
}

/// Marks an object as being downloaded, until it is dropped.
struct Loading<'a> {
    cache: &'a ManifestCache,
    key: Key,
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.cache.loading.borrow_mut().remove(&self.key);
        self.cache.load_ended.notify();
    }
}

impl ManifestCache {
    /// Waits until no other task is downloading the object, and makes the others wait until the result is dropped. So
    /// tasks that miss the same entry share one download.
    pub(super) async fn claim(&self, partition: TopicIdPartition, name: ObjectName) -> impl Drop {
        let key = (partition, name);
        self.load_ended
            .until(|| !self.loading.borrow().contains(&key))
            .await;
        self.loading.borrow_mut().insert(key);
        Loading { cache: self, key }
    }

    pub(super) fn get(&self, key: TopicIdPartition, name: ObjectName) -> Option<Cached> {
        self.entries.borrow().get(&(key, name)).cloned()
    }

    pub(super) fn insert(&self, key: TopicIdPartition, name: ObjectName, value: Cached) {
        let mut entries = self.entries.borrow_mut();
        if self.size_bytes.get() + value.size_bytes() > CAPACITY_BYTES {
            // Removing the first entry moves all the others, so many are removed at a time.
            let count = entries.len().div_ceil(2);
            let freed_bytes: usize = entries.drain(..count).map(|(_, old)| old.size_bytes()).sum();
            self.size_bytes.update(|bytes| bytes - freed_bytes);
        }
        entries.entry((key, name)).or_insert_with(|| {
            self.size_bytes.update(|bytes| bytes + value.size_bytes());
            value
        });
    }
}
