//! The node's lease: the time until which no other node can take over the partitions that this node leads.
//!
//! In a cluster, shard 0 renews the lease a few times a second, by the protocol in `broker/node/leases`. A standalone
//! node's lease never expires. Every shard reads the lease without a lock.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::metadata::Partition;
use crate::protocol::ids::NodeId;

/// An instant that threads can share, in microseconds since the [`Lease`] was created.
#[derive(Default)]
struct Deadline(AtomicU64);

/// The grants that let a node serve as a leader. All the node's shards share one `Lease`.
pub struct Lease {
    created_at: Instant,
    /// The end of the grant from a majority of the quorum's voters. This grant covers every partition.
    from_voters: Deadline,
    /// The end of each other node's replica grant, indexed by node id. With such a grant, a node promises not to take
    /// over this node's partitions until that time.
    from_replicas: Box<[Deadline]>,
    is_leaving: AtomicBool,
}

impl Lease {
    /// Creates a lease that has already expired.
    pub fn new(now: Instant) -> Self {
        let from_replicas = (0..=NodeId::MAX.0).map(|_| Deadline::default()).collect();
        Self {
            created_at: now,
            from_voters: Deadline::default(),
            from_replicas,
            is_leaving: false.into(),
        }
    }

    /// Converts `now` to microseconds since the lease was created. Lease requests carry times in this form too.
    #[inline]
    pub fn micros_at(&self, now: Instant) -> u64 {
        let elapsed = now.saturating_duration_since(self.created_at);
        elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros())
    }

    /// Returns whether the voters' grant is still valid at `now`.
    #[inline]
    pub fn is_held(&self, now: Instant) -> bool {
        self.micros_at(now) < self.end_micros()
    }

    /// Returns the end of the voters' grant, in the form of [`Self::micros_at`].
    #[inline]
    pub fn end_micros(&self) -> u64 {
        self.from_voters.0.load(Acquire)
    }

    /// Returns how long the voters' grant remains valid.
    pub fn remaining(&self, now: Instant) -> Duration {
        Duration::from_micros(self.end_micros().saturating_sub(self.micros_at(now)))
    }

    pub fn set_end_micros(&self, micros: u64) {
        self.from_voters.0.store(micros, Release);
    }

    /// Returns the end of the grant that `node` has given as a replica.
    pub fn replica_end_micros(&self, node: NodeId) -> u64 {
        self.from_replicas
            .get(usize::from(node.0))
            .map_or(0, |end| end.0.load(Acquire))
    }

    pub fn set_replica_end_micros(&self, node: NodeId, micros: u64) {
        self.from_replicas
            .get(usize::from(node.0))
            .inspect(|end| end.0.store(micros, Release));
    }

    /// Returns whether the node `own` may serve a partition without the voters' grant. It may if it has the only
    /// replica, or if it has a replica grant from every other replica for which `may_lead` is true. If there are other
    /// replicas but none may lead, the result is false. An operator could still elect one of them uncleanly, and no
    /// grant would hold that replica back.
    pub fn is_backed_by_replicas(
        &self,
        now: Instant,
        own: NodeId,
        partition: &Partition,
        may_lead: impl Fn(NodeId) -> bool,
    ) -> bool {
        let now_micros = self.micros_at(now);
        let nodes = partition.replicas.iter().map(|replica| replica.node);
        let mut candidates = nodes.filter(|&node| node != own && may_lead(node)).peekable();
        let can_be_backed = partition.replicas.len() == 1 || candidates.peek().is_some();
        partition.has_replica_on(own)
            && can_be_backed
            && candidates.all(|node| now_micros < self.replica_end_micros(node))
    }

    /// Returns whether the node is handing its partitions over in order to stop. It then refuses Produce requests for
    /// replicated partitions, but still appends markers, coordinator records and the batches that it copies as a
    /// follower.
    #[inline]
    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Acquire)
    }

    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Release);
    }

    /// Ends every grant at once.
    pub fn give_up(&self) {
        self.from_replicas
            .iter()
            .chain([&self.from_voters])
            .for_each(|end| end.0.store(0, Release));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Replica;
    use crate::protocol::ids::ShardId;

    fn partition(replicas: &[u16], isr: &[u16]) -> Partition {
        Partition {
            replicas: replicas
                .iter()
                .map(|&id| Replica {
                    node: NodeId(id),
                    shard: ShardId(0),
                })
                .collect(),
            isr: isr.iter().copied().map(NodeId).collect(),
            ..Partition::default()
        }
    }

    #[test]
    fn replicas_stand_in_for_the_voters_only_if_all_that_may_lead_have_granted_a_lease() {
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
