//! Finds the segments under a path, and whether a node is using them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::ids::Offset;
use crate::log::parse_dir_name;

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

#[derive(Clone)]
pub struct SegmentFile {
    pub path: PathBuf,
    pub base: Offset,
    pub size_bytes: u64,
}

/// The segments of each partition under `path`, in order.
pub fn find_partitions(path: &Path) -> Result<Vec<Vec<SegmentFile>>, FindError> {
    let not_a_log = || FindError::NotALog(path.to_owned());
    if !metadata(path)?.is_dir() {
        return Ok(vec![vec![segment_at(path)?.ok_or_else(not_a_log)?]]);
    }
    let own = segments_in(path)?;
    if !own.is_empty() {
        return Ok(vec![own]);
    }
    if !path.join("meta.properties").exists() {
        return Err(not_a_log());
    }
    let entries = list(path)?;
    let mut dirs: Vec<_> = entries
        .iter()
        .filter_map(|dir| Some((parse_dir_name(dir.file_name()?.to_str()?)?, dir)))
        .filter(|(_, dir)| dir.is_dir())
        .collect();
    dirs.sort();
    dirs.into_iter().map(|(_, dir)| segments_in(dir)).collect()
}

/// The data directory that `path` is part of, if a running node holds its lock.
pub fn locked_data_dir(path: &Path) -> Option<PathBuf> {
    // The probe lets go at once, so that a long check never keeps a node from starting.
    let is_locked = |dir: &&Path| {
        File::open(dir.join(".lock"))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    path.canonicalize().ok()?.ancestors().take(3).find(is_locked).map(Path::to_owned)
}

fn segments_in(dir: &Path) -> Result<Vec<SegmentFile>, FindError> {
    let mut paths = list(dir)?;
    paths.sort();
    paths.iter().filter_map(|path| segment_at(path).transpose()).collect()
}

fn segment_at(path: &Path) -> Result<Option<SegmentFile>, FindError> {
    let Some(base) = base_offset(path) else { return Ok(None) };
    let found = metadata(path)?;
    Ok(found.is_file().then(|| SegmentFile { path: path.to_owned(), base, size_bytes: found.len() }))
}

fn base_offset(path: &Path) -> Option<Offset> {
    let digits = path.file_name()?.to_str()?.strip_suffix(".log")?;
    let well_formed = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| well_formed).map(Offset)
}

fn metadata(path: &Path) -> Result<fs::Metadata, FindError> {
    fs::metadata(path).map_err(|cause| FindError::Io { path: path.to_owned(), cause })
}

fn list(dir: &Path) -> Result<Vec<PathBuf>, FindError> {
    let paths = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|cause| FindError::Io { path: dir.to_owned(), cause })
}
