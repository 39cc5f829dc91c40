//! The transaction coordinator of one `__transaction_state` partition, as a pure state machine.
//!
//! Like the group coordinator, it turns an operation into records plus a reply, and changes only by
//! replaying records. A transaction ends in two steps. Its decision is stored first, which leaves an
//! [`Ending`] for the driver. Only when every partition has its marker is it stored as complete.

mod admin;
mod ending;
mod fencing;
mod joining;
mod record;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use admin::{Filter, TxnStatus};
use record::Txn;
pub use record::{Record, State};

pub use super::state_machine::Producer;
use crate::config::Settings;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{ErrorCode, TransactionTopic};

/// A producer is never given this epoch, so that its transaction can always be aborted with a higher one.
const LAST_EPOCH: i16 = i16::MAX;
/// What an id is taken to cost, apart from its texts and partitions.
const OVERHEAD_BYTES: usize = 256;

/// A decision whose markers must be written, once the records so far are committed.
#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub id: Arc<str>,
    pub producer: Producer,
    pub commits: bool,
    pub topics: Vec<TransactionTopic>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Error(ErrorCode),
    /// The operation should be tried again with [`Turn::fresh_id`] set.
    NeedsProducerId,
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Self {
        Self::Error(code)
    }
}

pub struct Turn<'a> {
    pub now: Instant,
    pub wall_ms: i64,
    pub settings: &'a Settings,
    /// What the shard's transactions take in memory.
    pub used_bytes: usize,
    pub fresh_id: Option<ProducerId>,
    pub records: Vec<Record>,
    pub endings: Vec<Ending>,
}

impl Turn<'_> {
    fn take_id(&mut self) -> Result<ProducerId, Refusal> {
        self.fresh_id.take().ok_or(Refusal::NeedsProducerId)
    }

    fn check_room(&self, more_bytes: usize) -> Result<(), ErrorCode> {
        let has_room = self.used_bytes + more_bytes <= self.settings.transaction_memory_bytes;
        has_room.then_some(()).ok_or(ErrorCode::POLICY_VIOLATION)
    }
}

struct Entry {
    txn: Txn,
    /// When it times out, or when its markers should be started on.
    deadline: Option<Instant>,
}

/// `raudal.transaction.memory.bytes` bounds the coordinators of a shard together.
#[derive(Default)]
pub struct Coordinator {
    entries: BTreeMap<Arc<str>, Entry>,
    deadlines: BTreeSet<(Instant, Arc<str>)>,
    bytes: usize,
}

impl Txn {
    fn topics(&self) -> &[TransactionTopic] {
        self.topics.as_deref().unwrap_or_default()
    }

    fn bytes(&self, id: &str) -> usize {
        let topics =
            self.topics().iter().map(|it| size_of_val(it) + it.topic.len() + size_of_val(&it.partitions[..]));
        OVERHEAD_BYTES + id.len() + topics.sum::<usize>()
    }

    fn holds(&self, topic: &str, partition: i32) -> bool {
        let place = self.topics().binary_search_by(|it| it.topic.as_str().cmp(topic));
        place.is_ok_and(|place| self.topics()[place].partitions.binary_search(&partition).is_ok())
    }
}

impl Coordinator {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn get(&self, id: &str) -> Option<&Txn> {
        self.entries.get(id).map(|entry| &entry.txn)
    }

    /// Whether the id's last transaction is still getting its markers.
    pub fn is_ending(&self, id: &str) -> bool {
        self.get(id).is_some_and(|txn| txn.state.is_ending())
    }

    pub fn replay(&mut self, Record { id, txn }: Record, turn: &Turn<'_>) {
        if let Some(before) = self.entries.remove(&id) {
            self.bytes -= before.txn.bytes(&id);
            before.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, id.clone())));
        }
        let Some(txn) = txn else { return };
        let left_ms = txn.begun_ms.saturating_sub(turn.wall_ms).min(0).saturating_add(txn.timeout_ms.into());
        let deadline = match txn.state {
            State::Ongoing => Some(turn.now + Duration::from_millis(left_ms.max(0) as u64)),
            state => state.is_ending().then_some(turn.now),
        };
        self.bytes += txn.bytes(&id);
        self.deadlines.extend(deadline.map(|deadline| (deadline, id.clone())));
        self.entries.insert(id, Entry { txn, deadline });
    }

    fn store(&mut self, id: &str, txn: Option<Txn>, turn: &mut Turn<'_>) {
        let id = self.entries.get_key_value(id).map_or_else(|| id.into(), |(id, _)| id.clone());
        let record = Record { id, txn: txn.map(|txn| Txn { updated_ms: turn.wall_ms, ..txn }) };
        turn.records.push(record.clone());
        self.replay(record, turn);
    }

    /// When [`Self::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Aborts one transaction that has timed out, or resumes one that an earlier coordinator had decided.
    /// It says whether there was one.
    pub fn tick(&mut self, turn: &mut Turn<'_>) -> bool {
        let Some((_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= turn.now).cloned()
        else {
            return false;
        };
        match self.get(&id).filter(|txn| txn.state == State::Ongoing).cloned() {
            // The producer may be merely slow, and can then start afresh.
            Some(txn) => self.abort_and_fence(&id, Txn { last_epoch: txn.epoch, ..txn }, turn),
            None => self.start_ending(&id, turn),
        }
        true
    }

    /// Forgets the id that follows `after` if it has been unused for long, and returns it if there was one.
    pub fn sweep(&mut self, after: Option<&str>, turn: &mut Turn<'_>) -> Option<Arc<str>> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let (id, entry) = self.entries.range::<str, _>((from, Bound::Unbounded)).next()?;
        let id = id.clone();
        let Txn { state, updated_ms, .. } = &entry.txn;
        let is_idle = *state != State::Ongoing && !state.is_ending();
        if is_idle && turn.wall_ms.saturating_sub(*updated_ms) >= turn.settings.transactional_id_expiration_ms
        {
            self.store(&id, None, turn);
        }
        Some(id)
    }
}

#[cfg(test)]
mod tests;
