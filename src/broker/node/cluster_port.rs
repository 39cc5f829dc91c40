//! Accepts other nodes' connections. It reads those that carry quorum messages, and hands those that name a shard to
//! that shard.

use std::cell::RefCell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use super::dispatch::PeerConnection;
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::message_router::MessageRouter;
use super::messages::QuorumMessage;
use super::old_copy::OldCopyGuard;
use super::quorum_connections::{ACK_INTERVAL, ACK_TIMEOUT, MessageHandler, QuorumConnections};
use super::quorum_view::QuorumView;
use super::raft_inbox::RaftInbox;
use crate::net::channel::Channel;
use crate::net::internode::{
    GreetedPeer, Hello, Link, MAX_FRAME_BYTES, PeerError, Welcome, accept_greeting,
    until_quorum_proof_rejected,
};
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Budget, BufferPool, Env, Listener, TaskLimit, race};
use crate::security::nodes::Proof;

/// The limit allows one connection for each of the 1,000 possible node ids, and 100 that have not sent their greeting
/// yet. A connection that has been handed to a shard no longer counts.
const MAX_CONNECTIONS: usize = 1100;
/// The pause after a failed accept. A lasting failure, such as a lack of file descriptors, would otherwise spin.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub struct ClusterPort<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub liveness: Rc<RefCell<Liveness>>,
    pub buffers: Rc<BufferPool>,
    pub connections: Rc<QuorumConnections<E>>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
    pub inbox: Rc<RaftInbox>,
    pub router: Rc<MessageRouter<E>>,
    /// The channels that take a connection to its shard, by shard id.
    pub shards: Vec<flume::Sender<PeerConnection<E>>>,
}

impl<E: Env> ClusterPort<E> {
    /// Accepts connections until the metadata service stops. A standalone node has no `listener`.
    pub async fn run(self: &Rc<Self>, listener: Option<E::Listener>) {
        let Some(listener) = listener else { return };
        let handshakes = Rc::new(Budget::new(1));
        let tasks = TaskLimit::<MAX_CONNECTIONS>::default();
        while let Some(accepted) = self
            .node
            .unless_stopped(poll_fn(|cx| listener.poll_accept(cx)))
            .await
        {
            match accepted {
                Ok((stream, from)) if !tasks.is_full() => {
                    let port = self.clone();
                    let handshakes = handshakes.clone();
                    tasks.spawn::<E>(async move || {
                        let outcome = port
                            .node
                            .unless_stopped(port.serve_connection(stream, &handshakes))
                            .await;
                        if let Some(Err(error)) = outcome
                            && !port.is_expected(&error)
                        {
                            let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                            port.connections.log_failure(format_args!("from {from}"), &error);
                        }
                    });
                }
                Ok(_) => {}
                Err(_) => E::sleep(ACCEPT_BACKOFF).await,
            }
            E::yield_if_needed().await;
        }
    }

    /// Returns whether a broker has offered its certificate to this controller, which has none. The broker then
    /// connects again without it, or logs why it cannot.
    fn is_expected(&self, error: &PeerError) -> bool {
        self.node.config.is_controller_only
            && matches!(
                error,
                PeerError::OtherProof {
                    theirs: Proof::Certificate,
                    ours: Proof::Nothing
                }
            )
    }

    /// Answers a peer's greeting, and then either hands the connection to a shard or reads its quorum messages.
    async fn serve_connection(&self, stream: E::Stream, handshakes: &Budget) -> Result<(), PeerError> {
        let security = &self.node.config.security;
        let welcome = || Welcome {
            cluster_id: self.node.cluster_id.get(),
            given_cluster_id: self.node.given_cluster_id.get(),
            node: self.node.id(),
            versions: self.view.offered_versions(),
            ..Welcome::default()
        };
        let GreetedPeer { stream, hello, proof } = accept_greeting::<E>(
            stream,
            welcome,
            self.node.epoch(),
            security,
            handshakes,
            &self.buffers,
        )
        .await?;
        let peer = hello.raft_id.node();
        if peer == self.node.id() || peer > NodeId::MAX {
            return Err(PeerError::Other(format!(
                "it claims to be node {peer}; every node needs a --node-id of its own"
            )));
        }
        if let Some(shard_id) = hello.shard {
            let channel = stream.detach()?;
            // The connection is closed if the shard is too busy or does not exist in this run. The peer then retries.
            if let Some(shard) = self.shards.get(usize::from(shard_id.0)) {
                let _ = shard.try_send(PeerConnection {
                    hello,
                    proof,
                    channel,
                });
            }
            return Ok(());
        }
        self.connections.learn_address(&hello);
        self.liveness.borrow_mut().record_connection_opened(peer);
        let proof_rejected = until_quorum_proof_rejected::<E>(proof, &security.nodes);
        let outcome = race(self.read_messages(&stream, &hello), proof_rejected)
            .await
            .unwrap_or(Ok(()));
        self.liveness.borrow_mut().record_connection_closed(peer);
        outcome
    }

    /// Reads and acknowledges a peer's quorum messages, until the connection fails or falls silent.
    async fn read_messages(&self, stream: &Channel<E>, hello: &Hello) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(stream, &self.buffers, MAX_FRAME_BYTES);
        let mut next_ack_at = E::now();
        loop {
            race(poll_fn(|cx| link.poll_input(cx)), E::sleep(2 * ACK_TIMEOUT))
                .await
                .ok_or_else(PeerError::timed_out)??;
            // The protocol versions were compared at the greeting, but must be compared again. The cluster's version
            // may have risen since, or the metadata log may not have been open then.
            self.view.offered_versions().check_overlap(hello.versions)?;
            if E::now() >= next_ack_at && link.unsent.is_empty() {
                next_ack_at = E::now() + ACK_INTERVAL;
                link.queue(&());
            }
            while let Some((message, _)) = link.next_message::<QuorumMessage>()? {
                self.receive(hello, message).await;
            }
            E::yield_if_needed().await;
        }
    }

    /// Passes a message to the router, unless its sender runs on an old copy or the Raft loop has too much to do.
    async fn receive(&self, hello: &Hello, message: QuorumMessage) {
        if self.old_copy_guard.reject_if_old_copy(hello) {
            return;
        }
        match message {
            // The sender repeats these messages if they are lost. Waiting for space would delay the heartbeats behind
            // them, and the sender would be taken for dead.
            QuorumMessage::RaftMessage(_)
            | QuorumMessage::OldCopyNotice(_)
            | QuorumMessage::LeaseExpiry(_)
                if self.inbox.is_full() =>
            {
                return;
            }
            QuorumMessage::RaftMessage(_) => self.liveness.borrow_mut().record_raft_message(hello.raft_id),
            QuorumMessage::ControllerRequest(_) => self.inbox.wait_for_request_space().await,
            _ => {}
        }
        self.router.handle_message(hello.raft_id, message);
    }
}
