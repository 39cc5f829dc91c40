//! Sends this node's heartbeats, and renews its lease at the same interval.

use std::cell::RefCell;
use std::rc::Rc;

use super::leases::LeaseHolder;
use super::liveness::{HEARTBEAT_INTERVAL, Liveness};
use super::local_node::LocalNode;
use super::messages::{ControllerHint, NodeHeartbeat};
use super::quorum_connections::{QuorumConnections, Route};
use super::quorum_view::QuorumView;
use crate::metadata::ProtocolVersion;
use crate::protocol::ids::RaftId;
use crate::runtime::env::Env;

pub struct HeartbeatSender<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub liveness: Rc<RefCell<Liveness>>,
    pub connections: Rc<QuorumConnections<E>>,
    pub lease_holder: Rc<LeaseHolder<E>>,
}

impl<E: Env> HeartbeatSender<E> {
    /// Sends heartbeats for ever. A standalone node only sends one to itself, so that it can sleep while it is idle.
    pub async fn run(&self) {
        let mut heartbeat = self.view.heartbeat();
        self.connections.send(self.node.raft_id(), heartbeat);
        if self.node.config.peers.is_empty() {
            return;
        }
        loop {
            self.send_to_other_nodes(heartbeat);
            self.send_controller_hints();
            self.lease_holder.request_grants();
            self.lease_holder.log_loss_or_recovery();
            E::sleep(HEARTBEAT_INTERVAL).await;
            heartbeat.position = self.view.raft_position();
            self.liveness.borrow_mut().tick();
            self.connections.send(self.node.raft_id(), heartbeat);
        }
    }

    fn send_to_other_nodes(&self, heartbeat: NodeHeartbeat) {
        let mut addresses = self.node.config.peers.clone();
        // The host of a node that was removed may be gone. If that node returns, it sends the first heartbeat.
        addresses.retain(|&peer, _| !self.view.snapshot().image.was_unregistered(peer));
        for raft_id in self.recipients_beyond_peers() {
            if let Some(Route { node, address }) = self.connections.route(raft_id) {
                addresses.insert(node, address);
            }
        }
        if let Some(Route { node, address }) = self.connections.hinted_controller.take() {
            addresses.entry(node).or_insert(address);
        }
        addresses.remove(&self.node.id());
        for (node, address) in addresses {
            self.connections
                .send_on_route(Route { node, address }, &heartbeat.into());
        }
    }

    /// Names the controller to the unregistered nodes that send heartbeats here. Only the controller can admit them, and
    /// if it is a substitute voter, it is in nobody's `--peers`.
    fn send_controller_hints(&self) {
        let quorum = self.view.snapshot();
        let controller = quorum.leader.filter(|&leader| leader != self.node.raft_id());
        let liveness = self.liveness.borrow();
        let needs_hint = |raft_id: &RaftId| {
            let heartbeat = liveness.last_heartbeat(*raft_id);
            *raft_id != self.node.raft_id()
                && !quorum.image.nodes.contains_key(&raft_id.node())
                && heartbeat.is_some_and(|heartbeat| heartbeat.highest_version > ProtocolVersion::FIRST)
        };
        let newcomers = Vec::from_iter(liveness.alive().filter(needs_hint));
        drop((quorum, liveness));
        for newcomer in newcomers {
            if let Some(Route { node, address }) = controller.and_then(|id| self.connections.route(id)) {
                self.connections.send(newcomer, ControllerHint { node, address });
            }
        }
    }

    /// Returns the Raft ids of the nodes that get heartbeats even if they are not in `--peers`, which is out of date
    /// after a change of voters.
    ///
    /// A node that has lost its metadata may not know the controller or a new voter. So the controller sends heartbeats
    /// to every registered node, and every node sends them to each node from which it receives them.
    fn recipients_beyond_peers(&self) -> Vec<RaftId> {
        let quorum = self.view.snapshot();
        let mut recipients = quorum.voters.clone();
        recipients.extend(quorum.leader);
        recipients.extend(self.liveness.borrow().alive());
        if self.view.is_controller() {
            recipients.extend(quorum.image.nodes.values().map(|node| node.raft_id()));
        }
        recipients
    }
}
