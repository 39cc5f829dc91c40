//! Tests of the journal on the simulated disk: what a replay restores, what it must not restore, and what it reports.

use std::path::{Path, PathBuf};

use super::format::Group;
use super::*;
use crate::broker::replicas::SoleReplica;
use crate::protocol::batch::{Compression, Header, batches};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, Uuid};
use crate::runtime::env::Runtime;
use crate::storage::log::tests::{batch, config, read, settings, start_shard};
use crate::storage::stored::decode_checksummed;
use crate::testing::sim::{self, Bug, Sim, world};

const TOPIC_ID: Uuid = Uuid([7; 16]);
const MANIFEST: &str = "/journal/shard-0.manifest";

async fn open(storage: &Rc<Storage<Sim>>, partition: i32) -> Rc<Log<Sim>> {
    let dir = format!("/topic-{partition}").into();
    let log = Log::open(
        storage,
        dir,
        LogId::first(TOPIC_ID, PartitionIndex(partition)),
        settings(),
    )
    .await
    .unwrap();
    SoleReplica::lead(&log, LeaderEpoch(0));
    log
}

async fn start(config: &NodeConfig, partitions: i32) -> Vec<Rc<Log<Sim>>> {
    let storage = start_shard(config).await.unwrap();
    let mut logs = Vec::new();
    for partition in 0..partitions {
        logs.push(open(&storage, partition).await);
    }
    logs
}

/// Appends one record to each log in the same loop iteration, and waits until all may be acknowledged.
async fn append(logs: &[Rc<Log<Sim>>], value: &[u8]) {
    let (header, body) = batch(&[0], value, Compression::None, None);
    logs.iter().for_each(|log| _ = log.append(header, &body).unwrap());
    for log in logs {
        log.changed()
            .until(|| log.high_watermark() == log.end_offset() || !log.is_online())
            .await;
        assert!(log.is_online());
    }
}

/// Returns the last byte of each record's value. That is the batch's second last byte, because a record without headers
/// ends in a count of zero.
async fn last_bytes(log: &Rc<Log<Sim>>) -> Vec<u8> {
    let mut found = Vec::new();
    while (found.len() as i64) < log.end_offset().0 {
        let bytes = read(log, Offset(found.len() as i64), 1 << 20).await.unwrap();
        found.extend(
            batches(&bytes)
                .map(Result::unwrap)
                .map(|(_, batch)| batch[batch.len() - 2]),
        );
    }
    found
}

fn cut_power() {
    world(|world| world.files.cut_power(&mut world.random));
}

fn content(path: impl AsRef<Path>) -> Vec<u8> {
    world(|world| world.files.file(path).cached.clone())
}

fn manifest() -> Manifest {
    decode_checksummed(MANIFEST_MAGIC, &content(MANIFEST)).unwrap()
}

fn first_file() -> PathBuf {
    JournalDir::of(Path::new("/")).file(ShardId(0), &manifest().files[0])
}

/// Runs a replay that must fail, and returns the damage that it found.
fn replay_damage() -> JournalDamage {
    match sim::run(start_shard(&config())).err() {
        Some(ReplayError::Damaged { damage, .. }) => damage,
        other => panic!("the replay must find damage, and gave {other:?}"),
    }
}

/// Leaves three groups of one record each in the journal, and an empty segment. With `pauses`, the journal is then idle
/// for two ticks, so that `confirm_last_group` writes an empty group after the third.
fn crash_after_three_groups(pauses: bool) {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 1).await;
        for value in 1..=3 {
            append(&logs, &[value]).await;
        }
        for _ in 0..if pauses { 2 } else { 0 } {
            logs[0].storage.journal.tick(Sim::now());
            Sim::sleep(Duration::from_millis(100)).await;
        }
    });
    assert!(content("/topic-0/00000000000000000000.log").is_empty());
}

#[test]
fn the_appends_of_one_loop_iteration_share_one_write_and_sync_no_segment() {
    sim::reset(1);
    let mut config = config();
    config.settings.journal_bytes = 8 << 20;
    config.settings.tail_memory_bytes = 1 << 20;
    sim::run(async {
        let logs = start(&config, 100).await;
        append(&logs, b"one").await;
        let metrics = logs[0].storage.journal.metrics();
        assert_eq!((metrics.groups.get(), metrics.entries.get()), (1, 100));
        assert!(logs.iter().all(|log| log.writes.written().offset == Offset(0)));
        assert_eq!(last_bytes(&logs[99]).await, b"e");
    });
}

#[test]
fn a_power_cut_takes_nothing_acknowledged_even_from_directories_that_were_never_synced() {
    for seed in 0..30 {
        sim::reset(seed);
        let rounds = 1 + 7 * seed as u8;
        sim::run(async {
            let logs = start(&config(), 3).await;
            for value in 0..rounds {
                append(&logs, &[value; 500]).await;
            }
            assert!(logs[0].storage.journal.metrics().disk_bytes <= config().settings.journal_bytes);
        });
        cut_power();
        sim::run(async {
            for log in start(&config(), 3).await {
                assert_eq!(last_bytes(&log).await, Vec::from_iter(0..rounds), "seed {seed}");
            }
        });
    }
}

/// Truncates five records to two, appends one and cuts the power.
fn crash_after_truncation() {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 1).await;
        for value in 0..5 {
            append(&logs, &[value]).await;
        }
        let truncated = logs[0].truncate(Offset(2)).await.unwrap();
        SoleReplica::lead(&truncated, LeaderEpoch(0));
        append(&[truncated], &[9]).await;
    });
    cut_power();
}

fn records_after_truncation() -> Vec<u8> {
    crash_after_truncation();
    sim::run(async { last_bytes(&start(&config(), 1).await[0]).await })
}

#[test]
fn a_missing_incarnation_file_is_named() {
    crash_after_truncation();
    let path = JournalDir::of(Path::new("/")).incarnation(LogId::first(TOPIC_ID, PartitionIndex(0)));
    sim::run(Sim::remove_file(&path)).unwrap();
    assert_eq!(replay_damage(), JournalDamage::missing(&path));
}

fn accept_loss() {
    world(|world| world.files.put(Path::new("/accept-journal-loss"), Vec::new()));
}

#[test]
fn a_file_that_cannot_be_read_is_named_and_its_loss_can_be_accepted() {
    crash_after_three_groups(false);
    let path = first_file();
    world(|world| {
        world
            .files
            .file(&path)
            .cached
            .resize(MAX_FILE_BYTES as usize + 1, 0)
    });
    assert_eq!(replay_damage().path, path);
    accept_loss();
    assert!(sim::run(start_shard(&config())).is_ok());
}

#[test]
fn a_partition_that_cannot_be_written_is_named_and_its_loss_can_be_accepted() {
    crash_after_three_groups(false);
    let segment = Path::new("/topic-0/00000000000000000000.log");
    sim::run(async {
        Sim::remove_file(segment)
            .await
            .and(Sim::create_dir(segment).await)
    })
    .unwrap();
    let error = sim::run(start_shard(&config())).err().unwrap().to_string();
    assert!(
        error.contains(segment.to_str().unwrap()) && error.contains("accept-journal-loss"),
        "{error}"
    );
    accept_loss();
    assert!(sim::run(start_shard(&config())).is_ok());
}

#[test]
fn without_the_number_of_shards_every_manifest_is_replayed() {
    crash_after_three_groups(false);
    let dir = JournalDir::of(Path::new("/"));
    let listed = manifest().files;
    sim::run(async {
        for file in &listed {
            Sim::rename(&dir.file(ShardId(0), file), &dir.file(ShardId(3), file))
                .await
                .unwrap();
        }
        Sim::rename(Path::new(MANIFEST), &dir.manifest(ShardId(3)))
            .await
            .unwrap();
        Sim::remove_file(&dir.shard_count()).await.unwrap();
    });
    accept_loss();
    assert_eq!(
        sim::run(async { last_bytes(&start(&config(), 1).await[0]).await }),
        [1, 2, 3]
    );
}

#[test]
fn a_replay_does_not_bring_back_what_was_truncated() {
    assert_eq!(records_after_truncation(), [0, 1, 9]);
    let with_bug = std::thread::spawn(|| {
        Bug::ReplaysTruncatedData.plant();
        records_after_truncation()
    });
    assert_eq!(with_bug.join().unwrap(), [0, 1, 9, 3, 4]);
}

#[test]
fn a_clean_stop_leaves_nothing_to_replay() {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 1).await;
        append(&logs, b"one").await;
        logs[0].close().await.unwrap();
        logs[0].storage.journal.close().await.unwrap();
        let names: Vec<_> = Sim::list_dir(Path::new("/journal"))
            .await
            .unwrap()
            .into_iter()
            .map(|entry| entry.name)
            .collect();
        assert_eq!(names, ["shard-0.manifest", "shards"]);
    });
    assert_eq!(manifest().files, []);
    assert!(
        Header::parse(&content("/topic-0/00000000000000000000.log"))
            .unwrap()
            .is_some()
    );
}

#[test]
fn damage_to_a_group_that_was_synced_is_named() {
    for (pauses, byte) in [(false, 0), (false, 4096), (true, 8192)] {
        crash_after_three_groups(pauses);
        let path = first_file();
        world(|world| world.files.file(&path).cached[byte + 100] ^= 1);
        let found = replay_damage();
        assert_eq!((found.path, found.byte), (path, byte as u64));
    }
}

#[test]
fn a_torn_last_group_is_no_damage() {
    crash_after_three_groups(false);
    let path = first_file();
    world(|world| world.files.file(&path).cached[8192 + 100] ^= 1);
    assert_eq!(
        sim::run(async { last_bytes(&start(&config(), 1).await[0]).await }),
        [1, 2]
    );
}

#[test]
fn a_file_that_is_missing_or_short_is_named() {
    let paths: [fn() -> PathBuf; 3] = [first_file, || MANIFEST.into(), || "/journal/shards".into()];
    for path in paths {
        crash_after_three_groups(false);
        let path = path();
        world(|world| world.files.file(&path).cached.truncate(5));
        assert_eq!(replay_damage().path, path);
        sim::run(Sim::remove_file(&path)).unwrap();
        assert_eq!(replay_damage(), JournalDamage::missing(&path));
    }
}

#[test]
fn an_accepted_loss_keeps_the_records_before_the_damage_and_counts_once() {
    crash_after_three_groups(false);
    let path = first_file();
    let accepted = Path::new("/accept-journal-loss");
    world(|world| world.files.file(&path).cached[4096 + 100] ^= 1);
    world(|world| world.files.put(accepted, Vec::new()));
    assert_eq!(
        sim::run(async { last_bytes(&start(&config(), 1).await[0]).await }),
        [1]
    );
    assert!(world(|world| world.files.find(accepted)).is_err());
}

#[test]
fn a_group_from_a_files_earlier_use_does_not_count() {
    crash_after_three_groups(false);
    let bytes = content(first_file());
    let generation = manifest().files[0].generation;
    assert_eq!(Group::parse(&bytes, generation).unwrap().entries.len(), 1);
    assert!(Group::parse(&bytes, generation + 1).is_none());
}

#[test]
fn after_a_failed_write_the_segments_store_the_appends_until_the_journal_works_again() {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 1).await;
        let journal = &logs[0].storage.journal;
        append(&logs, &[1]).await;
        world(|world| world.faults.failed_synced_writes = 1000);
        append(&logs, &[2]).await;
        assert_eq!(
            (
                journal.metrics().failures.get(),
                logs[0].durability.synced().offset
            ),
            (1, Offset(2))
        );
        world(|world| world.faults.failed_synced_writes = 0);
        Sim::sleep(Duration::from_secs(5)).await;
        append(&logs, &[3]).await;
        assert_eq!(logs[0].durability.synced().offset, Offset(2));
    });
    cut_power();
    assert_eq!(
        sim::run(async { last_bytes(&start(&config(), 1).await[0]).await }),
        [1, 2, 3]
    );
}

#[test]
fn a_failed_log_keeps_its_entries_for_the_next_start_and_the_others_go_on() {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 2).await;
        append(&logs, &[1]).await;
        Sim::sleep(Duration::from_millis(100)).await;
        world(|world| world.faults.failed_writes = 1000);
        while logs[0].is_online() {
            logs[0].flush(false).await;
        }
        world(|world| world.faults.failed_writes = 0);
        for _ in 0..200 {
            append(&logs[1..], &[2]).await;
        }
        logs[1].close().await.unwrap();
        logs[1].storage.journal.close().await.unwrap();
    });
    cut_power();
    sim::run(async {
        let logs = start(&config(), 2).await;
        assert_eq!(
            (last_bytes(&logs[0]).await, logs[1].end_offset()),
            (vec![1], Offset(201))
        );
    });
}

#[test]
fn tails_stay_within_their_memory_and_reach_the_segments_within_two_seconds() {
    sim::reset(1);
    sim::run(async {
        let logs = start(&config(), 4).await;
        let budget_bytes = config().settings.tail_memory_bytes;
        for _ in 0..200 {
            append(&logs, &[1; 100]).await;
            assert!(logs[0].storage.tail_bytes() <= 2 * budget_bytes);
        }
        Sim::sleep(Duration::from_secs(2)).await;
        assert!(logs.iter().all(|log| log.writes.written().offset == Offset(200)));
        assert_eq!(
            (logs[0].storage.tail_bytes(), logs[0].storage.queued_bytes()),
            (0, 0)
        );
    });
}

#[test]
fn a_group_with_a_right_checksum_and_any_content_is_replayed_or_refused() {
    for seed in 0..300 {
        crash_after_three_groups(false);
        let path = first_file();
        let generation = manifest().files[0].generation;
        let mut random = fastrand::Rng::with_seed(seed);
        world(|world| {
            let bytes = &mut world.files.file(&path).cached;
            let Group {
                header, size_bytes, ..
            } = Group::parse(bytes, generation).unwrap();
            let byte = random.usize(GROUP_HEADER_BYTES..size_bytes);
            // Bytes 44 to 49 of an entry's header are the six high bytes of its position in the segment. They stay
            // zero, because the simulated disk has no holes, and a position of gigabytes would take that much memory.
            let is_high_byte_of_position = (44..=45 + 4).contains(&(byte - GROUP_HEADER_BYTES));
            bytes[byte] = if is_high_byte_of_position {
                0
            } else {
                random.u8(..)
            };
            header.write_into(&mut bytes[..size_bytes]);
        });
        sim::run(async {
            let Ok(storage) = start_shard(&config()).await else {
                return;
            };
            if let Ok(log) = Log::open(
                &storage,
                "/topic-0".into(),
                LogId::first(TOPIC_ID, PartitionIndex(0)),
                settings(),
            )
            .await
            {
                SoleReplica::lead(&log, LeaderEpoch(1000));
                // An entry that was changed to name another log leaves a gap, and this log ends at that gap.
                assert!([1, 2, 3].starts_with(&last_bytes(&log).await), "seed {seed}");
            }
        });
    }
}
