//! The metadata log, which the `raft` crate replicates among the nodes. A standalone node is a quorum of one.
//!
//! [`Quorum`] owns no socket and no timer. Its owner passes in messages, ticks and proposals, and then calls
//! [`Quorum::advance`], which writes to the disk and hands over the messages to send.

mod contents;
mod error;
mod files;
mod message;
mod open;
mod store;
mod survivor;
mod wal;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use contents::{LogEntry, decode_log, decode_snapshot};
pub use error::QuorumError;
pub use files::{METADATA_DIR, SNAPSHOT_FILE, find_damaged_files};
pub use message::{RaftMessage, RaftPosition};
use raft::eraftpb::{ConfChange, ConfChangeType, Entry, EntryType, Message, MessageType};
use raft::{RawNode, Ready, SnapshotStatus, StateRole};
pub use survivor::Survivor;
pub use wal::{FILE as LOG_FILE, MARK_FILE};

use crate::metadata::{Image, ProtocolVersion, Record};
use crate::protocol::ids::{RaftId, Uuid};
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, DiskError, replace_file};
use crate::storage::stored;
use error::damaged;
use files::encode_snapshot;
use store::{Store, StoredSnapshot};
use wal::Wal;

/// How often the owner of a [`Quorum`] must call [`Quorum::tick`].
pub const TICK: Duration = Duration::from_millis(50);
/// A voter that gets no message from a leader for a random number of ticks in this range starts an election.
const ELECTION_TICKS: Range<usize> = 20..28;
/// The default for [`Quorum::set_snapshot_after_bytes`].
const DEFAULT_SNAPSHOT_AFTER_BYTES: u64 = 256 << 10;

/// Fails if the cluster has upgraded to a protocol version that this release does not speak. The entries after such an
/// upgrade may hold records that this release cannot read.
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

/// Replays the records of one entry onto `image`. If the entry cannot be decoded or replayed, the error reports the
/// file `log_path` as damaged.
fn replay_entry(image: &mut Image, data: &[u8], log_path: &Path) -> Result<(), QuorumError> {
    let records: Vec<Record> = stored::decode(data).map_err(|error| damaged(log_path, error))?;
    replay_records(image, &records, log_path)
}

fn replay_records(image: &mut Image, records: &[Record], log_path: &Path) -> Result<(), QuorumError> {
    records
        .iter()
        .try_for_each(|record| image.replay(record))
        .map_err(|error| damaged(log_path, error))
}

structs! {
    /// A change of the quorum's members. The node becomes a voter if `is_voter` is set, and otherwise a learner if
    /// `is_member` is set. With neither, the node is removed.
    #[derive(Copy)]
    Membership { raft_id: RaftId, is_member: bool, is_voter: bool }
    /// A [`Membership`] as the log holds it.
    MembershipEntry { raft_id: RaftId, is_member: bool, is_voter: bool } + {
        /// The records that are committed with the change, which is how it gets its audit entry.
        40 => records: Vec<Record> [0..],
    }
}

impl Membership {
    /// Returns the node's part in the quorum, or `None` if it has none.
    pub fn role(self) -> Option<&'static str> {
        if self.is_voter {
            Some("voter")
        } else {
            self.is_member.then_some("learner")
        }
    }
}

impl MembershipEntry {
    fn membership(&self) -> Membership {
        Membership {
            raft_id: self.raft_id,
            is_member: self.is_member,
            is_voter: self.is_voter,
        }
    }
}

impl From<Membership> for ConfChange {
    fn from(change: Membership) -> Self {
        let change_type = match change {
            Membership { is_voter: true, .. } => ConfChangeType::AddNode,
            Membership { is_member: true, .. } => ConfChangeType::AddLearnerNode,
            Membership { .. } => ConfChangeType::RemoveNode,
        };
        Self {
            change_type,
            node_id: change.raft_id.0,
            ..Self::default()
        }
    }
}

/// This node's part in the metadata quorum: its Raft state, its copy of the metadata log, and the resulting image.
pub struct Quorum<D: Disk> {
    /// The directory that holds the log and the snapshot.
    dir: PathBuf,
    pub directory_id: Uuid,
    raft: RawNode<Store>,
    wal: Wal<D>,
    /// The size of the snapshot's file.
    snapshot_bytes: u64,
    /// The size that the log must exceed before a snapshot replaces it.
    snapshot_after_bytes: u64,
    /// The current election timeout, in ticks. We draw it ourselves, because the `raft` crate's random numbers cannot
    /// be seeded and the simulator must be able to repeat a run.
    election_ticks: usize,
    /// The number of the latest call to [`Self::check_leadership`].
    leadership_checks: u64,
    /// The number of the latest leadership check that a majority of the voters has confirmed.
    confirmed_check: u64,
}

impl<D: Disk> Quorum<D> {
    /// Sets how large the log may grow. A snapshot replaces the log once the log is larger than both `bytes` and the
    /// previous snapshot. Tests set a small size, since they would otherwise end before the first snapshot.
    pub fn set_snapshot_after_bytes(&mut self, bytes: u64) {
        self.snapshot_after_bytes = bytes;
    }

    /// Returns this node's Raft id.
    pub fn id(&self) -> RaftId {
        RaftId(self.raft.raft.id)
    }

    /// Returns the image that results from the committed entries which this node has applied.
    pub fn image(&self) -> &Arc<Image> {
        &self.raft.store().image
    }

    /// Returns the index of the last entry that has been applied to the image.
    pub fn applied_index(&self) -> u64 {
        self.raft.store().applied
    }

    pub fn term(&self) -> u64 {
        self.raft.raft.term
    }

    /// Returns the Raft id of the leader, if this node knows of one.
    pub fn leader(&self) -> Option<RaftId> {
        Some(self.raft.raft.leader_id)
            .filter(|&id| id != raft::INVALID_ID)
            .map(RaftId)
    }

    pub fn voters(&self) -> &[RaftId] {
        &self.raft.store().voters
    }

    /// Returns the Raft ids of the voters and the learners.
    pub fn members(&self) -> impl Iterator<Item = RaftId> {
        self.voters().iter().chain(&self.raft.store().learners).copied()
    }

    pub fn position(&self) -> RaftPosition {
        let log = &self.raft.raft.raft_log;
        RaftPosition {
            term: self.term(),
            last_term: log.last_term(),
            last_index: log.last_index(),
        }
    }

    /// Returns whether a leader's message shows that this node once acknowledged entries that it no longer has. That
    /// happens when the data directory is replaced by an older copy.
    pub fn has_forgotten_entries(&self, message: &RaftMessage) -> bool {
        let is_current = message.to == self.id() && message.term >= self.term();
        is_current
            && message
                .acknowledged_index()
                .is_some_and(|index| index > self.position().last_index)
    }

    /// Returns the index of the last entry that `member` is known to have. Only the leader knows this.
    pub fn matched_index(&self, member: RaftId) -> u64 {
        self.raft
            .raft
            .prs()
            .get(member.0)
            .map_or(0, |progress| progress.matched)
    }

    /// Returns whether this node is the leader, is not transferring the leadership, and has applied every entry of its
    /// log. Only then is the image a safe basis for the controller's next decision.
    pub fn may_propose(&self) -> bool {
        let raft = &self.raft.raft;
        raft.state == StateRole::Leader
            && raft.lead_transferee.is_none()
            && self.applied_index() == raft.raft_log.last_index()
    }

    /// Appends the records as one entry, and returns its index. If this node loses the leadership before the entry is
    /// committed, another entry may take that index.
    pub fn propose(&mut self, records: &Vec<Record>) -> Result<u64, QuorumError> {
        let mut data = Vec::new();
        stored::encode(records, &mut data);
        self.raft.propose(Vec::new(), data)?;
        Ok(self.raft.raft.raft_log.last_index())
    }

    /// Appends a change of the members and `records` as one entry.
    pub fn propose_membership(
        &mut self,
        change: Membership,
        records: Vec<Record>,
    ) -> Result<(), QuorumError> {
        let entry = MembershipEntry {
            raft_id: change.raft_id,
            is_member: change.is_member,
            is_voter: change.is_voter,
            records,
        };
        let mut context = Vec::new();
        stored::encode(&entry, &mut context);
        Ok(self.raft.propose_conf_change(context, ConfChange::from(change))?)
    }

    /// Asks the voters to confirm that this node is still the leader. Returns the number of the check, for
    /// `is_leadership_confirmed`.
    pub fn check_leadership(&mut self) -> u64 {
        self.leadership_checks += 1;
        self.raft
            .read_index(self.leadership_checks.to_be_bytes().to_vec());
        self.leadership_checks
    }

    /// Returns whether a majority of the voters has answered the given leadership check, or a later one.
    pub fn is_leadership_confirmed(&self, check: u64) -> bool {
        check <= self.confirmed_check
    }

    /// Begins to transfer the Raft leadership to the voter `successor`.
    pub fn transfer_leadership(&mut self, successor: RaftId) {
        self.raft.transfer_leader(successor.0);
    }

    /// Passes a message from the node with the Raft id `from` to Raft. An invalid message is dropped.
    pub fn step(&mut self, from: RaftId, message: RaftMessage) {
        let Some(message) = message.checked(from, self.raft.raft.raft_log.last_index()) else {
            return;
        };
        // A message for another Raft id was meant for a data directory that this node had before it was wiped.
        if RaftId(message.to) == self.id() {
            // Raft returns an error only for a message from a node that is not a member, and such a message is ignored.
            let _ = self.raft.step(message);
        }
    }

    /// Advances Raft's clock by one [`TICK`]. If the caller knows that the leader is gone, this node waits only for the
    /// random part of the election timeout.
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

    /// Carries out all of Raft's pending work: stores entries and votes, passes outgoing messages to `send`, and
    /// applies committed entries. After an error the node must stop, because Raft's state in memory may be ahead of the
    /// disk.
    pub async fn advance(&mut self, mut send: impl FnMut(RaftMessage)) -> Result<(), QuorumError> {
        self.check_protocol_version()?;
        let mut snapshot_recipients = Vec::new();
        let mut send_all = |messages: Vec<Message>| {
            let snapshots = messages
                .iter()
                .filter(|message| message.msg_type == MessageType::MsgSnapshot);
            snapshot_recipients.extend(snapshots.map(|message| message.to));
            messages.iter().filter_map(RaftMessage::of).for_each(&mut send);
        };
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            send_all(ready.take_messages());
            self.record_confirmed_checks(&ready);
            self.persist(&ready).await?;
            send_all(ready.take_persisted_messages());
            self.apply(ready.take_committed_entries())?;
            let mut light_ready = self.raft.advance(ready);
            send_all(light_ready.take_messages());
            if let Some(commit_index) = light_ready.commit_index() {
                self.persist_commit_index(commit_index).await?;
            }
            self.apply(light_ready.take_committed_entries())?;
            self.raft.advance_apply();
        }
        // Each snapshot is reported as delivered at once. If it was lost on the way, the follower rejects the next
        // append, and Raft sends a snapshot again.
        for member in snapshot_recipients {
            self.raft.report_snapshot(member, SnapshotStatus::Finish);
        }
        self.compact_if_due().await
    }

    /// Records which calls to [`Self::check_leadership`] a majority of the voters has now answered.
    fn record_confirmed_checks(&mut self, ready: &Ready) {
        for check in ready
            .read_states()
            .iter()
            .filter_map(|state| state.request_ctx.first_chunk())
        {
            self.confirmed_check = self.confirmed_check.max(u64::from_be_bytes(*check));
        }
    }

    /// Writes and syncs the snapshot, the entries and the hard state that `ready` holds.
    async fn persist(&mut self, ready: &Ready) -> Result<(), QuorumError> {
        if !ready.snapshot().is_empty() {
            self.install_snapshot(&ready.snapshot().data).await?;
        }
        if ready.hs().is_some() || !ready.entries().is_empty() {
            let store = self.raft.mut_store();
            store.append(ready.entries());
            store.hard_state = ready.hs().unwrap_or(&store.hard_state).clone();
            self.wal.append(&store.frame(ready.entries())).await?;
        }
        Ok(())
    }

    /// Writes a frame that holds only the hard state. Raft does not need the commit index on disk. But this frame keeps
    /// a committed entry from being the last one in the file, where [`wal`] could mistake damage to the entry for a
    /// torn write and cut it off.
    async fn persist_commit_index(&mut self, commit_index: u64) -> Result<(), DiskError> {
        self.raft.mut_store().hard_state.commit = commit_index;
        self.wal.append(&self.raft.store().frame(&[])).await
    }

    /// Replaces the log with a snapshot if the log has grown large and all of its entries have been applied.
    async fn compact_if_due(&mut self) -> Result<(), QuorumError> {
        let is_large = self.wal.size_bytes() > self.snapshot_after_bytes.max(self.snapshot_bytes);
        if !is_large || self.applied_index() != self.raft.raft.raft_log.last_index() {
            return Ok(());
        }
        match self.compact().await {
            // The disk is too full for the new snapshot or the new log file. The old log file is still in place, and
            // can go on growing into its preallocated space.
            Err(QuorumError::Disk(error)) if error.is_full_before_rename() => Ok(()),
            other => other,
        }
    }

    /// Applies committed entries to the image or to the list of members.
    fn apply(&mut self, entries: Vec<Entry>) -> Result<(), QuorumError> {
        let path = self.wal.path();
        for entry in entries {
            if entry.entry_type != EntryType::EntryNormal {
                let change: MembershipEntry =
                    stored::decode(&entry.context).map_err(|error| damaged(path, error))?;
                let mut members = self
                    .raft
                    .apply_conf_change(&ConfChange::from(change.membership()))?;
                members.voters.sort();
                members.learners.sort();
                let store = self.raft.mut_store();
                store.voters = members.voters.into_iter().map(RaftId).collect();
                store.learners = members.learners.into_iter().map(RaftId).collect();
                if !change.records.is_empty() {
                    replay_records(Arc::make_mut(&mut store.image), &change.records, path)?;
                }
            } else if !entry.data.is_empty() {
                replay_entry(Arc::make_mut(&mut self.raft.mut_store().image), &entry.data, path)?;
                self.check_protocol_version()?;
            }
            self.raft.mut_store().applied = entry.index;
        }
        Ok(())
    }

    fn check_protocol_version(&self) -> Result<(), QuorumError> {
        check_protocol_version(self.image(), &self.dir)
    }

    /// Replaces this node's log, image and members with a snapshot from the leader. Only the term and the vote are
    /// kept.
    async fn install_snapshot(&mut self, data: &[u8]) -> Result<(), QuorumError> {
        let snapshot: StoredSnapshot = stored::decode(data).map_err(|error| damaged(&self.dir, error))?;
        let mut store = Store::new(&snapshot).map_err(|reason| damaged(&self.dir, reason))?;
        store.hard_state.term = self.raft.raft.term;
        store.hard_state.vote = self.raft.raft.vote;
        self.write_snapshot(&snapshot).await?;
        self.wal = Wal::create(&self.dir, Some(&store.whole_frame())).await?;
        *self.raft.mut_store() = store;
        tracing::info!(
            index = snapshot.index,
            "took the metadata from the controller's snapshot"
        );
        self.check_protocol_version()
    }

    /// Writes a snapshot of the image, and drops the entries that the snapshot covers from the log.
    async fn compact(&mut self) -> Result<(), QuorumError> {
        let snapshot = self.raft.store().take_snapshot()?;
        self.write_snapshot(&snapshot).await?;
        self.raft.mut_store().compact(&snapshot);
        self.wal = Wal::create(&self.dir, Some(&self.raft.store().whole_frame())).await?;
        Ok(())
    }

    async fn write_snapshot(&mut self, snapshot: &StoredSnapshot) -> Result<(), DiskError> {
        let bytes = encode_snapshot(snapshot);
        self.snapshot_bytes = bytes.len() as u64;
        replace_file::<D>(&self.dir.join(SNAPSHOT_FILE), bytes).await
    }
}

#[cfg(test)]
mod tests;
