//! A shard's use of the node's object store. It keeps two clusters from sharing a prefix, and counts the requests.
//!
//! A cluster claims its prefix with an empty *marker* object, `cluster-id/<its id>`. It lists the markers after writing
//! its own, and changes nothing while there is another. Of two clusters that begin together, at least one therefore sees
//! the other, with no need for conditional writes. [`super::generation`] does the same for copies of one cluster.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::generation::{GENERATION_DIR, StoreGeneration};
use crate::protocol::ids::Uuid;
use crate::runtime::env::StoreErrorKind::{Refused, Unavailable};
use crate::runtime::env::{Disk, ObjectInfo, ObjectStore, StoreError};

pub const MARKER_DIR: &str = "cluster-id";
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
#[derive(Clone, Copy, Default)]
pub struct StoreUser {
    /// This is `Uuid::NONE` until the node knows its cluster. Writes and deletions fail until then.
    pub cluster_id: Uuid,
    pub has_remote_segments: bool,
    pub generation: StoreGeneration,
}

/// The object store, as one shard of one cluster uses it.
pub struct Bucket<D: Disk> {
    pub stats: BucketStats,
    store: D::ObjectStore,
    user: Box<dyn Fn() -> StoreUser>,
    claimed_until: Cell<Option<Instant>>,
    last_failure: RefCell<Option<StoreError>>,
    /// Why the latest check of the markers has refused this cluster, if it has.
    conflict: RefCell<Option<StoreError>>,
    next_warning: Cell<Option<Instant>>,
}

impl<D: Disk> Bucket<D> {
    pub fn new(store: D::ObjectStore, user: impl Fn() -> StoreUser + 'static) -> Self {
        Self {
            stats: BucketStats::default(),
            store,
            user: Box::new(user),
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

    /// Makes sure that the prefix is this cluster's alone. Every write and deletion begins with this.
    pub async fn claim(&self) -> Result<(), StoreError> {
        let began = D::now();
        if self.claimed_until.get().is_some_and(|until| began < until) {
            return Ok(());
        }
        // This is asked first, because another node may claim the prefix and upload while a listing is on its way.
        let user = (self.user)();
        if user.cluster_id == Uuid::NONE {
            return Err(Unavailable.because("the cluster's id is not known yet"));
        }
        let conflict = match self.check_markers(user).await? {
            None => self.check_generations(user.generation).await?,
            conflict => conflict,
        };
        let conflict = conflict.map(|reason| Refused.because(reason));
        self.conflict.replace(conflict.clone());
        if let Some(conflict) = conflict {
            self.note_failure(&conflict);
            return Err(conflict);
        }
        self.claimed_until.set(Some(began + CLAIM_LIFETIME));
        Ok(())
    }

    /// Writes the cluster's marker if the prefix is free. Returns the reason if the cluster may not use the prefix.
    ///
    /// A cluster that has used a store does not claim a free prefix. Its objects are somewhere else, as with a mistyped
    /// prefix or a missing mount, and no other node could read what is uploaded here.
    async fn check_markers(&self, user: StoreUser) -> Result<Option<String>, StoreError> {
        let cluster_id = user.cluster_id;
        let own = format!("{MARKER_DIR}/{cluster_id}");
        let mut markers = self.list(MARKER_DIR, None, 2).await?;
        if markers.is_empty() {
            if user.has_remote_segments || user.generation.number > 0 {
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

    /// Returns the reason if the store is behind `before`, the generation before this call, or if a copy of the cluster
    /// has used it.
    async fn check_generations(&self, before: StoreGeneration) -> Result<Option<String>, StoreError> {
        let objects = self.generation_objects().await?;
        let current = (self.user)().generation;
        let own = current.object();
        Ok(
            match objects.iter().rfind(|object| current.conflicts_with(object)) {
                Some(other) => Some(format!(
                    "the object store holds {other}, which this node's metadata does not know, so another copy of this \
                 cluster has used it; give a copy a store of its own or, if the other one is gone for good, replace \
                 the objects in {GENERATION_DIR}/ by the empty object {own}"
                )),
                None => (!before.follows(&objects)).then(|| lacks(&own)),
            },
        )
    }

    async fn generation_objects(&self) -> Result<Vec<String>, StoreError> {
        let objects = self.list(GENERATION_DIR, None, MAX_LISTED_GENERATIONS).await?;
        Ok(objects.into_iter().map(|object| object.name).collect())
    }

    /// Stores the object for `generation`, and deletes those that it outdates.
    pub async fn store_generation(&self, generation: StoreGeneration) -> Result<(), StoreError> {
        // A copy that relied on an earlier check would store a rival object, and so lock the original out too.
        self.claimed_until.set(None);
        self.put(&generation.object(), Bytes::new()).await?;
        for object in self.generation_objects().await? {
            if generation.outdates(&object) {
                self.delete(&object).await?;
            }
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
        self.claim().await?;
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
        self.claim().await?;
        self.request(self.store.delete(name)).await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join;

    use super::*;
    use crate::runtime::env::{Runtime, StoreErrorKind};
    use crate::testing::sim::{self, Sim, SimObjectStore, world};

    fn user(cluster: u8) -> StoreUser {
        StoreUser {
            cluster_id: Uuid([cluster; 16]),
            ..StoreUser::default()
        }
    }

    fn bucket_of(cluster: u8) -> Bucket<Sim> {
        Bucket::new(SimObjectStore, move || user(cluster))
    }

    /// Returns the bucket of a copy of cluster 1, and the generation that this copy is in.
    fn copy_at(number: u64, random: u64) -> (Bucket<Sim>, StoreGeneration) {
        let generation = StoreGeneration { number, random };
        let user = StoreUser {
            generation,
            ..user(1)
        };
        (Bucket::new(SimObjectStore, move || user), generation)
    }

    async fn store_generations(numbers: Range<u64>) {
        for (bucket, generation) in numbers.map(|number| copy_at(number, 7)) {
            bucket.store_generation(generation).await.unwrap();
        }
    }

    fn holds(name: &str) -> bool {
        world(|world| world.bucket.objects.contains_key(name))
    }

    #[test]
    fn a_second_cluster_changes_nothing_and_does_not_hinder_the_first() {
        sim::reset(1);
        sim::run(async {
            bucket_of(1).put("a", "first".into()).await.unwrap();
            let second = bucket_of(2);
            assert_eq!(second.put("b", "second".into()).await.unwrap_err().kind, Refused);
            assert_eq!(second.delete("a").await.unwrap_err().kind, Refused);
            assert_eq!(second.get("a", 9).await.unwrap(), "first");
            assert!(
                second
                    .last_failure()
                    .unwrap()
                    .message
                    .contains(&Uuid([1; 16]).to_string())
            );
            assert!(!holds("b"));
            bucket_of(1).delete("a").await.unwrap();
        });
    }

    #[test]
    fn a_cluster_with_remote_segments_does_not_claim_an_empty_store() {
        sim::reset(1);
        sim::run(async {
            let bucket = Bucket::<Sim>::new(SimObjectStore, || StoreUser {
                has_remote_segments: true,
                ..user(1)
            });
            assert_eq!(bucket.put("a", Bytes::new()).await.unwrap_err().kind, Refused);
            assert!(world(|world| world.bucket.objects.is_empty()));
            bucket_of(1).claim().await.unwrap();
            bucket.put("a", Bytes::new()).await.unwrap();
        });
    }

    #[test]
    fn a_copy_that_is_behind_or_has_counted_on_by_itself_changes_nothing() {
        sim::reset(1);
        sim::run(async {
            store_generations(0..5).await;
            assert_eq!(copy_at(5, 7).0.generation_objects().await.unwrap().len(), 2);
            copy_at(5, 7).0.put("a", Bytes::new()).await.unwrap();
            for (copy, generation) in [copy_at(0, 0), copy_at(3, 7), copy_at(4, 8)] {
                assert!(
                    copy.delete("a")
                        .await
                        .unwrap_err()
                        .message
                        .contains("another copy")
                );
                copy.store_generation(generation).await.unwrap_err();
            }
            copy_at(4, 7).0.delete("a").await.unwrap();
        });
    }

    #[test]
    fn a_prefix_that_only_one_node_has_claimed_is_refused_once_the_others_have_moved_on() {
        sim::reset(1);
        sim::run(async {
            bucket_of(1).claim().await.unwrap();
            copy_at(1, 7).0.claim().await.unwrap();
            assert!(
                copy_at(2, 7)
                    .0
                    .claim()
                    .await
                    .unwrap_err()
                    .message
                    .contains("lacks")
            );
        });
    }

    #[test]
    fn two_clusters_that_begin_together_never_both_write() {
        for seed in 0..100 {
            sim::reset(seed);
            let (first, second) = (bucket_of(1), bucket_of(2));
            let _ = sim::run(join(first.put("a", Bytes::new()), second.put("b", Bytes::new())));
            assert!(!(holds("a") && holds("b")), "seed {seed}");
        }
    }

    #[test]
    fn a_cluster_notices_that_its_prefix_has_gone_to_another() {
        sim::reset(1);
        sim::run(async {
            let first = bucket_of(1);
            first.claim().await.unwrap();
            world(|world| world.bucket.objects.clear());
            bucket_of(2).put("b", Bytes::new()).await.unwrap();
            Sim::sleep(CLAIM_LIFETIME).await;
            assert_eq!(first.delete("b").await.unwrap_err().kind, Refused);
        });
    }

    #[test]
    fn a_failure_is_reported_until_a_request_is_answered() {
        sim::reset(1);
        sim::run(async {
            let bucket = bucket_of(1);
            world(|world| world.bucket.is_down = true);
            bucket.put("a", "abc".into()).await.unwrap_err();
            assert_eq!(bucket.last_failure().unwrap().kind, Unavailable);
            world(|world| world.bucket.is_down = false);
            assert_eq!(
                bucket.get("a", 3).await.unwrap_err().kind,
                StoreErrorKind::NotFound
            );
            assert_eq!(bucket.last_failure(), None);
            bucket.put("a", "abc".into()).await.unwrap();
            assert_eq!(
                (bucket.stats.failures.get(), bucket.stats.uploaded_bytes.get()),
                (1, 3)
            );
        });
    }
}
