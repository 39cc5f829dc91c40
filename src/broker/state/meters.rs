//! What a shard measures about itself, in plain cells that only its own thread touches.

use std::cell::{Cell, OnceCell};
use std::time::Duration;

use crate::metadata::Partition;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::runtime::env::Space;
use crate::util::histogram::Histogram;

/// Above every API's key.
const API_KEYS: usize = 128;

#[derive(Clone, Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.update(|count| count + amount as u64);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

#[derive(Clone, Default)]
pub struct Counters {
    pub requests: Counter,
    pub produce_requests: Counter,
    pub produce_bytes: Counter,
    /// Requests sent to the controller, images received from it, connections taken over, and errands from other shards.
    pub cross_shard_messages: Counter,
    pub sendfile_bytes: Counter,
    pub refused_connections: Counter,
    pub failed_authentications: Counter,
    /// Operations that ACLs have refused.
    pub denials: Counter,
    /// The pauses that quotas have imposed.
    pub throttled_ms: Counter,
}

#[derive(Clone, Default)]
pub struct Flow {
    pub records: Counter,
    /// Of whole batches, as they are on the wire.
    pub bytes: Counter,
}

impl Flow {
    #[inline]
    pub fn add(&self, records: usize, bytes: usize) {
        self.records.add(records);
        self.bytes.add(bytes);
    }
}

/// What producers have stored, and what consumers were sent.
#[derive(Clone, Default)]
pub struct Traffic {
    pub produced: Flow,
    pub fetched: Flow,
}

impl Traffic {
    pub fn add(&self, other: &Self) {
        for (own, more) in [(&self.produced, &other.produced), (&self.fetched, &other.fetched)] {
            own.add(more.records.get() as usize, more.bytes.get() as usize);
        }
    }
}

/// By API key. An API that nobody calls takes no memory.
#[derive(Clone)]
pub struct Latencies([OnceCell<Box<Histogram>>; API_KEYS]);

impl Default for Latencies {
    fn default() -> Self {
        Self([const { OnceCell::new() }; API_KEYS])
    }
}

impl Latencies {
    #[inline]
    pub fn note(&self, api_key: i16, took: Duration) {
        if let Some(slot) = self.0.get(api_key as usize) {
            slot.get_or_init(Box::default).note(took);
        }
    }

    pub fn of(&self, api_key: i16) -> Option<&Histogram> {
        Some(self.0.get(api_key as usize)?.get()?)
    }
}

/// The metadata quorum as this node sees it.
#[derive(Clone, Copy, Default)]
pub struct QuorumState {
    pub leader: Option<NodeId>,
    pub term: u64,
    pub applied: u64,
    pub voters: usize,
    pub is_voter: bool,
}

#[derive(Clone, Default)]
pub struct Meters {
    pub traffic: Traffic,
    pub latencies: Latencies,
    pub slow_requests: Counter,
    pub connections: Cell<usize>,
    /// Requests that have been read and not answered.
    pub unanswered: Cell<usize>,
    pub bytes_to_followers: Counter,
    pub bytes_from_leaders: Counter,
    pub isr_shrinks: Counter,
    pub isr_expansions: Counter,
    pub leader_changes: Counter,
    pub space: Cell<Option<Space>>,
}

impl Meters {
    /// Only a partition's new leader counts its change, so that the nodes' counts add up.
    pub(in crate::broker) fn note_change(&self, own: BrokerId, before: &Partition, after: &Partition) {
        if after.leader_broker() == own && !before.replicas.is_empty() {
            let lost = |from: &[NodeId], to: &[NodeId]| from.iter().filter(|node| !to.contains(node)).count();
            self.isr_shrinks.add(lost(&before.in_sync, &after.in_sync));
            self.isr_expansions.add(lost(&after.in_sync, &before.in_sync));
            self.leader_changes.add((before.leader_broker() != own).into());
        }
    }
}
