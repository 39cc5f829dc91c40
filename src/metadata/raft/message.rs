//! Raft's messages in our own encoding, and the checks that keep an invalid message from making the `raft` crate panic.

use bytes::Bytes;
use raft::eraftpb::{Message, MessageType};

use super::MembershipEntry;
use super::store::{Store, StoredEntry, StoredSnapshot};
use crate::metadata::Record;
use crate::protocol::ids::RaftId;
use crate::protocol::wire::{DecodeError, structs};
use crate::storage::stored;

/// The types of message that one node may send to another. [`RaftMessage::kind`] is an index into this list, so the
/// order is part of the protocol.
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
/// The bound on terms and indexes. No real one gets near it, and the crate's arithmetic cannot overflow below it.
const MAX_TERM_OR_INDEX: u64 = 1 << 62;

structs! {
    /// A node's progress in Raft: its current term, and the term and index of its last entry.
    #[derive(Copy)]
    RaftPosition { term: u64, last_term: u64, last_index: u64 }
    /// The fields of the crate's `Message` that we use. The sender is not among them, since the connection identifies
    /// it.
    RaftMessage {
        kind: u8,
        to: RaftId,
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
    /// Returns the higher of the two terms, together with the more up-to-date of the two log ends.
    pub fn furthest(self, other: Self) -> Self {
        let is_other_ahead = (other.last_term, other.last_index) > (self.last_term, self.last_index);
        let furthest_log = if is_other_ahead { other } else { self };
        Self {
            term: self.term.max(other.term),
            ..furthest_log
        }
    }
}

impl RaftMessage {
    fn has_type(&self, kind: MessageType) -> bool {
        KINDS.get(usize::from(self.kind)) == Some(&kind)
    }

    /// Returns whether a node may act on this message although it may have forgotten votes and entries up to `floor`.
    ///
    /// A node may have forgotten them if its data directory is a copy (`broker/node/old_copy.rs`). Such a node must not
    /// vote again in a term in which it may have voted, nor for a candidate that lacks an entry which it may have
    /// acknowledged.
    pub fn is_safe_after_forgetting(&self, floor: RaftPosition) -> bool {
        if self.has_type(MessageType::MsgRequestVote) || self.has_type(MessageType::MsgRequestPreVote) {
            self.term > floor.term && (self.log_term, self.index) >= (floor.last_term, floor.last_index)
        } else {
            self.term >= floor.term
        }
    }

    /// Returns an index up to which the recipient must have acknowledged the log, if this message is a heartbeat. A
    /// leader never puts a higher commit index into a heartbeat than the recipient has acknowledged.
    pub(super) fn acknowledged_index(&self) -> Option<u64> {
        self.has_type(MessageType::MsgHeartbeat).then_some(self.commit)
    }

    /// Converts a message of the crate. Returns `None` for a type that is never sent to another node.
    pub(super) fn of(message: &Message) -> Option<Self> {
        let &Message {
            to,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject,
            reject_hint,
            ..
        } = message;
        let kind = KINDS.iter().position(|kind| *kind == message.msg_type)? as u8;
        let context = message.context.clone();
        let snapshot = message.get_snapshot().data.clone();
        let entries = message.entries.iter().map(Into::into).collect();
        Some(Self {
            kind,
            to: RaftId(to),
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

    /// Returns whether a correct node could send this message to a node whose log ends at `last_index`.
    fn is_valid(&self, msg_type: MessageType, last_index: u64) -> bool {
        let numbers = [
            self.term,
            self.log_term,
            self.index,
            self.commit,
            self.commit_term,
            self.reject_hint,
        ];
        if numbers.iter().any(|number| *number >= MAX_TERM_OR_INDEX) {
            return false;
        }
        let has_term = self.term > 0 || self.reject;
        let fits_log = match msg_type {
            MessageType::MsgHeartbeat => self.commit <= last_index,
            MessageType::MsgAppendResponse => self.reject || self.index <= last_index,
            // The crate uses 0 as the term of any entry that it does not have. An append after an entry of term 0 would
            // therefore seem to match the log at any index.
            MessageType::MsgAppend => self.log_term > 0 || self.index == 0,
            _ => true,
        };
        has_term && fits_log && self.has_valid_entries()
    }

    /// Returns whether the entries follow `index` without a gap, have plausible terms, and are safe to decode.
    fn has_valid_entries(&self) -> bool {
        self.entries
            .iter()
            .zip(self.index + 1..)
            .all(|(entry, expected_index)| {
                entry.index == expected_index && (1..=self.term).contains(&entry.term) && is_bounded(entry)
            })
    }

    /// Converts a received message for the crate. Returns `None` if no correct node would send it to a node whose log
    /// ends at `last_index`.
    pub(super) fn checked(self, from: RaftId, last_index: u64) -> Option<Message> {
        let Self {
            to,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject,
            reject_hint,
            ..
        } = self;
        let msg_type = *KINDS.get(usize::from(self.kind))?;
        if from.0 == raft::INVALID_ID || !self.is_valid(msg_type, last_index) {
            return None;
        }
        let mut message = Message {
            msg_type,
            from: from.0,
            to: to.0,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject,
            reject_hint,
            ..Message::default()
        };
        message.context = self.context;
        message.entries = self.entries.into_iter().map(Into::into).collect();
        if msg_type == MessageType::MsgSnapshot {
            let snapshot: StoredSnapshot = stored::decode_received(&self.snapshot).ok()?;
            let is_in_range =
                (1..MAX_TERM_OR_INDEX).contains(&snapshot.index) && (1..=term).contains(&snapshot.term);
            if !is_in_range || Store::new(&snapshot).is_err() {
                return None;
            }
            message.set_snapshot(snapshot.for_raft());
        }
        Some(message)
    }
}

/// Returns whether the entry's records stay within the limit on elements that applies to bytes from the network.
///
/// The check must come when the entry arrives, because a stored entry is decoded without that limit. Any other decoding
/// error is let through on purpose. The entry may hold a record of a later release, and the node must then go on to
/// apply the log, so that it stops with an error about the protocol version.
fn is_bounded(entry: &StoredEntry) -> bool {
    let error = match entry.is_membership {
        true => stored::decode_received::<MembershipEntry>(&entry.data).err(),
        false => stored::decode_received::<Vec<Record>>(&entry.data).err(),
    };
    error != Some(DecodeError::TooManyElements)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Founding;

    #[test]
    fn an_entry_or_a_snapshot_that_would_fill_the_memory_is_dropped() {
        for (count, is_accepted) in [(1000, true), (2_000_000, false)] {
            let records: Vec<Record> = vec![Founding::default().into(); count];
            let mut data = Vec::new();
            let mut snapshot = Vec::new();
            stored::encode(&records, &mut data);
            let whole = StoredSnapshot {
                index: 1,
                term: 1,
                voters: vec![RaftId(1)],
                records,
                learners: vec![],
            };
            stored::encode(&whole, &mut snapshot);
            let entries = vec![StoredEntry {
                index: 1,
                term: 1,
                data: data.into(),
                is_membership: false,
            }];
            let append = RaftMessage {
                kind: 0,
                term: 1,
                entries,
                ..RaftMessage::default()
            };
            let install = RaftMessage {
                kind: 6,
                term: 1,
                snapshot: snapshot.into(),
                ..RaftMessage::default()
            };
            assert_eq!(
                [append, install].map(|message| message.checked(RaftId(1), 0).is_some()),
                [is_accepted; 2]
            );
        }
    }
}
