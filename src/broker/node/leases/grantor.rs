//! Grants leases to the nodes that ask, and keeps the promises that those grants make.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{GRANT_AFTER_DISCONNECTION, MAX_REPLICA_GRANT, grant_duration};
use crate::broker::node::liveness::Liveness;
use crate::broker::node::local_node::LocalNode;
use crate::broker::node::messages::{LeaseExpiry, LeaseGrant, LeaseRequest};
use crate::broker::node::quorum_connections::QuorumConnections;
use crate::broker::node::quorum_view::QuorumView;
use crate::metadata::{Image, Node};
use crate::protocol::ids::{NodeId, RaftId};
use crate::runtime::env::Env;

/// How often a grant is checked while a task waits for it to expire.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The latest grants to one holder.
struct IssuedGrant {
    as_voter_until: Instant,
    as_replica_until: Instant,
    /// The last metadata entry that the holder had applied when it asked for the replica grant.
    holder_index: u64,
}

/// The grants that this node has issued, with at most one entry for each node id.
struct IssuedGrants {
    duration: Duration,
    /// The start of this run. The previous run may have granted a lease to any node until just before then.
    started_at: Instant,
    by_holder: BTreeMap<NodeId, IssuedGrant>,
}

impl IssuedGrants {
    /// Returns the grants to `holder`. Grants are not stored on disk, so for a holder with no entry this assumes that
    /// the previous run gave it a voter's grant just before this run started.
    fn entry(&mut self, holder: NodeId) -> &mut IssuedGrant {
        self.by_holder.entry(holder).or_insert(IssuedGrant {
            as_voter_until: self.started_at + self.duration,
            as_replica_until: self.started_at,
            holder_index: 0,
        })
    }

    /// Records a grant, and returns its duration.
    fn issue(&mut self, holder: NodeId, request: &LeaseRequest, now: Instant) -> Duration {
        let duration = self.duration;
        let grant = self.entry(holder);
        grant.as_voter_until = now + duration;
        if request.asks_as_replica {
            grant.as_replica_until = now + duration.min(MAX_REPLICA_GRANT);
            grant.holder_index = request.index;
        }
        duration
    }

    /// Makes the grants to `holder` expire no later than `deadline`.
    fn shorten(&mut self, holder: NodeId, deadline: Instant) {
        let grant = self.entry(holder);
        grant.as_voter_until = grant.as_voter_until.min(deadline);
        grant.as_replica_until = grant.as_replica_until.min(deadline);
    }
}

/// Returns whether `image`, which ends at the entry `image_index`, allows a lease for a holder that has applied the
/// entry `holder_index`. A holder with newer metadata than `image` is always allowed one, since a holder asks for a
/// lease only if its own metadata allows it.
fn allows_lease(image: &Image, image_index: u64, holder: NodeId, holder_index: u64) -> bool {
    holder_index > image_index
        || image
            .nodes
            .get(&holder)
            .is_some_and(|node| node.may_have_lease(holder_index))
}

pub struct LeaseGrantor<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    liveness: Rc<RefCell<Liveness>>,
    connections: Rc<QuorumConnections<E>>,
    grants: RefCell<IssuedGrants>,
}

impl<E: Env> LeaseGrantor<E> {
    pub fn new(
        node: Rc<LocalNode>,
        view: Rc<QuorumView>,
        liveness: Rc<RefCell<Liveness>>,
        connections: Rc<QuorumConnections<E>>,
    ) -> Self {
        let grants = IssuedGrants {
            duration: grant_duration(&node.config),
            started_at: E::now(),
            by_holder: BTreeMap::new(),
        };
        Self {
            node,
            view,
            liveness,
            connections,
            grants: RefCell::new(grants),
        }
    }

    /// Grants a lease if the metadata allows it. A request that is refused gets no answer.
    pub fn handle_request(&self, from: RaftId, mut request: LeaseRequest) {
        let holder = from.node();
        let quorum = self.view.snapshot();
        // A node grants nothing until its image includes its own registration. Before a restart it may have reported
        // that its grants to a revoked holder had expired, and an older image could lack that revocation.
        if self.view.is_registered()
            && allows_lease(&quorum.image, quorum.applied_index, holder, request.index)
        {
            // A node that is stopping gives no more replica grants, because it must wait for those to expire.
            request.asks_as_replica &= !self.node.is_leaving.get();
            let duration = self.grants.borrow_mut().issue(holder, &request, E::now());
            self.connections.send(
                from,
                LeaseGrant {
                    request,
                    duration_ms: duration.as_millis() as u32,
                },
            );
        }
    }

    /// Tells the controller whenever this node's grants to a holder with a revoked lease have expired. The report is
    /// repeated for as long as the lease stays revoked, since it may be lost or the controller may change.
    pub async fn run_expiry_reports(&self) {
        let is_any_revoked = || {
            self.view
                .snapshot()
                .image
                .nodes
                .values()
                .any(|node| node.is_lease_revoked)
        };
        loop {
            self.node.changed.until(is_any_revoked).await;
            let image = self.view.image();
            let controller = self.view.leader();
            for holder in image.nodes.values().filter(|node| node.is_lease_revoked) {
                self.shorten_grants_if_exited(holder);
                let has_expired = self.grants.borrow_mut().entry(holder.id).as_voter_until <= E::now();
                if has_expired && let Some(controller) = controller {
                    let report = LeaseExpiry {
                        node: holder.id,
                        revoked_at_index: holder.lease_from_index,
                    };
                    self.connections.send(controller, report);
                }
            }
            E::sleep(POLL_INTERVAL).await;
        }
    }

    /// Ends the grants early to a holder whose process has exited, so that its partitions fail over at once.
    fn shorten_grants_if_exited(&self, holder: &Node) {
        if self.liveness.borrow().has_exited(holder.raft_id()) {
            self.grants
                .borrow_mut()
                .shorten(holder.id, E::now() + GRANT_AFTER_DISCONNECTION);
        } else if !self.connections.is_connected_to(holder.raft_id()) {
            // Sending a message causes an attempt to connect, and only that shows whether the holder's port is closed.
            self.connections.send(holder.raft_id(), self.view.heartbeat());
        }
    }

    /// Waits until the shards may apply `image`, which ends at the entry `image_index`, without breaking the promise of
    /// a replica grant.
    pub async fn wait_until_may_apply(&self, image: &Image, image_index: u64) {
        self.wait_for_replica_grants(|holder, holder_index| {
            !allows_lease(image, image_index, holder, holder_index)
        })
        .await;
    }

    /// Waits until every replica grant has expired. A node does this before it stops, because its next run would not
    /// know what it has promised.
    pub async fn wait_for_all_replica_grants(&self) {
        self.wait_for_replica_grants(|_, _| true).await;
    }

    /// Waits for the expiry of the replica grants that `must_wait_for` selects by their holder and the holder's index.
    async fn wait_for_replica_grants(&self, must_wait_for: impl Fn(NodeId, u64) -> bool) {
        let next_holder = || {
            let grants = self.grants.borrow();
            let mut unexpired = grants
                .by_holder
                .iter()
                .filter(|(_, grant)| grant.as_replica_until > E::now());
            unexpired
                .find(|(holder, grant)| must_wait_for(**holder, grant.holder_index))
                .map(|(holder, _)| *holder)
        };
        while let Some(holder) = next_holder() {
            let image = self.view.image();
            if let Some(holder) = image.nodes.get(&holder) {
                self.shorten_grants_if_exited(holder);
            }
            E::sleep(POLL_INTERVAL).await;
        }
    }
}
