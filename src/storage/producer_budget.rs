//! Bounds the producers that the partitions of one shard remember.
//!
//! A producer that is forgotten too early has its retries stored twice. So a bound never makes room: it refuses
//! the producers that are new to a partition, until others have expired.

use std::cell::Cell;

use crate::config::Settings;
use crate::protocol::wire::{ApiError, ErrorCode};

/// What a producer takes in a partition's hash table just after that has grown, when it is emptiest.
pub(super) const PRODUCER_BYTES: usize = 408;
/// Beyond the bound, this share of it is kept for the markers of transactions whose batches were refused.
const RESERVE_DIVISOR: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error("a partition remembers as many producers as raudal.max.producers.per.partition allows")]
    InPartition,
    #[error("the producers that the shard remembers have used up raudal.producer.memory.bytes")]
    InShard,
}

impl From<NoRoom> for ApiError {
    fn from(reason: NoRoom) -> Self {
        // Every producer retries after this code, and knows that nothing was stored.
        ErrorCode::NOT_ENOUGH_REPLICAS.because(format!("the producer is new, and {reason}"))
    }
}

pub struct ProducerRoom {
    partition_limit: usize,
    shard_limit: usize,
    /// A producer counts once for each partition that remembers it.
    pub(super) count: Cell<usize>,
    /// How many of those are known only by a marker that came while there was no room.
    pub(super) in_reserve: Cell<usize>,
    pub refusals: Cell<u64>,
    /// The latest refusal, until somebody has logged it.
    pub unreported: Cell<Option<NoRoom>>,
}

impl ProducerRoom {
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

    /// Why a partition that remembers `known` producers can take no other.
    pub(super) fn shortage(&self, known: usize) -> Option<NoRoom> {
        if known >= self.partition_limit {
            Some(NoRoom::InPartition)
        } else {
            (self.count.get() >= self.shard_limit).then_some(NoRoom::InShard)
        }
    }

    /// Whether there are more producers than a leader would have let in.
    pub(super) fn is_exceeded(&self, known: usize) -> bool {
        known > self.partition_limit || self.count.get() > self.shard_limit
    }

    pub(super) fn admit(&self, known: usize) -> Result<(), NoRoom> {
        let Some(reason) = self.shortage(known) else { return Ok(()) };
        self.refusals.update(|count| count + 1);
        self.unreported.set(Some(reason));
        Err(reason)
    }

    pub(super) fn has_room_for_marker(&self, known: usize) -> bool {
        self.shortage(known).is_none() || self.in_reserve.get() <= self.shard_limit / RESERVE_DIVISOR
    }
}
