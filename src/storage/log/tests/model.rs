//! Runs random appends, reads, syncs and crashes, and checks the log against a list of batches.
//!
//! `RAUDAL_TEST_SEEDS=10000` runs more seeds. A failure names its seed.

use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::config::{AppendIo, Fsync};
use crate::protocol::batch::{ProducerSequence, batches};
use crate::runtime::env::{Runtime, Space, race};
use crate::testing::sim::{self, Faults};

struct Stored {
    header: Header,
    body: Vec<u8>,
    timestamps_ms: Vec<i64>,
}

#[derive(Default)]
struct Model {
    batches: Vec<Stored>,
    /// A consumer or a producer has seen the log reach this offset. Only a power cut or a failed sync may lose records
    /// below it.
    acknowledged: Offset,
    /// The log has promised that the records below this offset are on the disk. Nothing may lose them.
    durable: Offset,
    /// The offset that the log must reach at the next start.
    must_recover: Offset,
    clock_ms: i64,
    lost_batches: usize,
    retries: usize,
}

impl Model {
    fn end(&self) -> Offset {
        self.batches
            .last()
            .map_or(Offset(0), |last| last.header.next_offset())
    }

    fn observe(&mut self, log: &Log<Sim>, fsync: Fsync) {
        self.acknowledged = self.acknowledged.max(log.high_watermark());
        self.durable = self.durable.max(if fsync == Fsync::Always {
            self.acknowledged
        } else {
            log.durability.synced().offset
        });
    }

    /// Checks that the recovered log is a prefix of the model that reaches `must_recover`, and drops the rest from the
    /// model.
    fn check_recovered(&mut self, log: &Log<Sim>) {
        assert!(
            log.end_offset() >= self.must_recover,
            "ends at {} but owes {}",
            log.end_offset(),
            self.must_recover
        );
        let kept = self
            .batches
            .partition_point(|batch| batch.header.base_offset < log.end_offset());
        self.lost_batches += self.batches.drain(kept..).count();
        assert_eq!(log.start_offset(), Offset(0));
        assert_eq!(log.end_offset(), self.end());
        assert_eq!(log.high_watermark(), self.end());
        self.acknowledged = self.end();
    }

    fn by_producer(&self, id: ProducerId) -> impl Iterator<Item = &Stored> {
        self.batches
            .iter()
            .rev()
            .filter(move |batch| batch.header.producer_id == id)
    }

    fn append(&mut self, log: &Rc<Log<Sim>>, epoch: i32, random: &mut Rng) {
        let id = ProducerId(random.i64(-1..3));
        let sequence = self
            .by_producer(id)
            .next()
            .map_or(0, |last| last.header.base_sequence + last.header.record_count);
        self.clock_ms += if random.u8(..100) == 0 {
            600_000
        } else {
            random.i64(0..3)
        };
        let jitter_ms = if random.bool() { 0 } else { 20 };
        let timestamps_ms: Vec<_> = (0..random.usize(1..4))
            .map(|_| self.clock_ms + random.i64(0..=jitter_ms))
            .collect();
        let len = match random.u32(..2000) {
            0 if log.settings().segment_bytes > 1 << 20 => 140_000,
            1..100 => 3000,
            _ => 40,
        };
        let codec = if random.u8(..20) == 0 {
            Compression::Snappy
        } else {
            Compression::None
        };
        let value = vec![random.u8(1..); random.usize(len / 2..len)];
        let (header, body) = batch(
            &timestamps_ms,
            &value,
            codec,
            (id != ProducerId::NONE).then_some(ProducerSequence::new(id, 0, sequence)),
        );
        match log.append(header, &body) {
            Ok(base_offset) => {
                assert_eq!(base_offset, self.end());
                let header = Header {
                    base_offset,
                    leader_epoch: LeaderEpoch(epoch),
                    ..header
                };
                self.batches.push(Stored {
                    header,
                    body,
                    timestamps_ms,
                });
            }
            Err(error) if log.storage.disk_budget.is_used_up() => {
                assert!(error.reason.contains("full") || !log.is_online(), "{error}");
                log.storage.disk_budget.grant(
                    Space {
                        free_bytes: u64::MAX,
                        total_bytes: 0,
                    },
                    1,
                    0,
                );
            }
            Err(error) => assert!(!log.is_online(), "{error}"),
        }
    }

    fn retry(&mut self, log: &Rc<Log<Sim>>, random: &mut Rng) {
        let Some(old) = self
            .by_producer(ProducerId(random.i64(0..3)))
            .nth(random.usize(..5))
        else {
            return;
        };
        assert_eq!(log.append(old.header, &old.body), Ok(old.header.base_offset));
        assert_eq!(log.end_offset(), self.end());
        self.retries += 1;
    }

    /// Compares one read with the model, and returns the offset after it.
    async fn check_read(
        &self,
        log: &Rc<Log<Sim>>,
        offset: Offset,
        max_bytes: usize,
    ) -> Result<Offset, LogError> {
        let visible_before = log.high_watermark();
        let bytes = read(log, offset, max_bytes).await?;
        log.check_online()?;
        let first = self
            .batches
            .partition_point(|batch| batch.header.last_offset() < offset);
        let mut count = 0;
        let mut next = offset;
        let mut len = 0;
        for (found, expected) in batches(&bytes).map(Result::unwrap).zip(&self.batches[first..]) {
            assert_eq!(
                (found.0, &found.1[Header::LEN..]),
                (expected.header, &expected.body[..])
            );
            count += 1;
            next = found.0.next_offset();
            len += found.1.len();
        }
        assert_eq!(len, bytes.len());
        assert!(count > 0 || offset >= visible_before, "nothing at {offset}");
        assert!(count <= 1 || len <= max_bytes);
        assert!(count == 0 || next <= log.high_watermark());
        if let Some(left_out) = self.batches.get(first + count).filter(|_| next < visible_before) {
            assert!(
                len + left_out.header.size_bytes > max_bytes || log.segments.at(next).base == next,
                "stopped early"
            );
            assert_eq!(log.epochs().epoch_at(next), left_out.header.leader_epoch);
        }
        Ok(next)
    }

    /// Compares lookups by timestamp with the model.
    async fn check_time(&self, log: &Rc<Log<Sim>>, random: &mut Rng) -> Result<(), LogError> {
        let records = self.batches.iter().flat_map(|batch| {
            (0..)
                .zip(&batch.timestamps_ms)
                .map(|(delta, &timestamp_ms)| (batch.header.base_offset + delta, timestamp_ms))
        });
        let some_ms = records
            .clone()
            .nth(random.usize(..=self.end().0 as usize))
            .map_or(self.clock_ms + 20, |record| record.1);
        let wanted_ms = (some_ms + random.i64(-1..=1)).max(0);
        assert_eq!(
            log.offset_for_timestamp(wanted_ms).await?,
            records.clone().find(|record| record.1 >= wanted_ms)
        );
        assert_eq!(
            log.first_with_max_timestamp().await?,
            records.min_by_key(|record| -record.1)
        );
        Ok(())
    }

    /// Opens the log and works on it at random. It usually returns without closing the log, as in a crash.
    async fn run_until_crash(
        &mut self,
        config: &NodeConfig,
        settings: TopicSettings,
        epoch: i32,
        random: &mut Rng,
    ) -> Result<(), LogError> {
        let shared_sync = SharedSync::open(config).await;
        let log = open(config, settings, epoch).await?;
        self.check_recovered(&log);
        let mut offset = Offset(0);
        while offset < self.end() {
            offset = self.check_read(&log, offset, 20_000).await?;
        }
        for _ in 0..random.usize(..300) {
            self.observe(&log, config.fsync);
            log.check_online()?;
            match random.u8(..100) {
                0..55 => self.append(&log, epoch, random),
                55..60 => self.retry(&log, random),
                60..75 => Sim::sleep(Duration::from_micros(random.u64(..1000))).await,
                75..85 => offset = self.check_read(&log, offset, random.usize(..600)).await?,
                85..93 => drop(
                    self.check_read(&log, Offset(random.i64(0..=self.end().0)), random.usize(..2000))
                        .await?,
                ),
                93..96 => self.check_time(&log, random).await?,
                _ => {
                    let log = log.clone();
                    let with_checkpoint = random.u8(..3) == 0;
                    Sim::spawn(async move { log.flush(with_checkpoint).await });
                }
            }
        }
        assert!(
            log.segments
                .all()
                .iter()
                .all(|segment| segment.index_is_trusted())
        );
        if random.u8(..5) == 0 {
            log.check_online()?;
            Log::close_all(vec![log.clone()], shared_sync.as_ref())
                .await
                .remove(0)?;
            assert_eq!(log.durability.synced().offset, self.end());
        }
        self.observe(&log, config.fsync);
        Ok(())
    }
}

fn simulate(seed: u64) -> Model {
    sim::reset(seed);
    let mut model = Model::default();
    let mut random = Rng::with_seed(seed);
    let segment_bytes = [10_000, 40_000, 2 << 20][random.usize(..3)];
    let settings = TopicSettings {
        segment_bytes,
        index_interval_bytes: random.u64(..3) * 150,
        ..super::settings()
    };
    for epoch in 0..10 {
        let mut config = config();
        config.fsync = [Fsync::Always, Fsync::Interval, Fsync::Never][random.usize(..3)];
        config.append_io = [AppendIo::Auto, AppendIo::Ring, AppendIo::Inline][random.usize(..3)];
        config.settings.writeback_bytes = random.u64(..2) * 10_000;
        config.settings.journal_max_batch_bytes = [0, 1000, 1 << 20, 1 << 20][random.usize(..4)];
        config.settings.journal_writes_in_flight = random.usize(1..4);
        config.shared_sync_min_logs = random.usize(1..=2);
        let mut rate = |rate| if random.u8(..4) == 0 { rate } else { 0 };
        let faults = Faults {
            failed_writes: rate(10),
            failed_syncs: rate(50),
            failed_synced_writes: rate(50),
            cold_reads: rate(300),
        };
        sim::world(|world| world.faults = faults);
        // Some runs crash in the middle of recovery.
        let lifetime = Duration::from_micros(if random.u8(..6) == 0 {
            random.u64(..30_000)
        } else {
            1 << 40
        });
        let outcome = sim::run(race(
            model.run_until_crash(&config, settings, epoch, &mut random),
            Sim::sleep(lifetime),
        ));
        if let Some(Err(error)) = outcome {
            let may_fail = faults.failed_writes + faults.failed_syncs > 0;
            assert!(may_fail && !matches!(error, LogError::Damaged { .. }), "{error}");
        }
        let power_cut = random.bool();
        if power_cut {
            sim::world(|world| world.files.cut_power(&mut world.random));
        }
        if power_cut || faults.failed_syncs > 0 {
            model.acknowledged = model.durable;
        }
        model.must_recover = model.acknowledged;
    }
    assert!(sim::world(|world| world.files.most_open_files) <= config().open_files_per_shard + JOURNAL_FILES);
    model
}

#[test]
fn the_log_keeps_its_promises_through_torn_writes_lost_pages_and_failed_syncs() {
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    let mut kept = 0;
    let mut lost = 0;
    let mut retries = 0;
    for seed in 0..seeds {
        let model =
            std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
        kept += model.batches.len();
        lost += model.lost_batches;
        retries += model.retries;
    }
    let seeds = seeds as usize;
    assert!(
        kept > 100 * seeds && lost > 10 * seeds && retries > 10 * seeds,
        "too tame: {kept} {lost} {retries}"
    );
}

#[test]
fn a_seed_repeats_exactly() {
    let trace = || {
        simulate(3)
            .batches
            .iter()
            .map(|batch| batch.header)
            .collect::<Vec<_>>()
    };
    assert_eq!(trace(), trace());
}
