//! Tracks which nodes are alive, from their heartbeats and their connections.
//!
//! A node's timeout is measured in this node's own heartbeat ticks, and not by the clock. If this process is paused,
//! the ticks pause too, so it does not wake up and take every other node for dead.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::messages::NodeHeartbeat;
use crate::protocol::ids::{NodeId, RaftId};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// A node counts as ignoring Raft after this multiple of the heartbeat timeout. It gets longer than for a heartbeat,
/// because it must write to its disk before it answers a Raft message.
const RAFT_TIMEOUT_FACTOR: u64 = 3;
/// How many Raft ids are tracked. At this limit, the ids whose heartbeats have timed out are forgotten. If there are no
/// such ids, heartbeats from new ids are ignored.
const MAX_TRACKED_NODES: usize = 4096;

/// The latest signs of life from one Raft id.
struct LastContact {
    heartbeat: NodeHeartbeat,
    heartbeat_tick: u64,
    /// The arrival of the heartbeat by the wall clock, which is only reported to clients.
    heartbeat_ms: i64,
    /// The tick of the sender's last Raft message. If it has sent none in its current node epoch, this is the tick of
    /// its first heartbeat in that epoch.
    raft_message_tick: u64,
    /// Whether the process has exited since the heartbeat. This stays set when another process opens the same port.
    has_exited: bool,
}

#[derive(Default)]
pub struct Liveness {
    timeout_ticks: u64,
    current_tick: u64,
    /// The last contact with each Raft id.
    contacts: BTreeMap<RaftId, LastContact>,
    /// The number of connections that each node has open to this one. A node without any has no entry.
    incoming_connections: BTreeMap<NodeId, usize>,
    /// The nodes whose port refused the latest attempt to connect.
    refusing: BTreeSet<NodeId>,
    /// The tick at which this node became the controller, if it is the controller.
    controller_since_tick: Option<u64>,
}

impl Liveness {
    pub fn new(timeout: Duration) -> Self {
        let timeout_ticks = timeout.as_millis().div_ceil(HEARTBEAT_INTERVAL.as_millis()) as u64;
        Self {
            timeout_ticks,
            ..Self::default()
        }
    }

    /// Advances the time by one [`HEARTBEAT_INTERVAL`].
    pub fn tick(&mut self) {
        self.current_tick += 1;
    }

    pub fn record_heartbeat(&mut self, raft_id: RaftId, heartbeat: NodeHeartbeat, wall_ms: i64) {
        let now = self.current_tick;
        if self.contacts.len() >= MAX_TRACKED_NODES {
            self.contacts
                .retain(|_, contact| now - contact.heartbeat_tick <= self.timeout_ticks);
        }
        let previous = self.contacts.get(&raft_id);
        if previous.is_none() && self.contacts.len() >= MAX_TRACKED_NODES {
            return;
        }
        let in_same_run = previous.filter(|previous| previous.heartbeat.node_epoch == heartbeat.node_epoch);
        let contact = LastContact {
            heartbeat,
            heartbeat_tick: now,
            heartbeat_ms: wall_ms,
            raft_message_tick: in_same_run.map_or(now, |previous| previous.raft_message_tick),
            has_exited: false,
        };
        self.contacts.insert(raft_id, contact);
    }

    pub fn record_raft_message(&mut self, raft_id: RaftId) {
        self.contacts
            .entry(raft_id)
            .and_modify(|contact| contact.raft_message_tick = self.current_tick);
    }

    /// Records whether this node is the controller.
    pub fn set_controller(&mut self, is_controller: bool) {
        self.controller_since_tick =
            is_controller.then(|| self.controller_since_tick.unwrap_or(self.current_tick));
    }

    /// Records whether the port of `node` refused the latest attempt to connect.
    pub fn set_refusing(&mut self, node: NodeId, is_refusing: bool) {
        if is_refusing {
            self.refusing.insert(node);
        } else {
            self.clear_refusal(node);
        }
    }

    /// Forgets that `node` refused a connection. If the refusal showed that its process had exited, the heartbeats of
    /// that process are marked, so that they do not make it look alive again.
    fn clear_refusal(&mut self, node: NodeId) {
        if self.refusing.remove(&node) && !self.incoming_connections.contains_key(&node) {
            for (raft_id, contact) in &mut self.contacts {
                if raft_id.node() == node {
                    contact.has_exited = true;
                }
            }
        }
    }

    /// Counts a new connection from `node` to this one.
    pub fn record_connection_opened(&mut self, node: NodeId) {
        self.clear_refusal(node);
        *self.incoming_connections.entry(node).or_default() += 1;
    }

    pub fn record_connection_closed(&mut self, node: NodeId) {
        if let Some(count) = self.incoming_connections.remove(&node).filter(|count| *count > 1) {
            self.incoming_connections.insert(node, count - 1);
        }
    }

    /// Returns whether the node's process is known to have exited, because its connections have ended and its port
    /// has refused a new one. This needs no timeout.
    pub fn has_exited(&self, raft_id: RaftId) -> bool {
        let node = raft_id.node();
        let is_port_closed = self.refusing.contains(&node) && !self.incoming_connections.contains_key(&node);
        is_port_closed
            || self
                .contacts
                .get(&raft_id)
                .is_some_and(|contact| contact.has_exited)
    }

    /// Returns whether the node has exited or its heartbeats have timed out. The timeout of a node that has never sent
    /// a heartbeat counts from this node's start.
    pub fn is_dead(&self, raft_id: RaftId) -> bool {
        let heartbeat_tick = self
            .contacts
            .get(&raft_id)
            .map_or(0, |contact| contact.heartbeat_tick);
        self.has_exited(raft_id) || self.current_tick - heartbeat_tick > self.timeout_ticks
    }

    /// Returns whether a member sends heartbeats but does not answer this controller's Raft messages. That happens when
    /// the network works in only one direction.
    pub fn is_ignoring_raft(&self, raft_id: RaftId) -> bool {
        let Some(contact) = self.contacts.get(&raft_id) else {
            return false;
        };
        let Some(controller_since_tick) = self.controller_since_tick else {
            return false;
        };
        let silent_since_tick = contact.raft_message_tick.max(controller_since_tick);
        self.current_tick - silent_since_tick > RAFT_TIMEOUT_FACTOR * self.timeout_ticks
    }

    /// Returns the node's latest heartbeat, unless the node is dead.
    pub fn last_heartbeat(&self, raft_id: RaftId) -> Option<NodeHeartbeat> {
        self.contacts
            .get(&raft_id)
            .filter(|_| !self.is_dead(raft_id))
            .map(|contact| contact.heartbeat)
    }

    /// Returns the Raft ids that have sent a heartbeat and are not dead.
    pub fn alive(&self) -> impl Iterator<Item = RaftId> {
        self.contacts
            .keys()
            .copied()
            .filter(|&raft_id| !self.is_dead(raft_id))
    }

    /// Returns the wall-clock time of the node's latest heartbeat, or -1 if there has been none.
    pub fn last_heartbeat_ms(&self, raft_id: RaftId) -> i64 {
        self.contacts
            .get(&raft_id)
            .map_or(-1, |contact| contact.heartbeat_ms)
    }
}
