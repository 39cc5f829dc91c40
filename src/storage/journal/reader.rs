//! Reads the files of one shard's journal in order, and tells a torn end from damage. It does no I/O, so that the node
//! and `raudal log` can share it.

use std::io;
use std::path::{Path, PathBuf};

use super::format::{Entry, Group, LogId, block_bytes};
use super::layout::{INCARNATION_MAGIC, ListedFile, Manifest};
use crate::protocol::wire::Wire;
use crate::storage::stored::{Magic, decode_checksummed};

/// A part of a journal that should exist and cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at byte {byte}: {reason}", path.display())]
pub struct JournalDamage {
    pub path: PathBuf,
    pub byte: u64,
    pub reason: String,
}

impl JournalDamage {
    pub fn missing(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            byte: 0,
            reason: "the file is missing".to_owned(),
        }
    }

    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self {
            path: path.to_owned(),
            byte: 0,
            reason: format!("it cannot be read: {error}"),
        }
    }
}

/// Decodes a manifest, an incarnation file or the file with the number of shards. `bytes` is `None` if the file is
/// missing.
pub fn parse_small_file<T: Wire>(
    path: &Path,
    magic: Magic,
    bytes: Option<Vec<u8>>,
) -> Result<T, JournalDamage> {
    let damage = |error| JournalDamage {
        path: path.to_owned(),
        byte: 0,
        reason: format!("{error}"),
    };
    decode_checksummed(magic, &bytes.ok_or_else(|| JournalDamage::missing(path))?).map_err(damage)
}

/// Decodes the file with a partition's latest [`LogId::incarnation`]. `log` is the id in one of the partition's
/// entries. A missing file normally means incarnation zero. But the file is stored before the first entry with any
/// other incarnation, so its absence is damage if `log` has such an incarnation.
pub fn parse_incarnation(path: &Path, bytes: Option<Vec<u8>>, log: LogId) -> Result<u64, JournalDamage> {
    if bytes.is_none() && log.incarnation == 0 {
        Ok(0)
    } else {
        parse_small_file(path, INCARNATION_MAGIC, bytes)
    }
}

/// A byte of a journal file.
#[derive(Clone, Debug, Default)]
pub struct FilePosition {
    pub path: PathBuf,
    pub byte: u64,
}

/// The first group that cannot be read, although a later group can.
struct Gap {
    sequence: u64,
    position: FilePosition,
}

/// Parses the files of one manifest, which the caller must pass to [`Self::read`] in order.
pub struct JournalReader {
    is_synced: bool,
    /// Whether the entries after a gap are returned too, as they are when the operator has created the file
    /// [`super::JournalDir::loss_accepted`].
    skips_gaps: bool,
    files_read: usize,
    /// The sequence number of the group that should come next.
    next_sequence: Option<u64>,
    /// Where the last readable group ended.
    last_end: FilePosition,
    gap: Option<Gap>,
    damage: Option<JournalDamage>,
}

impl JournalReader {
    pub fn new(manifest: &Manifest, skips_gaps: bool) -> Self {
        Self {
            is_synced: manifest.is_synced,
            skips_gaps,
            files_read: 0,
            next_sequence: None,
            last_end: FilePosition::default(),
            gap: None,
            damage: None,
        }
    }

    /// Returns the entries in the manifest's next file, without those after a gap unless `skips_gaps` is set. `bytes`
    /// is `None` if the file is missing.
    pub fn read<'a>(&mut self, path: &Path, listed: &ListedFile, bytes: Option<&'a [u8]>) -> Vec<Entry<'a>> {
        let mut entries = Vec::new();
        let mut byte = 0;
        let block_bytes = block_bytes(self.is_synced);
        self.check_size(path, listed, bytes.map(|bytes| bytes.len() as u64));
        let bytes = bytes.unwrap_or_default();
        while byte < bytes.len() {
            let Some(group) = Group::parse(&bytes[byte..], listed.generation) else {
                byte += block_bytes;
                continue;
            };
            self.check_sequence(path, byte, &group);
            if self.gap.is_none() || self.skips_gaps {
                entries.extend(group.entries);
            }
            byte += group.size_bytes.next_multiple_of(block_bytes);
            self.next_sequence = Some(group.header.sequence.wrapping_add(1));
            self.last_end = FilePosition {
                path: path.to_owned(),
                byte: byte as u64,
            };
        }
        self.files_read += 1;
        entries
    }

    /// Records damage if the file is missing, or if a synced journal's file is short. The files of a synced journal get
    /// their full size before they are listed, while other files grow as they are written.
    fn check_size(&mut self, path: &Path, listed: &ListedFile, size_bytes: Option<u64>) {
        let damage = match size_bytes {
            None => JournalDamage::missing(path),
            Some(byte) if self.is_synced && byte < listed.size_bytes => {
                let reason = format!("the file should have {} bytes", listed.size_bytes);
                JournalDamage {
                    path: path.to_owned(),
                    byte,
                    reason,
                }
            }
            Some(_) => return,
        };
        self.damage.get_or_insert(damage);
    }

    /// Records a gap if `group` is not the one that should come next. The gap is damage if this or a later group shows
    /// that the missing one had been on the disk.
    fn check_sequence(&mut self, path: &Path, byte: usize, group: &Group<'_>) {
        let sequence = group.header.sequence;
        let is_first_of_all = self.files_read == 0 && byte == 0;
        if self.gap.is_none() && !is_first_of_all && self.next_sequence != Some(sequence) {
            let is_start_of_file_lost =
                (byte > 0 && self.last_end.path != path) || self.next_sequence.is_none();
            let position = match is_start_of_file_lost {
                true => FilePosition {
                    path: path.to_owned(),
                    byte: 0,
                },
                false => self.last_end.clone(),
            };
            self.gap = Some(Gap {
                sequence: self.next_sequence.unwrap_or(sequence.saturating_sub(1)),
                position,
            });
        }
        if let Some(Gap { position, .. }) = self
            .gap
            .as_ref()
            .filter(|gap| group.header.durable_below > gap.sequence)
        {
            self.damage.get_or_insert_with(|| JournalDamage {
                path: position.path.clone(),
                byte: position.byte,
                reason: "a group of writes that had been synced cannot be read".to_owned(),
            });
        }
    }

    /// Returns the first damage in the files read so far.
    pub fn damage(&self) -> Option<&JournalDamage> {
        self.damage.as_ref()
    }

    /// Returns where a crash has torn a write that was never synced, if later writes survived that crash.
    pub fn torn_at(&self) -> Option<&FilePosition> {
        self.gap
            .as_ref()
            .map(|gap| &gap.position)
            .filter(|_| self.damage.is_none())
    }
}
