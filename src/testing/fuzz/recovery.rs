//! Fuzzes log recovery. The input is a partition's directory, which is opened on the simulated disk and then used. Each
//! part of an input after the first is a file: its name, a line feed and its content.

use std::path::Path;
use std::rc::Rc;

use super::batches::{fix_checksums, sample};
use super::{SEPARATOR, parts, simulate};
use crate::broker::replicas::SoleReplica;
use crate::config::{Fsync, NodeConfig, TopicSettings};
use crate::protocol::batch::{Compression, Marker, ProducerSequence};
use crate::protocol::ids::{
    LeaderEpoch, Offset, PartitionIndex, ProducerId, ProducerIdAndEpoch, ShardId, Uuid,
};
use crate::runtime::env::{Disk, Runtime};
use crate::storage::journal::LogId;
use crate::storage::log::{Log, LogError, Storage};
use crate::testing::sim::{Sim, world};

pub(super) const DIR: &str = "/topic-0";

pub(super) fn log_id() -> LogId {
    LogId::first(Uuid([7; 16]), PartitionIndex(0))
}

/// Opens the log without a journal.
pub(super) async fn open() -> Result<Rc<Log<Sim>>, LogError> {
    open_on(Fsync::Interval, None).await
}

/// Opens the log with the journal of `shard`, and with settings under which a few batches fill a segment and every batch
/// gets an index entry.
pub(super) async fn open_on(fsync: Fsync, shard: Option<ShardId>) -> Result<Rc<Log<Sim>>, LogError> {
    let mut config = NodeConfig {
        data_dir: "/".into(),
        open_files_per_shard: 100,
        fsync,
        ..NodeConfig::default()
    };
    config.settings.cleaner_buffer_bytes = 4096;
    config.settings.max_decompressed_bytes = 64 << 10;
    let settings = TopicSettings {
        segment_bytes: 400,
        index_interval_bytes: 0,
        compacts: true,
        retention_bytes: Some(900),
        ..TopicSettings::new(&Default::default(), &Default::default())
    };
    Log::open(&Storage::new(&config, shard), DIR.into(), log_id(), settings).await
}

/// Runs one input, whose first part is a byte of flags. If bit 0 is clear, the files' checksums are corrected first.
/// The other bits go to [`use_log`], shifted down by one.
pub fn run(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let Some(&[choice]) = parts.next() else {
        return false;
    };
    simulate(async {
        Sim::create_dir(Path::new(DIR)).await.expect("the disk is sound");
        parts.for_each(|file| store(file, choice & 1 == 0));
        use_log(choice >> 1).await.is_ok()
    })
}

/// Writes one part of the input to the partition's directory, unless its file name is invalid.
fn store(file: &[u8], fixes_checksums: bool) {
    let Some(end) = file.iter().position(|&byte| byte == b'\n') else {
        return;
    };
    let Ok(name) = str::from_utf8(&file[..end]) else {
        return;
    };
    let mut content = file[end + 1..].to_vec();
    if !name.starts_with(char::is_alphanumeric) || name.contains('/') {
        return;
    }
    match content.split_last_chunk_mut() {
        _ if !fixes_checksums => {}
        Some((covered, checksum)) if covered.starts_with(b"RAUDAL") => {
            *checksum = crc32fast::hash(covered).to_be_bytes();
        }
        _ if name.contains(".log") => fix_checksums(&mut content),
        _ => {}
    }
    world(|world| world.files.put(&Path::new(DIR).join(name), content));
}

/// Opens the log, reads it, appends to it, and checks that it reopens with the same end offset. Bit 0 of `choice` adds
/// a truncation, at an offset that the high bits select. Bit 1 adds compaction and retention.
async fn use_log(choice: u8) -> Result<(), LogError> {
    let mut log = open().await?;
    read_all(&log).await?;
    if choice & 1 != 0 && log.start_offset() < log.end_offset() {
        let span = log.end_offset() - log.start_offset();
        log = log
            .truncate(log.start_offset() + i64::from(choice >> 2) % span)
            .await?;
    }
    let epoch = log.epochs().latest().next();
    SoleReplica::lead(&log, epoch);
    log.begin_share_epoch(epoch);
    write(&log, 0);
    read_all(&log).await?;
    if choice & 2 != 0 {
        log.compaction_due();
        log.compact(&|| false).await?;
        log.apply_retention().await?;
    }
    log.close().await?;
    let reopened = open().await?;
    assert_eq!(
        (reopened.end_offset(), reopened.share_version()),
        (log.end_offset(), log.share_version()),
        "a closed log opens as it was"
    );
    Ok(())
}

/// Looks up offsets by timestamp, describes the producers, and reads at the start of the log, at its end and in
/// between.
pub(super) async fn read_all(log: &Log<Sim>) -> Result<(), LogError> {
    log.first_with_max_timestamp().await?;
    log.offset_for_timestamp(Sim::wall_ms() - 1000).await?;
    log.producers().describe();
    let start = log.start_offset();
    let span = log.end_offset() - log.start_offset();
    for offset in [0, span / 3, span / 2, span - 1].map(|step| start + step.max(0)) {
        let (committed, _) = log.read_committed(offset, 150, true).await?;
        for slice in [committed.slice, log.read_for_follower(offset, 1000).await?]
            .into_iter()
            .flatten()
        {
            slice.copy_to(&mut Vec::new()).await?;
        }
    }
    Ok(())
}

/// Appends a plain batch and a transaction, and changes the share state. The transaction commits in odd rounds and
/// aborts in even ones.
pub(super) fn write(log: &Rc<Log<Sim>>, round: i32) {
    let _ = log.set_share_state(LeaderEpoch(round), &round.to_string(), Some(b"value"));
    let producer = ProducerId(5);
    let now_ms = Sim::wall_ms() + i64::from(round);
    let (header, body) = sample(Compression::ALL[round as usize * 2 % 5], None, now_ms);
    let _ = log.append(header, &body);
    let (header, body) = sample(
        Compression::None,
        Some(ProducerSequence::new(producer, 0, 3 * round)),
        now_ms,
    );
    let _ = log.append(header.with_transactional().checksummed(&body), &body);
    let marker = Marker {
        commits: round % 2 == 1,
        coordinator_epoch: 0,
    };
    let _ = log.append_marker(ProducerIdAndEpoch::new(producer, 0), marker, Offset(round.into()));
}

/// How the log of a seed is left.
#[derive(Clone, Copy, PartialEq)]
enum Shutdown {
    Killed,
    Closed,
    CompactedAndClosed,
}

/// Writes to a new log for a number of rounds, and returns its files as the parts of an input.
fn directory(rounds: i32, shutdown: Shutdown) -> Vec<Vec<u8>> {
    let files = simulate(async {
        let log = open().await?;
        for round in 0..rounds {
            SoleReplica::lead(&log, LeaderEpoch(round));
            write(&log, round);
            log.offset_for_timestamp(0).await?;
        }
        log.flush(false).await;
        if shutdown == Shutdown::CompactedAndClosed {
            log.compact(&|| false).await?;
        }
        if shutdown != Shutdown::Killed {
            log.close().await?;
        }
        Ok::<_, LogError>(Sim::list_dir(Path::new(DIR)).await.expect("the disk is sound"))
    });
    let part = |name: &str| {
        let content = world(|world| world.files.file(Path::new(DIR).join(name)).cached.clone());
        [name.as_bytes(), b"\n", &content].concat()
    };
    files
        .expect("the disk is sound")
        .iter()
        .map(|entry| part(&entry.name))
        .collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let directories = [
        directory(1, Shutdown::Killed),
        directory(1, Shutdown::Closed),
        directory(3, Shutdown::Killed),
        directory(3, Shutdown::Closed),
        directory(4, Shutdown::CompactedAndClosed),
    ]
    .map(|files| files.join(SEPARATOR));
    let with_choices = |files: &Vec<u8>| [0, 1, 4, 66].map(|choice| [&[choice], SEPARATOR, files].concat());
    directories.iter().flat_map(with_choices).collect()
}
