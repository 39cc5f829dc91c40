//! Tests of what recovery and reads do about files that were damaged after they were synced.

use std::path::Path;

use super::*;
use crate::config::Fsync;
use crate::protocol::ids::PartitionIndex;
use crate::runtime::env::{Open, Runtime};
use crate::storage::log::InventoryEntry;
use crate::storage::log::checkpoint::{CHECKPOINT_MAGIC, Checkpoint};
use crate::storage::log::open_files::LazyFile;
use crate::storage::stored::decode_checksummed;
use crate::testing::sim;

const FIRST_LOG: &str = "/topic-0/00000000000000000000.log";
const FIRST_INDEX: &str = "/topic-0/00000000000000000000.index";
const FIRST_TIME_INDEX: &str = "/topic-0/00000000000000000000.timeindex";
const BATCH_BYTES: u64 = 170;

/// Appends one batch for each of `offsets`, with its offset as its timestamp, and syncs them.
async fn fill(log: &Rc<Log<Sim>>, offsets: std::ops::Range<i64>) {
    for offset in offsets {
        let (header, body) = batch(&[offset], &[1; 100], Compression::None, None);
        assert_eq!(
            (log.append(header, &body), header.size_bytes as u64),
            (Ok(Offset(offset)), BATCH_BYTES)
        );
    }
    log.flush(false).await;
}

/// Leaves a log of `count` batches on the disk, closed cleanly or as after a kill.
fn prepare(count: i64, close: bool) {
    sim::reset(1);
    sim::run(async {
        // The batches bypass the journal, because its replay could undo the damage that a test does.
        let mut config = config();
        config.settings.journal_max_batch_bytes = 0;
        let log = open(&config, settings(), 0).await.unwrap();
        fill(&log, 0..count).await;
        if close {
            log.close().await.unwrap();
        }
    });
}

/// Opens a log that must refuse to open, and returns the error's text.
fn open_error() -> String {
    sim::run(open(&config(), settings(), 1))
        .err()
        .expect("the log must not open")
        .to_string()
}

fn content(path: &str) -> Vec<u8> {
    world(|world| world.files.file(path).cached.clone())
}

#[test]
fn a_corrupt_leader_epoch_is_not_taken_for_a_torn_write() {
    prepare(100, false);
    world(|world| {
        world.files.file("/topic-0/synced.mark").cached.clear();
        // This is the last byte of the batch's leader epoch.
        world.files.file(FIRST_LOG).cached[50 * BATCH_BYTES as usize + 15] ^= 1;
    });
    assert_eq!(
        open_error(),
        format!("{FIRST_LOG} is damaged at byte 8670: the leader epoch falls to 0")
    );
}

#[test]
fn damage_before_the_sync_mark_is_reported_and_left_alone() {
    prepare(100, false);
    world(|world| world.files.file(FIRST_LOG).cached[50 * BATCH_BYTES as usize + 100] ^= 1);
    let before = content(FIRST_LOG);
    assert_eq!(
        open_error(),
        format!("{FIRST_LOG} is damaged at byte 8500: the batch's CRC-32C does not match its content")
    );
    assert_eq!(content(FIRST_LOG), before);
}

#[test]
fn a_synced_segment_that_is_short_or_gone_is_reported() {
    prepare(100, false);
    world(|world| {
        world
            .files
            .file(FIRST_LOG)
            .cached
            .truncate(50 * BATCH_BYTES as usize)
    });
    assert!(open_error().contains("ends at offset 50, but was synced up to 100"));
    prepare(600, true);
    sim::run(Sim::remove_file(Path::new(FIRST_LOG))).unwrap();
    assert!(open_error().contains("the file is missing"));
}

#[test]
fn the_first_segment_is_missed_even_if_nothing_records_a_sync() {
    prepare(600, true);
    let error = sim::run(async {
        for lost in [FIRST_LOG, "/topic-0/recovery.checkpoint", "/topic-0/synced.mark"] {
            Sim::remove_file(Path::new(lost)).await.unwrap();
        }
        let storage = start_shard(&config()).await.unwrap();
        storage.inventory.insert(InventoryEntry {
            topic_id: TOPIC_ID,
            ..InventoryEntry::default()
        });
        Log::open(
            &storage,
            DIR.into(),
            LogId::first(TOPIC_ID, PartitionIndex(0)),
            settings(),
        )
        .await
        .err()
    });
    assert_eq!(
        error.unwrap().to_string(),
        format!("{FIRST_LOG} is damaged at byte 0: the file is missing")
    );
}

#[test]
fn recovery_checks_only_what_follows_the_checkpoint() {
    prepare(600, true);
    for (epoch, expected_bytes) in [(1, 0), (2, 10 * BATCH_BYTES)] {
        sim::run(async {
            let log = open(&config(), settings(), epoch).await.unwrap();
            assert_eq!(log.storage.recovered_bytes.get(), expected_bytes);
            fill(&log, log.end_offset().0..log.end_offset().0 + 10).await;
        });
    }
}

#[test]
fn lost_indexes_and_checkpoints_are_rebuilt_to_the_same_bytes() {
    for lost in [
        FIRST_INDEX,
        FIRST_TIME_INDEX,
        "/topic-0/recovery.checkpoint",
        "/topic-0/leader-epoch-checkpoint",
    ] {
        prepare(600, true);
        let before = [FIRST_INDEX, FIRST_TIME_INDEX].map(content);
        world(|world| world.files.file(lost).cached.truncate(3));
        sim::run(async {
            let log = open(&config(), settings(), 1).await.unwrap();
            assert_eq!(
                (log.end_offset(), log.epochs().epoch_at(Offset(5))),
                (Offset(600), LeaderEpoch(0))
            );
            log.close().await.unwrap();
        });
        assert_eq!([FIRST_INDEX, FIRST_TIME_INDEX].map(content), before, "{lost}");
    }
}

#[test]
fn a_checkpoint_that_contradicts_itself_is_ignored() {
    const PATH: &str = "/topic-0/recovery.checkpoint";
    let changes: [fn(&mut Checkpoint); 4] = [
        |checkpoint| checkpoint.segments.clear(),
        |checkpoint| checkpoint.segments.swap(0, 1),
        |checkpoint| checkpoint.end.byte += 1,
        |checkpoint| checkpoint.end.offset = Offset(1),
    ];
    for change in changes {
        prepare(600, true);
        let mut checkpoint = decode_checksummed(CHECKPOINT_MAGIC, &content(PATH)).unwrap();
        change(&mut checkpoint);
        world(|world| world.files.file(PATH).cached = encode_checksummed(CHECKPOINT_MAGIC, &checkpoint));
        let log = sim::run(open(&config(), settings(), 1)).unwrap();
        assert_eq!(
            (log.end_offset(), log.storage.recovered_bytes.get()),
            (Offset(600), 600 * BATCH_BYTES)
        );
    }
}

#[test]
fn a_synced_batch_with_impossible_offsets_is_damage_whatever_its_checksum() {
    for (last_offset_delta, reason) in [
        (-1, "ends before it begins"),
        (1000, "offset 1 stands where 1001"),
    ] {
        prepare(100, false);
        world(|world| {
            let bytes = &mut world.files.file(FIRST_LOG).cached[..BATCH_BYTES as usize];
            let (head, body) = bytes.split_at_mut(Header::LEN);
            let header = Header {
                last_offset_delta,
                ..Header::parse(head).unwrap().unwrap()
            };
            head.copy_from_slice(&header.checksummed(body).encode());
        });
        assert!(open_error().contains(reason));
    }
}

#[test]
fn a_wrong_index_is_bypassed_and_then_rebuilt() {
    for (index, filler) in [
        (FIRST_INDEX, 0),
        (FIRST_INDEX, 1),
        (FIRST_TIME_INDEX, 0),
        (FIRST_TIME_INDEX, 0x7f),
    ] {
        prepare(600, true);
        let before = content(index);
        world(|world| {
            world
                .files
                .file(index)
                .cached
                .iter_mut()
                .skip(7)
                .step_by(if filler == 1 { 8 } else { 1 })
                .for_each(|byte| *byte = filler)
        });
        sim::run(async {
            let log = open(&config(), settings(), 1).await.unwrap();
            let found = Header::parse(&read(&log, Offset(150), 1).await.unwrap())
                .unwrap()
                .unwrap();
            assert_eq!(found.base_offset, Offset(150));
            assert_eq!(
                log.offset_for_timestamp(120).await.unwrap(),
                Some((Offset(120), 120))
            );
            log.close().await.unwrap();
        });
        sim::run(open(&config(), settings(), 2)).unwrap();
        assert_eq!(content(index), before, "{index} {filler}");
    }
}

#[test]
fn a_lookup_that_meets_damage_says_where() {
    prepare(600, true);
    world(|world| world.files.file(FIRST_LOG).cached[BATCH_BYTES as usize + 8] = 0x7f);
    let error =
        sim::run(async { read(&open(&config(), settings(), 1).await.unwrap(), Offset(1), 1000).await })
            .unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("{FIRST_LOG} is damaged at byte 170: the batch is cut short")
    );
}

#[test]
fn another_topics_directory_is_set_aside_whole() {
    prepare(100, true);
    let before = content(FIRST_LOG);
    let log = sim::run(Log::<Sim>::open(
        &Storage::new(&config(), None),
        DIR.into(),
        LogId::first(Uuid([8; 16]), PartitionIndex(0)),
        settings(),
    ))
    .unwrap();
    assert_eq!(log.end_offset(), Offset(0));
    let stray = sim::run(Sim::list_dir(Path::new("/")))
        .unwrap()
        .into_iter()
        .find(|entry| entry.name.ends_with("-stray"));
    assert_eq!(
        content(&FIRST_LOG.replace("topic-0", &stray.unwrap().name)),
        before
    );
}

#[test]
fn a_read_in_flight_never_opens_the_path_of_a_deleted_log() {
    prepare(600, true);
    sim::run(async {
        let log = open(&config(), settings(), 1).await.unwrap();
        let slice = log
            .read(Offset(0), usize::MAX >> 1, true)
            .await
            .unwrap()
            .slice
            .unwrap();
        // Opening as many other files as the shard may have open closes the segment's file.
        let others: Vec<_> = (0..config().open_files_per_shard)
            .map(|number| LazyFile::new(format!("/other-{number}").into(), Open::Create))
            .collect();
        let mut open_files = Vec::new();
        for other in &others {
            open_files.push(log.storage.files.get(other).await.unwrap());
        }
        open_files.clear();
        log.abandon().await;
        assert!(slice.copy_to(&mut Vec::new()).await.is_err());
    });
}

#[test]
fn closing_a_log_whose_sync_failed_says_what_is_at_risk() {
    prepare(10, true);
    sim::run(async {
        let log = open(
            &NodeConfig {
                fsync: Fsync::Interval,
                ..config()
            },
            settings(),
            1,
        )
        .await
        .unwrap();
        world(|world| world.faults.failed_syncs = 1000);
        fill(&log, 10..20).await;
        assert!(
            log.close()
                .await
                .unwrap_err()
                .to_string()
                .contains("from offset 10 on were never synced")
        );
    });
}

#[test]
fn a_write_error_is_not_lost_when_the_file_is_closed_before_its_sync() {
    sim::reset(1);
    sim::run(async {
        let storage = Storage::<Sim>::new(
            &NodeConfig {
                open_files_per_shard: 1,
                ..config()
            },
            None,
        );
        let [written, other] = ["/written", "/other"].map(|path| LazyFile::new(path.into(), Open::Create));
        storage.write(&written, 0, b"unsynced").await.unwrap();
        world(|world| world.faults.failed_syncs = 1000);
        storage.files.get(&other).await.unwrap();
        world(|world| world.faults.failed_syncs = 0);
        let error = storage.files.sync(&written).await.unwrap_err();
        assert!(error.to_string().starts_with("cannot sync /written"));
    });
}

#[test]
fn a_lookup_by_time_that_races_with_appends_does_not_take_the_index_for_damaged() {
    sim::reset(1);
    sim::run(async {
        let log = open(&config(), settings(), 0).await.unwrap();
        // Each batch is large enough to get its own index entries.
        let append = |timestamp_ms| {
            let (header, body) = batch(&[timestamp_ms], &[1; 5000], Compression::None, None);
            log.append(header, &body).unwrap();
        };
        for first_ms in (0..300).step_by(6) {
            append(first_ms);
            let append_during_lookup = async {
                Sim::yield_now().await;
                (first_ms + 1..first_ms + 6).for_each(append);
            };
            let lookup = log.offset_for_timestamp(first_ms + 4);
            let (found, ()) = futures_util::future::join(lookup, append_during_lookup).await;
            let wanted = (Offset(first_ms + 4), first_ms + 4);
            assert!(found.unwrap().is_none_or(|found| found == wanted));
            log.flush(false).await;
        }
        assert!(
            log.segments
                .all()
                .iter()
                .all(|segment| segment.index_is_trusted())
        );
    });
}
