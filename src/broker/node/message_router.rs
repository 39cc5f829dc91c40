//! Passes each quorum message that reaches this node to the part that handles it.

use std::cell::RefCell;
use std::rc::Rc;

use super::controller_requests::ControllerRequests;
use super::leases::{LeaseGrantor, LeaseHolder};
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::messages::{ControllerHint, QuorumMessage};
use super::quorum_connections::{MessageHandler, QuorumConnections, Route};
use super::raft_inbox::RaftInbox;
use crate::protocol::ids::{NodeId, RaftId};
use crate::runtime::env::Env;

pub struct MessageRouter<E: Env> {
    pub node: Rc<LocalNode>,
    pub liveness: Rc<RefCell<Liveness>>,
    pub connections: Rc<QuorumConnections<E>>,
    pub inbox: Rc<RaftInbox>,
    pub controller_requests: Rc<ControllerRequests<E>>,
    pub lease_grantor: Rc<LeaseGrantor<E>>,
    pub lease_holder: Rc<LeaseHolder<E>>,
}

impl<E: Env> MessageHandler for MessageRouter<E> {
    fn handle_message(&self, from: RaftId, message: QuorumMessage) {
        match message {
            QuorumMessage::NodeHeartbeat(heartbeat) => {
                self.liveness
                    .borrow_mut()
                    .record_heartbeat(from, heartbeat, E::wall_ms());
            }
            QuorumMessage::ControllerHint(ControllerHint { node, address }) => {
                self.connections
                    .hinted_controller
                    .set(Some(Route { node, address }));
            }
            QuorumMessage::ControllerResponse(response) => self.controller_requests.handle_response(response),
            // A notice that was meant for another run of this node says nothing about the present data directory.
            QuorumMessage::OldCopyNotice(ref notice) if notice.node_epoch != self.node.epoch() => {}
            // Lease messages bypass the Raft loop, so that a slow disk does not cost any node its lease.
            QuorumMessage::LeaseRequest(request) => self.lease_grantor.handle_request(from, request),
            QuorumMessage::LeaseGrant(grant) => self.lease_holder.handle_grant(from, grant),
            QuorumMessage::RaftMessage(_)
            | QuorumMessage::ControllerRequest(_)
            | QuorumMessage::OldCopyNotice(_)
            | QuorumMessage::LeaseExpiry(_) => self.inbox.push(from, message),
        }
    }

    fn handle_disconnection(&self, peer: NodeId) {
        self.lease_holder.shorten_grants_from(peer);
    }
}
