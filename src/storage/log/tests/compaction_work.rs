//! Tests of how much a compaction reads and writes, and of the cases that its shortcuts must not get wrong.

use std::ops::Range;
use std::path::Path;

use super::*;
use crate::protocol::batch::{RecordIter, batches};
use crate::runtime::env::{Runtime, Space};
use crate::storage::log::checkpoint::CHECKPOINT_FILE;
use crate::storage::log::draft_writer::SYNC_BYTES;
use crate::storage::log::segment::DRAFT;
use crate::testing::sim;

const FIRST_LOG: &str = "/topic-0/00000000000000000000.log";
/// An allowance for the indexes and the checkpoints that a compaction reads or writes.
const OVERHEAD_BYTES: u64 = 16 << 10;

/// What it took to compact a log until no pass was due.
#[derive(Debug)]
struct Work {
    passes: usize,
    read_bytes: u64,
    written_bytes: u64,
}

/// Opens the log of a compacted topic, on a shard whose key map takes `map_bytes`.
async fn open_compacted(map_bytes: usize) -> Rc<Log<Sim>> {
    let mut config = config();
    config.settings.cleaner_buffer_bytes = map_bytes;
    let settings = TopicSettings {
        compacts: true,
        min_dirty_ratio: 0.0,
        ..TopicSettings::new(&Default::default(), &Default::default())
    };
    let log = open(&config, settings, 0).await.unwrap();
    let space = Space {
        free_bytes: u64::MAX,
        total_bytes: 0,
    };
    log.storage.disk_budget.grant(space, 1, 0);
    log
}

/// Returns the header and the body of a batch with a record for each of `keys`. The keys take 100 bytes each, and
/// differ only at their end.
fn keyed_batch(keys: Range<u32>, value_bytes: usize) -> (Header, Vec<u8>) {
    let mut builder = BatchBuilder::default();
    let value = vec![1; value_bytes];
    for key in keys {
        builder.push(0, Some(format!("{key:0100}").as_bytes()), Some(&value), &[]);
    }
    let mut bytes = Vec::new();
    let header = builder.finish(Compression::None, None, &mut bytes).unwrap();
    (header, bytes.split_off(Header::LEN))
}

/// Appends a record for each of `keys`, in batches of 100.
fn append(log: &Rc<Log<Sim>>, keys: Range<u32>, value_bytes: usize) {
    for first in keys.clone().step_by(100) {
        let (header, body) = keyed_batch(first..keys.end.min(first + 100), value_bytes);
        log.append(header, &body).unwrap();
    }
}

/// Makes all of the log's batches cleanable, and returns their size.
async fn roll(log: &Rc<Log<Sim>>) -> u64 {
    log.roll_now();
    log.flush(true).await;
    log.size_bytes()
}

async fn compact_fully(log: &Rc<Log<Sim>>) -> Work {
    world(|world| (world.files.read_bytes, world.files.written_bytes) = (0, 0));
    let mut passes = 0;
    while log.compaction_due().is_some() {
        log.compact(&|| false).await.unwrap();
        passes += 1;
    }
    world(|world| Work {
        passes,
        read_bytes: world.files.read_bytes,
        written_bytes: world.files.written_bytes,
    })
}

/// Returns the offset of each record that a consumer gets.
async fn record_offsets(log: &Rc<Log<Sim>>) -> Vec<i64> {
    let mut offsets = Vec::new();
    let mut next = log.start_offset();
    while next < log.end_offset() {
        let bytes = read(log, next, 1 << 20).await.unwrap();
        for (header, batch) in batches(&bytes).map(Result::unwrap) {
            let records = RecordIter::new(&header, &batch[Header::LEN..]).map(Result::unwrap);
            offsets.extend(records.map(|record| header.base_offset.0 + i64::from(record.offset_delta)));
            next = header.next_offset();
        }
    }
    offsets
}

#[test]
fn a_map_of_23_bytes_for_each_key_takes_one_pass_that_reads_twice_and_writes_only_what_is_kept() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(23 * 5000).await;
        append(&log, 0..5000, 100);
        append(&log, 0..5000, 100);
        let size_bytes = roll(&log).await;
        let work = compact_fully(&log).await;
        assert_eq!(work.passes, 1);
        assert!(
            (2 * size_bytes..2 * size_bytes + OVERHEAD_BYTES).contains(&work.read_bytes)
                && (size_bytes / 2..size_bytes / 2 + OVERHEAD_BYTES).contains(&work.written_bytes),
            "{work:?} for {size_bytes} bytes"
        );
        assert_eq!(record_offsets(&log).await, Vec::from_iter(5000..10_000));
    });
}

#[test]
fn a_segment_that_loses_no_record_is_not_written() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(1 << 20).await;
        append(&log, 0..5000, 100);
        roll(&log).await;
        let work = compact_fully(&log).await;
        assert!(
            work.passes == 1 && work.written_bytes < OVERHEAD_BYTES,
            "{work:?}"
        );
        assert_eq!(record_offsets(&log).await, Vec::from_iter(0..5000));
    });
}

#[test]
fn a_segment_that_loses_only_a_late_record_keeps_all_the_others() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(1 << 20).await;
        append(&log, 0..5000, 100);
        append(&log, 4870..4871, 100);
        roll(&log).await;
        compact_fully(&log).await;
        let expected = Vec::from_iter((0..=5000).filter(|&offset| offset != 4870));
        assert_eq!(record_offsets(&log).await, expected);
    });
}

#[test]
fn a_log_whose_producers_are_rebuilt_from_compacted_batches_recognises_every_possible_retry() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(1 << 20).await;
        let with_sequence = |sequence| {
            let mut builder = BatchBuilder::default();
            builder.push(Sim::wall_ms(), Some(b"key"), Some(b"value"), &[]);
            let producer = ProducerSequence::new(ProducerId(1), 0, sequence);
            let mut bytes = Vec::new();
            let header = builder
                .finish(Compression::None, Some(producer), &mut bytes)
                .unwrap();
            (header, bytes.split_off(Header::LEN))
        };
        let sent = Vec::from_iter((0..8).map(with_sequence));
        for (header, body) in &sent {
            log.append(*header, body).unwrap();
        }
        roll(&log).await;
        compact_fully(&log).await;
        assert_eq!(record_offsets(&log).await, [7]);

        // Without its checkpoint, a log knows as little as a replica that has just copied it.
        log.close().await.unwrap();
        log.storage.journal.close().await.unwrap();
        Sim::remove_file(&Path::new(DIR).join(CHECKPOINT_FILE))
            .await
            .unwrap();
        let log = open_compacted(1 << 20).await;
        for (offset, (header, body)) in (0..).zip(&sent).skip(3) {
            assert_eq!(log.append(*header, body), Ok(Offset(offset)));
        }
    });
}

#[test]
fn a_large_draft_is_synced_in_steps() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(1 << 20).await;
        append(&log, 0..1, 0);
        append(&log, 0..300, SYNC_BYTES as usize / 120);
        roll(&log).await;
        compact_fully(&log).await;
        assert!(log.size_bytes() > 2 * SYNC_BYTES);
        let most_unsynced_bytes = world(|world| world.files.file(FIRST_LOG).most_unsynced_bytes);
        assert_eq!(most_unsynced_bytes as u64, SYNC_BYTES);
        assert_eq!(record_offsets(&log).await, Vec::from_iter(1..=300));
    });
}

#[test]
fn a_large_segment_stays_whole_for_a_fetch_while_it_is_compacted_or_deleted() {
    for is_deleted in [false, true] {
        sim::reset(1);
        sim::run(async {
            let log = open_compacted(1 << 20).await;
            append(&log, 0..1, 0);
            append(&log, 0..200, 100_000);
            roll(&log).await;
            let expected = read(&log, Offset(0), usize::MAX / 2).await.unwrap();
            let slice = log.read(Offset(0), expected.len(), true).await.unwrap().slice;
            if is_deleted {
                log.delete_records_before(log.end_offset()).await.unwrap();
                log.apply_retention().await.unwrap();
                assert_eq!(log.size_bytes(), 0);
            } else {
                assert_eq!(compact_fully(&log).await.passes, 1);
            }
            let mut sent = Vec::new();
            slice.unwrap().copy_to(&mut sent).await.unwrap();
            assert!(sent.len() > 16 << 20 && sent == expected);
        });
    }
}

#[test]
fn more_dirty_offsets_than_a_map_can_cover_take_a_further_pass() {
    sim::reset(1);
    sim::run(async {
        let log = open_compacted(1024).await;
        // An earlier compaction on another replica can leave one record in a batch of very many offsets.
        let (header, body) = keyed_batch(0..1, 100);
        let sparse = Header {
            last_offset_delta: 1_499_999_999,
            ..header
        };
        for _ in 0..4 {
            log.append(sparse.checksummed(&body), &body).unwrap();
        }
        roll(&log).await;
        assert_eq!(compact_fully(&log).await.passes, 2);
        assert_eq!(record_offsets(&log).await, [4_500_000_000]);
    });
}

#[test]
fn damage_ends_a_pass_and_leaves_no_draft() {
    // The first case is in the part that is already clean, which only the rewrite reads. The second is in the dirty
    // part.
    for damaged_base in [0, 5000] {
        sim::reset(1);
        sim::run(async {
            let log = open_compacted(1 << 20).await;
            append(&log, 0..5000, 100);
            roll(&log).await;
            compact_fully(&log).await;
            append(&log, 0..10, 100);
            let size_bytes = roll(&log).await;
            let damaged = log.segments.at(Offset(damaged_base));
            let byte_in_last_value = damaged.size_bytes() as usize - 10;
            world(|world| {
                let content = world.files.file(damaged.file.path());
                content.flip_bit(byte_in_last_value, 0);
            });
            let outcome = log.compact(&|| false).await;
            assert!(matches!(outcome, Err(LogError::Damaged { .. })), "{outcome:?}");
            assert_eq!(
                (log.size_bytes(), log.compacted_below()),
                (size_bytes, Offset(5000))
            );
            let files = Sim::list_dir(log.dir()).await.unwrap();
            assert!(!files.iter().any(|file| file.name.ends_with(DRAFT)), "{files:?}");
        });
    }
}
