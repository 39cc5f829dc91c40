//! The metadata log, replicated by Raft. A standalone node is a quorum of one.

mod identity;
mod wal;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::storage::MemStorage;
use raft::{Config, RawNode, Storage};

use crate::env::{At, Disk, DiskError, read_file, replace_file};
use crate::ids::NodeId;
use crate::metadata::{Founding, Image, Record};
use crate::stored::{self, Magic};
use crate::wire::structs;
use identity::Identity;
use wal::{Frame, StoredEntry, Wal};

const DIR: &str = "metadata";
const SNAPSHOT_FILE: &str = "snapshot";
const SNAPSHOT_MAGIC: Magic = *b"RAUDALMS";
const MAX_FILE_BYTES: usize = 1 << 30;
/// A snapshot replaces the log once the log is larger than both this and the last snapshot.
const SNAPSHOT_AFTER_BYTES: u64 = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: {reason}. Nothing was changed; restore it from a backup", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{0}")]
    Refused(String),
    #[error("the metadata quorum failed: {0}")]
    Raft(#[from] raft::Error),
}

fn damaged(path: &Path, reason: impl ToString) -> QuorumError {
    QuorumError::Damaged { path: path.to_owned(), reason: reason.to_string() }
}

async fn read_required<D: Disk>(path: &Path) -> Result<Vec<u8>, QuorumError> {
    read_file::<D>(path, MAX_FILE_BYTES).await?.ok_or_else(|| damaged(path, "it is missing"))
}

structs! {
    /// The image after entry `index`.
    StoredSnapshot { index: u64, term: u64, voters: Vec<u64>, records: Vec<Record> }
}

pub struct Quorum<D: Disk> {
    dir: PathBuf,
    /// Holds the entries since the last snapshot.
    raft: RawNode<MemStorage>,
    wal: Wal<D>,
    image: Arc<Image>,
    snapshot_bytes: u64,
}

impl<D: Disk> Quorum<D> {
    /// Opens the metadata in `data_dir` and replays it. In a new directory, it founds a cluster.
    pub async fn open(data_dir: &Path, node: NodeId) -> Result<Self, QuorumError> {
        let dir = data_dir.join(DIR);
        let identity = match Identity::load::<D>(data_dir, node).await? {
            Some(identity) => identity,
            None => Self::found(data_dir, &dir, node).await?,
        };
        let path = dir.join(SNAPSHOT_FILE);
        let bytes = read_required::<D>(&path).await?;
        let snapshot: StoredSnapshot =
            stored::unseal(SNAPSHOT_MAGIC, &bytes).map_err(|error| damaged(&path, error))?;
        let mut image = Image::default();
        snapshot
            .records
            .iter()
            .try_for_each(|record| image.replay(record))
            .map_err(|error| damaged(&path, error))?;
        if image.cluster_id != identity.cluster_id || snapshot.voters != [identity.raft_id()] {
            return Err(damaged(&path, "it belongs to another data directory"));
        }
        let (wal, frames) = Wal::open(&dir).await?;
        let storage = restore(&snapshot, frames).map_err(|reason| damaged(wal.path(), reason))?;
        let config = Config {
            id: identity.raft_id(),
            applied: snapshot.index,
            pre_vote: true,
            check_quorum: true,
            ..Config::default()
        };
        let mut raft = RawNode::new(&config, storage, &slog::Logger::root(slog::Discard, slog::o!()))?;
        raft.campaign()?;
        let mut quorum = Self { dir, raft, wal, image: image.into(), snapshot_bytes: bytes.len() as u64 };
        quorum.advance().await?;
        Ok(quorum)
    }

    /// Writes the identity last, so that a crash on the way leaves a directory that counts as new.
    async fn found(data_dir: &Path, dir: &Path, node: NodeId) -> Result<Identity, QuorumError> {
        Identity::check_unused::<D>(data_dir, Wal::<D>::has_frames(dir).await?).await?;
        let identity = Identity::generate::<D>(node);
        let records = vec![Founding { cluster_id: identity.cluster_id }.into()];
        let snapshot = StoredSnapshot { index: 1, term: 1, voters: vec![identity.raft_id()], records };
        D::create_dir(dir).await.at("create", dir)?;
        replace_file::<D>(&dir.join(SNAPSHOT_FILE), stored::seal(SNAPSHOT_MAGIC, &snapshot)).await?;
        Wal::<D>::create(dir, None).await?;
        identity.store::<D>(data_dir).await?;
        Ok(identity)
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    /// Makes `records` durable as one entry, and replays them. After an error, the node must stop.
    pub async fn commit(&mut self, records: Vec<Record>) -> Result<(), QuorumError> {
        let mut data = Vec::new();
        stored::encode(&records, &mut data);
        self.raft.propose(Vec::new(), data)?;
        self.advance().await?;
        if self.wal.size_bytes() > SNAPSHOT_AFTER_BYTES.max(self.snapshot_bytes) {
            match self.snapshot().await {
                // Nothing was replaced, so the log simply goes on growing for now.
                Err(QuorumError::Disk(error)) if error.left_no_trace() => {}
                other => other?,
            }
        }
        Ok(())
    }

    /// Does what Raft asks for until it asks for nothing.
    async fn advance(&mut self) -> Result<(), QuorumError> {
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            self.apply(ready.take_committed_entries())?;
            if ready.hs().is_some() || !ready.entries().is_empty() {
                self.raft.store().wl().append(ready.entries())?;
                if let Some(state) = ready.hs() {
                    self.raft.store().wl().set_hardstate(state.clone());
                }
                self.wal.append(&self.frame(ready.entries())).await?;
            }
            let mut light = self.raft.advance(ready);
            if let Some(commit) = light.commit_index() {
                // Raft could do without this frame. It lets recovery tell a damaged entry from a torn one.
                self.raft.store().wl().mut_hard_state().commit = commit;
                self.wal.append(&self.frame(&[])).await?;
            }
            self.apply(light.take_committed_entries())?;
            self.raft.advance_apply();
        }
        Ok(())
    }

    fn frame(&self, entries: &[Entry]) -> Frame {
        let HardState { term, vote, commit, .. } = *self.raft.store().rl().hard_state();
        let stored =
            |entry: &Entry| StoredEntry { index: entry.index, term: entry.term, data: entry.data.to_vec() };
        Frame { term, vote, commit, entries: entries.iter().map(stored).collect() }
    }

    fn apply(&mut self, entries: Vec<Entry>) -> Result<(), QuorumError> {
        // A new leader's first entry is empty.
        for entry in entries.iter().filter(|entry| !entry.data.is_empty()) {
            let records: Vec<Record> =
                stored::decode(&entry.data).map_err(|error| damaged(self.wal.path(), error))?;
            let image = Arc::make_mut(&mut self.image);
            records
                .iter()
                .try_for_each(|record| image.replay(record))
                .map_err(|error| damaged(self.wal.path(), error))?;
        }
        Ok(())
    }

    async fn snapshot(&mut self) -> Result<(), QuorumError> {
        let (store, index) = (self.raft.store().clone(), self.raft.raft.raft_log.applied);
        let voters = store.initial_state()?.conf_state.voters;
        let snapshot =
            StoredSnapshot { index, term: store.term(index)?, voters, records: self.image.records() };
        let bytes = stored::seal(SNAPSHOT_MAGIC, &snapshot);
        self.snapshot_bytes = bytes.len() as u64;
        replace_file::<D>(&self.dir.join(SNAPSHOT_FILE), bytes).await?;
        // With one voter every entry is applied by now, so only the vote is carried over.
        self.wal = Wal::create(&self.dir, Some(&self.frame(&[]))).await?;
        Ok(store.wl().compact(index)?)
    }
}

/// Rebuilds Raft's storage. It checks what the crate would panic on.
fn restore(snapshot: &StoredSnapshot, frames: Vec<Frame>) -> Result<MemStorage, String> {
    let storage = MemStorage::new();
    let mut start = Snapshot::default();
    (start.mut_metadata().index, start.mut_metadata().term) = (snapshot.index, snapshot.term);
    start.mut_metadata().set_conf_state(ConfState::from((snapshot.voters.clone(), vec![])));
    storage.wl().apply_snapshot(start).map_err(|error| error.to_string())?;
    let mut last = snapshot.index;
    for Frame { term, vote, commit, entries } in frames {
        // A crash between writing a snapshot and replacing the log leaves entries that it covers.
        for StoredEntry { index, term, data } in
            entries.into_iter().filter(|entry| entry.index > snapshot.index)
        {
            if index > last + 1 {
                return Err(format!("entry {index} follows entry {last}"));
            }
            last = index;
            let entry = Entry { index, term, data: data.into(), ..Entry::default() };
            storage.wl().append(&[entry]).map_err(|error| error.to_string())?;
        }
        if commit > last {
            return Err(format!("entry {commit} was committed, but the last one is {last}"));
        }
        storage.wl().set_hardstate(HardState {
            term,
            vote,
            commit: commit.max(snapshot.index),
            ..HardState::default()
        });
    }
    Ok(storage)
}

#[cfg(test)]
mod tests;
