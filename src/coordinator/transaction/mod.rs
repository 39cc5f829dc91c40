//! The transaction coordinator for one partition of `__transaction_state`, as a state machine that does no I/O.
//!
//! Like the group coordinator, it turns an operation into records and a reply. Its stored state changes only by
//! replaying records. A transaction ends in two steps. First the decision to commit or abort is stored, and the runtime
//! gets a [`TxnDecision`] whose markers it must write. Once every partition has its marker, the transaction is stored
//! as complete.

mod add_partitions_to_txn;
mod admin;
mod commit_hold;
mod end_txn;
mod init_producer_id;
mod record;
mod recovery;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use admin::{Filter, TxnInPartition, TxnStatus};
use record::TxnMetadata;
pub use record::{Record, State};

use crate::config::Settings;
use crate::protocol::ids::{PartitionIndex, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{ErrorCode, TransactionTopic};

/// The highest producer epoch. No producer is given this epoch, so any open transaction can be aborted with an epoch
/// above its producer's.
const LAST_EPOCH: i16 = i16::MAX;
/// The estimated memory of a transactional id, apart from its strings and partitions.
const OVERHEAD_BYTES: usize = 256;

/// The decision to commit or abort a transaction. Its markers must be written once the coordinator's records so far are
/// committed.
#[derive(Clone, Debug, PartialEq)]
pub struct TxnDecision {
    /// The transactional id.
    pub id: Arc<str>,
    /// The producer id and epoch to write in the markers.
    pub producer: ProducerIdAndEpoch,
    pub commits: bool,
    pub topics: Vec<TransactionTopic>,
}

/// The reason why an operation did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxnError {
    Error(ErrorCode),
    /// The operation needs an unused producer id. Run it again with [`OperationContext::new_producer_id`] set.
    NeedsProducerId,
}

impl From<ErrorCode> for TxnError {
    fn from(code: ErrorCode) -> Self {
        Self::Error(code)
    }
}

/// Gives one operation its inputs, and collects its records and decisions.
pub struct OperationContext<'a> {
    pub now: Instant,
    pub wall_ms: i64,
    pub settings: &'a Settings,
    /// The memory that all of the shard's transaction coordinators use together.
    pub used_bytes: usize,
    /// An unused producer id, which the caller supplies after [`TxnError::NeedsProducerId`].
    pub new_producer_id: Option<ProducerId>,
    /// The records to append to the log.
    pub records: Vec<Record>,
    /// The transactions whose markers must be written.
    pub decisions: Vec<TxnDecision>,
}

impl OperationContext<'_> {
    fn take_producer_id(&mut self) -> Result<ProducerId, TxnError> {
        self.new_producer_id.take().ok_or(TxnError::NeedsProducerId)
    }

    /// Checks that the shard's transactional ids may take `more_bytes` under `raudal.transaction.memory.bytes`.
    fn check_memory(&self, more_bytes: usize) -> Result<(), ErrorCode> {
        let fits = self.used_bytes + more_bytes <= self.settings.transaction_memory_bytes;
        if fits {
            Ok(())
        } else {
            Err(ErrorCode::POLICY_VIOLATION)
        }
    }
}

/// One transactional id's stored state, with its deadline.
struct Entry {
    txn: TxnMetadata,
    /// The time at which an open transaction times out. For a decided one whose markers have not been requested, the
    /// deadline is due at once.
    deadline: Option<Instant>,
}

/// The transactional ids of one partition. `raudal.transaction.memory.bytes` limits the memory of all of a shard's
/// transaction coordinators together.
#[derive(Default)]
pub struct Coordinator {
    entries: BTreeMap<Arc<str>, Entry>,
    /// The deadline of each entry that has one, earliest first.
    deadlines: BTreeSet<(Instant, Arc<str>)>,
    bytes: usize,
    hold: commit_hold::CommitHold,
}

impl TxnMetadata {
    fn producer(&self) -> ProducerIdAndEpoch {
        ProducerIdAndEpoch::new(self.producer_id, self.epoch)
    }

    fn topics(&self) -> &[TransactionTopic] {
        self.topics.as_deref().unwrap_or_default()
    }

    /// Returns an estimate of the memory that the transactional id `id` takes in this state.
    fn bytes(&self, id: &str) -> usize {
        let topics = self
            .topics()
            .iter()
            .map(|listed| size_of_val(listed) + listed.topic.len() + size_of_val(&listed.partitions[..]));
        OVERHEAD_BYTES + id.len() + topics.sum::<usize>()
    }

    /// Returns whether the partition has been added to the transaction.
    fn has_partition(&self, topic: &str, index: PartitionIndex) -> bool {
        let position = self
            .topics()
            .binary_search_by(|listed| listed.topic.as_str().cmp(topic));
        position.is_ok_and(|position| self.topics()[position].partitions.binary_search(&index.0).is_ok())
    }

    /// Returns whether the current epoch came from bumping the given producer's epoch. A request from that producer is
    /// then a retry, or follows a timeout, and does not come from a zombie. This is false if another producer caused
    /// the bump, or once the next transaction has begun. A bump from `LAST_EPOCH - 1`, the highest epoch that a
    /// producer gets, leads to epoch 0 of a new producer id.
    fn was_bumped_from(
        &self,
        ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        }: ProducerIdAndEpoch,
    ) -> bool {
        let has_raised_epoch = producer_id == self.producer_id && (0..self.epoch).contains(&epoch);
        let has_used_up_id =
            producer_id == self.previous_producer_id && epoch >= LAST_EPOCH - 1 && self.epoch == 0;
        (has_raised_epoch || has_used_up_id) && epoch == self.last_epoch
    }

    /// Returns the time until an open transaction times out. This is never more than its timeout, even if the clock has
    /// gone back since the transaction began.
    fn time_left(&self, wall_ms: i64) -> Duration {
        let elapsed_ms = wall_ms.saturating_sub(self.begun_ms).max(0);
        let left_ms = i64::from(self.timeout_ms).saturating_sub(elapsed_ms);
        Duration::from_millis(left_ms.max(0) as u64)
    }
}

impl Coordinator {
    /// Returns an estimate of the memory that the transactional ids take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn get(&self, id: &str) -> Option<&TxnMetadata> {
        self.entries.get(id).map(|entry| &entry.txn)
    }

    /// Returns whether the transactional id has a decided transaction whose markers are still being written.
    pub fn is_ending(&self, id: &str) -> bool {
        self.get(id).is_some_and(|txn| txn.state.is_ending())
    }

    /// Applies a record, which replaces or removes the whole state of its transactional id.
    pub fn replay(&mut self, Record { id, txn }: Record, context: &OperationContext<'_>) {
        if let Some(before) = self.entries.remove(&id) {
            self.bytes -= before.txn.bytes(&id);
            if let Some(deadline) = before.deadline {
                self.deadlines.remove(&(deadline, id.clone()));
            }
        }
        let Some(txn) = txn else { return };
        let deadline = match txn.state {
            State::Ongoing => Some(context.now + txn.time_left(context.wall_ms)),
            state => state.is_ending().then_some(context.now),
        };
        self.bytes += txn.bytes(&id);
        self.deadlines
            .extend(deadline.map(|deadline| (deadline, id.clone())));
        self.entries.insert(id, Entry { txn, deadline });
    }

    /// Queues a record with a transactional id's new state, or a tombstone for `None`, and applies it.
    fn store(&mut self, id: &str, txn: Option<TxnMetadata>, context: &mut OperationContext<'_>) {
        let id = self
            .entries
            .get_key_value(id)
            .map_or_else(|| id.into(), |(id, _)| id.clone());
        let record = Record {
            id,
            txn: txn.map(|txn| TxnMetadata {
                updated_ms: context.wall_ms,
                ..txn
            }),
        };
        context.records.push(record.clone());
        self.replay(record, context);
    }

    /// Returns the time at which [`Self::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Aborts one transaction that has timed out, or requests the markers for one that an earlier coordinator decided.
    /// Returns `false` if no deadline has passed.
    pub fn tick(&mut self, context: &mut OperationContext<'_>) -> bool {
        let Some((_, id)) = self
            .deadlines
            .first()
            .filter(|(deadline, _)| *deadline <= context.now)
            .cloned()
        else {
            return false;
        };
        match self.get(&id).filter(|txn| txn.state == State::Ongoing).cloned() {
            // The producer may just be slow. Remember its epoch, so that it can ask for the new one and continue.
            Some(txn) => self.abort_and_fence(
                &id,
                TxnMetadata {
                    last_epoch: txn.epoch,
                    ..txn
                },
                context,
            ),
            None => self.request_markers(&id, context),
        }
        true
    }

    /// Removes the first transactional id that follows `after` if it has expired, and returns that id either way.
    /// Returns `None` after the last id.
    pub fn sweep(&mut self, after: Option<&str>, context: &mut OperationContext<'_>) -> Option<Arc<str>> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let (id, entry) = self.entries.range::<str, _>((from, Bound::Unbounded)).next()?;
        let id = id.clone();
        let TxnMetadata {
            state, updated_ms, ..
        } = &entry.txn;
        let is_idle = *state != State::Ongoing && !state.is_ending();
        let idle_ms = context.wall_ms.saturating_sub(*updated_ms);
        if is_idle && idle_ms >= context.settings.transactional_id_expiration_ms {
            self.store(&id, None, context);
        }
        Some(id)
    }
}

#[cfg(test)]
mod tests;
