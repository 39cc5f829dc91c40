//! Sends quorum messages to other nodes, over one connection to each. Messages for an unreachable node are dropped.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::WARNING_INTERVAL;
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::messages::QuorumMessage;
use super::quorum_view::QuorumView;
use crate::config::Address;
use crate::net::channel::Channel;
use crate::net::internode::{Hello, Link, PeerError, dial, until_quorum_proof_rejected};
use crate::protocol::ids::{NodeEpoch, NodeId, RaftId};
use crate::protocol::wire::encode_message;
use crate::runtime::env::{BufferPool, Env, Signal, race};

/// How often the receiving node acknowledges with an empty frame, as long as messages arrive.
pub const ACK_INTERVAL: Duration = Duration::from_millis(500);
/// How long the sending node waits for an acknowledgement before it connects again. TCP alone may take minutes to
/// resume after a network has healed.
pub const ACK_TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_BACKOFF: Duration = Duration::from_millis(50);
/// Further messages for a node are dropped while this many bytes wait to be sent to it.
const MAX_UNSENT_BYTES: usize = 32 << 20;
/// How many addresses from greetings are remembered. All are forgotten when this limit is reached.
const MAX_LEARNED_ADDRESSES: usize = 4096;

/// Receives the messages for this node, and learns of lost connections.
pub trait MessageHandler {
    /// Handles a message from the node with the Raft id `from`, which may be this node.
    fn handle_message(&self, from: RaftId, message: QuorumMessage);

    /// Reacts to the end of this node's connection to `peer`.
    fn handle_disconnection(&self, peer: NodeId);
}

/// A node and the address of its cluster port.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub node: NodeId,
    pub address: Address,
}

/// The state of the connection on one route.
#[derive(Default)]
struct Connection {
    /// The encoded messages that wait to be sent.
    unsent: RefCell<Vec<u8>>,
    message_queued: Signal,
    is_open: Cell<bool>,
}

/// This node's outgoing connections for quorum messages. `cluster_port.rs` reads the incoming ones.
pub struct QuorumConnections<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    liveness: Rc<RefCell<Liveness>>,
    buffers: Rc<BufferPool>,
    /// The reference is weak because the handler's parts send messages too, and so refer back to this struct.
    handler: OnceCell<Weak<dyn MessageHandler>>,
    /// Each entry has a task, which removes the entry once the connection has ended and no message waits.
    connections: RefCell<BTreeMap<Route, Rc<Connection>>>,
    /// The addresses that peers have named in their greetings, by Raft id.
    learned_addresses: RefCell<BTreeMap<RaftId, Address>>,
    /// The node epoch in each peer's latest greeting, which this node repeats when it dials that peer.
    learned_epochs: RefCell<BTreeMap<Route, NodeEpoch>>,
    /// The latest hint that this node has got, until its next heartbeat goes there.
    pub hinted_controller: Cell<Option<Route>>,
    last_warning_at: Cell<Option<Instant>>,
    env: PhantomData<E>,
}

impl<E: Env> QuorumConnections<E> {
    pub fn new(
        node: Rc<LocalNode>,
        view: Rc<QuorumView>,
        liveness: Rc<RefCell<Liveness>>,
        buffers: Rc<BufferPool>,
    ) -> Self {
        Self {
            node,
            view,
            liveness,
            buffers,
            handler: OnceCell::new(),
            connections: RefCell::default(),
            learned_addresses: RefCell::default(),
            learned_epochs: RefCell::default(),
            hinted_controller: Cell::new(None),
            last_warning_at: Cell::new(None),
            env: PhantomData,
        }
    }

    /// Sets the handler of lost connections and of the messages that this node sends to itself.
    pub fn set_handler(&self, handler: Weak<dyn MessageHandler>) {
        assert!(self.handler.set(handler).is_ok(), "the handler is set only once");
    }

    /// Returns the handler, unless the metadata service has ended.
    fn handler(&self) -> Option<Rc<dyn MessageHandler>> {
        self.handler.get()?.upgrade()
    }

    /// Remembers a peer's address, so that a node which is neither in `--peers` nor registered can be answered.
    pub fn learn_address(&self, hello: &Hello) {
        let mut addresses = self.learned_addresses.borrow_mut();
        if addresses.len() >= MAX_LEARNED_ADDRESSES {
            addresses.clear();
        }
        addresses.insert(hello.raft_id, hello.address.clone());
        let mut epochs = self.learned_epochs.borrow_mut();
        if epochs.len() >= MAX_LEARNED_ADDRESSES {
            epochs.clear();
        }
        let route = Route {
            node: hello.raft_id.node(),
            address: hello.address.clone(),
        };
        epochs.insert(route, hello.node_epoch);
    }

    /// Logs a connection's failure, unless it is one that any restart of a peer causes. At most one failure is logged
    /// in each [`WARNING_INTERVAL`].
    pub fn log_failure(&self, connection: std::fmt::Arguments<'_>, error: &PeerError) {
        let now = E::now();
        if !error.is_routine()
            && self
                .last_warning_at
                .get()
                .is_none_or(|at| now >= at + WARNING_INTERVAL)
        {
            self.last_warning_at.set(Some(now));
            tracing::warn!("no cluster connection {connection}: {error}");
        }
    }

    /// Finds a node's address in `--peers`, or else in its greeting, or else in its registration.
    pub fn route(&self, raft_id: RaftId) -> Option<Route> {
        let node = raft_id.node();
        let configured = self.node.config.peers.get(&node).cloned();
        let learned = || self.learned_addresses.borrow().get(&raft_id).cloned();
        let registered = || {
            self.view
                .snapshot()
                .image
                .nodes
                .get(&node)?
                .cluster_address
                .clone()
        };
        Some(Route {
            node,
            address: configured.or_else(learned).or_else(registered)?,
        })
    }

    /// Returns whether `raft_id` is this node, or a node to which a connection is open.
    pub fn is_connected_to(&self, raft_id: RaftId) -> bool {
        let is_open = |route| {
            self.connections
                .borrow()
                .get(&route)
                .is_some_and(|connection| connection.is_open.get())
        };
        raft_id == self.node.raft_id() || self.route(raft_id).is_some_and(is_open)
    }

    /// Sends a message to the node with this Raft id. A message to this node itself is handled before the call returns.
    pub fn send(self: &Rc<Self>, raft_id: RaftId, message: impl Into<QuorumMessage>) {
        if raft_id == self.node.raft_id() {
            if let Some(handler) = self.handler() {
                handler.handle_message(raft_id, message.into());
            }
        } else if !self.node.config.is_standalone()
            && let Some(route) = self.route(raft_id)
        {
            self.send_on_route(route, &message.into());
        }
    }

    /// Queues a message for another node, and starts to connect to that node if necessary.
    pub fn send_on_route(self: &Rc<Self>, route: Route, message: &QuorumMessage) {
        let mut connections = self.connections.borrow_mut();
        let connection = connections
            .entry(route)
            .or_insert_with_key(|route| self.spawn_connection(route.clone()));
        if connection.unsent.borrow().len() < MAX_UNSENT_BYTES {
            encode_message(message, &mut connection.unsent.borrow_mut(), &mut Vec::new());
            connection.message_queued.notify();
        }
    }

    fn spawn_connection(self: &Rc<Self>, route: Route) -> Rc<Connection> {
        let connection = Rc::<Connection>::default();
        let task_connection = connection.clone();
        let this = self.clone();
        E::spawn(async move {
            this.node
                .unless_stopped(this.run_connection(&route, &task_connection))
                .await;
            this.connections.borrow_mut().remove(&route);
        });
        connection
    }

    /// Connects and sends the queued messages. After a failure it connects again only if messages are waiting.
    async fn run_connection(&self, route: &Route, connection: &Connection) {
        let Route { node: peer, address } = route;
        let security = &self.node.config.security;
        let own = self.node.registration.borrow().clone();
        let mut hello = Hello {
            cluster_id: self.node.cluster_id.get(),
            raft_id: own.raft_id(),
            node_epoch: own.epoch,
            run: own.run,
            address: own.cluster_address.unwrap_or_default(),
            ..Hello::default()
        };
        loop {
            hello.versions = self.view.offered_versions();
            hello.receiver_epoch = self
                .learned_epochs
                .borrow()
                .get(route)
                .copied()
                .unwrap_or_default();
            let dialled = dial::<E>(*peer, address, &hello, security, &self.buffers).await;
            let is_refused = dialled.as_ref().is_err_and(PeerError::is_connection_refused);
            self.liveness.borrow_mut().set_refusing(*peer, is_refused);
            match dialled {
                Ok((stream, proof)) => {
                    connection.is_open.set(true);
                    self.node.changed.notify();
                    let sending = self.send_until_failure(&stream, connection);
                    race(sending, until_quorum_proof_rejected::<E>(proof, &security.nodes)).await;
                    connection.is_open.set(false);
                    if let Some(handler) = self.handler() {
                        handler.handle_disconnection(*peer);
                    }
                }
                Err(error) => {
                    self.log_failure(format_args!("to node {peer} at {address}"), &error);
                    connection.unsent.take();
                    E::sleep(RECONNECT_BACKOFF).await;
                }
            }
            if connection.unsent.borrow().is_empty() {
                return;
            }
        }
    }

    /// Sends messages as they are queued, until the connection fails or the peer stops acknowledging.
    async fn send_until_failure(
        &self,
        stream: &Channel<E>,
        connection: &Connection,
    ) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(stream, &self.buffers, 0);
        let _subscription = poll_fn(|cx| connection.message_queued.subscribe(cx.waker()).into()).await;
        loop {
            let acknowledgement = poll_fn(|cx| link.poll_sending_from(cx, &connection.unsent));
            race(acknowledgement, E::sleep(ACK_TIMEOUT))
                .await
                .ok_or_else(PeerError::timed_out)??;
            while link.next_message::<()>()?.is_some() {}
        }
    }
}
