//! Requests this node's lease, and works out from the grants how long it lasts.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{GRANT_AFTER_DISCONNECTION, MAX_REPLICA_GRANT, grant_duration, usable_micros};
use crate::broker::node::local_node::LocalNode;
use crate::broker::node::messages::{LeaseGrant, LeaseRequest};
use crate::broker::node::quorum_connections::QuorumConnections;
use crate::broker::node::quorum_view::QuorumView;
use crate::broker::replicas::Lease;
use crate::metadata::{Image, Node};
use crate::protocol::ids::{NodeId, RaftId};
use crate::runtime::env::{Env, race};

/// How long a new image is withheld from clients while the node waits for a lease that the image allows.
const FIRST_GRANT_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the lease is requested during that wait.
const FIRST_GRANT_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The end of the lease on a standalone node, and in a cluster whose protocol version has no leases.
const NEVER_EXPIRES: u64 = u64::MAX;

/// The holder's state. Its times are in the microseconds of [`Lease::micros_at`].
#[derive(Default)]
struct HolderState {
    /// The last metadata entry that the shards have applied, or `None` if that metadata allows this node no lease.
    applied_index: Option<u64>,
    /// The end of each voter's grant, by Raft id.
    voter_grant_ends: BTreeMap<RaftId, u64>,
    /// The time when the connection to each node last ended. A grant that was requested before then is ignored, since
    /// its grantor may have ended it early.
    disconnected_at: BTreeMap<NodeId, u64>,
    has_given_up: bool,
    has_logged_loss: bool,
}

pub struct LeaseHolder<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    connections: Rc<QuorumConnections<E>>,
    /// The lease as all the shards read it.
    lease: Arc<Lease>,
    state: RefCell<HolderState>,
}

impl<E: Env> LeaseHolder<E> {
    pub fn new(
        node: Rc<LocalNode>,
        view: Rc<QuorumView>,
        connections: Rc<QuorumConnections<E>>,
        lease: Arc<Lease>,
    ) -> Self {
        Self {
            node,
            view,
            connections,
            lease,
            state: RefCell::default(),
        }
    }

    /// Records that the replicas have taken their roles from `image`, which ends at the entry `index`. If the node has
    /// no lease but may have one, this waits briefly for it, so that clients are not sent to a leader that refuses
    /// them.
    pub async fn on_image_applied(&self, image: &Image, index: u64) {
        if self.state.borrow().has_given_up {
            return;
        }
        if self.node.config.is_standalone() || !image.has_leases() {
            self.lease.set_end_micros(NEVER_EXPIRES);
            return;
        }
        if self.lease.end_micros() == NEVER_EXPIRES {
            // The cluster has just begun to use leases. The node keeps serving until the first grants can arrive.
            let usable = usable_micros(grant_duration(&self.node.config));
            self.lease.set_end_micros(self.lease.micros_at(E::now()) + usable);
        }
        let allows_lease = |image: &Image| {
            image
                .nodes
                .get(&self.node.id())
                .is_some_and(|node| !node.is_fenced && node.may_have_lease(index))
        };
        self.state.borrow_mut().applied_index = allows_lease(image).then_some(index);
        let expects_grants = || {
            self.state.borrow().applied_index.is_some()
                && !self.lease.is_held(E::now())
                && allows_lease(&self.view.snapshot().image)
        };
        let deadline = E::now() + FIRST_GRANT_TIMEOUT;
        while expects_grants() && E::now() < deadline {
            self.request_grants();
            race(
                self.node.changed.until(|| !expects_grants()),
                E::sleep(FIRST_GRANT_RETRY_INTERVAL),
            )
            .await;
        }
    }

    /// Asks every voter for a grant, unless the applied metadata allows this node no lease. If the node has had a lease
    /// and less than half of a grant's duration is left, it also asks for replica grants.
    pub fn request_grants(&self) {
        let Some(index) = self.state.borrow().applied_index else {
            return;
        };
        let now = E::now();
        let request = LeaseRequest {
            node_epoch: self.node.epoch(),
            requested_at_micros: self.lease.micros_at(now),
            index,
            asks_as_replica: false,
        };
        let has_had_lease = self.lease.end_micros() > 0;
        if has_had_lease && self.lease.remaining(now) < grant_duration(&self.node.config) / 2 {
            self.request_replica_grants(request);
        }
        for &voter in &self.view.snapshot().voters {
            self.connections.send(voter, request);
        }
    }

    fn request_replica_grants(&self, request: LeaseRequest) {
        let quorum = self.view.snapshot();
        let own_id = self.node.raft_id();
        // With at most three voters, this node and one other voter are a majority. That voter's ordinary grant then
        // renews the whole lease, so it is not asked for a replica grant.
        let makes_majority = |other: &RaftId| {
            quorum.voters.len() <= 3 && quorum.voters.contains(&own_id) && quorum.voters.contains(other)
        };
        let unfenced = quorum
            .image
            .nodes
            .values()
            .filter(|node| !node.is_fenced)
            .map(Node::raft_id);
        for other in unfenced.filter(|other| *other != own_id && !makes_majority(other)) {
            self.connections.send(
                other,
                LeaseRequest {
                    asks_as_replica: true,
                    ..request
                },
            );
        }
    }

    /// Extends the lease by a grant, unless the grant answers a request from another run or an earlier connection.
    pub fn handle_grant(&self, from: RaftId, LeaseGrant { request, duration_ms }: LeaseGrant) {
        let mut state = self.state.borrow_mut();
        let grantor = from.node();
        let now = E::now();
        let disconnected_at = state.disconnected_at.get(&grantor).copied().unwrap_or(0);
        let is_current = request.node_epoch == self.node.epoch()
            && (disconnected_at..=self.lease.micros_at(now)).contains(&request.requested_at_micros);
        if state.has_given_up || !is_current {
            return;
        }
        let duration = Duration::from_millis(duration_ms.into());
        let was_held = self.lease.is_held(now);
        if request.asks_as_replica {
            let end = request.requested_at_micros + usable_micros(duration.min(MAX_REPLICA_GRANT));
            self.lease.set_replica_end_micros(grantor, end);
        }
        state
            .voter_grant_ends
            .insert(from, request.requested_at_micros + usable_micros(duration));
        state
            .voter_grant_ends
            .retain(|voter, _| self.view.snapshot().voters.contains(voter));
        self.lease
            .set_end_micros(self.granted_until(&state).max(self.lease.end_micros()));
        if !was_held {
            self.node.changed.notify();
        }
    }

    /// Returns the time until which a majority of the voters have granted the lease.
    fn granted_until(&self, state: &HolderState) -> u64 {
        let quorum = self.view.snapshot();
        let own_id = self.node.raft_id();
        let grant_end = |voter: &RaftId| state.voter_grant_ends.get(voter).copied().unwrap_or(0);
        // In a cluster of two nodes, a voter's grant to itself is enough. The voter cannot be fenced without its own
        // expiry report, and no third node can become a voter without its knowledge.
        if quorum.image.nodes.len() <= 2 && quorum.voters.len() <= 2 && quorum.voters.contains(&own_id) {
            return grant_end(&own_id);
        }
        let mut ends: Vec<_> = quorum.voters.iter().map(grant_end).collect();
        ends.sort_unstable();
        ends.into_iter().rev().nth(quorum.voters.len() / 2).unwrap_or(0)
    }

    /// Stops relying on the grants from `grantor` soon, because the connection to it has ended, and asks for new ones.
    /// The grantor may conclude that this node has exited, and end its grants early.
    pub fn shorten_grants_from(&self, grantor: NodeId) {
        let mut state = self.state.borrow_mut();
        let now = self.lease.micros_at(E::now());
        let deadline = now + usable_micros(GRANT_AFTER_DISCONNECTION);
        let replica_grant_end = self.lease.replica_end_micros(grantor);
        state.disconnected_at.insert(grantor, now);
        let mut is_any_shortened = replica_grant_end > deadline;
        for (voter, end) in &mut state.voter_grant_ends {
            if voter.node() == grantor && *end > deadline {
                *end = deadline;
                is_any_shortened = true;
            }
        }
        if is_any_shortened {
            self.lease
                .set_replica_end_micros(grantor, replica_grant_end.min(deadline));
            self.lease.set_end_micros(
                self.granted_until(&state)
                    .max(deadline)
                    .min(self.lease.end_micros()),
            );
            // If this node is a voter, `request_grants` calls `handle_grant` before it returns, and that borrows the
            // state again.
            drop(state);
            self.request_grants();
        }
    }

    /// Ends the lease for the rest of this run, so that the controller need not wait for it to expire.
    pub fn give_up(&self) {
        self.state.replace(HolderState {
            has_given_up: true,
            ..HolderState::default()
        });
        self.lease.give_up();
    }

    /// Logs a line if the lease has been lost or regained since the last call.
    pub fn log_loss_or_recovery(&self) {
        let is_lost = self.lease.end_micros() > 0 && !self.lease.is_held(E::now());
        let was_lost = std::mem::replace(&mut self.state.borrow_mut().has_logged_loss, is_lost);
        if is_lost && !was_lost {
            tracing::warn!(
                "this node has lost its lease, since it is fenced or cut off from most of the voters; it serves only the partitions that no other node can take over"
            );
        } else if was_lost && !is_lost {
            tracing::info!("this node has a lease again");
        }
    }
}
