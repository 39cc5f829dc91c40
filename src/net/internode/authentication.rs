//! The start of a connection between nodes, in which each proves that it belongs to the cluster.
//!
//! The first byte says which kind of proof the dialling node offers: a certificate, the shared secret, or nothing. So
//! one port can serve all kinds while a rolling restart switches from one to another.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::time::Duration;

use rustls::AlertDescription;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;

use super::PeerError;
use crate::net::channel::{Channel, Side, linger};
use crate::runtime::env::{Budget, Env, Stream};
use crate::security::cluster_secret::is_mismatch;
use crate::security::nodes::{NodeAuthentication, Proof};
use crate::security::policy::Policy;
use crate::security::tls::ClientAuth;

/// Every TLS handshake starts with this byte. A greeting without TLS starts with 0, the high byte of its size.
const TLS_HANDSHAKE: u8 = 22;
/// This byte is sent before a TLS handshake that proves the shared secret.
const SECRET_FOLLOWS: u8 = b'S';
/// The TLS record of the fatal alert `insufficient_security`: the record type (21), the version (3, 3), the length (0,
/// 2), the level (2) and the alert's code (71).
const INSUFFICIENT_SECURITY_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 71];
/// How often an open connection checks whether its kind of proof is still accepted.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Authenticates a connection that this node has dialled. With certificates, the peer's must name `host`.
pub(super) async fn offer_proof<E: Env>(
    stream: E::Stream,
    proof: Proof,
    host: &str,
    nodes: &NodeAuthentication,
) -> Result<Channel<E>, PeerError> {
    let (config, host) = match (proof, &nodes.certificate, &nodes.secret) {
        (Proof::Certificate, Some(cluster), _) => (cluster.tls.client_config(), host),
        (Proof::Secret, _, Some(secret)) => {
            poll_fn(|cx| stream.poll_send(cx, &[SECRET_FOLLOWS])).await?;
            (secret.client.clone(), "raudal")
        }
        _ => return Ok(Channel::plain(stream)),
    };
    let name = ServerName::try_from(host.to_owned()).map_err(|error| PeerError::Other(error.to_string()))?;
    let side = UnbufferedClientConnection::new(config, name).map_err(PeerError::Tls)?;
    Ok(Box::pin(Channel::secure(
        stream,
        Side::Client(side.into()),
        &Budget::new(1),
    ))
    .await?)
}

/// An accepted connection whose peer has given a proof that this node accepts.
pub(super) struct Authenticated<E: Env> {
    pub stream: Channel<E>,
    pub proof: Proof,
    /// The first bytes of the greeting, if they have already been read.
    pub read_ahead: Vec<u8>,
}

/// Authenticates a connection that this node has accepted.
pub(super) async fn check_proof<E: Env>(
    stream: E::Stream,
    policy: &Policy,
    handshakes: &Budget,
) -> Result<Authenticated<E>, PeerError> {
    let nodes = &policy.nodes;
    let mut read_ahead = Vec::new();
    poll_fn(|cx| stream.poll_recv(cx, 1, &mut read_ahead)).await?;
    let proof = match *read_ahead
        .first()
        .ok_or(io::Error::from(ErrorKind::UnexpectedEof))?
    {
        TLS_HANDSHAKE => Proof::Certificate,
        SECRET_FOLLOWS => Proof::Secret,
        _ => Proof::Nothing,
    };
    if !nodes.accepts(proof) && !nodes.may_be_open_voter(proof) {
        poll_fn(|cx| stream.poll_send(cx, &INSUFFICIENT_SECURITY_ALERT)).await?;
        linger::<E>(&stream).await;
        return Err(PeerError::OtherProof {
            theirs: proof,
            ours: nodes.own_proof(),
        });
    }
    let config = match proof {
        Proof::Nothing => {
            return Ok(Authenticated {
                stream: Channel::plain(stream),
                proof,
                read_ahead,
            });
        }
        Proof::Secret => {
            read_ahead.clear();
            nodes.secret.as_ref().map(|secret| secret.server.clone())
        }
        Proof::Certificate => nodes
            .certificate
            .as_ref()
            .and_then(|it| it.tls.server_config(ClientAuth::Required)),
    };
    let config = config.ok_or(rustls::Error::NoCertificatesPresented);
    let side = Side::Server(
        config
            .and_then(UnbufferedServerConnection::new)
            .map_err(PeerError::Tls)?
            .into(),
    );
    let handshake = Box::pin(Channel::secure_after(read_ahead, stream, side, handshakes)).await;
    let stream = handshake.map_err(|error| explain_tls_error(error.into(), proof))?;
    if let Some(cluster) = nodes.certificate.as_ref().filter(|_| proof == Proof::Certificate) {
        policy
            .check_node_certificate(cluster, &stream.peer_certificate().unwrap_or_default())
            .map_err(PeerError::Principal)?;
    }
    Ok(Authenticated {
        stream,
        proof,
        read_ahead: Vec::new(),
    })
}

/// Replaces a TLS error with one that names the flag which the operator must check, where there is one.
pub(super) fn explain_tls_error(error: PeerError, proof: Proof) -> PeerError {
    match &error {
        PeerError::Tls(rustls::Error::AlertReceived(AlertDescription::InsufficientSecurity)) => {
            PeerError::ProofRefused(proof)
        }
        PeerError::Tls(cause) if proof == Proof::Secret && is_mismatch(cause) => PeerError::OtherSecret,
        _ => error,
    }
}

/// Does what [`until_proof_rejected`] does, for a connection that carries quorum messages.
pub async fn until_quorum_proof_rejected<E: Env>(proof: Proof, nodes: &NodeAuthentication) {
    if nodes.may_be_open_voter(proof) {
        std::future::pending::<()>().await;
    }
    until_proof_rejected::<E>(proof, nodes).await;
}

/// Returns when the node no longer accepts `proof`. A connection that was authenticated with it must then be closed.
/// This happens only to a proof that is weaker than the node's own, when `broker/node/authentication_switch.rs` ends
/// the switch to stronger credentials.
pub async fn until_proof_rejected<E: Env>(proof: Proof, nodes: &NodeAuthentication) {
    if proof == nodes.own_proof() {
        std::future::pending::<()>().await;
    }
    while nodes.accepts(proof) {
        E::sleep(RECHECK_INTERVAL).await;
    }
}
