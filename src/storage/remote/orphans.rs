//! Goes through a partition's objects, to delete those that no manifest will ever name, or to replace a manifest that
//! has gone.
//!
//! An object's name holds the sequence number of the manifest that it was written for, and its writer's leader epoch. A
//! manifest names only the objects of the one before it, and those written for itself. So take any committed manifest,
//! and an object that it does not name. If the object was written for that manifest or an earlier one, or in a leader
//! epoch that had ended by then, no later manifest names it either. This needs no clock, and holds even if the caller
//! has long been replaced as the leader.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    ManifestEdit, ObjectId, ObjectKind, ObjectName, RemoteLog, RemoteSegment, StoredManifest, partition_dir,
};
use crate::protocol::ids::LeaderEpoch;
use crate::runtime::env::{ObjectStore, StoreError};

const OBJECTS_PER_LISTING: usize = 1000;
const CONCURRENT_DELETES: usize = 8;

/// Goes through the objects below a directory, one page at a time.
struct Listing<'a, S> {
    store: &'a S,
    dir: String,
    after: Option<String>,
    is_finished: bool,
}

impl<'a, S: ObjectStore> Listing<'a, S> {
    fn new(store: &'a S, dir: String) -> Self {
        Self {
            store,
            dir,
            after: None,
            is_finished: false,
        }
    }

    /// Returns the whole names of the next objects, or `None` at the end.
    async fn next_page(&mut self) -> Result<Option<Vec<String>>, StoreError> {
        if self.is_finished {
            return Ok(None);
        }
        let found = self
            .store
            .list(&self.dir, self.after.as_deref(), OBJECTS_PER_LISTING)
            .await?;
        self.is_finished = found.len() < OBJECTS_PER_LISTING;
        self.after = found.last().map(|object| object.name.clone());
        Ok(Some(found.into_iter().map(|object| object.name).collect()))
    }

    /// Parses a name from this listing. Returns `None` for an object that someone else has put there.
    fn parse(&self, path: &str) -> Option<ObjectName> {
        ObjectName::parse(path.strip_prefix(&self.dir)?.strip_prefix('/')?)
    }
}

async fn delete_each(
    store: &impl ObjectStore,
    paths: impl Iterator<Item = String>,
) -> Result<(), StoreError> {
    let delete = |path: String| async move { store.delete(&path).await };
    stream::iter(paths)
        .map(Ok)
        .try_for_each_concurrent(CONCURRENT_DELETES, delete)
        .await
}

/// Deletes every object below `dir`.
pub async fn delete_dir(store: &impl ObjectStore, dir: String) -> Result<(), StoreError> {
    let mut listing = Listing::new(store, dir);
    while let Some(paths) = listing.next_page().await? {
        delete_each(store, paths.into_iter()).await?;
    }
    Ok(())
}

impl<S: ObjectStore> RemoteLog<'_, S> {
    pub async fn delete(&self, names: impl IntoIterator<Item = ObjectName>) -> Result<(), StoreError> {
        delete_each(self.store, names.into_iter().map(|name| self.path_of(name))).await
    }

    /// Deletes the partition's orphans, and returns their number. `self.tiered` and `leader_epoch` must come from the
    /// same committed state of the partition.
    pub async fn delete_orphans(&self, leader_epoch: LeaderEpoch) -> Result<usize, StoreError> {
        // This is loaded once, because the leader may replace and delete it while the listing goes on.
        let manifest = self.manifest().await?;
        let mut listing = Listing::new(self.store, partition_dir(self.key));
        let mut count = 0;
        while let Some(paths) = listing.next_page().await? {
            let mut orphans = Vec::new();
            for name in paths.iter().filter_map(|path| listing.parse(path)) {
                let is_settled =
                    name.id.sequence <= self.tiered.manifest.sequence || name.id.leader_epoch < leader_epoch;
                let page =
                    (manifest.pages).get(manifest.pages.partition_point(|page| page.extent.end < name.end));
                let is_in = |segments: &[RemoteSegment]| {
                    let found = segments.binary_search_by_key(&name.end, |segment| segment.extent.end);
                    found.is_ok_and(|at| segments[at].object(name.kind) == name)
                };
                let is_named = match (name.kind, page) {
                    (ObjectKind::Manifest, _) => manifest.object() == Some(name),
                    (ObjectKind::Page, _) => page.is_some_and(|page| page.object() == name),
                    (_, Some(page)) => is_in(&self.page(page).await?.segments),
                    (_, None) => is_in(&manifest.latest),
                };
                if is_settled && !is_named {
                    orphans.push(name);
                }
            }
            count += orphans.len();
            self.delete(orphans).await?;
        }
        Ok(count)
    }

    /// Stores a replacement for the current manifest, which has been deleted because the cluster's metadata has gone
    /// back in time, as it may in `raudal cluster recover`. The replacement has those segments of the newest manifest
    /// that the metadata knows to be confirmed. Returns `None` if there is no newer manifest. `writer` supplies the
    /// leader epoch and the random part of the new id.
    pub async fn replace_lost_manifest(
        &self,
        writer: ObjectId,
    ) -> Result<Option<StoredManifest>, StoreError> {
        let mut listing = Listing::new(self.store, partition_dir(self.key));
        let mut newest = None;
        while let Some(paths) = listing.next_page().await? {
            let names = paths.iter().filter_map(|path| listing.parse(path));
            newest = (names
                .filter(|name| name.kind == ObjectKind::Manifest)
                .chain(newest))
            .max_by_key(|name| (name.id.sequence, name.id.leader_epoch));
        }
        let Some(name) = newest.filter(|name| name.id.sequence > self.tiered.manifest.sequence) else {
            return Ok(None);
        };
        let id = ObjectId {
            sequence: name.id.sequence.saturating_add(1),
            ..writer
        };
        let mut edit = ManifestEdit::copy_of(self, &*self.manifest_named(name).await?, id);
        edit.remove_after(self.tiered.extent.end).await?;
        edit.store().await.map(Some)
    }
}
