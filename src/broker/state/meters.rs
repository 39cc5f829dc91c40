//! The counters and gauges of one shard. They are plain cells, because only the shard's own thread touches them.

use std::cell::{Cell, OnceCell};
use std::time::Duration;

use crate::metadata::Partition;
use crate::protocol::ids::{BrokerId, NodeId};
use crate::runtime::env::Space;
use crate::util::histogram::Histogram;

/// A number above every API key.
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

/// Counts of a shard's requests and connections since it started.
#[derive(Clone, Default)]
pub struct Counters {
    pub requests: Counter,
    pub produce_requests: Counter,
    pub produce_bytes: Counter,
    /// The messages between this shard and the node's shards: its calls to the controller, and the metadata updates,
    /// sockets from other nodes and shard requests that it has received.
    pub cross_shard_messages: Counter,
    pub sendfile_bytes: Counter,
    pub refused_connections: Counter,
    pub failed_authentications: Counter,
    /// The operations that ACLs have denied.
    pub denials: Counter,
    /// The total time for which quotas have throttled clients.
    pub throttled_ms: Counter,
}

/// The records and bytes that have moved in one direction.
#[derive(Clone, Default)]
pub struct Flow {
    pub records: Counter,
    /// The size of the whole batches, as they are on the wire.
    pub bytes: Counter,
}

impl Flow {
    #[inline]
    pub fn add(&self, records: usize, bytes: usize) {
        self.records.add(records);
        self.bytes.add(bytes);
    }
}

/// The data that producers have appended and that consumers have fetched.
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

/// A histogram of request latencies for each API key. An API that nobody calls has none allocated.
#[derive(Clone)]
pub struct Latencies([OnceCell<Box<Histogram>>; API_KEYS]);

impl Default for Latencies {
    fn default() -> Self {
        Self([const { OnceCell::new() }; API_KEYS])
    }
}

impl Latencies {
    #[inline]
    pub fn record(&self, api_key: i16, took: Duration) {
        if let Some(slot) = self.0.get(api_key as usize) {
            slot.get_or_init(Box::default).record(took);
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

/// Measurements of a shard's traffic, replication and disk.
#[derive(Clone, Default)]
pub struct Meters {
    pub traffic: Traffic,
    pub latencies: Latencies,
    pub slow_requests: Counter,
    pub connections: Cell<usize>,
    /// The number of requests that have been read and not answered yet.
    pub unanswered: Cell<usize>,
    pub bytes_to_followers: Counter,
    pub bytes_from_leaders: Counter,
    pub isr_shrinks: Counter,
    pub isr_expansions: Counter,
    pub leader_changes: Counter,
    /// The replicas that the balancer has moved from this shard to another.
    pub balancer_moves: Counter,
    /// The size and free space of the data directory's file system, as last measured.
    pub space: Cell<Option<Space>>,
}

impl Meters {
    /// Counts the changes to a partition's ISR and leader. Only the broker that leads the partition after the change
    /// counts them, so that a sum over all nodes counts each change once.
    pub(in crate::broker) fn record_partition_change(
        &self,
        own: BrokerId,
        before: &Partition,
        after: &Partition,
    ) {
        if after.leader_broker() == own && !before.replicas.is_empty() {
            let count_missing =
                |from: &[NodeId], to: &[NodeId]| from.iter().filter(|node| !to.contains(node)).count();
            self.isr_shrinks.add(count_missing(&before.isr, &after.isr));
            self.isr_expansions.add(count_missing(&after.isr, &before.isr));
            self.leader_changes.add((before.leader_broker() != own).into());
        }
    }
}
