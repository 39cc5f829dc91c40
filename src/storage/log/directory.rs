//! Partition directories: their names, the topic id that each one carries, and their removal.

use std::borrow::Cow;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::checkpoint::{CHECKPOINT_FILE, EPOCHS_FILE, MAX_CHECKPOINT_BYTES};
use super::durability::SYNC_MARK_FILE;
use super::segment::{LOG, parse_segment_name, segment_path};
use crate::protocol::ids::{Offset, PartitionIndex, Uuid};
use crate::runtime::env::{At, DirContent, DirEntry, Disk, DiskError, Open, read_file, sync_dir, write_file};

/// The name of Kafka's file that holds the topic id of a partition's directory.
pub const IDENTITY_FILE: &str = "partition.metadata";
/// The files of a log that are read whole when it is opened.
pub(super) const SMALL_FILES: &[&str] = &[IDENTITY_FILE, SYNC_MARK_FILE, EPOCHS_FILE, CHECKPOINT_FILE];
const IDENTITY_PREFIX: &str = "version: 0\ntopic_id: ";
/// Ends the name of a directory that is waiting to be removed.
const DELETED_SUFFIX: &str = "-delete";
/// Ends the name of a directory that is kept for the operator, and never removed.
const STRAY_SUFFIX: &str = "-stray";
/// Ends the name of a directory into which a log is being copied from another disk. A start removes it.
pub(super) const FUTURE_SUFFIX: &str = "-future";
const UNASSIGNED_REASON: &str = "belongs to no current topic on this node";

/// Returns the directory of a topic's partition.
pub fn partition_dir(data_dir: &Path, topic: &str, index: PartitionIndex) -> PathBuf {
    data_dir.join(format!("{topic}-{index}"))
}

/// Returns the topic and the number in a directory's name. The number may be too large for a partition's index, since
/// an operator's own directory can have such a name too.
pub fn parse_dir_name(name: &str) -> Option<(&str, usize)> {
    let (topic, index) = name.rsplit_once('-')?;
    Some((topic, index.parse().ok()?))
}

/// A log's directory as it was when it was read, with the content of its [`SMALL_FILES`].
pub(super) struct LogDir<'a> {
    pub path: &'a Path,
    is_missing: bool,
    content: DirContent,
}

impl<'a> LogDir<'a> {
    /// Reads the directory by itself. [`super::dir_reader::DirReader`] is quicker for many at once.
    pub async fn read<D: Disk>(path: &'a Path) -> Result<Self, DiskError> {
        let mut contents = D::read_dirs(vec![path.to_owned()], SMALL_FILES).await;
        Self::new(path, contents.remove(0))
    }

    /// Wraps the outcome of reading the directory. A missing directory has no entries.
    pub fn new(path: &'a Path, content: io::Result<DirContent>) -> Result<Self, DiskError> {
        let is_missing = content
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let content = match is_missing {
            true => DirContent::default(),
            false => content.at("list", path)?,
        };
        Ok(Self {
            path,
            is_missing,
            content,
        })
    }

    pub fn entries(&self) -> &[DirEntry] {
        &self.content.entries
    }

    /// Returns the content of one of the [`SMALL_FILES`], which is empty if the file is missing. A file that was too
    /// large or unreadable at first is read now, so that any error is reported.
    pub async fn file<D: Disk>(&self, name: &str) -> Result<Cow<'_, [u8]>, DiskError> {
        if let Some(bytes) = self.content.small_file(name) {
            return Ok(bytes.into());
        }
        if !self.entries().iter().any(|entry| entry.name == name) {
            return Ok(Cow::default());
        }
        let path = self.path.join(name);
        let bytes = Box::pin(read_file::<D>(&path, MAX_CHECKPOINT_BYTES)).await?;
        Ok(bytes.unwrap_or_default().into())
    }

    /// Returns the topic id in the [`IDENTITY_FILE`], or `None` if that is missing or malformed.
    async fn topic_id<D: Disk>(&self) -> Result<Option<Uuid>, DiskError> {
        Ok(parse_identity(&self.file::<D>(IDENTITY_FILE).await?))
    }

    /// Makes sure that the directory exists and belongs to `topic_id`. Another topic's directory is set aside, which
    /// leaves no entries. A new directory gets an empty segment at offset `first`. The files that this creates are not
    /// synced, and are not added to the entries.
    pub async fn create_or_claim<D: Disk>(&mut self, topic_id: Uuid, first: Offset) -> Result<(), DiskError> {
        let dir = self.path;
        match self.topic_id::<D>().await? {
            Some(found) if found == topic_id => return Ok(()),
            Some(_) => {
                set_aside::<D>(dir, UNASSIGNED_REASON).await?;
                self.content = DirContent::default();
            }
            // A power cut can take the identity file from a partition that was never synced, so it is written again.
            None => {}
        }
        D::create_dir(dir).await.at("create", dir)?;
        write_file::<D>(
            &dir.join(IDENTITY_FILE),
            format!("{IDENTITY_PREFIX}{topic_id}").into(),
        )
        .await?;
        if self.entries().is_empty() {
            let first = segment_path(dir, first, LOG);
            D::open(&first, Open::Create).await.at("create", &first)?;
        }
        Ok(())
    }

    /// Returns the reason why the directory cannot be a log of `topic_id`, if there is one.
    pub async fn find_mismatch<D: Disk>(&self, topic_id: Uuid) -> Result<Option<String>, DiskError> {
        if self.is_missing {
            return Ok(Some("it is missing".to_owned()));
        }
        if !self.entries().iter().any(is_segment) {
            return Ok(Some("it has no segments".to_owned()));
        }
        let other = self.topic_id::<D>().await?.filter(|found| *found != topic_id);
        Ok(other.map(|found| format!("its {IDENTITY_FILE} names the topic id {found}, and not {topic_id}")))
    }
}

/// Reads `dir`, calls [`LogDir::create_or_claim`], and returns the entries that the directory already had.
pub(super) async fn create_or_claim<D: Disk>(
    dir: &Path,
    topic_id: Uuid,
    first: Offset,
) -> Result<Vec<DirEntry>, DiskError> {
    let mut found = LogDir::read::<D>(dir).await?;
    found.create_or_claim::<D>(topic_id, first).await?;
    Ok(found.content.entries)
}

fn is_segment(entry: &DirEntry) -> bool {
    parse_segment_name(&entry.name).is_some_and(|(_, extension)| extension == LOG)
}

/// Returns the total size of the segments of a log that is not open, or 0 if they cannot be listed.
pub async fn segment_bytes_in<D: Disk>(dir: &Path) -> u64 {
    D::list_dir(dir)
        .await
        .unwrap_or_default()
        .into_iter()
        .filter(is_segment)
        .filter_map(|entry| entry.size_bytes)
        .sum()
}

/// Returns the topic id in the directory's [`IDENTITY_FILE`], or `None` if that is missing or malformed.
pub async fn read_topic_id<D: Disk>(dir: &Path) -> Result<Option<Uuid>, DiskError> {
    let text = read_file::<D>(&dir.join(IDENTITY_FILE), 1 << 20).await?;
    Ok(text.and_then(|text| parse_identity(&text)))
}

/// Returns the topic id in the content of an [`IDENTITY_FILE`].
pub fn parse_identity(text: &[u8]) -> Option<Uuid> {
    Uuid::parse(str::from_utf8(text).ok()?.strip_prefix(IDENTITY_PREFIX)?.trim())
}

/// Replaces `dir` by an empty log directory that starts at offset `first`. The old one is removed in the background.
pub(super) async fn replace_with_empty<D: Disk>(
    dir: &Path,
    topic_id: Uuid,
    first: Offset,
) -> Result<(), DiskError> {
    let away = rename_away::<D>(dir, DELETED_SUFFIX).await?;
    sync_dir::<D>(dir.parent().unwrap_or(dir)).await?;
    remove_later::<D>(vec![away]);
    create_or_claim::<D>(dir, topic_id, first).await.map(drop)
}

/// Removes each of `dirs` whose identity file names the topic id that is paired with it, and leaves the others.
pub async fn remove_partitions_of<D: Disk>(
    data_dir: &Path,
    dirs: Vec<(PathBuf, Uuid)>,
) -> Result<(), DiskError> {
    let mut owned = Vec::new();
    for (dir, topic_id) in dirs {
        if read_topic_id::<D>(&dir).await? == Some(topic_id) {
            owned.push(dir);
        }
    }
    if !owned.is_empty() {
        remove_partition_dirs::<D>(data_dir, owned).await;
    }
    Ok(())
}

/// Returns a new path beside `dir`, with a name that no partition can have.
pub(super) fn tagged_path<D: Disk>(dir: &Path, suffix: &str) -> PathBuf {
    // The name is only for people to recognise. It is cut to 200 bytes, so that the random tag and the suffix fit
    // within the file system's limit of 255.
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[..name.floor_char_boundary(200)];
    dir.with_file_name(format!("{name}.{:016x}{suffix}", D::random()))
}

/// Renames a directory to its [`tagged_path`], and returns that.
async fn rename_away<D: Disk>(dir: &Path, suffix: &str) -> Result<PathBuf, DiskError> {
    let away = tagged_path::<D>(dir, suffix);
    D::rename(dir, &away).await.at("rename", dir)?;
    Ok(away)
}

/// Renames a directory so that it is kept for the operator, and logs `why`. An empty or missing directory is only
/// logged.
pub async fn set_aside<D: Disk>(dir: &Path, why: &str) -> Result<(), DiskError> {
    let is_missing_or_empty = match D::list_dir(dir).await {
        Ok(entries) => entries.is_empty(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    if is_missing_or_empty {
        tracing::warn!("{} {why}", dir.display());
        return Ok(());
    }
    let away = rename_away::<D>(dir, STRAY_SUFFIX).await?;
    // The rename must be durable. If a power cut undid it, the journal's replay at the next start would write the new
    // log's entries into the old directory.
    sync_dir::<D>(dir.parent().unwrap_or(dir)).await?;
    let dir = dir.display();
    let away = away.display();
    tracing::warn!("{dir} {why}; it is now {away}; remove it if it is not needed");
    Ok(())
}

/// A partition's old directory while a new copy replaces it. It is removed by [`Self::remove`], or else at the next
/// start.
pub struct ReplacedDir(PathBuf);

impl ReplacedDir {
    /// Renames `dir` out of the way. Returns `None` if it is missing.
    pub async fn take<D: Disk>(dir: &Path) -> Result<Option<Self>, DiskError> {
        if D::list_dir(dir)
            .await
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            return Ok(None);
        }
        let away = rename_away::<D>(dir, DELETED_SUFFIX).await?;
        // The rename must be durable. If a power cut undid it, the journal's replay at the next start would write the
        // new log's entries into the old directory.
        sync_dir::<D>(dir.parent().unwrap_or(dir)).await?;
        Ok(Some(Self(away)))
    }

    /// Removes the old directory in the background.
    pub fn remove<D: Disk>(self) {
        remove_later::<D>(vec![self.0]);
    }
}

/// Renames the directories of deleted partitions at once, so that their names are free, and removes them in the
/// background.
pub async fn remove_partition_dirs<D: Disk>(data_dir: &Path, dirs: Vec<PathBuf>) {
    let mut renamed = Vec::new();
    for dir in dirs {
        match rename_away::<D>(&dir, DELETED_SUFFIX).await {
            Ok(away) => renamed.push(away),
            Err(error) => tracing::error!("{error}"),
        }
    }
    if let Err(error) = sync_dir::<D>(data_dir).await {
        tracing::error!("{error}");
    }
    remove_later::<D>(renamed);
}

pub(super) fn remove_later<D: Disk>(dirs: Vec<PathBuf>) {
    D::spawn(async move {
        for dir in dirs {
            // At start-up, `clean_data_dir` may be removing the same directory, so a missing one is no error.
            let removed = match D::remove_dir_all(&dir).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                other => other,
            };
            if let Err(error) = removed.at("remove", &dir) {
                tracing::error!("{error}");
            }
        }
    });
}

/// What the cluster metadata says, at start-up, about the partition that a directory is named after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Assignment {
    /// The node had the partition when it stopped, and still has it.
    Kept,
    /// The partition is newly assigned to the node, so the directory may be that of an earlier topic with the same
    /// name.
    New,
    /// The node has no replica of such a partition.
    Unknown,
}

/// Returns whether a directory has non-empty segments but no topic id. A power cut can do that to a directory that was
/// never synced. Any records acknowledged from it under `--fsync always` are then still in the journal.
async fn has_unidentified_segments<D: Disk>(dir: &Path) -> Result<bool, DiskError> {
    let is_filled_segment =
        |entry: &DirEntry| parse_segment_name(&entry.name).is_some() && entry.size_bytes > Some(0);
    let has_segments = D::list_dir(dir)
        .await
        .is_ok_and(|entries| entries.iter().any(is_filled_segment));
    Ok(has_segments && read_topic_id::<D>(dir).await?.is_none())
}

/// Returns whether `name` is one that [`tagged_path`] gave to a directory that was to be removed, or to an unfinished
/// copy.
fn is_deleted_dir_name(name: &str) -> bool {
    let tagged = name
        .strip_suffix(DELETED_SUFFIX)
        .or(name.strip_suffix(FUTURE_SUFFIX))
        .and_then(|name| name.rsplit_once('.'));
    tagged.is_some_and(|(_, tag)| tag.len() == 16 && u64::from_str_radix(tag, 16).is_ok())
}

/// Cleans the data directory at start-up. It finishes interrupted removals, and sets aside the directories that no
/// partition of this node may use.
pub async fn clean_data_dir<D: Disk>(
    data_dir: &Path,
    assignment: impl Fn(&str, PartitionIndex) -> Assignment,
) -> Result<(), DiskError> {
    let mut deleted = Vec::new();
    let entries = D::list_dir(data_dir).await.at("list", data_dir)?;
    // Only directories have no size.
    for entry in entries.iter().filter(|entry| entry.size_bytes.is_none()) {
        let dir = data_dir.join(&entry.name);
        if is_deleted_dir_name(&entry.name) {
            deleted.push(dir);
            continue;
        }
        let assigned =
            parse_dir_name(&entry.name).map(|(topic, number)| assignment(topic, PartitionIndex::at(number)));
        let is_stray = match assigned {
            None | Some(Assignment::Kept) => false,
            Some(Assignment::Unknown) if D::open(&dir.join(IDENTITY_FILE), Open::Existing).await.is_ok() => {
                true
            }
            Some(Assignment::New | Assignment::Unknown) => has_unidentified_segments::<D>(&dir).await?,
        };
        if is_stray {
            set_aside::<D>(&dir, UNASSIGNED_REASON).await?;
        }
    }
    remove_later::<D>(deleted);
    Ok(())
}
