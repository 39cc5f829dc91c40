//! Tests of remote reads on the simulator, where round trips to the store can be counted and the disk can fail.

use std::time::Duration;

use futures_util::future::{join, join_all};

use super::*;
use crate::protocol::batch::{Compression, Header};
use crate::protocol::ids::{PartitionIndex, Uuid};
use crate::runtime::env::{DirEntry, ObjectStore, Runtime, race};
use crate::storage::bucket::tests::FixedUser;
use crate::storage::log::LogOwner;
use crate::storage::log::tests::{batch, config, settings, start_shard};
use crate::storage::remote::{
    IndexBuilder, Manifest, ObjectId, ObjectKind, ObjectName, TieredLog, partition_dir,
};
use crate::testing::sim::{self, Sim, SimObjectStore, world};

const BATCHES_PER_SEGMENT: i64 = 7;
const ROUND_TRIP: Duration = Duration::from_millis(50);
const CACHE_DIR: &str = "/remote-cache/0";

struct Shard {
    reader: Rc<RemoteReader<Sim>>,
    bucket: Rc<Bucket<Sim>>,
}

/// A log whose records are all in the object store.
struct Tiered {
    log: Rc<Log<Sim>>,
    batches: Vec<u8>,
}

/// Runs `test` on a shard with a cache of `cache_bytes`, whose requests to the store each take a [`ROUND_TRIP`].
fn with_shard(cache_bytes: u64, test: impl AsyncFnOnce(&Shard)) {
    sim::reset(1);
    sim::run(async {
        let mut config = config();
        config.settings.remote_cache_bytes = cache_bytes;
        let storage = start_shard(&config).await.unwrap();
        let bucket = Rc::new(Bucket::new(SimObjectStore, Rc::new(FixedUser::default())));
        let reader = RemoteReader::new(&config, ShardId(0), storage, bucket.clone(), Rc::default());
        world(|world| world.bucket.latency = ROUND_TRIP);
        let shard = Shard { reader, bucket };
        race(test(&shard), shard.reader.run()).await;
    });
}

impl Shard {
    /// Creates a log with segments of about 70 kB, in which each batch has one record.
    async fn tiered(&self, partition: i32, segment_count: i64) -> Tiered {
        let id = LogId::first(Uuid([7; 16]), PartitionIndex(partition));
        let dir = partition_dir(id.key());
        let put = async |name: ObjectName, bytes: Vec<u8>| {
            SimObjectStore
                .put(&name.in_dir(&dir), bytes.into())
                .await
                .unwrap();
        };
        let (header, body) = batch(&[0], &[partition as u8; 10_000], Compression::None, None);
        let mut manifest = Manifest::default();
        let mut batches = Vec::new();
        for number in 0..segment_count {
            let offsets = (number * BATCHES_PER_SEGMENT..).take(BATCHES_PER_SEGMENT as usize);
            let encode = |base_offset| {
                [
                    &Header {
                        base_offset,
                        ..header
                    }
                    .encode()[..],
                    &body,
                ]
                .concat()
            };
            let bytes = Vec::from_iter(offsets.map(Offset).map(encode)).concat();
            let mut builder = IndexBuilder::new(ObjectId::default(), 30_000);
            builder.add(&bytes).unwrap();
            let (segment, index) = builder.finish(Vec::new(), 0).unwrap();
            batches.extend_from_slice(&bytes);
            put(segment.object(ObjectKind::Log), bytes).await;
            put(segment.object(ObjectKind::Index), index.encode()).await;
            manifest.latest.push(segment);
        }
        put(manifest.object().unwrap(), manifest.encode()).await;
        let extent = manifest.extent().unwrap();
        let log = Log::open(
            &self.reader.storage,
            format!("/topic-{partition}").into(),
            id,
            settings(),
        )
        .await;
        let log = log.unwrap().restart_at(extent.end).await.unwrap();
        log.set_tiered(Some(&TieredLog {
            extent,
            segment_count: manifest.segment_count(),
            ..Default::default()
        }));
        Tiered { log, batches }
    }

    /// Waits for the batches from `offset` on, and returns them as a fetch would.
    async fn slice(&self, log: &Rc<Log<Sim>>, offset: Offset, max_bytes: usize) -> Slice<Sim> {
        loop {
            match self
                .reader
                .read(log, offset..log.end_offset(), max_bytes, true)
                .await
            {
                RemoteRead::Found { slice, .. } => return slice.unwrap(),
                RemoteRead::Missing(miss) => miss.wait().await.unwrap(),
            }
        }
    }

    /// Reads a whole log with a `pause` after each fetch, and checks its bytes.
    async fn consume(&self, tiered: &Tiered, max_bytes: usize, pause: Duration) {
        let mut read = Vec::new();
        let mut offset = Offset(0);
        while offset < tiered.log.end_offset() {
            let slice = self.slice(&tiered.log, offset, max_bytes).await;
            slice.copy_to(&mut read).await.unwrap();
            offset = slice.next_offset;
            drop(slice);
            Sim::sleep(pause).await;
        }
        assert!(read == tiered.batches);
    }

    /// Returns how many times the batches of `logs` have been downloaded.
    fn downloads_of(&self, logs: &[Tiered]) -> f64 {
        let bytes: usize = logs.iter().map(|tiered| tiered.batches.len()).sum();
        self.bucket.stats.downloaded_bytes.get() as f64 / bytes as f64
    }
}

async fn cached_files() -> Vec<DirEntry> {
    Sim::list_dir(CACHE_DIR.as_ref()).await.unwrap()
}

#[test]
fn a_reader_waits_for_far_fewer_round_trips_than_there_are_segments() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 200).await;
        let start = Sim::now();
        shard.consume(&tiered, 1 << 20, Duration::ZERO).await;
        // Without reading ahead, each segment would take two round trips.
        let round_trips = (Sim::now() - start).div_duration_f64(ROUND_TRIP);
        assert!(round_trips < 40.0, "{round_trips}");
    });
}

#[test]
fn readers_of_one_part_share_its_download_and_a_glance_reads_nothing_ahead() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 5).await;
        join_all([0, 0, 1, 5].map(|offset| shard.slice(&tiered.log, Offset(offset), 1))).await;
        Sim::sleep(Duration::from_secs(5)).await;
        assert_eq!(
            shard.bucket.stats.requests.get(),
            3,
            "a manifest, an index and a part"
        );
    });
}

#[test]
fn a_miss_waits_for_the_memory_for_its_aborted_transactions() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 1).await;
        let all_memory = shard
            .reader
            .queued_aborts
            .take(miss::QUEUED_ABORTS_BYTES + 1)
            .await;
        let release = async {
            Sim::sleep(Duration::from_secs(5)).await;
            assert_eq!(shard.bucket.stats.requests.get(), 2, "a manifest and an index");
            drop(all_memory);
        };
        join(shard.consume(&tiered, 1 << 20, Duration::ZERO), release).await;
        assert_eq!(shard.bucket.stats.requests.get(), 3);
    });
}

#[test]
fn slow_readers_take_turns_in_a_small_cache_and_download_nothing_twice() {
    const CACHE_BYTES: u64 = 300_000;
    with_shard(CACHE_BYTES, async |shard| {
        let logs = join_all((0..20).map(|partition| shard.tiered(partition, 4))).await;
        let readers = join_all(
            logs.iter()
                .map(|tiered| shard.consume(tiered, 1, Duration::from_secs(2))),
        );
        let watch_size = async {
            loop {
                let bytes: u64 = cached_files()
                    .await
                    .iter()
                    .filter_map(|file| file.size_bytes)
                    .sum();
                assert!(bytes <= CACHE_BYTES);
                Sim::sleep(ROUND_TRIP).await;
            }
        };
        race(readers, watch_size).await;
        assert!(shard.downloads_of(&logs) < 1.05, "{}", shard.downloads_of(&logs));
    });
}

#[test]
fn readers_that_stall_cannot_keep_the_cache_from_another() {
    with_shard(150_000, async |shard| {
        let logs = join_all((0..3).map(|partition| shard.tiered(partition, 2))).await;
        let unsent = shard.slice(&logs[0].log, Offset(0), 1).await;
        let rereading = async {
            loop {
                shard.slice(&logs[1].log, Offset(0), 1).await;
                Sim::sleep(Duration::from_secs(1)).await;
            }
        };
        let other = async {
            Sim::sleep(Duration::from_secs(1)).await;
            race(
                shard.consume(&logs[2], 1, Duration::ZERO),
                Sim::sleep(Duration::from_secs(120)),
            )
            .await
        };
        assert_eq!(race(other, rereading).await, Some(Some(())));
        assert!(unsent.copy_to(&mut Vec::new()).await.is_err());
    });
}

#[test]
fn a_slow_client_keeps_its_part_while_other_parts_can_make_room() {
    with_shard(300_000, async |shard| {
        let [slow, other] = [shard.tiered(0, 1).await, shard.tiered(1, 10).await];
        let unsent = shard.slice(&slow.log, Offset(0), 1).await;
        Sim::sleep(Duration::from_secs(100)).await;
        shard.consume(&other, 1, Duration::ZERO).await;
        shard.slice(&other.log, Offset(0), 1).await;
        unsent.copy_to(&mut Vec::new()).await.unwrap();
    });
}

#[test]
fn a_cached_file_that_the_disk_has_changed_is_downloaded_again() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 1).await;
        let found_before = shard.slice(&tiered.log, Offset(0), usize::MAX / 2).await;
        let path = format!("{CACHE_DIR}/{}", cached_files().await[0].name);
        world(|world| {
            world.files.file(&path).cached[50_000] ^= 1;
            world.faults.cold_reads = 1000;
        });
        assert!(found_before.copy_to(&mut Vec::new()).await.is_err());
        shard.consume(&tiered, 1, Duration::ZERO).await;
        assert_eq!(cached_files().await.len(), 1);
    });
}

#[test]
fn the_cache_gives_its_space_up_when_the_disk_fills_or_it_is_not_used() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 3).await;
        for (is_disk_full, wait_s) in [(true, 10), (false, 610)] {
            shard.consume(&tiered, 1 << 20, Duration::ZERO).await;
            Sim::sleep(Duration::from_secs(10)).await;
            assert_eq!(cached_files().await.len(), 3);
            world(|world| world.is_disk_full = is_disk_full);
            Sim::sleep(Duration::from_secs(wait_s)).await;
            assert_eq!(
                (cached_files().await.len(), shard.reader.stats().cache_bytes),
                (0, 0)
            );
            world(|world| world.is_disk_full = false);
            Sim::sleep(Duration::from_secs(2)).await;
        }
    });
}

#[test]
fn a_slow_store_is_reported_as_a_failure_while_the_download_goes_on() {
    with_shard(1 << 30, async |shard| {
        let tiered = shard.tiered(0, 1).await;
        world(|world| world.bucket.latency = Duration::from_secs(20));
        let RemoteRead::Missing(miss) = shard
            .reader
            .read(&tiered.log, Offset(0)..Offset(7), 1, true)
            .await
        else {
            panic!("the cache is not empty");
        };
        assert!(!miss.is_failing(Sim::now()));
        let later = async {
            Sim::sleep(Duration::from_secs(6)).await;
            miss.is_failing(Sim::now())
        };
        assert_eq!(join(later, miss.wait()).await, (true, Ok(())));
    });
}

#[test]
fn only_the_leader_takes_a_missing_object_for_damage() {
    struct Owner {
        leads: bool,
    }
    impl LogOwner<Sim> for Owner {
        fn log_advanced(&self, _: &Log<Sim>) {}
        fn has_other_replicas(&self) -> bool {
            true
        }
        fn leads_with_lease(&self) -> bool {
            self.leads
        }
    }
    for leads in [false, true] {
        with_shard(1 << 30, async |shard| {
            let Tiered { log, .. } = shard.tiered(0, 1).await;
            log.set_owner(Rc::new(Owner { leads }));
            world(|world| world.bucket.objects.clear());
            let read = shard.reader.read(&log, Offset(0)..log.end_offset(), 1, true);
            let RemoteRead::Missing(miss) = read.await else {
                panic!("nothing can be in the cache");
            };
            assert!(miss.wait().await.is_err());
            assert_eq!(shard.reader.stats.damaged_objects.get(), u64::from(leads));
        });
    }
}
