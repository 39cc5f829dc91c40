//! Tests that a log's share state survives crashes, and that a file which has lost changes is never taken as complete.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::{DIR, TOPIC_ID, batch, config, settings, start_shard};
use crate::broker::replicas::SoleReplica;
use crate::config::{Fsync, NodeConfig};
use crate::protocol::batch::Compression;
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex};
use crate::runtime::env::{Disk, Runtime, race};
use crate::storage::journal::{LogId, ReplayError};
use crate::storage::log::{InventoryEntry, Log, LogError, Storage, load_inventories, salvage};
use crate::storage::share_state::{GroupShareState, ShareVersion};
use crate::testing::sim::{self, Faults, Sim, world};

const FILE: &str = "/topic-0/share.state";

fn id() -> LogId {
    LogId::first(TOPIC_ID, PartitionIndex(0))
}

/// Replays the journal and loads the inventory, as a starting node does.
async fn start(config: &NodeConfig, epoch: i32) -> Result<Rc<Storage<Sim>>, LogError> {
    if Sim::list_dir(Path::new("/metadata")).await.is_err() {
        world(|world| world.files.create_durably(Path::new("/metadata")));
    }
    let storage = start_shard(config).await.map_err(|error| match error {
        ReplayError::Disk(error) | ReplayError::Partition { error, .. } => error,
        damaged => panic!("{damaged}"),
    })?;
    let listed = load_inventories::<Sim>(Path::new("/"), 1).await?;
    storage.inventory.insert(InventoryEntry {
        topic_id: TOPIC_ID,
        opened_in: LeaderEpoch(epoch),
        ..listed.get(&id().key()).copied().unwrap_or_default()
    });
    Ok(storage)
}

async fn open(config: &NodeConfig, epoch: i32) -> Result<Rc<Log<Sim>>, LogError> {
    Log::open(&start(config, epoch).await?, DIR.into(), id(), settings()).await
}

fn lead(log: &Rc<Log<Sim>>, epoch: i32) {
    SoleReplica::lead(log, LeaderEpoch(epoch));
    log.begin_share_epoch(LeaderEpoch(epoch));
}

async fn until_committed(log: &Log<Sim>) {
    let is_done = || log.committed_share_version() == log.share_version() || !log.is_online();
    log.changed().until(is_done).await;
}

/// Every version that the state has had, and the one that must survive.
#[derive(Default)]
struct Model {
    history: BTreeMap<ShareVersion, Vec<GroupShareState>>,
    acknowledged: ShareVersion,
    /// The version that must survive even a power cut.
    durable: ShareVersion,
    reopenings: usize,
}

impl Model {
    fn observe(&mut self, log: &Log<Sim>, fsync: Fsync) {
        self.history.insert(log.share_version(), log.share_states());
        self.acknowledged = self.acknowledged.max(log.committed_share_version());
        self.durable = self.durable.max(match fsync {
            Fsync::Always => log.committed_share_version(),
            _ => log.share_version_in_file(),
        });
    }

    fn check_recovered(&mut self, log: &Log<Sim>) {
        let version = log.share_version();
        assert!(
            version >= self.acknowledged,
            "{version} lacks {}",
            self.acknowledged
        );
        assert_eq!(
            log.share_states(),
            self.history.get(&version).cloned().unwrap_or_default()
        );
    }

    async fn run_until_crash(
        &mut self,
        config: &NodeConfig,
        epoch: i32,
        random: &mut Rng,
    ) -> Result<(), LogError> {
        let mut log = open(config, epoch).await?;
        self.check_recovered(&log);
        lead(&log, epoch);
        for _ in 0..random.usize(..150) {
            self.observe(&log, config.fsync);
            log.check_online()?;
            let group_id = random.u8(..4).to_string();
            match random.u8(..100) {
                0..45 => {
                    let value = vec![random.u8(..); [10, 10, 10, 2000][random.usize(..4)]];
                    (log.set_share_state(LeaderEpoch(epoch), &group_id, Some(&value))).unwrap();
                }
                45..48 => log.set_share_state(LeaderEpoch(epoch), &group_id, None).unwrap(),
                48..60 => {
                    let (header, body) = batch(&[0], &[1; 300], Compression::None, None);
                    // A failed write may have reported a full disk, which refuses the batch.
                    let _ = log.append(header, &body);
                }
                60..75 => until_committed(&log).await,
                75..94 => Sim::sleep(Duration::from_micros(random.u64(..1000))).await,
                94..96 => {
                    let log = log.clone();
                    Sim::spawn(async move { log.flush(false).await });
                }
                96..98 => log.storage.inventory.store::<Sim>().await?,
                _ => {
                    self.acknowledged = self.acknowledged.max(log.committed_share_version());
                    let before = log.share_version();
                    log = match random.bool() && log.start_offset() < log.end_offset() {
                        true => log.truncate(log.end_offset() + -1).await?,
                        false => log.restart_at(log.end_offset()).await?,
                    };
                    assert_eq!(log.share_version(), before);
                    self.check_recovered(&log);
                    self.reopenings += 1;
                    lead(&log, epoch);
                }
            }
        }
        self.observe(&log, config.fsync);
        if random.u8(..5) == 0 && log.is_online() {
            log.close().await?;
            self.observe(&log, config.fsync);
            assert_eq!(self.durable, log.share_version());
        }
        Ok(())
    }
}

fn simulate(seed: u64) -> Model {
    sim::reset(seed);
    let mut model = Model::default();
    let mut random = Rng::with_seed(seed);
    for epoch in 0..8 {
        let mut config = config();
        config.fsync = [Fsync::Always, Fsync::Always, Fsync::Interval, Fsync::Never][random.usize(..4)];
        config.settings.journal_max_batch_bytes = [0, 1000, 1 << 20, 1 << 20][random.usize(..4)];
        config.settings.journal_writes_in_flight = random.usize(1..4);
        let mut rate = |rate| if random.u8(..5) == 0 { rate } else { 0 };
        let faults = Faults {
            failed_writes: rate(10),
            failed_syncs: rate(20),
            failed_synced_writes: rate(50),
            cold_reads: 0,
        };
        world(|world| world.faults = faults);
        // Half of the runs crash at a random moment, which may be in the replay or while the log is being replaced.
        let lifetime_micros = if random.bool() {
            random.u64(..200_000)
        } else {
            1 << 40
        };
        let outcome = sim::run(race(
            model.run_until_crash(&config, epoch, &mut random),
            Sim::sleep(Duration::from_micros(lifetime_micros)),
        ));
        if let Some(Err(error)) = outcome {
            let may_fail = faults.failed_writes + faults.failed_syncs + faults.failed_synced_writes > 0;
            assert!(may_fail && !error.is_damage(), "{error}");
        }
        let power_cut = random.bool();
        if power_cut {
            world(|world| world.files.cut_power(&mut world.random));
        }
        if power_cut || faults.failed_syncs > 0 {
            model.acknowledged = model.durable;
        }
    }
    model
}

#[test]
fn an_acknowledged_change_survives_crashes_failed_writes_and_the_replacement_of_the_log() {
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let (mut versions, mut reopenings) = (0, 0);
    for seed in 0..seeds {
        let model =
            std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
        versions += model.history.len() as u64;
        reopenings += model.reopenings as u64;
    }
    assert!(
        versions > 100 * seeds && reopenings > 2 * seeds,
        "too tame: {versions} {reopenings}"
    );
}

#[test]
fn the_changes_of_one_loop_iteration_share_one_journal_entry_and_write_no_file() {
    sim::reset(1);
    sim::run(async {
        let log = open(&config(), 0).await.unwrap();
        lead(&log, 0);
        for value in 0..100 {
            log.set_share_state(LeaderEpoch(0), "a", Some(&[value])).unwrap();
        }
        until_committed(&log).await;
        assert_eq!(log.storage.journal.metrics().entries.get(), 1);
    });
    assert!(world(|world| world.files.find(Path::new(FILE)).is_err()));
}

#[test]
fn a_partition_without_share_groups_gets_no_file() {
    sim::reset(1);
    sim::run(async {
        let log = open(&config(), 3).await.unwrap();
        lead(&log, 3);
        log.restart_at(Offset(5)).await.unwrap().close().await.unwrap();
    });
    let files = world(|world| world.files.copy_of(Path::new("/")));
    assert!(!files.keys().any(|path| path.to_string_lossy().contains("share")));
}

/// Runs the log in `epoch`, and commits that number as the value of a group. It then stops cleanly or crashes.
fn put_in_epoch(epoch: i32, stops_cleanly: bool) {
    sim::run(async {
        let log = open(&config(), epoch).await.unwrap();
        SoleReplica::lead(&log, LeaderEpoch(epoch));
        log.set_share_state(LeaderEpoch(epoch), "a", Some(&[epoch as u8]))
            .unwrap();
        until_committed(&log).await;
        if stops_cleanly {
            log.close().await.unwrap();
            log.storage.inventory.store::<Sim>().await.unwrap();
            log.storage.journal.close().await.unwrap();
        }
    });
}

fn loss() -> String {
    let error = sim::run(open(&config(), 9)).err().expect("the log must not open");
    assert!(error.is_damage(), "{error}");
    error.to_string()
}

fn values_after_accepted_loss() -> Vec<Vec<u8>> {
    sim::run(async {
        let storage = start(&config(), 9).await.unwrap();
        salvage(&storage, Path::new(DIR), id(), LeaderEpoch(9), Offset(0))
            .await
            .unwrap();
        let log = Log::open(&storage, DIR.into(), id(), settings()).await.unwrap();
        log.share_states()
            .iter()
            .map(|group| group.value.to_vec())
            .collect()
    })
}

#[test]
fn a_missing_file_is_a_loss_until_that_is_accepted() {
    sim::reset(1);
    put_in_epoch(1, true);
    sim::run(Sim::remove_file(Path::new(FILE))).unwrap();
    assert!(loss().contains("had reached version 1 of leader epoch 1, but share.state is missing"));
    assert!(values_after_accepted_loss().is_empty());
}

#[test]
fn an_old_file_is_a_loss_and_is_used_once_that_is_accepted() {
    sim::reset(1);
    put_in_epoch(1, true);
    let old = world(|world| world.files.file(FILE).cached.clone());
    put_in_epoch(2, true);
    world(|world| world.files.put_durably(Path::new(FILE), old));
    assert!(loss().contains("share.state has only version 1 of leader epoch 1"));
    assert_eq!(values_after_accepted_loss(), [[1]]);
}

#[test]
fn a_damaged_file_is_named_and_kept() {
    sim::reset(1);
    put_in_epoch(1, true);
    put_in_epoch(2, false);
    world(|world| world.files.file(FILE).flip_bit(20, 1));
    assert!(loss().contains("share.state is damaged at byte 0: its checksum does not match"));
    assert!(values_after_accepted_loss().is_empty());
    let files = world(|world| world.files.copy_of(Path::new("/")));
    assert!(
        files
            .keys()
            .any(|path| path.to_string_lossy().ends_with(".damaged"))
    );
}

#[test]
fn the_journal_reveals_a_missing_file_that_the_inventory_did_not_list_yet() {
    sim::reset(1);
    sim::run(async {
        let log = open(&config(), 1).await.unwrap();
        lead(&log, 1);
        log.set_share_state(LeaderEpoch(1), "a", Some(b"in the file"))
            .unwrap();
        // A truncation stores the file, and voids the journal's entries so far.
        log.storage.inventory.remove(id().key());
        let (header, body) = batch(&[0], b"record", Compression::None, None);
        (0..2).for_each(|_| _ = log.append(header, &body).unwrap());
        let log = log.truncate(Offset(1)).await.unwrap();
        lead(&log, 1);
        log.set_share_state(LeaderEpoch(1), "b", Some(b"in the journal"))
            .unwrap();
        until_committed(&log).await;
        Sim::remove_file(Path::new(FILE)).await.unwrap();
    });
    // The second start finds the journal empty.
    for _ in 0..2 {
        assert!(loss().contains("had reached version 2 of leader epoch 1"));
    }
}
