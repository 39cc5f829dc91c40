//! Decodes the snapshot and the log of the metadata for `raudal log dump`, without replaying or changing them.

use super::files::SNAPSHOT_MAGIC;
use super::store::{StoredEntry, StoredSnapshot};
use super::{Membership, MembershipEntry, wal};
use crate::metadata::Record;
use crate::storage::stored::{self, StoredError};

/// An entry of the metadata log.
pub struct LogEntry {
    pub index: u64,
    pub term: u64,
    /// Whether the node knew the entry to be committed.
    pub is_committed: bool,
    pub membership: Option<Membership>,
    pub records: Vec<Record>,
}

/// What can be read of a metadata log.
#[derive(Default)]
pub struct LogContents {
    /// The entries before any damage, without those that a later leader has replaced.
    pub entries: Vec<LogEntry>,
    /// The byte up to which the frames are intact.
    pub valid_bytes: u64,
    pub damage: Option<String>,
}

pub fn decode_snapshot(bytes: &[u8]) -> Result<StoredSnapshot, StoredError> {
    stored::decode_checksummed(SNAPSHOT_MAGIC, bytes)
}

/// Decodes the bytes of a log file. `mark` holds those of its mark file.
pub fn decode_log(bytes: &[u8], mark: &[u8]) -> LogContents {
    let (frames, rest) = wal::intact_frames(bytes).unwrap_or((Vec::new(), bytes));
    let mut contents = LogContents {
        entries: Vec::new(),
        valid_bytes: (bytes.len() - rest.len()) as u64,
        damage: wal::parse(bytes, mark).err().map(|damage| damage.to_string()),
    };
    let commit = frames.last().map_or(0, |frame| frame.commit);
    for stored in frames.into_iter().flat_map(|frame| frame.entries) {
        let entries = &mut contents.entries;
        entries.truncate(entries.partition_point(|entry| entry.index < stored.index));
        match decode_entry(&stored, commit) {
            Ok(entry) => entries.push(entry),
            Err(error) => {
                contents.damage = Some(format!("entry {} cannot be decoded: {error}", stored.index));
                break;
            }
        }
    }
    contents
}

fn decode_entry(stored: &StoredEntry, commit: u64) -> Result<LogEntry, StoredError> {
    let (membership, records) = if stored.is_membership {
        let entry: MembershipEntry = stored::decode(&stored.data)?;
        (Some(entry.membership()), entry.records)
    } else if stored.data.is_empty() {
        (None, Vec::new())
    } else {
        (None, stored::decode(&stored.data)?)
    };
    Ok(LogEntry {
        index: stored.index,
        term: stored.term,
        is_committed: stored.index <= commit,
        membership,
        records,
    })
}
