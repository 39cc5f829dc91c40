//! Grants other nodes their leases, and keeps the promises that those grants make.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{AFTER_DISCONNECTION, LONGEST_REPLICA_GRANT};
use crate::broker::node::messages::{LeaseExpiry, LeaseGrant, LeaseRequest};
use crate::broker::node::metadata_service::Control;
use crate::metadata::{Image, Node};
use crate::protocol::ids::NodeId;
use crate::runtime::env::Env;

/// How often a promise is looked at while something waits for its end.
const PAUSE: Duration = Duration::from_millis(10);

struct Promise {
    as_voter_until: Instant,
    as_replica_until: Instant,
    /// What the holder knew when it last asked this node as a replica.
    index: u64,
}

/// What this node has granted. It has at most one entry for each node id.
pub struct Promises {
    duration: Duration,
    /// An earlier run may have granted anything until just before this.
    started_at: Instant,
    by_node: BTreeMap<NodeId, Promise>,
}

impl Promises {
    pub fn new(now: Instant, duration: Duration) -> Self {
        Self { duration, started_at: now, by_node: BTreeMap::new() }
    }

    fn to(&mut self, node: NodeId) -> &mut Promise {
        let as_voter_until = self.started_at + self.duration;
        let as_replica_until = self.started_at;
        self.by_node.entry(node).or_insert(Promise { as_voter_until, as_replica_until, index: 0 })
    }

    /// Gives the grant's duration.
    fn make(&mut self, node: NodeId, request: &LeaseRequest, now: Instant) -> Duration {
        let duration = self.duration;
        let promise = self.to(node);
        promise.as_voter_until = now + duration;
        if request.asks_as_replica {
            (promise.as_replica_until, promise.index) =
                (now + duration.min(LONGEST_REPLICA_GRANT), request.index);
        }
        duration
    }

    fn end_by(&mut self, node: NodeId, deadline: Instant) {
        let promise = self.to(node);
        promise.as_voter_until = promise.as_voter_until.min(deadline);
        promise.as_replica_until = promise.as_replica_until.min(deadline);
    }
}

/// Whether `image`, which ends at the entry `applied`, lets a node that knows the entry `index` have a lease.
/// One that knows more than the image is left to judge for itself.
fn allows((image, applied): (&Image, u64), node: NodeId, index: u64) -> bool {
    index > applied || image.nodes.get(&node).is_some_and(|node| node.may_have_lease(index))
}

impl<E: Env> Control<E> {
    pub(in crate::broker) fn grant_lease(self: &Rc<Self>, to: u64, mut request: LeaseRequest) {
        let node = NodeId::of_raft_id(to);
        let view = self.view.borrow();
        // Until it is registered, this node may know less than it did when it last reported an expiry.
        if self.is_registered() && allows((&view.image, view.applied), node, request.index) {
            request.asks_as_replica &= !self.is_leaving.get();
            let duration = self.promises.borrow_mut().make(node, &request, E::now());
            self.send(to, LeaseGrant { request, duration_ms: duration.as_millis() as u32 });
        }
    }

    /// Tells the controller whenever the grants to a node whose lease it has revoked are over.
    pub(in crate::broker) async fn keep_reporting_expiries(self: &Rc<Self>) {
        let is_revoked = |node: &&Node| node.is_lease_revoked;
        loop {
            self.changed
                .until(|| self.view.borrow().image.nodes.values().any(|node| is_revoked(&node)))
                .await;
            let image = self.view.borrow().image.clone();
            let controller = self.view.borrow().leader;
            for node in image.nodes.values().filter(is_revoked) {
                self.end_promises_if_gone(node);
                let is_over = self.promises.borrow_mut().to(node.id).as_voter_until <= E::now();
                if let Some(controller) = controller.filter(|_| is_over) {
                    self.send(
                        controller,
                        LeaseExpiry { node: node.id, revoked_at_index: node.lease_from_index },
                    );
                }
            }
            E::sleep(PAUSE).await;
        }
    }

    fn end_promises_if_gone(self: &Rc<Self>, node: &Node) {
        if self.liveness.borrow().is_gone(node.raft_id()) {
            self.promises.borrow_mut().end_by(node.id, E::now() + AFTER_DISCONNECTION);
        } else if !self.reaches(node.raft_id()) {
            // Only an attempt to connect shows whether its port refuses.
            self.send(node.raft_id(), self.pulse());
        }
    }

    /// Waits until the shards may act on `image` without breaking a promise that this node made as a replica.
    pub(in crate::broker) async fn keep_promises_before(self: &Rc<Self>, image: &Image, applied: u64) {
        self.outlast_replica_promises(|node, index| !allows((image, applied), node, index)).await;
    }

    /// Waits before the node stops, since its next run would not know what it has promised as a replica.
    pub(in crate::broker) async fn keep_promises_to_the_end(self: &Rc<Self>) {
        self.outlast_replica_promises(|_, _| true).await;
    }

    async fn outlast_replica_promises(self: &Rc<Self>, matters: impl Fn(NodeId, u64) -> bool) {
        let first_open = || {
            let promises = self.promises.borrow();
            let mut open = promises.by_node.iter().filter(|(_, promise)| promise.as_replica_until > E::now());
            open.find(|(node, promise)| matters(**node, promise.index)).map(|(node, _)| *node)
        };
        while let Some(holder) = first_open() {
            let image = self.view.borrow().image.clone();
            image.nodes.get(&holder).inspect(|node| self.end_promises_if_gone(node));
            E::sleep(PAUSE).await;
        }
    }
}
