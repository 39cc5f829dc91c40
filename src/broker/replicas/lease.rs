//! What the node's lease means for a shard: which replicas may answer clients, and who must stop waiting.

use std::time::{Duration, Instant};

use super::leadership::Role;
use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::metadata::Partition;
use crate::runtime::env::{Disk, Env};

/// The bounds of the pause between two looks at the lease. It can end early, so even a long one is watched.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl<D: Disk> Replica<D> {
    /// Whether the replica may answer clients, since no leader that it does not know of can be at work.
    ///
    /// It reads the clock and not the turn's start, because the process may have been paused within the turn.
    #[inline]
    pub fn has_lease(&self) -> bool {
        #[cfg(test)]
        if crate::testing::sim::Bug::IgnoresLease.is_planted() {
            return true;
        }
        if self.leadership.role() == Role::Alone {
            return true;
        }
        let now = D::now();
        self.handover.get().offered_to().is_none()
            && (self.lease.is_held(now) || self.is_backed_by_replicas(now))
    }

    #[cold]
    fn is_backed_by_replicas(&self, now: Instant) -> bool {
        let state = self.state();
        let followers = self.followers.borrow();
        let may_any_lead = self.log().is_some_and(|log| log.settings().may_elect_unclean);
        // The controller may already have accepted a follower that the leader has proposed.
        let may_lead = |node| {
            may_any_lead
                || state.is_electable(node)
                || followers.as_ref().is_some_and(|it| it.is_awaited(node, &state))
        };
        self.lease.is_backed_by_replicas(now, self.node(), &state, may_lead)
    }
}

impl<E: Env> ReplicaManager<E> {
    /// Whether what this node knows of a partition's leader is sure to be recent.
    pub fn knows_current_leader(&self, partition: &Partition) -> bool {
        let now = E::now();
        let own = self.config.node_id;
        self.lease.is_held(now)
            || self.lease.is_backed_by_replicas(now, own, partition, |it| partition.is_electable(it))
    }

    /// Whether the metadata names this node as the leader of a partition that another may have taken over.
    pub fn may_be_replaced_in(&self, partition: &Partition) -> bool {
        partition.leader == self.config.node_id && !self.knows_current_leader(partition)
    }

    /// Wakes the requests that wait at a leader whose lease has run out, so that they are refused.
    pub async fn run_lease_watcher(&self) {
        loop {
            E::sleep(self.lease.remaining(E::now()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            if self.lease.is_held(E::now()) {
                continue;
            }
            self.lease_alarms.add(1);
            for replica in self.topics().replicas().filter(|replica| !replica.has_lease()) {
                replica.log().inspect(|log| log.progress().notify());
            }
            self.listener.on_lease_expired();
        }
    }
}
