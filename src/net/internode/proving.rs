//! The start of a connection between nodes, in which each proves that it belongs to the cluster.
//!
//! The first byte tells which proof is on offer, so one port serves all kinds during a rolling restart.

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

/// Every TLS handshake starts with this byte, and a plain greeting with 0.
const TLS_HANDSHAKE: u8 = 22;
/// Goes ahead of a handshake that proves the secret.
const SECRET_FOLLOWS: u8 = b'S';
/// The TLS record of the fatal alert `insufficient_security`.
const REFUSAL: [u8; 7] = [21, 3, 3, 0, 2, 2, 71];
const RECHECK: Duration = Duration::from_millis(100);

/// `host` is what the peer's certificate must name.
pub(super) async fn offer<E: Env>(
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
    Ok(Box::pin(Channel::secure(stream, Side::Client(side.into()), &Budget::new(1))).await?)
}

/// A connection whose peer has given a proof that this node accepts.
pub(super) struct Checked<E: Env> {
    pub stream: Channel<E>,
    pub proof: Proof,
    /// The start of its greeting, if that has been read already.
    pub read_ahead: Vec<u8>,
}

pub(super) async fn check<E: Env>(
    stream: E::Stream,
    policy: &Policy,
    handshakes: &Budget,
) -> Result<Checked<E>, PeerError> {
    let nodes = &policy.nodes;
    let mut read_ahead = Vec::new();
    poll_fn(|cx| stream.poll_recv(cx, 1, &mut read_ahead)).await?;
    let proof = match *read_ahead.first().ok_or(io::Error::from(ErrorKind::UnexpectedEof))? {
        TLS_HANDSHAKE => Proof::Certificate,
        SECRET_FOLLOWS => Proof::Secret,
        _ => Proof::Nothing,
    };
    if !nodes.accepts(proof) {
        poll_fn(|cx| stream.poll_send(cx, &REFUSAL)).await?;
        linger::<E>(&stream).await;
        return Err(PeerError::OtherProof { theirs: proof, ours: nodes.own_proof() });
    }
    let config = match proof {
        Proof::Nothing => return Ok(Checked { stream: Channel::plain(stream), proof, read_ahead }),
        Proof::Secret => {
            read_ahead.clear();
            nodes.secret.as_ref().map(|secret| secret.server.clone())
        }
        Proof::Certificate => {
            nodes.certificate.as_ref().and_then(|it| it.tls.server_config(ClientAuth::Required))
        }
    };
    let config = config.ok_or(rustls::Error::NoCertificatesPresented);
    let side = Side::Server(config.and_then(UnbufferedServerConnection::new).map_err(PeerError::Tls)?.into());
    let secured = Box::pin(Channel::secure_after(read_ahead, stream, side, handshakes)).await;
    let stream = secured.map_err(|error| explain(error.into(), proof))?;
    if let Some(cluster) = nodes.certificate.as_ref().filter(|_| proof == Proof::Certificate) {
        policy
            .admit_node(cluster, &stream.peer_certificate().unwrap_or_default())
            .map_err(PeerError::Other)?;
    }
    Ok(Checked { stream, proof, read_ahead: Vec::new() })
}

/// Words a failure of TLS by the flag that an operator must look at.
pub(super) fn explain(error: PeerError, proof: Proof) -> PeerError {
    match &error {
        PeerError::Tls(rustls::Error::AlertReceived(AlertDescription::InsufficientSecurity)) => {
            PeerError::ProofRefused(proof)
        }
        PeerError::Tls(cause) if proof == Proof::Secret && is_mismatch(cause) => PeerError::OtherSecret,
        _ => error,
    }
}

/// Ends when the node no longer accepts `proof`. A connection that rests on it must then be closed.
pub async fn until_too_weak<E: Env>(proof: Proof, nodes: &NodeAuthentication) {
    if proof == nodes.own_proof() {
        std::future::pending::<()>().await;
    }
    while nodes.accepts(proof) {
        E::sleep(RECHECK).await;
    }
}
