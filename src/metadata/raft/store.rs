//! The storage that the `raft` crate reads: the entries since the last snapshot, held in memory, and the image that
//! results from applying them.

use std::sync::Arc;

use bytes::Bytes;
use raft::eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::wal::Frame;
use crate::metadata::{Image, Record, ReplayError};
use crate::protocol::ids::RaftId;
use crate::protocol::wire::structs;
use crate::storage::stored;

/// The ways in which a snapshot or a log can be invalid although its checksums are right.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("its list of voters is not valid")]
    InvalidMembers,
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error("entry {index} follows entry {last_index}")]
    Gap { index: u64, last_index: u64 },
    #[error("entry {commit} was committed, but the last one is {last_index}")]
    CommittedEntryMissing { commit: u64, last_index: u64 },
}

structs! {
    /// A snapshot in our own encoding. `records` rebuild the image as it was after the entry `index`.
    StoredSnapshot { index: u64, term: u64, voters: Vec<RaftId>, records: Vec<Record> } + {
        0 => learners: Vec<RaftId> [0..],
    }
    /// An entry in our own encoding. `data` holds an encoded [`super::MembershipEntry`] if `is_membership` is set, and
    /// otherwise an encoded list of records.
    StoredEntry { index: u64, term: u64, data: Bytes } + { 0 => is_membership: bool [0..] }
}

// For a change of membership, only the entry's `context` is stored and sent, which holds a `Membership` in our own
// encoding. The entry's `data` is a protobuf, and the crate's protobuf parser is not safe on bytes that come from
// another node.
impl From<&Entry> for StoredEntry {
    fn from(entry: &Entry) -> Self {
        let is_membership = entry.entry_type != EntryType::EntryNormal;
        let data = if is_membership {
            &entry.context
        } else {
            &entry.data
        };
        Self {
            index: entry.index,
            term: entry.term,
            data: data.clone(),
            is_membership,
        }
    }
}

impl From<StoredEntry> for Entry {
    fn from(
        StoredEntry {
            index,
            term,
            data,
            is_membership,
        }: StoredEntry,
    ) -> Self {
        match is_membership {
            true => Self {
                index,
                term,
                entry_type: EntryType::EntryConfChange,
                context: data,
                ..Self::default()
            },
            false => Self {
                index,
                term,
                data,
                ..Self::default()
            },
        }
    }
}

impl StoredSnapshot {
    /// Converts the snapshot to the crate's type, whose `data` is the whole of this struct, encoded.
    pub fn for_raft(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let mut data = Vec::new();
        stored::encode(self, &mut data);
        snapshot.data = data.into();
        let metadata = snapshot.mut_metadata();
        metadata.index = self.index;
        metadata.term = self.term;
        metadata.set_conf_state(conf_state(&self.voters, &self.learners));
        snapshot
    }

    /// Returns whether every member has a valid Raft id and is listed once. There must also be a voter, except in the
    /// empty snapshot of a node that has yet to join, which must have none.
    fn has_valid_members(&self) -> bool {
        let mut ids: Vec<RaftId> = self.voters.iter().chain(&self.learners).copied().collect();
        ids.sort();
        let are_distinct = ids.is_sorted_by(|a, b| a < b);
        let is_empty_snapshot = self.index == 0;
        are_distinct
            && !ids.contains(&RaftId(raft::INVALID_ID))
            && self.voters.is_empty() == is_empty_snapshot
    }
}

/// Returns the quorum's members in the form that the `raft` crate takes.
fn conf_state(voters: &[RaftId], learners: &[RaftId]) -> ConfState {
    ConfState::from((voters.iter().map(|id| id.0), learners.iter().map(|id| id.0)))
}

/// Raft's log and state in memory. [`super::wal::Wal`] holds the same entries and hard state on disk.
#[derive(Default)]
pub struct Store {
    /// The index of the last entry that the snapshot covers. `entries` starts right after it.
    snapshot_index: u64,
    /// The term of the last entry that the snapshot covers.
    snapshot_term: u64,
    entries: Vec<Entry>,
    pub hard_state: HardState,
    /// The index of the last entry that `voters`, `learners` and `image` reflect.
    pub applied: u64,
    pub voters: Vec<RaftId>,
    pub learners: Vec<RaftId>,
    pub image: Arc<Image>,
}

impl Store {
    /// Builds a store that starts from `snapshot`. The list of members is checked here, because the crate panics on an
    /// invalid one.
    pub fn new(snapshot: &StoredSnapshot) -> Result<Self, StoreError> {
        if !snapshot.has_valid_members() {
            return Err(StoreError::InvalidMembers);
        }
        let mut image = Image::default();
        for record in &snapshot.records {
            image.replay(record)?;
        }
        Ok(Self {
            snapshot_index: snapshot.index,
            snapshot_term: snapshot.term,
            entries: Vec::new(),
            hard_state: HardState {
                term: snapshot.term,
                commit: snapshot.index,
                ..HardState::default()
            },
            applied: snapshot.index,
            voters: snapshot.voters.clone(),
            learners: snapshot.learners.clone(),
            image: image.into(),
        })
    }

    /// Loads the frames of the log file. Returns whether the file still had entries that the snapshot covers, in which
    /// case the caller should rewrite it.
    pub fn restore(&mut self, frames: Vec<Frame>) -> Result<bool, StoreError> {
        let mut has_obsolete_entries = false;
        let mut conflicts_with_snapshot = false;
        for Frame {
            term,
            vote,
            commit,
            entries,
        } in frames
        {
            for entry in entries {
                if entry.index > self.last() + 1 {
                    return Err(StoreError::Gap {
                        index: entry.index,
                        last_index: self.last(),
                    });
                } else if entry.index > self.snapshot_index {
                    self.append(&[entry.into()]);
                } else {
                    // A crash came after the snapshot was written and before the log was replaced. If the snapshot came
                    // from a leader, the log may have a different entry at the snapshot's index. The entries after that
                    // one are then from an abandoned history, and must be dropped.
                    has_obsolete_entries = true;
                    conflicts_with_snapshot =
                        entry.index == self.snapshot_index && entry.term != self.snapshot_term;
                    self.entries.clear();
                }
            }
            if commit > self.last() {
                return Err(StoreError::CommittedEntryMissing {
                    commit,
                    last_index: self.last(),
                });
            }
            if term >= self.snapshot_term {
                let commit = commit.max(self.snapshot_index);
                self.hard_state = HardState {
                    term,
                    vote,
                    commit,
                    ..HardState::default()
                };
            }
        }
        if conflicts_with_snapshot {
            self.entries.clear();
        }
        Ok(has_obsolete_entries)
    }

    /// Returns the index of the last entry.
    fn last(&self) -> u64 {
        self.snapshot_index + self.entries.len() as u64
    }

    /// Appends `entries`, after dropping any stored entries from the index of the first one on.
    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries
                .truncate((first.index - self.snapshot_index - 1) as usize);
            self.entries.extend_from_slice(entries);
        }
    }

    /// Returns a frame for the log file with the current hard state and `entries`.
    pub fn frame(&self, entries: &[Entry]) -> Frame {
        let HardState {
            term, vote, commit, ..
        } = self.hard_state;
        Frame {
            term,
            vote,
            commit,
            entries: entries.iter().map(Into::into).collect(),
        }
    }

    /// Returns a frame with everything that the snapshot does not cover, as the first frame of a new log file.
    pub fn whole_frame(&self) -> Frame {
        self.frame(&self.entries)
    }

    /// Returns a snapshot of the state after the last applied entry.
    pub fn take_snapshot(&self) -> raft::Result<StoredSnapshot> {
        let index = self.applied;

        Ok(StoredSnapshot {
            index,
            term: raft::Storage::term(self, index)?,
            voters: self.voters.clone(),
            records: self.image.snapshot_records(),
            learners: self.learners.clone(),
        })
    }

    /// Drops the entries that `snapshot` covers.
    pub fn compact(&mut self, snapshot: &StoredSnapshot) {
        self.entries
            .drain(..(snapshot.index - self.snapshot_index) as usize);
        self.snapshot_index = snapshot.index;
        self.snapshot_term = snapshot.term;
    }
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(
            self.hard_state.clone(),
            conf_state(&self.voters, &self.learners),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let from = low
            .checked_sub(self.snapshot_index + 1)
            .ok_or(StorageError::Compacted)? as usize;
        let mut entries = self
            .entries
            .get(from..from + (high - low) as usize)
            .ok_or(StorageError::Unavailable)?
            .to_vec();
        raft::util::limit_size(&mut entries, max_bytes.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index
            .checked_sub(self.snapshot_index)
            .ok_or(StorageError::Compacted)?
        {
            0 => Ok(self.snapshot_term),
            distance => Ok(self
                .entries
                .get(distance as usize - 1)
                .ok_or(StorageError::Unavailable)?
                .term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.snapshot_index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// Returns a new snapshot, and not the one on disk. A node accepts only a snapshot that lists it as a member, and
    /// the one on disk may be from before the node joined.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        Ok(self.take_snapshot()?.for_raft())
    }
}
