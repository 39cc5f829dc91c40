//! Tests of a shard with many logs: how much work its start and its stop take, and that sharing syncs loses nothing.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;
use crate::config::Fsync;
use crate::runtime::env::{Runtime, race};
use crate::storage::log::{INVENTORY_DIR, InventoryEntry};
use crate::testing::sim::{self, Faults};

struct Shard {
    storage: Rc<Storage<Sim>>,
    shared_sync: Option<SharedSync<Sim>>,
    logs: Vec<Rc<Log<Sim>>>,
}

impl Shard {
    /// Replays the journal, opens `log_count` logs at once, and leads them in `epoch`.
    async fn start(config: &NodeConfig, log_count: usize, epoch: i32) -> Self {
        let shared_sync = SharedSync::open(config).await;
        let storage = start_shard(config).await.unwrap();
        Sim::create_dir(&config.data_dir.join(INVENTORY_DIR))
            .await
            .unwrap();
        let open = async |number| {
            let partition = PartitionIndex::at(number);
            storage.inventory.insert(InventoryEntry {
                topic_id: TOPIC_ID,
                partition,
                opened_in: LeaderEpoch(epoch),
                ..InventoryEntry::default()
            });
            let id = LogId::first(TOPIC_ID, partition);
            let log = Log::open(&storage, format!("/topic-{number}").into(), id, settings());
            let log = log.await.unwrap();
            SoleReplica::lead(&log, LeaderEpoch(epoch));
            log
        };
        let logs = join_all((0..log_count).map(open)).await;
        Self {
            storage,
            shared_sync,
            logs,
        }
    }

    /// Appends three batches to each log, which gives it index entries, and waits until all may be acknowledged.
    async fn append(&self) {
        let (header, body) = batch(&[0], &[1; 150], Compression::None, None);
        for log in &self.logs {
            (0..3).for_each(|_| _ = log.append(header, &body).unwrap());
        }
        for log in &self.logs {
            log.changed()
                .until(|| log.high_watermark() == log.end_offset())
                .await;
        }
    }

    /// Closes the logs and the journal, and returns for each log whether it has closed without an error.
    async fn stop(self) -> Vec<bool> {
        let results = Log::close_all(self.logs, self.shared_sync.as_ref()).await;
        // If this fails, the next start replays the journal.
        let _ = self.storage.journal.close().await;
        results.iter().map(Result::is_ok).collect()
    }
}

/// Returns a configuration in which no limit on memory, the journal or open files causes a sync.
fn roomy_config() -> NodeConfig {
    NodeConfig {
        data_dir: "/".into(),
        open_files_per_shard: 1000,
        shared_sync_min_logs: 2,
        ..NodeConfig::default()
    }
}

fn syncs() -> usize {
    world(|world| world.files.syncs)
}

fn cut_power() {
    world(|world| world.files.cut_power(&mut world.random));
}

#[test]
fn the_syncs_of_a_stop_do_not_grow_with_the_logs_and_leave_nothing_to_scan() {
    let syncs_of_two_stops = |log_count| {
        sim::reset(1);
        [0, 1].map(|epoch| {
            let stop_syncs = sim::run(async {
                let shard = Shard::start(&roomy_config(), log_count, epoch).await;
                shard.append().await;
                // The journal prepares its next file meanwhile.
                Sim::sleep(Duration::from_millis(500)).await;
                let storage = shard.storage.clone();
                let keys: Vec<_> = shard.logs.iter().map(|log| log.id().key()).collect();
                let before = syncs();
                assert_eq!(shard.stop().await, vec![true; log_count]);
                let end = Offset(3 * i64::from(epoch + 1));
                assert!(
                    keys.iter()
                        .all(|&key| storage.inventory.get(key).unwrap().end == end)
                );
                syncs() - before
            });
            cut_power();
            let shard = sim::run(Shard::start(&roomy_config(), log_count, epoch));
            assert!(
                shard
                    .logs
                    .iter()
                    .all(|log| log.end_offset() == Offset(3 * i64::from(epoch + 1)))
            );
            assert_eq!(shard.storage.recovered_bytes.get(), 0);
            stop_syncs
        })
    };
    assert_eq!(syncs_of_two_stops(100), syncs_of_two_stops(10));
}

#[test]
fn the_syncs_of_a_replay_do_not_grow_with_the_logs_and_make_them_durable() {
    let syncs_of_start = |log_count| {
        sim::reset(1);
        sim::run(async { Shard::start(&roomy_config(), log_count, 0).await.append().await });
        cut_power();
        let before = syncs();
        sim::run(Shard::start(&roomy_config(), log_count, 1));
        let start_syncs = syncs() - before;
        cut_power();
        let shard = sim::run(Shard::start(&roomy_config(), log_count, 2));
        assert!(shard.logs.iter().all(|log| log.end_offset() == Offset(3)));
        start_syncs
    };
    assert_eq!(syncs_of_start(100), syncs_of_start(10));
}

#[test]
fn a_start_after_a_clean_stop_makes_one_request_for_sixteen_logs() {
    let requests_of_start = |log_count, are_written| {
        sim::reset(1);
        sim::run(async {
            let shard = Shard::start(&roomy_config(), log_count, 0).await;
            if are_written {
                shard.append().await;
            }
            shard.stop().await;
        });
        let before = world(|world| world.files.path_requests);
        sim::run(Shard::start(&roomy_config(), log_count, 1));
        world(|world| world.files.path_requests) - before
    };
    for are_written in [false, true] {
        assert_eq!(
            requests_of_start(16 + 160, are_written) - requests_of_start(16, are_written),
            10
        );
    }
}

#[test]
fn a_stop_that_fails_or_is_cut_short_loses_nothing_that_was_promised() {
    const LOGS: usize = 6;
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let (mut interrupted, mut failed, mut clean) = (0, 0, 0);
    for seed in 0..seeds {
        sim::reset(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut config = roomy_config();
        config.fsync = [Fsync::Always, Fsync::Never][random.usize(..2)];
        config.open_files_per_shard = [4, 1000][random.usize(..2)];
        let mut promised = [Offset(0); LOGS];
        for epoch in 0..3 {
            let faults = Faults {
                failed_writes: [0, 0, 50][random.usize(..3)],
                failed_syncs: [0, 0, 200][random.usize(..3)],
                ..Faults::default()
            };
            let lifetime = Duration::from_millis([random.u64(..300), 1 << 30][random.usize(..2)]);
            sim::run(async {
                let shard = Shard::start(&config, LOGS, epoch).await;
                for (log, promised) in shard.logs.iter().zip(promised) {
                    assert!(log.end_offset() >= promised, "seed {seed} loses records");
                    let bytes = read(log, Offset(0), 1 << 20).await.unwrap();
                    assert_eq!(
                        crate::protocol::batch::batches(&bytes).count() as i64,
                        log.end_offset().0
                    );
                }
                shard.append().await;
                let ends: Vec<_> = shard.logs.iter().map(|log| log.end_offset()).collect();
                world(|world| world.faults = faults);
                let closed = race(shard.stop(), Sim::sleep(lifetime)).await;
                world(|world| world.faults = Faults::default());
                match &closed {
                    None => interrupted += 1,
                    Some(closed) if closed.contains(&false) => failed += 1,
                    Some(_) => clean += 1,
                }
                for (number, end) in ends.into_iter().enumerate() {
                    if config.fsync == Fsync::Always || closed.as_ref().is_some_and(|closed| closed[number]) {
                        promised[number] = end;
                    }
                }
            });
            cut_power();
        }
    }
    assert!(
        [interrupted, failed, clean]
            .iter()
            .all(|&count| count > seeds / 10),
        "too tame: {interrupted} {failed} {clean}"
    );
}
