//! Finds the partitions and segments under a path, and detects whether a running node is using them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::journal::{JournalRange, Journals};
use super::small_files::FileCheck;
use super::{Damage, FoundShareState};
use crate::protocol::ids::Offset;
use crate::storage::LeaderEpochs;
use crate::storage::log::{INVENTORY_DIR, parse_dir_name};

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error(
        "{} is not a data directory, a partition's directory or a segment such as 00000000000000000000.log",
        .0.display()
    )]
    NotALog(PathBuf),
}

/// The leader epochs that a partition's `recovery.checkpoint` or its leader-epoch file records. They cover the
/// batches below the offset `end`.
#[derive(Clone)]
pub(super) struct KnownEpochs {
    pub end: Offset,
    pub epochs: LeaderEpochs,
}

/// A segment as it will be once the journal has been replayed.
#[derive(Clone)]
pub struct SegmentFile {
    pub path: PathBuf,
    pub base: Offset,
    /// The size of the file on disk. It is less than `size_bytes` if the segment's end is only in the journal.
    pub file_bytes: u64,
    pub size_bytes: u64,
    /// The ranges of the segment that the journal holds, in order. They replace whatever the file has there.
    pub(super) journaled: Vec<JournalRange>,
    /// The leader epochs that the batches must have, if the partition has a checkpoint.
    pub(super) known_epochs: Option<KnownEpochs>,
}

impl SegmentFile {
    pub fn new(path: PathBuf, base: Offset, size_bytes: u64) -> Self {
        Self {
            path,
            base,
            file_bytes: size_bytes,
            size_bytes,
            journaled: Vec::new(),
            known_epochs: None,
        }
    }

    /// Returns how many of the segment's bytes are read from the journal.
    pub fn journaled_bytes(&self) -> u64 {
        self.journaled.iter().map(|range| range.len as u64).sum()
    }
}

/// The result of [`find_partitions`].
pub struct FoundPartitions {
    /// The segments of each partition, in order, as they will be once the journal has been replayed.
    pub partitions: Vec<Vec<SegmentFile>>,
    /// The share states of those partitions, also after the replay. None is read for a single segment.
    pub share_states: Vec<FoundShareState>,
    /// The damage in the journal, the metadata and the other files that are not part of a segment.
    pub other_damage: Vec<Damage>,
}

/// Finds the partitions under `path`, which may be a segment, a partition's directory or a data directory. For a
/// directory, also checks the small files that describe the logs.
pub fn find_partitions(path: &Path) -> Result<FoundPartitions, FindError> {
    let not_a_log = || FindError::NotALog(path.to_owned());
    let is_dir = metadata(path)?.is_dir();
    let mut journals = Journals::of_enclosing_data_dir(path);
    let mut add_journaled = |dir: &Path, mut segments| {
        journals
            .iter_mut()
            .for_each(|journals| journals.add_to(dir, &mut segments));
        segments
    };
    let mut partitions = Vec::new();
    let mut check = FileCheck::default();
    if !is_dir {
        let segment = segment_at(path)?.ok_or_else(not_a_log)?;
        let base = segment.base;
        let real_path = path.canonicalize().unwrap_or_default();
        partitions.push(add_journaled(real_path.parent().unwrap_or(path), vec![segment]));
        partitions[0].retain(|segment| segment.base == base);
    } else if let mut segments = add_journaled(path, segments_in(path)?)
        && !segments.is_empty()
    {
        check.partition(path, &mut segments);
        check.share_state(path, journals.as_ref());
        partitions.push(segments);
    } else if path.join("meta.properties").exists() {
        let dirs = partition_dirs(path)?;
        for dir in &dirs {
            let mut segments = add_journaled(dir, segments_in(dir)?);
            check.partition(dir, &mut segments);
            partitions.push(segments);
        }
        dirs.iter()
            .for_each(|dir| check.share_state(dir, journals.as_ref()));
        if path.join(INVENTORY_DIR).exists() {
            check.data_dir(
                path,
                &Vec::from_iter(dirs.into_iter().zip(partitions.iter().map(Vec::as_slice))),
            );
        }
        partitions.extend(journals.iter_mut().flat_map(Journals::partitions_without_dirs));
    } else {
        return Err(not_a_log());
    }
    check
        .damage
        .extend(journals.into_iter().flat_map(|journals| journals.damage));
    Ok(FoundPartitions {
        partitions,
        share_states: check.share_states.into_values().collect(),
        other_damage: check.damage,
    })
}

/// Returns the partition directories in a data directory, sorted by topic and partition.
fn partition_dirs(data_dir: &Path) -> Result<Vec<PathBuf>, FindError> {
    let entries = list(data_dir)?;
    let mut dirs: Vec<_> = entries
        .iter()
        .filter_map(|dir| Some((parse_dir_name(dir.file_name()?.to_str()?)?, dir)))
        .filter(|(_, dir)| dir.is_dir())
        .collect();
    dirs.sort();
    Ok(dirs.into_iter().map(|(_, dir)| dir.clone()).collect())
}

/// Returns the data directory that contains `path`, if a running node holds its lock.
pub fn locked_data_dir(path: &Path) -> Option<PathBuf> {
    // The lock is released at once, so that a long check never keeps a node from starting.
    let is_locked = |dir: &&Path| {
        File::open(dir.join(".lock"))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    // The data directory is the path itself, the parent of a partition's directory, or the grandparent of a segment.
    path.canonicalize()
        .ok()?
        .ancestors()
        .take(3)
        .find(is_locked)
        .map(Path::to_owned)
}

fn segments_in(dir: &Path) -> Result<Vec<SegmentFile>, FindError> {
    let mut paths = list(dir)?;
    paths.sort();
    paths
        .iter()
        .filter_map(|path| segment_at(path).transpose())
        .collect()
}

/// Returns the segment at `path`, or `None` if that is not a file with a segment's name.
fn segment_at(path: &Path) -> Result<Option<SegmentFile>, FindError> {
    let Some(base) = base_offset(path) else {
        return Ok(None);
    };
    let found = metadata(path)?;
    Ok(found
        .is_file()
        .then(|| SegmentFile::new(path.to_owned(), base, found.len())))
}

fn base_offset(path: &Path) -> Option<Offset> {
    let digits = path.file_name()?.to_str()?.strip_suffix(".log")?;
    let well_formed = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| well_formed).map(Offset)
}

fn metadata(path: &Path) -> Result<fs::Metadata, FindError> {
    fs::metadata(path).map_err(|cause| FindError::Io {
        path: path.to_owned(),
        cause,
    })
}

fn list(dir: &Path) -> Result<Vec<PathBuf>, FindError> {
    let paths = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|cause| FindError::Io {
        path: dir.to_owned(),
        cause,
    })
}
