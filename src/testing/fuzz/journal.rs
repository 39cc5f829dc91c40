//! Fuzzes the replay of the journal. An input is a byte of flags, the content of a manifest and of an incarnation file,
//! and then the groups of the journal's files. An empty part begins the next file. The groups are padded here, so that
//! a synced journal fits into a short input.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::recovery::{DIR, log_id, open, open_on, read_all, write};
use super::{SEPARATOR, checksummed, encoded, parts, simulate};
use crate::broker::replicas::SoleReplica;
use crate::config::Fsync;
use crate::protocol::ids::{LeaderEpoch, Offset, ShardId, TopicIdPartition};
use crate::runtime::env::Runtime;
use crate::storage::journal::{
    INCARNATION_MAGIC, JournalDir, JournalReader, MANIFEST_MAGIC, Manifest, ReplayError, block_bytes, replay,
};
use crate::storage::log::LogError;
use crate::storage::stored::decode_checksummed;
use crate::testing::sim::{Sim, world};

/// The flag that creates the file `accept-journal-loss`.
const ACCEPTS_LOSS: u8 = 1;
/// The flag that gives the partition a closed log before the replay. Without it, the partition has no directory.
const HAS_LOG: u8 = 2;
/// The flag that leaves each group's size and checksum as they are in the input.
const KEEPS_CHECKSUMS: u8 = 4;

/// The limit on a journal file, and on the byte at which an entry ends. A real disk stores the gap before a far entry
/// as a hole, but the simulated disk would allocate it.
const MAX_FILE_BYTES: u64 = 64 << 10;
const SHARD: ShardId = ShardId(0);

pub fn run(input: &[u8]) -> bool {
    let parts = Vec::from_iter(parts(input));
    let [&[flags], manifest, incarnation, ref groups @ ..] = parts[..] else {
        return false;
    };
    simulate(async {
        start_empty().await;
        if flags & HAS_LOG != 0 {
            write_closed_log().await.expect("the disk is sound");
        }
        if flags & ACCEPTS_LOSS != 0 {
            put(journal_dir().loss_accepted(), Vec::new());
        }
        if !incarnation.is_empty() {
            let path = journal_dir().incarnation(log_id());
            put(path, checksummed(INCARNATION_MAGIC, incarnation));
        }
        let Some(end) = store_journal(manifest, groups, flags & KEEPS_CHECKSUMS == 0) else {
            return false;
        };
        if replay_journal().await.is_err() {
            return false;
        }
        replay_journal().await.expect("a replay leaves an empty journal");
        let Ok(log) = open().await else { return false };
        read_all(&log).await.is_ok() && end > Offset(0) && log.end_offset() == end
    })
}

fn journal_dir() -> JournalDir {
    JournalDir::of(Path::new("/"))
}

fn put(path: PathBuf, content: Vec<u8>) {
    world(|world| world.files.put(&path, content));
}

async fn replay_journal() -> Result<(), ReplayError> {
    let dir_of = |key: TopicIdPartition| (key == log_id().key()).then(|| PathBuf::from(DIR));
    replay::<Sim>(Path::new("/"), 1, 100, None, &dir_of)
        .await
        .map(drop)
}

/// Leaves the files that a new node of one shard has.
async fn start_empty() {
    journal_dir().create::<Sim>().await.expect("the disk is sound");
    replay_journal().await.expect("the journal is empty");
}

/// Writes the first round of a seed's batches without the journal.
async fn write_closed_log() -> Result<(), LogError> {
    let log = open().await?;
    SoleReplica::lead(&log, LeaderEpoch(0));
    write(&log, 0);
    log.close().await
}

/// Stores the manifest and its files, and returns the offset at which their last batch ends. Returns `None` if the
/// manifest is invalid, or an entry lies beyond [`MAX_FILE_BYTES`].
fn store_journal(manifest: &[u8], groups: &[&[u8]], fixes_checksums: bool) -> Option<Offset> {
    let stored = checksummed(MANIFEST_MAGIC, manifest);
    let manifest: Manifest = decode_checksummed(MANIFEST_MAGIC, &stored).ok()?;
    world(|world| world.files.file(journal_dir().manifest(SHARD)).cached = stored);
    let mut reader = JournalReader::new(&manifest, true);
    let mut end = Offset(0);
    for (listed, groups) in (manifest.files.iter()).zip(groups.split(|group| group.is_empty())) {
        let mut file = Vec::new();
        for group in groups {
            let start = file.len();
            file.extend(*group);
            if fixes_checksums {
                fix_size_and_checksum(&mut file[start..]);
            }
            file.resize(file.len().next_multiple_of(block_bytes(manifest.is_synced)), 0);
        }
        file.resize(listed.size_bytes.min(MAX_FILE_BYTES) as usize, 0);
        let path = journal_dir().file(SHARD, listed);
        let entries = reader.read(&path, listed, Some(&file));
        for entry in entries.iter().filter(|entry| !entry.header.is_share_change) {
            if entry.header.end.byte > MAX_FILE_BYTES {
                return None;
            }
            end = entry.header.end.offset;
        }
        put(path, file);
    }
    Some(end)
}

/// Corrects the first two fields of a group.
fn fix_size_and_checksum(group: &mut [u8]) {
    let size_bytes = group.len() as u32;
    if let Some((checksum, covered)) = group.split_first_chunk_mut()
        && let Some(size) = covered.first_chunk_mut()
    {
        *size = size_bytes.to_be_bytes();
        *checksum = crc32fast::hash(covered).to_be_bytes();
    }
}

/// Writes to a new log through a journal, and returns that journal as the parts of an input after the flags.
fn written_journal(fsync: Fsync) -> Vec<u8> {
    simulate(async {
        start_empty().await;
        let log = open_on(fsync, Some(SHARD)).await.expect("the disk is sound");
        for round in 0..3 {
            SoleReplica::lead(&log, LeaderEpoch(round));
            write(&log, round);
            Sim::sleep(Duration::from_millis(200)).await;
        }
    });
    let content = |path| world(|world| world.files.file(path).cached.clone());
    let mut manifest: Manifest = decode_checksummed(MANIFEST_MAGIC, &content(journal_dir().manifest(SHARD)))
        .expect("the journal has stored its manifest");
    manifest
        .files
        .iter_mut()
        .for_each(|it| it.size_bytes = MAX_FILE_BYTES);
    let mut parts = vec![encoded(&manifest), encoded(&log_id().incarnation)];
    for listed in &manifest.files {
        let file = content(journal_dir().file(SHARD, listed));
        let mut rest = &file[..];
        while let Some(&[_, _, _, _, size @ ..]) = rest.first_chunk::<8>()
            && let size_bytes @ 1.. = u32::from_be_bytes(size) as usize
        {
            parts.push(rest[..size_bytes].to_vec());
            let padded_bytes = size_bytes.next_multiple_of(block_bytes(manifest.is_synced));
            rest = rest.get(padded_bytes..).unwrap_or_default();
        }
        parts.push(Vec::new());
    }
    parts.join(SEPARATOR)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let [synced, unsynced] = [Fsync::Always, Fsync::Interval].map(written_journal);
    let seeds = [
        (0, &synced),
        (ACCEPTS_LOSS, &synced),
        (HAS_LOG, &synced),
        (KEEPS_CHECKSUMS, &synced),
        // A journal without syncs lacks the first round, because batches do not wait for its first file.
        (HAS_LOG, &unsynced),
    ];
    Vec::from(seeds.map(|(flags, journal)| [&[flags], SEPARATOR, journal].concat()))
}
