//! Tests of retention, DeleteRecords and compaction beside appends and reads, with a crash at any moment.
//!
//! Every record that the log returns must be the one appended at that offset. Every record that it lacks needs a
//! reason: it is below a start offset that DeleteRecords or retention allows, or the topic is compacted and the record
//! is a tombstone or has a later record with its key.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::config::{AppendIo, Fsync};
use crate::protocol::batch::{Decompressor, ProducerSequence, RecordIter, batches};
use crate::runtime::env::{Runtime, Space, race};
use crate::testing::sim::{self, Faults};

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    key: Vec<u8>,
    /// The value, or `None` for a tombstone.
    value: Option<Vec<u8>>,
    timestamp_ms: i64,
    header: Vec<u8>,
}

/// A batch as its producer sent it, with the offset that it got.
struct Sent {
    header: Header,
    body: Vec<u8>,
    offset: Offset,
}

#[derive(Default)]
struct Model {
    /// Every record that was appended, indexed by its offset.
    entries: RefCell<Vec<Entry>>,
    /// The last batch of each producer.
    last_batches: RefCell<BTreeMap<i64, Sent>>,
    /// The log must survive any crash up to this offset.
    durable: Cell<Offset>,
    /// The lowest value that the log start offset may have.
    promised_start: Cell<Offset>,
    /// The highest value that the log start offset may have.
    allowed_start: Cell<Offset>,
    /// The most records that any check has found compacted away.
    removed: Cell<usize>,
}

/// Returns the records from the log start offset to the high watermark, or `None` if retention overtook the read.
async fn read_all(log: &Rc<Log<Sim>>, random: &mut Rng) -> Result<Option<BTreeMap<Offset, Entry>>, LogError> {
    let mut found = BTreeMap::new();
    let mut offset = log.start_offset();
    let end = log.high_watermark();
    let mut inflater = Decompressor::new(1 << 20);
    while offset < end {
        if offset < log.start_offset() {
            return Ok(None);
        }
        let bytes = read(log, offset, random.usize(..5000)).await?;
        log.check_online()?;
        assert!(!bytes.is_empty(), "the reader is stuck at {offset}");
        for (header, batch) in batches(&bytes).map(Result::unwrap) {
            assert!(
                header.checksum_matches(batch)
                    && (header.base_offset..header.next_offset()).contains(&offset)
            );
            for record in
                RecordIter::new(&header, inflater.records(&header, batch).unwrap()).map(Result::unwrap)
            {
                let key = record.key.unwrap().to_vec();
                let value = record.value.map(<[u8]>::to_vec);
                let entry = Entry {
                    key,
                    value,
                    timestamp_ms: record.timestamp_ms,
                    header: record.headers().next().unwrap().1.unwrap().to_vec(),
                };
                let at = header.base_offset + i64::from(record.offset_delta);
                found.extend((at >= offset).then_some((at, entry)));
            }
            offset = header.next_offset();
        }
    }
    Ok(Some(found))
}

impl Model {
    fn append(&self, log: &Rc<Log<Sim>>, random: &mut Rng) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        let mut added = Vec::new();
        for _ in 0..random.usize(1..5) {
            let key = format!(
                "key-{}",
                random.u32(..if random.clone().bool() { 5 } else { 150 })
            )
            .into_bytes();
            let value = (random.u8(..8) > 0).then(|| vec![random.u8(..); random.usize(..200)]);
            let entry = Entry {
                key,
                value,
                timestamp_ms: Sim::wall_ms() - random.i64(0..5),
                header: vec![random.u8(..)],
            };
            builder.push(
                entry.timestamp_ms,
                Some(&entry.key),
                entry.value.as_deref(),
                &[("h", Some(&entry.header))],
            );
            added.push(entry);
        }
        let id = random.i64(0..3);
        let sequence = self
            .last_batches
            .borrow()
            .get(&id)
            .map_or(0, |last| last.header.base_sequence + last.header.record_count);
        let codec = if random.u8(..8) == 0 {
            Compression::ALL[random.usize(..5)]
        } else {
            Compression::None
        };
        let header = builder
            .finish(
                codec,
                Some(ProducerSequence::new(ProducerId(id), 0, sequence)),
                &mut bytes,
            )
            .unwrap();
        log.storage.disk_budget.grant(
            Space {
                free_bytes: u64::MAX,
                total_bytes: 0,
            },
            1,
            0,
        );
        let body = bytes.split_off(Header::LEN);
        if let Ok(offset) = log
            .append(header, &body)
            .inspect_err(|error| assert!(!log.is_online(), "{error}"))
        {
            assert_eq!(
                offset.0 as usize,
                self.entries.borrow().len(),
                "an offset was reused or skipped"
            );
            self.entries.borrow_mut().extend(added);
            self.last_batches
                .borrow_mut()
                .insert(id, Sent { header, body, offset });
        }
    }

    /// Compares the log with the model, and returns the log's records.
    async fn check(&self, log: &Rc<Log<Sim>>, random: &mut Rng) -> Result<BTreeMap<Offset, Entry>, LogError> {
        let start = log.start_offset();
        let end = log.high_watermark();
        assert!(
            (self.promised_start.get()..=self.allowed_start.get()).contains(&start),
            "starts at {start}"
        );
        let Some(found) = read_all(log, random).await? else {
            return Ok(BTreeMap::new());
        };
        let entries = self.entries.borrow();
        let latest: BTreeMap<_, _> = (0..)
            .map(Offset)
            .zip(entries.iter())
            .map(|(offset, entry)| (&entry.key, offset))
            .collect();
        for (offset, entry) in (0..end.0).map(Offset).zip(entries.iter()).skip(start.0 as usize) {
            match found.get(&offset) {
                Some(stored) => assert_eq!(stored, entry),
                None => assert!(
                    log.settings().compacts && (latest[&entry.key] > offset || entry.value.is_none()),
                    "{offset} is lost"
                ),
            }
        }
        self.removed.set(
            self.removed
                .get()
                .max((end - start) as usize - found.range(..end).count()),
        );
        Ok(found)
    }

    /// Checks a log that has just been recovered, and drops from the model what the crash has taken.
    async fn check_recovered(&self, log: &Rc<Log<Sim>>, random: &mut Rng) -> Result<(), LogError> {
        assert!(log.end_offset() >= self.durable.get());
        self.entries.borrow_mut().truncate(log.end_offset().0 as usize);
        let found = self.check(log, random).await?;
        // With nothing else running, a consumer that applies the whole log must end with each key's latest value.
        let state = |entries: &mut dyn Iterator<Item = &Entry>| {
            let mut state: BTreeMap<_, _> = entries
                .map(|entry| (entry.key.clone(), entry.value.clone()))
                .collect();
            state.retain(|_, value| value.is_some());
            state
        };
        assert_eq!(
            state(&mut found.values()),
            state(&mut self.entries.borrow()[log.start_offset().0 as usize..].iter())
        );
        let wanted_ms = found
            .values()
            .nth(random.usize(..=found.len()))
            .map_or(0, |entry| entry.timestamp_ms);
        let first = found.iter().find(|(_, entry)| entry.timestamp_ms >= wanted_ms);
        assert_eq!(
            log.offset_for_timestamp(wanted_ms).await?,
            first.map(|(offset, entry)| (*offset, entry.timestamp_ms))
        );
        for Sent { header, body, offset } in self
            .last_batches
            .take()
            .into_values()
            .filter(|last| last.offset < log.end_offset())
        {
            assert_eq!(log.append(header, &body), Ok(offset), "a producer was forgotten");
        }
        for producer in log.producers.borrow().stored() {
            let mut last = batch(&[0], b"", Compression::None, None).0;
            last.base_sequence = producer.batches[0].base_sequence;
            last.record_count = producer.batches[0].last_offset_delta + 1;
            let sent = Sent {
                header: last,
                body: Vec::new(),
                offset: Offset(i64::MAX),
            };
            self.last_batches.borrow_mut().insert(producer.id.0, sent);
        }
        Ok(())
    }

    /// Raises `allowed_start` as far as retention may go now, past the records that are too old or beyond the size
    /// limit.
    fn allow_retention(&self, log: &Log<Sim>) {
        let settings = log.settings();
        let is_old = |entry: &&Entry| {
            settings
                .retention_ms
                .is_some_and(|ms| Sim::wall_ms() - entry.timestamp_ms > ms - 5)
        };
        let mut allowed = Offset(self.entries.borrow().iter().take_while(is_old).count() as i64);
        let mut kept_bytes = log.size_bytes();
        for [segment, next] in log.segments.all().array_windows() {
            kept_bytes -= segment.size_bytes();
            // Compaction may have removed a segment's newer records, so that the segment expires earlier than the
            // model's records would.
            let has_aged = settings.compacts
                && settings
                    .retention_ms
                    .is_some_and(|ms| Sim::wall_ms() - segment.newest_ms() > ms);
            if has_aged || settings.retention_bytes.is_some_and(|bytes| kept_bytes >= bytes) {
                allowed = allowed.max(next.base);
            }
        }
        if settings.deletes {
            self.allowed_start.set(self.allowed_start.get().max(allowed));
        }
    }

    /// Opens the log, and works on it at random until it fails or the caller drops this future as a crash.
    async fn run_until_crash(
        self: Rc<Self>,
        config: NodeConfig,
        settings: TopicSettings,
        epoch: i32,
        mut random: Rng,
    ) -> Result<(), LogError> {
        let log = open(&config, settings, epoch).await?;
        self.check_recovered(&log, &mut random).await?;
        let cleaner = log.clone();
        let model = self.clone();
        Sim::spawn(async move {
            loop {
                Sim::sleep(Duration::from_millis(5)).await;
                model.allow_retention(&cleaner);
                if cleaner.apply_retention().await.is_ok() && cleaner.compaction_due().is_some() {
                    let compacted = cleaner.compact(&|| false).await;
                    assert!(
                        !matches!(compacted, Err(LogError::Damaged { .. })) || !cleaner.is_online(),
                        "{compacted:?}"
                    );
                }
            }
        });
        loop {
            log.check_online()?;
            self.durable
                .set(self.durable.get().max(if config.fsync == Fsync::Always {
                    log.high_watermark()
                } else {
                    log.durability.synced().offset
                }));
            match random.u32(..200) {
                0 if settings.deletes => {
                    let offset = Offset(random.i64(0..=log.high_watermark().0));
                    self.allowed_start.set(self.allowed_start.get().max(offset));
                    log.delete_records_before(offset).await?;
                    self.promised_start.set(self.promised_start.get().max(offset));
                }
                1 | 2 => drop(self.check(&log, &mut random).await?),
                3 => Sim::sleep(Duration::from_millis(random.u64(..200))).await,
                4..100 => Sim::sleep(Duration::from_micros(random.u64(..6000))).await,
                _ => self.append(&log, &mut random),
            }
        }
    }
}

fn simulate(seed: u64) -> Rc<Model> {
    sim::reset(seed);
    let model = Rc::new(Model::default());
    let mut random = Rng::with_seed(seed);
    let (compacts, deletes) = [(true, false), (false, true), (true, true)][random.usize(..3)];
    let settings = TopicSettings {
        segment_bytes: 4000,
        compacts,
        deletes,
        retention_ms: random.bool().then(|| random.i64(100..2000)),
        retention_bytes: random.bool().then(|| random.u64(1..30_000)),
        min_dirty_ratio: random.f64() / 2.0,
        tombstone_retention_ms: random.i64(0..500),
        min_compaction_lag_ms: random.i64(0..2) * 50,
        max_compaction_lag_ms: if random.bool() { 150 } else { i64::MAX },
        flush_records: if random.bool() {
            random.i64(1..20)
        } else {
            i64::MAX
        },
        ..settings()
    };
    // Sync the log once, so that no later power cut can take the first segment.
    sim::run(async {
        let log = open(&config(), settings, 0).await.unwrap();
        model.append(&log, &mut random);
        log.close().await.unwrap();
    });
    for epoch in 1..10 {
        let mut config = config();
        config.fsync = [Fsync::Always, Fsync::Interval, Fsync::Never][random.usize(..3)];
        config.append_io = [AppendIo::Ring, AppendIo::Inline][random.usize(..2)];
        config.settings.cleaner_buffer_bytes = [1024, 1 << 16][random.usize(..2)];
        let mut rate = |rate| if random.u8(..5) == 0 { rate } else { 0 };
        let faults = Faults {
            failed_writes: rate(10),
            failed_syncs: rate(10),
            failed_synced_writes: rate(50),
            cold_reads: rate(300),
        };
        sim::world(|world| world.faults = faults);
        let lifetime = Sim::sleep(Duration::from_micros(random.u64(..900_000)));
        if let Some(Err(error)) = sim::run(race(
            model
                .clone()
                .run_until_crash(config, settings, epoch, random.fork()),
            lifetime,
        )) {
            assert!(
                faults.failed_writes + faults.failed_syncs > 0 && !matches!(error, LogError::Damaged { .. }),
                "{error}"
            );
        }
        if random.bool() {
            sim::world(|world| world.files.cut_power(&mut world.random));
        }
    }
    model
}

#[test]
fn the_model_holds_through_retention_and_compaction_with_a_crash_at_any_step() {
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let mut removed = 0;
    let mut expired = 0;
    for seed in 0..seeds {
        let model =
            std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
        removed += model.removed.get() as u64;
        expired += model.allowed_start.get().0 as u64;
    }
    assert!(
        removed > 50 * seeds && expired > 50 * seeds,
        "too tame: {removed} {expired}"
    );
}

#[test]
fn passes_with_a_small_map_end_with_one_record_for_each_key_in_one_segment() {
    sim::reset(1);
    let model = Model::default();
    let mut random = Rng::with_seed(1);
    let mut config = config();
    config.settings.cleaner_buffer_bytes = 1024;
    let settings = TopicSettings {
        compacts: true,
        deletes: false,
        min_dirty_ratio: 0.0,
        tombstone_retention_ms: 60_000,
        ..settings()
    };
    sim::run(async {
        let log = open(&config, settings, 0).await.unwrap();
        (0..500).for_each(|_| model.append(&log, &mut random));
        log.roll_now();
        log.flush(true).await;
        let mut compact_fully = async || {
            let mut passes = 0;
            while log.compaction_due().is_some() {
                log.compact(&|| false).await.unwrap();
                passes += 1;
            }
            (passes, model.check(&log, &mut random).await.unwrap())
        };
        let keys: BTreeMap<_, _> = model
            .entries
            .borrow()
            .iter()
            .map(|entry| (entry.key.clone(), entry.value.is_some()))
            .collect();
        let (passes, found) = compact_fully().await;
        assert!(passes > 5);
        assert_eq!(found.len(), keys.len());
        Sim::sleep(Duration::from_secs(60)).await;
        assert_eq!(
            compact_fully().await.1.len(),
            keys.values().filter(|has_value| **has_value).count()
        );
        let files = Sim::list_dir(log.dir()).await.unwrap();
        assert_eq!(
            files.iter().filter(|file| file.name.contains(".log")).count(),
            2,
            "{files:?}"
        );
    });
}

/// Returns a log of a compacted topic with `count` batches, all in inactive segments of at most 4,000 bytes.
async fn rolled_log(model: &Model, count: usize, retention_ms: Option<i64>) -> Rc<Log<Sim>> {
    let settings = TopicSettings {
        segment_bytes: 4000,
        compacts: true,
        retention_ms,
        ..settings()
    };
    let log = open(&config(), settings, 0).await.unwrap();
    // The same seed each time gives every batch the same keys.
    (0..count).for_each(|_| model.append(&log, &mut Rng::with_seed(1)));
    log.roll_now();
    log.flush(true).await;
    log
}

#[test]
fn a_pass_that_was_due_removes_nothing_once_the_topic_is_no_longer_compacted() {
    sim::reset(1);
    sim::run(async {
        let log = rolled_log(&Model::default(), 100, None).await;
        let size_bytes = log.size_bytes();
        assert!(log.compaction_due().is_some());
        log.reconfigure(TopicSettings {
            compacts: false,
            ..log.settings()
        });
        assert!(log.compact(&|| false).await.is_err());
        assert_eq!(log.size_bytes(), size_bytes);
    });
}

#[test]
fn a_segment_that_compaction_empties_expires_when_its_records_would_have() {
    sim::reset(1);
    sim::run(async {
        let log = rolled_log(&Model::default(), 100, Some(10_000)).await;
        Sim::sleep(Duration::from_secs(8)).await;
        log.compact(&|| false).await.unwrap();
        assert_eq!(log.segments.at(Offset(0)).summary.get().max_timestamp_ms, -1);
        Sim::sleep(Duration::from_secs(3)).await;
        log.apply_retention().await.unwrap();
        assert_eq!(log.start_offset(), log.end_offset());
    });
}

#[test]
fn only_appends_wait_for_a_full_disk() {
    sim::reset(1);
    sim::run(async {
        let model = Model::default();
        let log = rolled_log(&model, 10, Some(0)).await;
        sim::world(|world| world.is_disk_full = true);
        model.append(&log, &mut Rng::with_seed(2));
        let background = async {
            log.flush(true).await;
            (
                log.apply_retention().await.is_err(),
                log.offset_for_timestamp(0).await.is_err(),
            )
        };
        assert_eq!(
            race(background, Sim::sleep(Duration::from_secs(60))).await,
            Some((true, true))
        );
        assert!(log.is_online() && log.high_watermark() < log.end_offset());
        sim::world(|world| world.is_disk_full = false);
        Sim::sleep(Duration::from_secs(1)).await;
        assert_eq!(log.high_watermark(), log.end_offset());
    });
}
