//! Reads the journal of a node that has crashed, so that the segments can be inspected as they would be after a replay.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Damage, SegmentFile};
use crate::protocol::ids::{Offset, PartitionIndex, ShardId, TopicIdPartition};
use crate::storage::journal::*;
use crate::storage::log::{
    IDENTITY_FILE, LOG, Position, SYNC_RECORDS, parse_dir_name, parse_identity, recorded_sync, segment_path,
};

/// A range of a segment's bytes that is stored in a journal file.
#[derive(Clone)]
pub struct JournalRange {
    pub segment_byte: u64,
    pub len: usize,
    pub journal: Arc<Path>,
    pub journal_byte: u64,
}

/// The journal entries of one log that a start of the node would replay.
struct JournaledLog {
    /// The log's directory, or `None` if no directory has the log's topic id and partition.
    dir: Option<PathBuf>,
    /// The position up to which the log's segments are synced. Entries that end at or before it are not replayed.
    already_synced: Position,
    /// The journaled ranges, by the base offset of their segment.
    ranges: BTreeMap<Offset, Vec<JournalRange>>,
    /// The encoded changes of the share state, in order.
    share_changes: Vec<Vec<u8>>,
}

/// The journals of all shards of one data directory.
pub struct Journals {
    dir: JournalDir,
    /// The partition directories, by topic id and partition index.
    partition_dirs: BTreeMap<TopicIdPartition, PathBuf>,
    /// Every log that the journals mention. The value is `None` if the log's entries are not replayed: its topic was
    /// deleted, its partition has a later [`LogId::incarnation`], or the file that holds the incarnation is damaged.
    logs: BTreeMap<LogId, Option<JournaledLog>>,
    /// The id of the log in each directory, if the journals have entries for that log's latest [`LogId::incarnation`].
    by_dir: BTreeMap<PathBuf, LogId>,
    pub damage: Vec<Damage>,
}

impl Journals {
    /// Reads the journals of the data directory that contains `path`. Returns `None` if there is no such directory, or
    /// if it has data format 1, which has no journal.
    pub fn of_enclosing_data_dir(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let read_identity = |dir| Some((dir, fs::read_to_string(Path::join(dir, "meta.properties")).ok()?));
        let (data_dir, identity) = path.ancestors().take(3).find_map(read_identity)?;
        let format = identity
            .lines()
            .find_map(|line| line.strip_prefix("raudal.format="))?;
        (format.trim() != "1").then(|| Self::read(data_dir))
    }

    fn read(data_dir: &Path) -> Self {
        let identified = fs::read_dir(data_dir)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| {
                let index = PartitionIndex::at(parse_dir_name(entry.file_name().to_str()?)?.1);
                let topic_id = parse_identity(&fs::read(entry.path().join(IDENTITY_FILE)).ok()?)?;
                Some((TopicIdPartition { topic_id, index }, entry.path()))
            });
        let dir = JournalDir::of(data_dir);
        let mut journals = Self {
            dir,
            partition_dirs: identified.collect(),
            logs: BTreeMap::new(),
            by_dir: BTreeMap::new(),
            damage: Vec::new(),
        };
        let path = journals.dir.shard_count();
        let shard_count = parse_small_file::<u16>(&path, SHARD_COUNT_MAGIC, journals.read_file(&path));
        for shard in (0..journals.ok_or_report(shard_count).unwrap_or(0)).map(ShardId) {
            let path = journals.dir.manifest(shard);
            let manifest = parse_small_file(&path, MANIFEST_MAGIC, journals.read_file(&path));
            if let Some(manifest) = journals.ok_or_report(manifest) {
                journals.read_shard(shard, &manifest);
            }
        }
        journals
    }

    /// Returns a file's bytes, or `None` if it is missing. A file that cannot be read is reported as damaged and
    /// treated as empty.
    fn read_file(&mut self, path: &Path) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => {
                self.report(JournalDamage::unreadable(path, &error));
                Some(Vec::new())
            }
            Ok(_) => Some(bytes),
        }
    }

    /// Records damage, at most once for each file.
    fn report(&mut self, JournalDamage { path, byte, reason }: JournalDamage) {
        if self.damage.iter().all(|known| known.path != path) {
            self.damage.push(Damage {
                path,
                byte,
                offset: Offset::NONE,
                problem: reason,
            });
        }
    }

    fn ok_or_report<T>(&mut self, parsed: Result<T, JournalDamage>) -> Option<T> {
        parsed.map_err(|damage| self.report(damage)).ok()
    }

    /// Collects the ranges in one shard's journal files.
    fn read_shard(&mut self, shard: ShardId, manifest: &Manifest) {
        let mut reader = JournalReader::new(manifest, false);
        for listed in &manifest.files {
            let path = Arc::<Path>::from(self.dir.file(shard, listed));
            let bytes = self.read_file(&path);
            let file_start = bytes.as_ref().map_or(0, |bytes| bytes.as_ptr().addr());
            for entry in reader.read(&path, listed, bytes.as_deref()) {
                if entry.header.is_share_change {
                    if let Some(log) = self.log(entry.header.log) {
                        log.share_changes.push(entry.content.to_vec());
                    }
                    continue;
                }
                let journal_byte = (entry.content.as_ptr().addr() - file_start) as u64;
                let segment_byte = entry.start_byte();
                let len = entry.content.len();
                let end = entry.header.end;
                if let Some(log) = self.log(entry.header.log).filter(|log| end > log.already_synced) {
                    let range = JournalRange {
                        segment_byte,
                        len,
                        journal: path.clone(),
                        journal_byte,
                    };
                    log.ranges.entry(end.segment).or_default().push(range);
                }
            }
        }
        reader
            .damage()
            .cloned()
            .into_iter()
            .for_each(|damage| self.report(damage));
    }

    /// Returns the log with this id, or `None` if its entries no longer apply. Reads its files on the first call.
    fn log(&mut self, id: LogId) -> Option<&mut JournaledLog> {
        if !self.logs.contains_key(&id) {
            let log = self.load_log(id);
            self.logs.insert(id, log);
        }
        self.logs.get_mut(&id)?.as_mut()
    }

    fn load_log(&mut self, id: LogId) -> Option<JournaledLog> {
        let path = self.dir.incarnation(id);
        let dir = self.partition_dirs.get(&id.key()).cloned();
        let bytes = self.read_file(&path);
        // Deleting a topic removes both the directories and the incarnation files of its partitions.
        let is_deleted = dir.is_none() && bytes.is_none() && id.incarnation != 0;
        if is_deleted {
            return None;
        }
        let latest_incarnation = self.ok_or_report(parse_incarnation(&path, bytes, id))?;
        if latest_incarnation != id.incarnation {
            return None;
        }
        let records = dir
            .iter()
            .flat_map(|dir| SYNC_RECORDS.map(|name| fs::read(dir.join(name))))
            .flatten();
        let already_synced = records
            .map(|bytes| recorded_sync(&bytes))
            .max()
            .unwrap_or_default();
        if let Some(dir) = &dir {
            self.by_dir.insert(dir.clone(), id);
        }
        Some(JournaledLog {
            dir,
            already_synced,
            ranges: BTreeMap::new(),
            share_changes: Vec::new(),
        })
    }

    /// Adds the journaled ranges to `segments`, which are those of the partition in `dir`, as a replay would.
    pub fn add_to(&mut self, dir: &Path, segments: &mut Vec<SegmentFile>) {
        let real_dir = dir.canonicalize().ok();
        let id = real_dir.and_then(|dir| self.by_dir.get(&dir));
        if let Some(log) = id.and_then(|id| self.logs.get_mut(id)?.as_mut()) {
            add_ranges(dir, std::mem::take(&mut log.ranges), segments);
        }
    }

    /// Returns the journaled changes of the share state of the partition in `dir`.
    pub fn share_changes_of(&self, dir: &Path) -> Option<&[Vec<u8>]> {
        let id = self.by_dir.get(&dir.canonicalize().ok()?)?;
        Some(&self.logs.get(id)?.as_ref()?.share_changes)
    }

    /// Returns the partitions that have no directory but are in the journal from their first byte on. Their topic was
    /// deleted, or a power cut lost the directory before its first sync. Each gets a made-up path in the journal's
    /// directory, named after the topic's id.
    pub fn partitions_without_dirs(&mut self) -> Vec<Vec<SegmentFile>> {
        let mut partitions = Vec::new();
        for (id, log) in self
            .logs
            .iter_mut()
            .filter_map(|(id, log)| Some((id, log.as_mut()?)))
        {
            let starts_log = log
                .ranges
                .get(&Offset(0))
                .is_some_and(|ranges| ranges[0].segment_byte == 0);
            if log.dir.is_none() && starts_log {
                let dir = self.dir.path().join(format!("{}-{}", id.topic_id, id.partition));
                let mut segments = Vec::new();
                add_ranges(&dir, std::mem::take(&mut log.ranges), &mut segments);
                partitions.push(segments);
            }
        }
        partitions
    }
}

/// Attaches the ranges to their segments, and adds any segment that exists only in the journal.
fn add_ranges(dir: &Path, ranges: BTreeMap<Offset, Vec<JournalRange>>, segments: &mut Vec<SegmentFile>) {
    for (base, journaled) in ranges {
        let index = segments
            .binary_search_by_key(&base, |segment| segment.base)
            .unwrap_or_else(|index| {
                segments.insert(index, SegmentFile::new(segment_path(dir, base, LOG), base, 0));
                index
            });
        let ends = journaled
            .iter()
            .map(|range| range.segment_byte + range.len as u64);
        segments[index].size_bytes = ends.fold(segments[index].size_bytes, u64::max);
        segments[index].journaled = journaled;
    }
}
