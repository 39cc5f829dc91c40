//! Keeps this run of the node registered with the controller.

use std::rc::Rc;

use super::WARNING_INTERVAL;
use super::controller_requests::ControllerRequests;
use super::local_node::LocalNode;
use super::old_copy::OldCopyGuard;
use super::quorum_view::QuorumView;
use crate::metadata::controller::{RegisterNode, WireOperation};
use crate::protocol::ids::NodeEpoch;
use crate::runtime::env::{Env, race};

const NO_CONTROLLER_WARNING: &str = "waiting for a controller; most of the nodes in --peers must be up, and no other may have this --node-id. If half of them have lost their data, see `raudal cluster recover`";

pub struct Registration<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub controller_requests: Rc<ControllerRequests<E>>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
}

impl<E: Env> Registration<E> {
    /// Registers the node, and registers it again if an operator has removed it while it was cut off.
    ///
    /// `clean_epoch` is the node epoch of the last run that stopped cleanly (`clean_stop.rs`), or `NodeEpoch::NONE`.
    pub async fn run(&self, clean_epoch: NodeEpoch) {
        let changed = &self.node.changed;
        loop {
            changed
                .until(|| !self.view.is_registered() && !self.node.is_leaving.get())
                .await;
            let request = RegisterNode {
                node: self.node.registration.borrow().clone(),
                clean_epoch,
            }
            .envelope();
            // The response is ignored, because the node counts as registered only once its own image says so.
            let registering = async {
                self.controller_requests.call(request).await;
                std::future::pending::<()>().await;
            };
            let registered = race(changed.until(|| self.view.is_registered()), registering);
            let has_timed_out = race(registered, E::sleep(WARNING_INTERVAL)).await.is_none();
            if has_timed_out && !self.node.config.is_standalone() {
                let copy_warning = self.old_copy_guard.waiting_warning();
                tracing::warn!("{}", copy_warning.as_deref().unwrap_or(NO_CONTROLLER_WARNING));
            }
        }
    }
}
