//! The greeting that opens a connection between nodes: who each side is, in which cluster, and with which versions.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::time::Duration;

use super::authentication::{self, Authenticated};
use super::{Link, PeerError, VersionRange};
use crate::config::Address;
use crate::metadata::{ClusterIdentity, Run};
use crate::net::channel::Channel;
use crate::protocol::ids::{NodeEpoch, NodeId, RaftId, ShardId, Uuid};
use crate::protocol::wire::structs;
use crate::runtime::env::{Budget, BufferPool, Env, race};
use crate::security::nodes::{NodeAuthentication, NodeLogin, Proof};
use crate::security::policy::Policy;

/// The first field of a [`Hello`], which tells a node apart from a Kafka client that has dialled the wrong port.
const MAGIC: u64 = u64::from_be_bytes(*b"RAUDALP1");
const MAX_GREETING_BYTES: usize = 1024;
const GREETING_TIMEOUT: Duration = Duration::from_secs(1);

structs! {
    /// The first message on a connection, from the node that has dialled.
    Hello {
        magic: u64 = MAGIC,
        /// This is `Uuid::NONE` if the sender has no data yet.
        cluster_id: Uuid,
        raft_id: RaftId,
        node_epoch: NodeEpoch,
        /// The address of the sender's cluster port.
        address: Address,
        /// The shard that should serve the connection, or `None` if the connection carries quorum messages.
        shard: Option<ShardId>,
        /// Whether the connection to that shard carries shard requests. Otherwise it carries replica fetches.
        is_for_requests: bool,
    } + {
        0 => versions: VersionRange [0..],
        // With `--cluster-plaintext`, the sender offers to drop TLS after the greeting if the receiver is the node with
        // this id. Naming the node keeps an attacker from relaying the greeting to another node and taking over the
        // plaintext connection.
        1 => plaintext_with: Option<NodeId> [0..],
        10 => run: Run [0..],
        // The PLAIN login of Kafka's listener between nodes, if the nodes authenticate with that.
        20 => login: Option<NodeLogin> [0..],
        // The node epoch with which the receiver has greeted the sender. See `ListenerRules::open_voters`.
        21 => receiver_epoch: NodeEpoch [0..],
    }
    /// The answer to a [`Hello`]. The connection continues only if both sides name the same cluster and share a
    /// protocol version.
    Welcome { cluster_id: Uuid, node: NodeId } + {
        0 => versions: VersionRange [0..],
        // Whether both sides drop TLS after this message, which they do only if both have `--cluster-plaintext`.
        1 => turns_to_plaintext: bool [0..],
        20 => given_cluster_id: Option<Uuid> [0..],
    }
}

/// Connects to `node` with the strongest kind of authentication that both sides accept, and returns that kind too.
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
        let result = dial_with::<E>(proof, node, address, hello, nodes, buffers).await;
        match nodes.next_weaker(proof) {
            Some(weaker) if result.as_ref().is_err_and(PeerError::may_be_caused_by_proof) => proof = weaker,
            // A voter that is only a controller may have no credentials. It gets quorum messages, and never records.
            _ if matches!(result, Err(PeerError::ProofRefused(_)))
                && proof != Proof::Nothing
                && hello.shard.is_none()
                && nodes.rules.open_voters.contains(&node) =>
            {
                proof = Proof::Nothing;
            }
            _ => return result.map(|stream| (stream, proof)),
        }
    }
}

/// Connects with one kind of authentication. Fails unless `node` answers, as a member of the cluster in `hello`.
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
        let stream = E::connect(&address.host, address.port)
            .await
            .map_err(PeerError::Unreachable)?;
        let stream = authentication::offer_proof::<E>(stream, proof, &address.host, nodes).await?;
        let mut link = Link::<E>::new(&stream, buffers, MAX_GREETING_BYTES);
        link.queue(&Hello {
            plaintext_with,
            // The password must not travel without TLS if the listener has TLS.
            login: nodes.rules.login.clone().filter(|_| proof == nodes.own_proof()),
            ..hello.clone()
        });
        let welcome: Welcome = link.receive().await?;
        hello.versions.check_overlap(welcome.versions)?;
        match welcome {
            Welcome { node: other, .. } if other != node => Err(PeerError::OtherNode(other)),
            Welcome {
                cluster_id: Uuid::NONE,
                ..
            } => Err(PeerError::NotJoined),
            Welcome { cluster_id, .. } if cluster_id != hello.cluster_id => {
                Err(PeerError::OtherCluster(ClusterIdentity {
                    id: cluster_id,
                    given: welcome.given_cluster_id,
                }))
            }
            Welcome {
                turns_to_plaintext: true,
                ..
            } if plaintext_with.is_some() => Ok(stream.without_tls()),
            _ => Ok(stream),
        }
    };
    let result = race(dialled, E::sleep(GREETING_TIMEOUT)).await;
    result
        .ok_or(PeerError::Unreachable(ErrorKind::TimedOut.into()))?
        .map_err(|error| authentication::explain_tls_error(error, proof))
}

/// An accepted connection whose greeting has succeeded.
pub struct GreetedPeer<E: Env> {
    pub stream: Channel<E>,
    pub hello: Hello,
    pub proof: Proof,
}

/// Applies the rules of Kafka's listeners between nodes, which depend on what the [`Hello`] says.
fn check_admitted(
    hello: &Hello,
    proof: Proof,
    own_epoch: NodeEpoch,
    policy: &Policy,
) -> Result<(), PeerError> {
    let nodes = &policy.nodes;
    let is_open_voter = hello.shard.is_none()
        && nodes.rules.open_voters.contains(&hello.raft_id.node())
        && hello.receiver_epoch == own_epoch;
    if is_open_voter {
        Ok(())
    } else if !nodes.accepts(proof) {
        Err(PeerError::UnknownVoter)
    } else if !policy.admits_node_login(hello.login.as_ref()) {
        Err(PeerError::LoginRefused)
    } else {
        Ok(())
    }
}

/// Authenticates an accepted connection and answers its [`Hello`]. Fails unless the peer is in the same cluster.
///
/// The peer sends nothing more until it has the answer, so no bytes are lost if the channel then moves to another
/// shard.
pub async fn accept_greeting<E: Env>(
    stream: E::Stream,
    welcome: impl Fn() -> Welcome,
    own_epoch: NodeEpoch,
    policy: &Policy,
    handshakes: &Budget,
    buffers: &BufferPool,
) -> Result<GreetedPeer<E>, PeerError> {
    let greeted = async {
        let Authenticated {
            stream,
            proof,
            read_ahead,
        } = authentication::check_proof::<E>(stream, policy, handshakes).await?;
        let mut link = Link::<E>::new(&stream, buffers, MAX_GREETING_BYTES);
        link.start_with(read_ahead);
        let hello: Hello = link.receive().await?;
        if hello.magic != MAGIC {
            return Err(PeerError::UnknownProtocol);
        }
        check_admitted(&hello, proof, own_epoch, policy)?;
        let mut welcome = welcome();
        welcome.turns_to_plaintext = proof == Proof::Secret
            && policy.nodes.allows_plaintext
            && hello.plaintext_with == Some(welcome.node);
        link.queue(&welcome);
        poll_fn(|cx| link.poll_flush(cx)).await?;
        // The answer is sent before these checks, so that a refused peer can log the reason too.
        welcome.versions.check_overlap(hello.versions)?;
        match hello.cluster_id {
            theirs if [theirs, welcome.cluster_id].contains(&Uuid::NONE) => Err(PeerError::NotJoined),
            theirs if theirs != welcome.cluster_id => Err(PeerError::OtherCluster(ClusterIdentity {
                id: theirs,
                given: None,
            })),
            _ if welcome.turns_to_plaintext => Ok(GreetedPeer {
                stream: stream.without_tls(),
                hello,
                proof,
            }),
            _ => Ok(GreetedPeer { stream, hello, proof }),
        }
    };
    race(greeted, E::sleep(GREETING_TIMEOUT))
        .await
        .unwrap_or_else(|| Err(PeerError::timed_out()))
}
