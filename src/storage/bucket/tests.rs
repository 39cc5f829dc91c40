//! Tests of the claim on a prefix, on the simulator's object store.

use futures_util::future::join;

use super::*;
use crate::runtime::env::{Runtime, StoreErrorKind};
use crate::testing::sim::{self, Sim, SimObjectStore, world};

#[derive(Default)]
pub struct FixedUser {
    cluster: u8,
    generation: StoreGeneration,
    has_remote_segments: bool,
}

impl StoreUser for FixedUser {
    fn cluster_id(&self) -> Uuid {
        Uuid([self.cluster; 16])
    }

    fn generation(&self) -> StoreGeneration {
        self.generation
    }

    fn has_remote_segments(&self) -> bool {
        assert_eq!(self.generation.number, 0, "the partitions need no search");
        self.has_remote_segments
    }
}

fn user(cluster: u8) -> FixedUser {
    FixedUser {
        cluster,
        ..FixedUser::default()
    }
}

fn bucket_for(user: FixedUser) -> Bucket<Sim> {
    let bucket = Bucket::new(SimObjectStore, Rc::new(user));
    bucket.confirm_sole_user();
    bucket
}

fn bucket_of(cluster: u8) -> Bucket<Sim> {
    bucket_for(user(cluster))
}

/// Returns the bucket of a copy of cluster 1, and the generation that this copy is in.
fn copy_at(number: u64, random: u64) -> (Bucket<Sim>, StoreGeneration) {
    let generation = StoreGeneration { number, random };
    let user = FixedUser {
        generation,
        ..user(1)
    };
    (bucket_for(user), generation)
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
        let bucket = bucket_for(FixedUser {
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
fn a_node_changes_nothing_until_it_knows_that_it_is_the_sole_user() {
    sim::reset(1);
    sim::run(async {
        bucket_of(1).put("a", Bytes::new()).await.unwrap();
        let started = Bucket::<Sim>::new(SimObjectStore, Rc::new(user(1)));
        started
            .store_generation(StoreGeneration::default())
            .await
            .unwrap();
        assert_eq!(started.delete("a").await.unwrap_err().message, NOT_SOLE_USER_YET);
        started.put("b", Bytes::new()).await.unwrap_err();
        assert!(holds("a") && !holds("b"));
    });
}

#[test]
fn of_two_copies_that_end_a_generation_together_at_most_one_goes_on() {
    for seed in 0..100 {
        sim::reset(seed);
        sim::run(async {
            store_generations(0..3).await;
            let [(one, first), (other, second)] = [copy_at(3, 7), copy_at(3, 8)];
            let ended = join(one.store_generation(first), other.store_generation(second)).await;
            assert!(ended.0.is_err() || ended.1.is_err(), "seed {seed}");
        });
    }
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
