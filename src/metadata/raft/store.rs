//! What Raft reads: the entries since the last snapshot, in memory, and the image that they lead to.

use std::sync::Arc;

use raft::eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::wal::Frame;
use crate::metadata::{Image, Record};
use crate::protocol::wire::{Bytes, structs};
use crate::storage::stored;

structs! {
    /// The image after entry `index`.
    StoredSnapshot { index: u64, term: u64, voters: Vec<u64>, records: Vec<Record> } + {
        0 => learners: Vec<u64> [0..],
    }
    /// Holds records, or a [`super::Membership`].
    StoredEntry { index: u64, term: u64, data: Bytes } + { 0 => is_membership: bool [0..] }
}

// Only a change's context is stored and sent, so that no protobuf is ever parsed that this node did not write.
impl From<&Entry> for StoredEntry {
    fn from(entry: &Entry) -> Self {
        let is_membership = entry.entry_type != EntryType::EntryNormal;
        let data = if is_membership { &entry.context } else { &entry.data };
        Self { index: entry.index, term: entry.term, data: Bytes(data.to_vec()), is_membership }
    }
}

impl From<StoredEntry> for Entry {
    fn from(StoredEntry { index, term, data, is_membership }: StoredEntry) -> Self {
        match is_membership {
            true => Self {
                index,
                term,
                entry_type: EntryType::EntryConfChange,
                context: data.0.into(),
                ..Self::default()
            },
            false => Self { index, term, data: data.0.into(), ..Self::default() },
        }
    }
}

impl StoredSnapshot {
    /// The snapshot as Raft carries it, with all of it in the data.
    pub fn for_raft(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let mut data = Vec::new();
        stored::encode(self, &mut data);
        snapshot.data = data.into();
        (snapshot.mut_metadata().index, snapshot.mut_metadata().term) = (self.index, self.term);
        snapshot.mut_metadata().set_conf_state(self.members());
        snapshot
    }

    fn members(&self) -> ConfState {
        ConfState::from((self.voters.clone(), self.learners.clone()))
    }
}

#[derive(Default)]
pub struct Store {
    /// The index and term of the entry before the first.
    start: (u64, u64),
    entries: Vec<Entry>,
    pub hard_state: HardState,
    /// The state after entry `applied`.
    pub applied: u64,
    pub members: ConfState,
    pub image: Arc<Image>,
}

impl Store {
    /// It checks what the crate would panic on.
    pub fn new(snapshot: &StoredSnapshot) -> Result<Self, String> {
        let mut ids: Vec<_> = snapshot.voters.iter().chain(&snapshot.learners).collect();
        ids.sort();
        if ids.first() == Some(&&0)
            || !ids.is_sorted_by(|a, b| a < b)
            || snapshot.voters.is_empty() != (snapshot.index == 0)
        {
            return Err("its list of voters is not valid".to_owned());
        }
        let mut image = Image::default();
        snapshot
            .records
            .iter()
            .try_for_each(|record| image.replay(record))
            .map_err(|error| error.to_string())?;
        Ok(Self {
            start: (snapshot.index, snapshot.term),
            entries: Vec::new(),
            hard_state: HardState { term: snapshot.term, commit: snapshot.index, ..HardState::default() },
            applied: snapshot.index,
            members: snapshot.members(),
            image: image.into(),
        })
    }

    /// Replays the log file. It says whether that still had entries from before the snapshot.
    pub fn restore(&mut self, frames: Vec<Frame>) -> Result<bool, String> {
        let (start, start_term) = self.start;
        let mut has_old = false;
        let mut is_superseded = false;
        for Frame { term, vote, commit, entries } in frames {
            for entry in entries {
                if entry.index > self.last() + 1 {
                    return Err(format!("entry {} follows entry {}", entry.index, self.last()));
                } else if entry.index > start {
                    self.append(&[entry.into()]);
                } else {
                    // A crash came between writing the snapshot and replacing the log. If the snapshot is a
                    // leader's, whatever follows a different entry at its index is void.
                    (has_old, is_superseded) = (true, entry.index == start && entry.term != start_term);
                    self.entries.clear();
                }
            }
            if commit > self.last() {
                return Err(format!("entry {commit} was committed, but the last one is {}", self.last()));
            }
            if term >= start_term {
                self.hard_state = HardState { term, vote, commit: commit.max(start), ..HardState::default() };
            }
        }
        if is_superseded {
            self.entries.clear();
        }
        Ok(has_old)
    }

    fn last(&self) -> u64 {
        self.start.0 + self.entries.len() as u64
    }

    /// The entries replace any others from their index on.
    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.start.0 - 1) as usize);
            self.entries.extend_from_slice(entries);
        }
    }

    pub fn frame(&self, entries: &[Entry]) -> Frame {
        let HardState { term, vote, commit, .. } = self.hard_state;
        Frame { term, vote, commit, entries: entries.iter().map(Into::into).collect() }
    }

    /// All that the snapshot does not cover.
    pub fn whole_frame(&self) -> Frame {
        self.frame(&self.entries)
    }

    pub fn take_snapshot(&self) -> raft::Result<StoredSnapshot> {
        let index = self.applied;
        let ConfState { voters, learners, .. } = self.members.clone();
        Ok(StoredSnapshot {
            index,
            term: raft::Storage::term(self, index)?,
            voters,
            records: self.image.records(),
            learners,
        })
    }

    pub fn compact(&mut self, snapshot: &StoredSnapshot) {
        self.entries.drain(..(snapshot.index - self.start.0) as usize);
        self.start = (snapshot.index, snapshot.term);
    }
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.hard_state.clone(), self.members.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let from = low.checked_sub(self.start.0 + 1).ok_or(StorageError::Compacted)? as usize;
        let mut entries =
            self.entries.get(from..from + (high - low) as usize).ok_or(StorageError::Unavailable)?.to_vec();
        raft::util::limit_size(&mut entries, max_bytes.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.start.0).ok_or(StorageError::Compacted)? {
            0 => Ok(self.start.1),
            place => Ok(self.entries.get(place as usize - 1).ok_or(StorageError::Unavailable)?.term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.start.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// It is made afresh, since a node takes only a snapshot that lists it as a member.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        Ok(self.take_snapshot()?.for_raft())
    }
}
