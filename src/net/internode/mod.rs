//! Connections between nodes. Each opens with a greeting on the cluster port, and then carries frames:
//! a 4-byte size and one message in the protocol's flexible encoding.

mod proving;
mod versions;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use proving::Checked;
pub use proving::until_too_weak;
pub use versions::{VersionMismatch, VersionRange};

use crate::config::Address;
use crate::metadata::Run;
use crate::net::channel::{Channel, FrameSizeError, Inbox, tls_error};
use crate::protocol::ids::{NodeId, ShardId, Uuid};
use crate::protocol::wire::{DecodeError, Reader, Wire, encode_message, structs};
use crate::runtime::env::{Budget, BufferPool, Env, Stream, race};
use crate::security::nodes::{NodeAuthentication, Proof};
use crate::security::policy::Policy;
use crate::storage::log::LogError;

/// Opens a greeting, so that a stray client is told apart from a node.
const MAGIC: u64 = u64::from_be_bytes(*b"RAUDALP1");
const MAX_GREETING_BYTES: usize = 1024;
/// Holds the largest batch that a node takes, and the largest metadata snapshot.
pub const MAX_FRAME_BYTES: usize = (1 << 30) + (16 << 20);
const GREETING_TIMEOUT: Duration = Duration::from_secs(1);

structs! {
    Hello {
        magic: u64 = MAGIC,
        /// None for a node that has no data yet.
        cluster_id: Uuid,
        raft_id: u64,
        node_epoch: u64,
        /// Where the sender can be reached.
        address: Address,
        /// The shard that it wants, or none for metadata.
        shard: Option<ShardId>,
        /// It has errands for that shard, and is no follower.
        is_for_requests: bool,
    } + {
        0 => versions: VersionRange [0..],
        // It would go on without TLS with this node. Naming that keeps a relay from leading the greeting to another.
        1 => plaintext_with: Option<NodeId> [0..],
        10 => run: Run [0..],
    }
    /// The connection goes on only if both sides name the same cluster, and have a version in common.
    Welcome { cluster_id: Uuid, node: NodeId } + {
        0 => versions: VersionRange [0..],
        // TLS ends with this message.
        1 => turns_to_plaintext: bool [0..],
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Network(io::Error),
    #[error("its request is malformed: {0}")]
    Malformed(#[from] DecodeError),
    #[error(transparent)]
    FrameSize(#[from] FrameSizeError),
    #[error("its TLS handshake failed: {0}")]
    Tls(rustls::Error),
    #[error("a reply that had begun could not be finished: {0}")]
    Storage(#[from] LogError),
    /// No connection came about, or nothing answered on it.
    #[error(transparent)]
    Unreachable(io::Error),
    #[error(
        "it does not speak Raudal's cluster protocol, or only one of the two nodes has --cluster-secret-file or --cluster-ca"
    )]
    Stranger,
    #[error("it comes with {theirs}, and this node has {ours}")]
    OtherProof { theirs: Proof, ours: Proof },
    #[error("it does not accept {0}")]
    ProofRefused(Proof),
    #[error("the two nodes have different secrets in --cluster-secret-file")]
    OtherSecret,
    #[error("it is node {0}")]
    OtherNode(NodeId),
    #[error("it belongs to the cluster {0}")]
    OtherCluster(Uuid),
    #[error("it has not joined the cluster yet")]
    NotJoined,
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for PeerError {
    fn from(error: io::Error) -> Self {
        tls_error(&error).cloned().map_or(Self::Network(error), Self::Tls)
    }
}

impl PeerError {
    pub fn timed_out() -> Self {
        io::Error::from(ErrorKind::TimedOut).into()
    }

    /// Whether the peer's host is up and its process is not.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Unreachable(error) if error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Whether it is what any stop or restart of a node causes, and so no news to an operator.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::Network(_) | Self::Storage(LogError::Offline) | Self::Unreachable(_) | Self::NotJoined
        )
    }

    /// Whether the peer may take another proof. One that speaks protocol version 1 just hangs up.
    fn may_be_about_proof(&self) -> bool {
        matches!(
            self,
            Self::Network(_)
                | Self::Malformed(_)
                | Self::FrameSize(_)
                | Self::Tls(_)
                | Self::ProofRefused(_)
                | Self::OtherSecret
        )
    }
}

/// Both directions of a connection. Sending goes on while it waits to receive, so that two peers never
/// wait for each other's buffers.
pub struct Link<'a, E: Env> {
    stream: &'a Channel<E>,
    inbox: Inbox<'a>,
    /// The size of the frame that was handed out last, and has not been passed over yet.
    handed_out: Option<usize>,
    pub unsent: Vec<u8>,
    sent_bytes: usize,
}

impl<'a, E: Env> Link<'a, E> {
    pub fn new(stream: &'a Channel<E>, buffers: &'a BufferPool, max_frame_bytes: usize) -> Self {
        Self {
            stream,
            inbox: Inbox::new(buffers, max_frame_bytes),
            handed_out: None,
            unsent: Vec::new(),
            sent_bytes: 0,
        }
    }

    pub fn queue(&mut self, message: &impl Wire) {
        encode_message(message, &mut self.unsent, &mut Vec::new());
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent_bytes < self.unsent.len() {
            self.sent_bytes += ready!(self.stream.poll_send(cx, &self.unsent[self.sent_bytes..]))?;
        }
        self.sent_bytes = 0;
        self.unsent.clear();
        self.unsent.shrink_to(64 << 10);
        Poll::Ready(Ok(()))
    }

    /// Sends what it can, and is ready when more bytes have arrived.
    pub fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PeerError>> {
        let _ = self.poll_flush(cx)?;
        self.pass_over();
        let filled = self.inbox.poll_fill(cx, self.stream, false)?;
        if filled.is_pending() {
            self.inbox.shrink();
        }
        filled.map(|received_bytes| {
            (received_bytes > 0).then_some(()).ok_or_else(|| io::Error::from(ErrorKind::UnexpectedEof).into())
        })
    }

    /// Like [`Self::poll_input`], and also sends what others have put in `queued`.
    pub fn poll_sending_from(
        &mut self,
        cx: &mut Context<'_>,
        queued: &RefCell<Vec<u8>>,
    ) -> Poll<Result<(), PeerError>> {
        while self.poll_flush(cx)?.is_ready() && !queued.borrow().is_empty() {
            std::mem::swap(&mut self.unsent, &mut queued.borrow_mut());
        }
        self.poll_input(cx)
    }

    fn pass_over(&mut self) {
        if let Some(frame_bytes) = self.handed_out.take() {
            self.inbox.consume(frame_bytes);
        }
    }

    /// The next message that has arrived whole, with the frame that its records lie in.
    pub fn arrived<T: Wire>(&mut self) -> Result<Option<(T, &[u8])>, PeerError> {
        self.pass_over();
        let Some(frame) = self.inbox.frame()? else { return Ok(None) };
        self.handed_out = Some(frame.len());
        Ok(Some((Reader::new(frame, 0, true).value()?, frame)))
    }

    async fn receive<T: Wire>(&mut self) -> Result<T, PeerError> {
        loop {
            if let Some((message, _)) = self.arrived().map_err(|_| PeerError::Stranger)? {
                return Ok(message);
            }
            poll_fn(|cx| self.poll_input(cx)).await?;
        }
    }
}

/// Connects to `node` with the strongest proof that both sides accept.
pub async fn dial<E: Env>(
    node: NodeId,
    address: &Address,
    hello: &Hello,
    policy: &Policy,
    buffers: &BufferPool,
) -> Result<(Channel<E>, Proof), PeerError> {
    let nodes = &policy.nodes;
    let mut proof = policy.nodes.own_proof();
    loop {
        let outcome = dial_with::<E>(proof, node, address, hello, nodes, buffers).await;
        match nodes.next_weaker(proof) {
            Some(weaker) if outcome.as_ref().is_err_and(PeerError::may_be_about_proof) => proof = weaker,
            _ => return outcome.map(|stream| (stream, proof)),
        }
    }
}

/// Connects to `node`, and gives the connection if that is who answers, in the cluster that `hello` names.
pub async fn dial_with<E: Env>(
    proof: Proof,
    node: NodeId,
    address: &Address,
    hello: &Hello,
    nodes: &NodeAuthentication,
    buffers: &BufferPool,
) -> Result<Channel<E>, PeerError> {
    let plaintext_with = (proof == Proof::Secret && nodes.allows_plaintext).then_some(node);
    let dialled = async {
        let stream = E::connect(&address.host, address.port).await.map_err(PeerError::Unreachable)?;
        let stream = proving::offer::<E>(stream, proof, &address.host, nodes).await?;
        let mut link = Link::<E>::new(&stream, buffers, MAX_GREETING_BYTES);
        link.queue(&Hello { plaintext_with, ..hello.clone() });
        let welcome: Welcome = link.receive().await?;
        hello.versions.check_overlap(welcome.versions)?;
        match welcome {
            Welcome { node: other, .. } if other != node => Err(PeerError::OtherNode(other)),
            Welcome { cluster_id: Uuid::NONE, .. } => Err(PeerError::NotJoined),
            Welcome { cluster_id, .. } if cluster_id != hello.cluster_id => {
                Err(PeerError::OtherCluster(cluster_id))
            }
            Welcome { turns_to_plaintext: true, .. } if plaintext_with.is_some() => Ok(stream.without_tls()),
            _ => Ok(stream),
        }
    };
    let outcome = race(dialled, E::sleep(GREETING_TIMEOUT)).await;
    outcome
        .ok_or(PeerError::Unreachable(ErrorKind::TimedOut.into()))?
        .map_err(|error| proving::explain(error, proof))
}

/// Answers a greeting, and gives it if it comes from the same cluster. The peer sends nothing more
/// before that answer, so the connection can then move to another shard.
pub async fn greet<E: Env>(
    stream: E::Stream,
    welcome: impl Fn() -> Welcome,
    (policy, handshakes): (&Policy, &Budget),
    buffers: &BufferPool,
) -> Result<(Channel<E>, Hello, Proof), PeerError> {
    let greeted = async {
        let Checked { stream, proof, read_ahead } = proving::check::<E>(stream, policy, handshakes).await?;
        let mut link = Link::<E>::new(&stream, buffers, MAX_GREETING_BYTES);
        link.inbox.start_with(read_ahead);
        let hello =
            Some(link.receive::<Hello>().await?).filter(|it| it.magic == MAGIC).ok_or(PeerError::Stranger)?;
        let mut welcome = welcome();
        welcome.turns_to_plaintext = proof == Proof::Secret
            && policy.nodes.allows_plaintext
            && hello.plaintext_with == Some(welcome.node);
        link.queue(&welcome);
        poll_fn(|cx| link.poll_flush(cx)).await?;
        // The answer goes out first, so that a refused peer can log the reason too.
        welcome.versions.check_overlap(hello.versions)?;
        match hello.cluster_id {
            theirs if [theirs, welcome.cluster_id].contains(&Uuid::NONE) => Err(PeerError::NotJoined),
            theirs if theirs != welcome.cluster_id => Err(PeerError::OtherCluster(theirs)),
            _ if welcome.turns_to_plaintext => Ok((stream.without_tls(), hello, proof)),
            _ => Ok((stream, hello, proof)),
        }
    };
    race(greeted, E::sleep(GREETING_TIMEOUT)).await.unwrap_or_else(|| Err(PeerError::timed_out()))
}
