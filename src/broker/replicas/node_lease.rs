//! Until when a node may be sure that no other has taken over the partitions that it leads.
//!
//! Shard 0 writes it a few times a second, and every shard reads it without a lock. `node/leases` has the protocol.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::metadata::Partition;
use crate::protocol::ids::NodeId;

/// An instant that threads can share, in microseconds since the lease was made.
#[derive(Default)]
struct Deadline(AtomicU64);

pub struct Lease {
    made_at: Instant,
    /// What most of the voters have granted. It covers every partition.
    from_voters: Deadline,
    /// What each node has granted as a replica, by node id.
    from_replicas: Box<[Deadline]>,
    is_leaving: AtomicBool,
}

impl Lease {
    /// A lease that has run out.
    pub fn new(now: Instant) -> Self {
        let from_replicas = (0..=NodeId::MAX.0).map(|_| Deadline::default()).collect();
        Self { made_at: now, from_voters: Deadline::default(), from_replicas, is_leaving: false.into() }
    }

    /// The lease's own measure of time, which also travels in requests for it.
    #[inline]
    pub fn micros_at(&self, now: Instant) -> u64 {
        let elapsed = now.saturating_duration_since(self.made_at);
        elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros())
    }

    /// Whether the voters vouch for the node.
    #[inline]
    pub fn is_held(&self, now: Instant) -> bool {
        self.micros_at(now) < self.end_micros()
    }

    #[inline]
    pub fn end_micros(&self) -> u64 {
        self.from_voters.0.load(Acquire)
    }

    pub fn remaining(&self, now: Instant) -> Duration {
        Duration::from_micros(self.end_micros().saturating_sub(self.micros_at(now)))
    }

    pub fn set_end_micros(&self, micros: u64) {
        self.from_voters.0.store(micros, Release);
    }

    pub fn replica_end_micros(&self, node: NodeId) -> u64 {
        self.from_replicas.get(usize::from(node.0)).map_or(0, |end| end.0.load(Acquire))
    }

    pub fn set_replica_end_micros(&self, node: NodeId, micros: u64) {
        self.from_replicas.get(usize::from(node.0)).inspect(|end| end.0.store(micros, Release));
    }

    /// Whether `own` may serve a partition without the voters: it has the only replica, or every other that
    /// `may_lead` has promised not to. With no such replica nobody is left to notice an unclean election.
    pub fn is_backed_by_replicas(
        &self,
        now: Instant,
        own: NodeId,
        partition: &Partition,
        may_lead: impl Fn(NodeId) -> bool,
    ) -> bool {
        let now_micros = self.micros_at(now);
        let nodes = partition.replicas.iter().map(|replica| replica.node);
        let mut rivals = nodes.filter(|&node| node != own && may_lead(node)).peekable();
        let can_be_backed = partition.replicas.len() == 1 || rivals.peek().is_some();
        partition.has_replica_on(own)
            && can_be_backed
            && rivals.all(|node| now_micros < self.replica_end_micros(node))
    }

    /// Whether the node is handing its partitions over in order to stop, and so takes no more records for them.
    #[inline]
    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Acquire)
    }

    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Release);
    }

    pub fn give_up(&self) {
        self.from_replicas.iter().chain([&self.from_voters]).for_each(|end| end.0.store(0, Release));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Replica;
    use crate::protocol::ids::ShardId;

    fn partition(replicas: &[u16], in_sync: &[u16]) -> Partition {
        Partition {
            replicas: replicas.iter().map(|&id| Replica { node: NodeId(id), shard: ShardId(0) }).collect(),
            isr: in_sync.iter().copied().map(NodeId).collect(),
            ..Partition::default()
        }
    }

    #[test]
    fn replicas_stand_in_for_the_voters_only_if_all_that_may_lead_have_promised() {
        let start = Instant::now();
        let lease = Lease::new(start);
        lease.set_replica_end_micros(NodeId(2), 1_000_000);
        let is_backed = |after_ms, partition: Partition| {
            let now = start + Duration::from_millis(after_ms);
            lease.is_backed_by_replicas(now, NodeId(1), &partition, |node| partition.is_electable(node))
        };
        assert!(is_backed(999, partition(&[1, 2, 3], &[1, 2])));
        assert!(!is_backed(1000, partition(&[1, 2, 3], &[1, 2])));
        assert!(!is_backed(0, partition(&[1, 2, 3], &[1, 2, 3])));
        assert!(!is_backed(0, partition(&[1, 2, 3], &[1])));
        assert!(!is_backed(0, partition(&[2], &[2])));
        assert!(is_backed(5000, partition(&[1], &[1])));
    }
}
