//! Goes through a partition's objects, to delete those that no manifest will ever name, or to notice that the metadata
//! has gone back in time.
//!
//! An object's name holds the sequence number of the manifest that it was written for, and its writer's leader epoch. A
//! manifest names only the objects of the one before it, and those written for itself. So take any committed manifest,
//! and an object that it does not name. If the object was written for that manifest or an earlier one, or for the next
//! one in a leader epoch that had ended by then, no later manifest names it either. This needs no clock, and holds even if the caller
//! has long been replaced as the leader.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    ManifestEdit, ObjectId, ObjectKind, ObjectName, RemoteLog, RemoteSegment, TieredLog, partition_dir,
};
use crate::protocol::ids::LeaderEpoch;
use crate::runtime::env::{ObjectStore, StoreError};

const OBJECTS_PER_LISTING: usize = 1000;
const CONCURRENT_DELETES: usize = 8;

/// What was written for manifests that the metadata does not know.
#[derive(Default)]
pub struct LaterObjects {
    last_sequence: u64,
    newest_manifest: Option<ObjectName>,
}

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
                // A former leader wrote at most for the next manifest, so nothing beyond that is known to be unused.
                let last_settled = (self.tiered.manifest.sequence)
                    .saturating_add((name.id.leader_epoch < leader_epoch).into());
                if !(self.tiered.keeps_below_sequence..=last_settled).contains(&name.id.sequence) {
                    continue;
                }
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
                if !is_named {
                    orphans.push(name);
                }
            }
            count += orphans.len();
            self.delete(orphans).await?;
        }
        Ok(count)
    }

    /// Looks for objects that show the metadata to be older than the object store, as it may be after `raudal cluster
    /// recover` or on an old copy of a data directory. Call it only if the partition has no remote segments, or if its
    /// manifest is gone.
    pub async fn find_later_objects(&self) -> Result<Option<LaterObjects>, StoreError> {
        let known_sequence = self.tiered.manifest.sequence;
        let mut listing = Listing::new(self.store, partition_dir(self.key));
        let mut found = LaterObjects::default();
        while let Some(paths) = listing.next_page().await? {
            let names = paths.iter().filter_map(|path| listing.parse(path));
            for name in names.filter(|name| name.id.sequence > known_sequence) {
                found.last_sequence = found.last_sequence.max(name.id.sequence);
                let manifest = Some(name).filter(|name| name.kind == ObjectKind::Manifest);
                found.newest_manifest = (found.newest_manifest.into_iter().chain(manifest))
                    .max_by_key(|name| (name.id.sequence, name.id.leader_epoch));
            }
        }
        let is_ahead = match self.tiered.is_empty() {
            true => found.last_sequence > known_sequence.saturating_add(1),
            false => found.newest_manifest.is_some(),
        };
        Ok(is_ahead.then_some(found))
    }

    /// Stores a manifest that follows the `later` objects, and that keeps all of them from being deleted as orphans. It
    /// has those segments of the newest manifest that the metadata knows to be confirmed. It cannot have the others,
    /// because producers may already have been given their offsets again. `writer` supplies the leader epoch and the
    /// random part of the new id.
    pub async fn store_manifest_after(
        &self,
        later: LaterObjects,
        writer: ObjectId,
    ) -> Result<TieredLog, StoreError> {
        let sequence = later.last_sequence.saturating_add(1);
        let id = ObjectId { sequence, ..writer };
        let mut edit = match later.newest_manifest.filter(|_| !self.tiered.is_empty()) {
            Some(name) => ManifestEdit::copy_of(self, &*self.manifest_named(name).await?, id),
            None => ManifestEdit::empty(self, id),
        };
        edit.remove_after(self.tiered.extent.end).await?;
        Ok(TieredLog {
            keeps_below_sequence: sequence,
            ..edit.store().await?.tiered
        })
    }
}
