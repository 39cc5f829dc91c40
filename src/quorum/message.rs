//! Raft's messages in our own encoding, and the checks that keep a bad one from making the crate panic.

use raft::eraftpb::{Message, MessageType};

use super::store::{Store, StoredEntry, StoredSnapshot};
use crate::stored;
use crate::wire::{Bytes, structs};

/// What one node may send another. A message's kind is its place here.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgTimeoutNow,
];
/// No term or index gets near this, and the crate's arithmetic on one below it cannot overflow.
const MAX_COUNT: u64 = 1 << 62;

structs! {
    RaftMessage {
        kind: u8,
        to: u64,
        term: u64,
        log_term: u64,
        index: u64,
        commit: u64,
        commit_term: u64,
        reject: bool,
        reject_hint: u64,
        context: Bytes,
        entries: Vec<StoredEntry>,
        snapshot: Bytes,
    }
}

impl RaftMessage {
    pub(super) fn of(message: &Message) -> Option<Self> {
        let &Message { to, term, log_term, index, commit, commit_term, reject, reject_hint, .. } = message;
        let kind = KINDS.iter().position(|kind| *kind == message.msg_type)? as u8;
        let (context, snapshot) =
            (Bytes(message.context.to_vec()), Bytes(message.get_snapshot().data.to_vec()));
        let entries = message.entries.iter().map(Into::into).collect();
        Some(Self {
            kind,
            to,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject,
            reject_hint,
            context,
            entries,
            snapshot,
        })
    }

    /// `None` for a message that no correct node sends to one whose log ends at `last_index`.
    pub(super) fn checked(self, from: u64, last_index: u64) -> Option<Message> {
        let Self { to, term, log_term, index, commit, commit_term, reject, reject_hint, .. } = self;
        let msg_type = *KINDS.get(usize::from(self.kind))?;
        let is_in_range =
            [term, log_term, index, commit, commit_term, reject_hint].iter().all(|count| *count < MAX_COUNT);
        let mut entries = self.entries.iter().enumerate();
        let is_sound = is_in_range
            && from != 0
            && (term > 0 || reject)
            && entries.all(|(place, entry)| {
                entry.index == index + 1 + place as u64 && (1..=term).contains(&entry.term)
            })
            && match msg_type {
                MessageType::MsgHeartbeat => commit <= last_index,
                MessageType::MsgAppendResponse => reject || index <= last_index,
                // The crate takes term 0 for that of any entry that it does not have.
                MessageType::MsgAppend => log_term > 0 || index == 0,
                _ => true,
            };
        let mut message = Message {
            msg_type,
            from,
            to,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject,
            reject_hint,
            ..Message::default()
        };
        message.context = self.context.0.into();
        message.entries = self.entries.into_iter().map(Into::into).collect();
        if msg_type == MessageType::MsgSnapshot {
            let snapshot: StoredSnapshot = stored::decode(&self.snapshot.0).ok()?;
            Store::new(&snapshot).ok().filter(|_| {
                (1..MAX_COUNT).contains(&snapshot.index) && (1..=term).contains(&snapshot.term)
            })?;
            message.set_snapshot(snapshot.for_raft());
        }
        is_sound.then_some(message)
    }
}
