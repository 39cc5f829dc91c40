//! A shard's use of the node's object store. It keeps two clusters from sharing a prefix, and counts the requests.
//!
//! A cluster claims its prefix with an empty *marker* object, `cluster-id/<its id>`. It lists the markers after writing
//! its own, and changes nothing while there is another. Of two clusters that begin together, at least one therefore sees
//! the other, with no need for conditional writes. [`super::generation`] does the same for copies of one cluster.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::generation::{GENERATION_DIR, StoreGeneration};
use crate::protocol::ids::Uuid;
use crate::runtime::env::StoreErrorKind::{Refused, Unavailable};
use crate::runtime::env::{Disk, ObjectInfo, ObjectStore, StoreError};

pub const MARKER_DIR: &str = "cluster-id";
pub const NOT_SOLE_USER_YET: &str =
    "the node has not yet made sure that no copy of this cluster is using the object store";
/// How long a check of the markers holds. The prefix may be emptied and given to another cluster while this one runs.
const CLAIM_LIFETIME: Duration = Duration::from_secs(60);
/// A store has two or three objects for generations, and a few more after a conflict or after late requests.
const MAX_LISTED_GENERATIONS: usize = 1000;
/// The least time between two warnings about failed requests.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Totals since the shard started. The retries within one call do not count.
#[derive(Default)]
pub struct BucketStats {
    pub requests: Cell<u64>,
    /// The requests that the store did not answer, or refused.
    pub failures: Cell<u64>,
    pub uploaded_bytes: Cell<u64>,
    pub downloaded_bytes: Cell<u64>,
}

/// What a shard's metadata says about the store that the cluster has been using.
pub trait StoreUser {
    /// This is `Uuid::NONE` until the node knows its cluster. Writes and deletions fail until then.
    fn cluster_id(&self) -> Uuid;
    fn generation(&self) -> StoreGeneration;
    /// This may go through all partitions.
    fn has_remote_segments(&self) -> bool;
}

/// The object store, as one shard of one cluster uses it.
pub struct Bucket<D: Disk> {
    pub stats: BucketStats,
    store: D::ObjectStore,
    user: Rc<dyn StoreUser>,
    /// Whether the node has made sure that it is not part of a copy that runs beside the original cluster.
    is_sole_user: Cell<bool>,
    claimed_until: Cell<Option<Instant>>,
    last_failure: RefCell<Option<StoreError>>,
    /// Why the latest check of the markers has refused this cluster, if it has.
    conflict: RefCell<Option<StoreError>>,
    next_warning: Cell<Option<Instant>>,
}

impl<D: Disk> Bucket<D> {
    pub fn new(store: D::ObjectStore, user: Rc<dyn StoreUser>) -> Self {
        Self {
            stats: BucketStats::default(),
            store,
            user,
            is_sole_user: Cell::new(false),
            claimed_until: Cell::new(None),
            last_failure: RefCell::default(),
            conflict: RefCell::default(),
            next_warning: Cell::new(None),
        }
    }

    /// Returns why the store cannot be used: its latest request has failed, or the prefix is another cluster's.
    pub fn last_failure(&self) -> Option<StoreError> {
        self.last_failure
            .borrow()
            .clone()
            .or(self.conflict.borrow().clone())
    }

    /// Lets writes and deletions begin. [`super::generation`] explains when they may.
    pub fn confirm_sole_user(&self) {
        self.is_sole_user.set(true);
    }

    pub fn is_sole_user(&self) -> bool {
        self.is_sole_user.get()
    }

    /// Every write and deletion begins with this.
    async fn check_may_change(&self) -> Result<(), StoreError> {
        self.claim().await?;
        (self.is_sole_user().then_some(())).ok_or_else(|| Unavailable.because(NOT_SOLE_USER_YET))
    }

    /// Makes sure that the prefix shows no sign of another cluster, or of another copy of this one.
    pub async fn claim(&self) -> Result<(), StoreError> {
        let began = D::now();
        if self.claimed_until.get().is_some_and(|until| began < until) {
            return Ok(());
        }
        // These are asked first, because another node may claim the prefix and upload while a listing is on its way.
        let generation = self.user.generation();
        let has_used_a_store = generation.number > 0 || self.user.has_remote_segments();
        let conflict = match self.check_markers(has_used_a_store).await? {
            None => self.conflict_among(&self.generation_objects().await?, generation),
            conflict => conflict,
        };
        self.note_conflict(conflict)?;
        self.claimed_until.set(Some(began + CLAIM_LIFETIME));
        Ok(())
    }

    /// Records the outcome of a check, and fails if that has found a `reason` to refuse this cluster.
    fn note_conflict(&self, reason: Option<String>) -> Result<(), StoreError> {
        let conflict = reason.map(|reason| Refused.because(reason));
        self.conflict.replace(conflict.clone());
        let Some(conflict) = conflict else { return Ok(()) };
        self.claimed_until.set(None);
        self.note_failure(&conflict);
        Err(conflict)
    }

    /// Writes the cluster's marker if the prefix is free. Returns the reason if the cluster may not use the prefix.
    ///
    /// A cluster that has used a store does not claim a free prefix. Its objects are somewhere else, as with a mistyped
    /// prefix or a missing mount, and no other node could read what is uploaded here.
    async fn check_markers(&self, has_used_a_store: bool) -> Result<Option<String>, StoreError> {
        let cluster_id = self.user.cluster_id();
        if cluster_id == Uuid::NONE {
            return Err(Unavailable.because("the cluster's id is not known yet"));
        }
        let own = format!("{MARKER_DIR}/{cluster_id}");
        let mut markers = self.list(MARKER_DIR, None, 2).await?;
        if markers.is_empty() {
            if has_used_a_store {
                return Ok(Some(lacks(&own)));
            }
            self.request(self.store.put(&own, Bytes::new())).await?;
            markers = self.list(MARKER_DIR, None, 2).await?;
        }
        Ok(markers.iter().find(|marker| marker.name != own).map(|other| {
            format!(
                "the object store belongs to another cluster, since it holds {} and this cluster is {cluster_id}; give \
                 --object-store a prefix of its own or, if that cluster is gone for good, as after `raudal cluster \
                 recover`, rename that object to {own}",
                other.name
            )
        }))
    }

    /// Returns the reason if the listed `objects` show that a copy of the cluster has used the store, or that the store
    /// is behind `before`, which was the generation before the listing.
    fn conflict_among(&self, objects: &[String], before: StoreGeneration) -> Option<String> {
        let current = self.user.generation();
        let own = current.object();
        match objects.iter().rfind(|object| current.conflicts_with(object)) {
            Some(other) => Some(format!(
                "the object store holds {other}, which this node's metadata does not know. Unless the node is cut \
                 off from its controller, another copy of this cluster has used the store; give a copy a store of its \
                 own or, if the other one is gone for good, replace the objects in {GENERATION_DIR}/ by the empty \
                 object {own}"
            )),
            None => (!before.follows(objects)).then(|| lacks(&own)),
        }
    }

    async fn generation_objects(&self) -> Result<Vec<String>, StoreError> {
        let objects = self.list(GENERATION_DIR, None, MAX_LISTED_GENERATIONS).await?;
        Ok(objects.into_iter().map(|object| object.name).collect())
    }

    /// Stores the object for `generation`, and deletes those that it outdates. It fails if a copy of the cluster has
    /// stored an object for the same number, so at most one of two copies ever gets past that number.
    pub async fn store_generation(&self, generation: StoreGeneration) -> Result<(), StoreError> {
        // A copy that relied on an earlier check would store a rival object, and so lock the original out too.
        self.claimed_until.set(None);
        self.claim().await?;
        self.request(self.store.put(&generation.object(), Bytes::new()))
            .await?;
        let objects = self.generation_objects().await?;
        self.note_conflict(self.conflict_among(&objects, generation))?;
        for object in objects.iter().filter(|object| generation.outdates(object)) {
            self.request(self.store.delete(object)).await?;
        }
        Ok(())
    }

    async fn request<T>(&self, call: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        self.stats.requests.update(|count| count + 1);
        let outcome = D::await_other_thread(call).await;
        let failure = (outcome.as_ref().err()).filter(|error| [Unavailable, Refused].contains(&error.kind));
        failure.inspect(|failure| self.note_failure(failure));
        self.last_failure.replace(failure.cloned());
        outcome
    }

    fn note_failure(&self, failure: &StoreError) {
        self.stats.failures.update(|count| count + 1);
        if self.next_warning.get().is_none_or(|due| D::now() >= due) {
            self.next_warning.set(Some(D::now() + WARNING_INTERVAL));
            tracing::warn!("{failure}");
        }
    }

    async fn download(
        &self,
        call: impl Future<Output = Result<Bytes, StoreError>>,
    ) -> Result<Bytes, StoreError> {
        let bytes = self.request(call).await?;
        self.stats
            .downloaded_bytes
            .update(|total| total + bytes.len() as u64);
        Ok(bytes)
    }
}

fn lacks(object: &str) -> String {
    format!(
        "the object store is not the one that this cluster has been using, since it lacks {object}; check \
         --object-store and the mount, or create that empty object if all remote segments are there"
    )
}

impl<D: Disk> ObjectStore for Bucket<D> {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StoreError> {
        let len = bytes.len() as u64;
        self.check_may_change().await?;
        self.request(self.store.put(name, bytes)).await?;
        self.stats.uploaded_bytes.update(|total| total + len);
        Ok(())
    }

    async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes, StoreError> {
        self.download(self.store.get(name, max_bytes)).await
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        self.download(self.store.get_range(name, range)).await
    }

    async fn get_to_file<T: Send + 'static>(
        &self,
        name: &str,
        range: Range<u64>,
        path: &Path,
        check: impl FnOnce(&[u8]) -> Result<T, String> + Send + 'static,
    ) -> Result<T, StoreError> {
        let len = range.end.saturating_sub(range.start);
        let checked = self
            .request(self.store.get_to_file(name, range, path, check))
            .await?;
        self.stats.downloaded_bytes.update(|total| total + len);
        Ok(checked)
    }

    async fn list(
        &self,
        dir: &str,
        after: Option<&str>,
        max_objects: usize,
    ) -> Result<Vec<ObjectInfo>, StoreError> {
        self.request(self.store.list(dir, after, max_objects)).await
    }

    async fn list_dirs(&self, dir: &str) -> Result<Vec<String>, StoreError> {
        self.request(self.store.list_dirs(dir)).await
    }

    async fn delete(&self, name: &str) -> Result<(), StoreError> {
        self.check_may_change().await?;
        self.request(self.store.delete(name)).await
    }
}

#[cfg(test)]
pub(super) mod tests;
