//! Limits how many producers the partitions of one shard remember.
//!
//! If a producer were forgotten too early, its retries would be stored twice. So a new producer never evicts another.
//! Instead, while a limit is reached, producers that are new to a partition are refused until others have expired.

use std::cell::Cell;

use crate::config::Settings;
use crate::protocol::wire::{ApiError, ErrorCode};

/// The memory that one producer takes in a partition's hash table in the worst case, just after the table has grown.
pub(super) const PRODUCER_BYTES: usize = 408;
/// The shard's limit, divided by this, is the size of the *reserve*, which holds producers beyond the limits. A
/// producer whose batches a partition has refused may still have added that partition to its transaction. The
/// transaction can end only when its marker is written there, and writing a marker makes the partition remember the
/// producer.
const RESERVE_DIVISOR: usize = 8;

/// The limit that keeps a new producer out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProducerLimit {
    #[error("a partition remembers as many producers as raudal.max.producers.per.partition allows")]
    PerPartition,
    #[error("the producers that the shard remembers have used up raudal.producer.memory.bytes")]
    ShardMemory,
}

impl From<ProducerLimit> for ApiError {
    fn from(reason: ProducerLimit) -> Self {
        // Every producer retries after this code, and knows that the batch was not stored.
        ErrorCode::NOT_ENOUGH_REPLICAS.because(format!("the producer is new, and {reason}"))
    }
}

/// The count of a shard's producers, and the limits on it.
pub struct ProducerBudget {
    partition_limit: usize,
    shard_limit: usize,
    /// The number of producers on the shard. A producer counts once for each partition that remembers it.
    pub(super) count: Cell<usize>,
    /// How many of the counted producers are in the reserve, because they are known only from a marker that arrived
    /// while a limit was reached.
    pub(super) in_reserve: Cell<usize>,
    /// How many batches were refused because of a limit.
    pub refusals: Cell<u64>,
    /// The reason for the latest refusal, until a background task has logged it.
    pub unreported: Cell<Option<ProducerLimit>>,
}

impl ProducerBudget {
    pub fn new(settings: &Settings) -> Self {
        Self {
            partition_limit: settings.max_producers_per_partition,
            shard_limit: settings.producer_memory_bytes / PRODUCER_BYTES,
            count: Cell::new(0),
            in_reserve: Cell::new(0),
            refusals: Cell::new(0),
            unreported: Cell::new(None),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.count.get() * PRODUCER_BYTES
    }

    /// Returns the limit that keeps a partition with `known` producers from taking another, if any.
    pub(super) fn limit_reached(&self, known: usize) -> Option<ProducerLimit> {
        if known >= self.partition_limit {
            Some(ProducerLimit::PerPartition)
        } else {
            (self.count.get() >= self.shard_limit).then_some(ProducerLimit::ShardMemory)
        }
    }

    /// Returns whether the shard, or a partition with `known` producers, holds more than a leader would have admitted.
    pub(super) fn is_exceeded(&self, known: usize) -> bool {
        known > self.partition_limit || self.count.get() > self.shard_limit
    }

    /// Checks that a partition with `known` producers may take another, and records the refusal if not.
    pub(super) fn admit(&self, known: usize) -> Result<(), ProducerLimit> {
        let Some(reason) = self.limit_reached(known) else {
            return Ok(());
        };
        self.refusals.update(|count| count + 1);
        self.unreported.set(Some(reason));
        Err(reason)
    }

    /// Returns whether a partition with `known` producers may write a marker for a producer that it does not know. It
    /// may if no limit is reached, or if the [reserve](RESERVE_DIVISOR) has space.
    pub(super) fn can_admit_marker(&self, known: usize) -> bool {
        self.limit_reached(known).is_none() || self.in_reserve.get() <= self.shard_limit / RESERVE_DIVISOR
    }
}
