//! Checks the node's lease on behalf of a shard's replicas, so that a leader that may have been replaced stops
//! answering clients.

use std::time::{Duration, Instant};

use super::leadership::Role;
use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::metadata::Partition;
use crate::runtime::env::{Disk, Env};
use crate::util::fault_point::fault_point;

/// The bounds of the pause between two checks of the lease. A lease can be cut short, as when the connection to a voter
/// closes, so it is checked regularly even while much of it is left.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl<D: Disk> Replica<D> {
    /// Returns whether the replica may answer clients in its current role, because the partition cannot have got
    /// another leader without its knowledge. A sole replica always may. Any other needs the voters' grant or the other
    /// replicas' grants, and must not have offered the partition to a successor.
    ///
    /// This reads the clock, and not the time at which the loop iteration began, because the process may have been
    /// paused since then.
    #[inline]
    pub fn has_lease(&self) -> bool {
        if fault_point!(IgnoresLease) {
            return true;
        }
        if self.leadership.role() == Role::SoleReplica {
            return true;
        }
        let now = D::now();
        self.handover.get().offered_to().is_none()
            && (self.lease.is_held(now) || self.is_backed_by_replicas(now))
    }

    /// Returns whether at least one other replica could be elected, and all that could have granted this node a lease.
    #[cold]
    fn is_backed_by_replicas(&self, now: Instant) -> bool {
        let state = self.state();
        let followers = self.followers.borrow();
        let may_any_lead = self.log().is_some_and(|log| log.settings().may_elect_unclean);
        // A follower that the leader has proposed for the ISR counts too, because the controller may already have
        // accepted it.
        let may_lead = |node| {
            may_any_lead
                || state.is_electable(node)
                || followers
                    .as_ref()
                    .is_some_and(|followers| followers.is_awaited(node, &state))
        };
        self.lease
            .is_backed_by_replicas(now, self.node(), &state, may_lead)
    }
}

impl<E: Env> ReplicaManager<E> {
    /// Returns whether this node has a lease from the voters or from the partition's other electable replicas. A node
    /// without one may be cut off, and may have missed a change of the partition's leader.
    pub fn knows_current_leader(&self, partition: &Partition) -> bool {
        let now = E::now();
        let own = self.config.node_id;
        self.lease.is_held(now)
            || self
                .lease
                .is_backed_by_replicas(now, own, partition, |node| partition.is_electable(node))
    }

    /// Returns whether the metadata names this node as the leader of a partition that another node may have taken over.
    pub fn may_be_replaced_in(&self, partition: &Partition) -> bool {
        partition.leader == self.config.node_id && !self.knows_current_leader(partition)
    }

    /// Watches the lease for as long as the shard runs. While it has expired, this wakes the requests that wait at the
    /// affected leaders, so that they are refused and their clients look for the new leader.
    pub async fn run_lease_watcher(&self) {
        loop {
            E::sleep(
                self.lease
                    .remaining(E::now())
                    .clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            )
            .await;
            if self.lease.is_held(E::now()) {
                continue;
            }
            self.lease_expirations.add(1);
            for replica in self.topics().replicas().filter(|replica| !replica.has_lease()) {
                replica.log().inspect(|log| log.changed().notify());
            }
            self.listener.on_lease_expired();
        }
    }
}
