//! Raft's messages in our own encoding, and the checks that keep a bad one from making the crate panic.

use raft::eraftpb::{Message, MessageType};

use super::store::{Store, StoredEntry, StoredSnapshot};
use crate::metadata::Record;
use crate::protocol::wire::{Bytes, DecodeError, structs};
use crate::storage::stored;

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
    /// How far a node has come: its term, and its last entry.
    #[derive(Copy)]
    RaftPosition { term: u64, last_term: u64, last_index: u64 }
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

impl RaftPosition {
    pub fn furthest(self, other: Self) -> Self {
        let (last_term, last_index) =
            (self.last_term, self.last_index).max((other.last_term, other.last_index));
        Self { term: self.term.max(other.term), last_term, last_index }
    }
}

impl RaftMessage {
    fn is_of(&self, kind: MessageType) -> bool {
        KINDS.get(usize::from(self.kind)) == Some(&kind)
    }

    /// Whether a node may act on the message although it may have voted, and acknowledged entries, up to `floor`.
    pub fn respects(&self, floor: RaftPosition) -> bool {
        if self.is_of(MessageType::MsgRequestVote) || self.is_of(MessageType::MsgRequestPreVote) {
            self.term > floor.term && (self.log_term, self.index) >= (floor.last_term, floor.last_index)
        } else {
            self.term >= floor.term
        }
    }

    /// A leader's heartbeat never commits more than its recipient has acknowledged.
    pub(super) fn acknowledged_index(&self) -> Option<u64> {
        self.is_of(MessageType::MsgHeartbeat).then_some(self.commit)
    }

    pub(super) fn of(message: &Message) -> Option<Self> {
        let &Message { to, term, log_term, index, commit, commit_term, reject, reject_hint, .. } = message;
        let kind = KINDS.iter().position(|kind| *kind == message.msg_type)? as u8;
        let context = Bytes(message.context.to_vec());
        let snapshot = Bytes(message.get_snapshot().data.to_vec());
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
                entry.index == index + 1 + place as u64
                    && (1..=term).contains(&entry.term)
                    && is_bounded(entry)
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
            let snapshot: StoredSnapshot = stored::decode_received(&self.snapshot.0).ok()?;
            Store::new(&snapshot).ok().filter(|_| {
                (1..MAX_COUNT).contains(&snapshot.index) && (1..=term).contains(&snapshot.term)
            })?;
            message.set_snapshot(snapshot.for_raft());
        }
        is_sound.then_some(message)
    }
}

/// Once an entry is stored, it is decoded as our own. Any other fault in it, such as a record of a later
/// release, must stop the node with its reason.
fn is_bounded(entry: &StoredEntry) -> bool {
    entry.is_membership
        || !matches!(stored::decode_received::<Vec<Record>>(&entry.data.0), Err(DecodeError::TooManyElements))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Founding;

    #[test]
    fn an_entry_or_a_snapshot_that_would_fill_the_memory_is_dropped() {
        for (count, is_taken) in [(1000, true), (2_000_000, false)] {
            let records: Vec<Record> = vec![Founding::default().into(); count];
            let mut data = Bytes::default();
            let mut snapshot = Bytes::default();
            stored::encode(&records, &mut data.0);
            let whole = StoredSnapshot { index: 1, term: 1, voters: vec![1], records, learners: vec![] };
            stored::encode(&whole, &mut snapshot.0);
            let entries = vec![StoredEntry { index: 1, term: 1, data, is_membership: false }];
            let append = RaftMessage { kind: 0, term: 1, entries, ..RaftMessage::default() };
            let install = RaftMessage { kind: 6, term: 1, snapshot, ..RaftMessage::default() };
            assert_eq!([append, install].map(|message| message.checked(1, 0).is_some()), [is_taken; 2]);
        }
    }
}
