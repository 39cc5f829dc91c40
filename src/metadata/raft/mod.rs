//! The metadata log, replicated by Raft. A standalone node is a quorum of one.
//!
//! Its owner feeds it messages, ticks and proposals, and then lets it [`Quorum::advance`].

mod identity;
mod message;
mod open;
mod store;
mod survivor;
mod wal;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use message::{RaftMessage, RaftPosition};
use raft::eraftpb::{ConfChange, ConfChangeType, Entry, EntryType, Message, MessageType};
use raft::{RawNode, SnapshotStatus, StateRole};
pub use survivor::Survivor;

use crate::metadata::{Image, ProtocolVersion, Record};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, DiskError, read_file, replace_file};
use crate::storage::stored::{self, Magic};
use store::{Store, StoredSnapshot};
use wal::Wal;

pub const TICK: Duration = Duration::from_millis(50);
/// A voter that has not heard from a leader for this many ticks stands for election.
const ELECTION_TICKS: Range<usize> = 20..28;

const SNAPSHOT_FILE: &str = "snapshot";
const SNAPSHOT_MAGIC: Magic = *b"RAUDALMS";
const MAX_FILE_BYTES: usize = 1 << 30;
/// A snapshot replaces the log once the log is larger than both this and the last snapshot.
/// The simulated clusters live too briefly to reach the real size.
const SNAPSHOT_AFTER_BYTES: u64 = if cfg!(test) { 2 << 10 } else { 256 << 10 };

#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: {reason}. Nothing was changed; restore it from a backup, or in a cluster wipe the node instead", path.display())]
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

/// The entries after an upgrade to an unknown version may hold records that this release cannot read.
fn check_protocol_version(image: &Image, dir: &Path) -> Result<(), QuorumError> {
    let version = image.protocol_version;
    let newest = ProtocolVersion::NEWEST;
    if version > newest {
        return Err(QuorumError::Refused(format!(
            "the cluster of {} uses protocol version {version}, and this release speaks only up to version {newest}; run a later release",
            dir.display()
        )));
    }
    Ok(())
}

/// The files of the metadata in `data_dir` whose checksums fail, each with the reason. A start refuses them.
pub fn find_damaged_files(
    data_dir: &Path,
    read: impl Fn(&Path) -> std::io::Result<Vec<u8>>,
) -> Vec<(PathBuf, String)> {
    let snapshot =
        |bytes: &[u8]| stored::unseal::<StoredSnapshot>(SNAPSHOT_MAGIC, bytes).err().map(|it| it.to_string());
    let mark = read(&data_dir.join(open::DIR).join(wal::MARK_FILE)).unwrap_or_default();
    let faults = [SNAPSHOT_FILE, wal::FILE].into_iter().filter_map(|name| {
        let check =
            |bytes: &[u8]| if name == wal::FILE { wal::parse(bytes, &mark).err() } else { snapshot(bytes) };
        let path = data_dir.join(open::DIR).join(name);
        let fault = read(&path).map_or_else(|error| Some(error.to_string()), |bytes| check(&bytes))?;
        Some((path, fault))
    });
    faults.collect()
}

structs! {
    /// Makes a node a voter or a learner, or with neither removes it.
    #[derive(Copy)]
    Membership { raft_id: u64, is_member: bool, is_voter: bool }
}

impl From<Membership> for ConfChange {
    fn from(change: Membership) -> Self {
        let change_type = match change {
            Membership { is_voter: true, .. } => ConfChangeType::AddNode,
            Membership { is_member: true, .. } => ConfChangeType::AddLearnerNode,
            Membership { .. } => ConfChangeType::RemoveNode,
        };
        Self { change_type, node_id: change.raft_id, ..Self::default() }
    }
}

pub struct Quorum<D: Disk> {
    dir: PathBuf,
    pub directory_id: Uuid,
    raft: RawNode<Store>,
    wal: Wal<D>,
    snapshot_bytes: u64,
    /// Drawn here, since the crate's own draw cannot be seeded.
    election_ticks: usize,
    /// How often this node has asked whether it still leads, and the last of those that most voters have confirmed.
    leadership_checks: u64,
    confirmed_check: u64,
}

impl<D: Disk> Quorum<D> {
    pub fn id(&self) -> u64 {
        self.raft.raft.id
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.raft.store().image
    }

    /// The index of the last entry in the image.
    pub fn applied(&self) -> u64 {
        self.raft.store().applied
    }

    pub fn term(&self) -> u64 {
        self.raft.raft.term
    }

    pub fn leader(&self) -> Option<u64> {
        Some(self.raft.raft.leader_id).filter(|&id| id != raft::INVALID_ID)
    }

    pub fn voters(&self) -> &[u64] {
        &self.raft.store().members.voters
    }

    pub fn members(&self) -> impl Iterator<Item = u64> {
        self.voters().iter().chain(&self.raft.store().members.learners).copied()
    }

    pub fn position(&self) -> RaftPosition {
        let log = &self.raft.raft.raft_log;
        RaftPosition { term: self.term(), last_term: log.last_term(), last_index: log.last_index() }
    }

    /// Whether a leader's message shows that this node has acknowledged entries which it no longer has.
    pub fn has_forgotten_entries(&self, message: &RaftMessage) -> bool {
        let is_current = message.to == self.id() && message.term >= self.term();
        is_current && message.acknowledged_index().is_some_and(|index| index > self.position().last_index)
    }

    /// The last entry that the leader knows a member to have.
    pub fn matched(&self, member: u64) -> u64 {
        self.raft.raft.prs().get(member).map_or(0, |progress| progress.matched)
    }

    /// Whether this node leads and has applied every entry, so that it may decide on the image.
    pub fn may_propose(&self) -> bool {
        let raft = &self.raft.raft;
        raft.state == StateRole::Leader
            && raft.lead_transferee.is_none()
            && self.applied() == raft.raft_log.last_index()
    }

    /// Gives the index that the records have if this leader gets them committed.
    pub fn propose(&mut self, records: &Vec<Record>) -> Result<u64, QuorumError> {
        let mut data = Vec::new();
        stored::encode(records, &mut data);
        self.raft.propose(Vec::new(), data)?;
        Ok(self.raft.raft.raft_log.last_index())
    }

    pub fn propose_membership(&mut self, change: Membership) -> Result<(), QuorumError> {
        let mut context = Vec::new();
        stored::encode(&change, &mut context);
        Ok(self.raft.propose_conf_change(context, ConfChange::from(change))?)
    }

    /// Asks the voters whether this node still leads. It gives the number for [`Self::is_confirmed`].
    pub fn check_leadership(&mut self) -> u64 {
        self.leadership_checks += 1;
        self.raft.read_index(self.leadership_checks.to_be_bytes().to_vec());
        self.leadership_checks
    }

    pub fn is_confirmed(&self, check: u64) -> bool {
        check <= self.confirmed_check
    }

    pub fn hand_over(&mut self, successor: u64) {
        self.raft.transfer_leader(successor);
    }

    pub fn step(&mut self, from: u64, message: RaftMessage) {
        let checked = message.checked(from, self.raft.raft.raft_log.last_index());
        // It fails only for a message from a node that is no member. One to another id is for a wiped disk.
        let _ = checked.filter(|message| message.to == self.id()).map(|message| self.raft.step(message));
    }

    /// With `leader_is_gone`, it waits only for the random part of the election timeout.
    pub fn tick(&mut self, leader_is_gone: bool) {
        let raft = &mut self.raft.raft;
        if raft.election_elapsed == 0 {
            self.election_ticks = ELECTION_TICKS.start + D::random() as usize % ELECTION_TICKS.len();
        }
        raft.set_randomized_election_timeout(self.election_ticks);
        if leader_is_gone {
            raft.election_elapsed = raft.election_elapsed.max(ELECTION_TICKS.start - 1);
        }
        self.raft.tick();
    }

    /// Does what Raft asks for until it asks for nothing. After an error, the node must stop.
    pub async fn advance(&mut self, mut send: impl FnMut(RaftMessage)) -> Result<(), QuorumError> {
        self.check_protocol_version()?;
        let mut snapshots_to = Vec::new();
        let mut send_all = |messages: Vec<Message>| {
            snapshots_to
                .extend(messages.iter().filter(|it| it.msg_type == MessageType::MsgSnapshot).map(|it| it.to));
            messages.iter().filter_map(RaftMessage::of).for_each(&mut send);
        };
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            send_all(ready.take_messages());
            let checks = ready.read_states().iter().filter_map(|state| state.request_ctx.first_chunk());
            self.confirmed_check =
                checks.map(|check| u64::from_be_bytes(*check)).fold(self.confirmed_check, u64::max);
            if !ready.snapshot().is_empty() {
                self.install(&ready.snapshot().data).await?;
            }
            if ready.hs().is_some() || !ready.entries().is_empty() {
                let store = self.raft.mut_store();
                store.append(ready.entries());
                store.hard_state = ready.hs().unwrap_or(&store.hard_state).clone();
                self.wal.append(&store.frame(ready.entries())).await?;
            }
            send_all(ready.take_persisted_messages());
            self.apply(ready.take_committed_entries())?;
            let mut light = self.raft.advance(ready);
            send_all(light.take_messages());
            if let Some(commit) = light.commit_index() {
                // Raft could do without this frame. It lets recovery tell a damaged entry from a torn one.
                self.raft.mut_store().hard_state.commit = commit;
                self.wal.append(&self.raft.store().frame(&[])).await?;
            }
            self.apply(light.take_committed_entries())?;
            self.raft.advance_apply();
        }
        // If one is lost on the way, the next append is refused and it is sent again.
        snapshots_to.into_iter().for_each(|member| self.raft.report_snapshot(member, SnapshotStatus::Finish));
        if self.wal.size_bytes() > SNAPSHOT_AFTER_BYTES.max(self.snapshot_bytes)
            && self.applied() == self.raft.raft.raft_log.last_index()
        {
            match self.compact().await {
                // Nothing was replaced, so the log simply goes on growing for now.
                Err(QuorumError::Disk(error)) if error.left_no_trace() => {}
                other => other?,
            }
        }
        Ok(())
    }

    fn apply(&mut self, entries: Vec<Entry>) -> Result<(), QuorumError> {
        let path = self.wal.path();
        for entry in entries {
            if entry.entry_type != EntryType::EntryNormal {
                let change: Membership =
                    stored::decode(&entry.context).map_err(|error| damaged(path, error))?;
                let mut members = self.raft.apply_conf_change(&ConfChange::from(change))?;
                members.voters.sort();
                members.learners.sort();
                self.raft.mut_store().members = members;
            } else if !entry.data.is_empty() {
                let records: Vec<Record> =
                    stored::decode(&entry.data).map_err(|error| damaged(path, error))?;
                let image = Arc::make_mut(&mut self.raft.mut_store().image);
                records
                    .iter()
                    .try_for_each(|record| image.replay(record))
                    .map_err(|error| damaged(path, error))?;
                self.check_protocol_version()?;
            }
            self.raft.mut_store().applied = entry.index;
        }
        Ok(())
    }

    fn check_protocol_version(&self) -> Result<(), QuorumError> {
        check_protocol_version(self.image(), &self.dir)
    }

    /// Replaces everything but the vote by a leader's snapshot.
    async fn install(&mut self, data: &[u8]) -> Result<(), QuorumError> {
        let snapshot: StoredSnapshot = stored::decode(data).map_err(|error| damaged(&self.dir, error))?;
        let mut store = Store::new(&snapshot).map_err(|reason| damaged(&self.dir, reason))?;
        (store.hard_state.term, store.hard_state.vote) = (self.raft.raft.term, self.raft.raft.vote);
        self.write_snapshot(&snapshot).await?;
        self.wal = Wal::create(&self.dir, Some(&store.whole_frame())).await?;
        *self.raft.mut_store() = store;
        tracing::info!(index = snapshot.index, "took the metadata from the controller's snapshot");
        self.check_protocol_version()
    }

    async fn compact(&mut self) -> Result<(), QuorumError> {
        let snapshot = self.raft.store().take_snapshot()?;
        self.write_snapshot(&snapshot).await?;
        self.raft.mut_store().compact(&snapshot);
        self.wal = Wal::create(&self.dir, Some(&self.raft.store().whole_frame())).await?;
        Ok(())
    }

    async fn write_snapshot(&mut self, snapshot: &StoredSnapshot) -> Result<(), DiskError> {
        let bytes = stored::seal(SNAPSHOT_MAGIC, snapshot);
        self.snapshot_bytes = bytes.len() as u64;
        replace_file::<D>(&self.dir.join(SNAPSHOT_FILE), bytes).await
    }
}

#[cfg(test)]
mod tests;
