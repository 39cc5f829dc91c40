//! Keeps this run of the node registered with the controller.

use std::rc::Rc;
use std::time::Duration;

use super::controller_requests::ControllerRequests;
use super::liveness::HEARTBEAT_INTERVAL;
use super::local_node::LocalNode;
use super::old_copy::OldCopyGuard;
use super::quorum_view::QuorumView;
use super::{NodeError, WARNING_INTERVAL};
use crate::metadata::controller::{RegisterNode, WireOperation};
use crate::metadata::{AddressConflict, Node};
use crate::protocol::ids::NodeEpoch;
use crate::runtime::env::{Env, race};

const NO_CONTROLLER_WARNING: &str = "waiting for a controller; most of the nodes in --peers must be up, and no other may have this --node-id. If half of them have lost their data, see `raudal cluster recover`";

/// How much longer than the session timeout a refused node keeps asking.
const REFUSAL_MARGIN: Duration = Duration::from_secs(1);

pub struct Registration<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub controller_requests: Rc<ControllerRequests<E>>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
}

impl<E: Env> Registration<E> {
    /// Registers the node, and registers it again if an operator has removed it while it was cut off. Returns only if
    /// the controller refuses the node for good.
    ///
    /// `clean_epoch` is the node epoch of the last run that stopped cleanly (`clean_stop.rs`), or `NodeEpoch::NONE`.
    pub async fn run(&self, clean_epoch: NodeEpoch) -> NodeError {
        // The node that has the address may have died a moment ago. The controller knows that after the session timeout.
        let patience = Duration::from_millis(self.node.config.settings.node_timeout_ms) + REFUSAL_MARGIN;
        let mut refused_since = None;
        loop {
            refused_since.take_if(|_| self.is_accepted());
            self.node
                .changed
                .until(|| !self.is_accepted() && !self.node.is_leaving.get())
                .await;
            if self.node.config.is_controller_only
                && self.view.image().is_broker_with_replicas(self.node.id())
            {
                return NodeError::HoldsReplicas(self.node.id());
            }
            let Some(conflict) = self.try_to_register(clean_epoch).await else {
                refused_since = None;
                continue;
            };
            let first_refusal = *refused_since.get_or_insert_with(|| {
                tracing::warn!("{conflict}; waiting a moment in case that node has ended");
                E::now()
            });
            if E::now() >= first_refusal + patience {
                return NodeError::AddressTaken(conflict);
            }
            E::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Returns whether this run is registered, and has not lost an address to another node while it was fenced. The
    /// controller would keep such a node fenced, so it asks again in order to be refused with the reason.
    fn is_accepted(&self) -> bool {
        let image = self.view.image();
        let has_lost_address = |own: &Node| own.is_fenced && image.address_conflict(own, |_| true).is_some();
        self.view.is_registered() && !image.nodes.get(&self.node.id()).is_some_and(has_lost_address)
    }

    /// Sends the registration, and waits until it is accepted or refused, or a warning is due. Returns the refusal.
    async fn try_to_register(&self, clean_epoch: NodeEpoch) -> Option<AddressConflict> {
        let request = RegisterNode {
            node: self.node.registration.borrow().clone(),
            clean_epoch,
        }
        .envelope();
        // Any other response is ignored, because the node counts as registered only once its own image says so.
        let refused = async {
            let reply = self
                .controller_requests
                .call(request)
                .await
                .and_then(|response| response.reply);
            match reply.map(|reply| RegisterNode::read_reply(&reply)) {
                Some(Ok(Some(conflict))) => conflict,
                _ => std::future::pending().await,
            }
        };
        let decided = race(refused, self.node.changed.until(|| self.is_accepted()));
        let outcome = race(decided, E::sleep(WARNING_INTERVAL)).await;
        if outcome.is_none() && !self.node.config.is_standalone() {
            let copy_warning = self.old_copy_guard.waiting_warning();
            tracing::warn!("{}", copy_warning.as_deref().unwrap_or(NO_CONTROLLER_WARNING));
        }
        outcome.flatten()
    }
}
