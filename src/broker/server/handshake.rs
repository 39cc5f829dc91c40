//! Turns an accepted socket into a client session: runs the TLS handshake, and identifies the client unless SASL will.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Instant;

use rustls::server::UnbufferedServerConnection;

use crate::broker::session::{ClientSession, CloseReason};
use crate::broker::state::{Phase, Shard};
use crate::net::channel::{Channel, Side};
use crate::runtime::env::{Env, race};
use crate::security::listener::ListenerConfig;
use crate::security::principal::{ANONYMOUS, subject_of};
use crate::security::session::UserSession;

/// A socket that a listener has accepted, and on which nothing has been sent yet.
pub struct AcceptedConnection<E: Env> {
    pub id: u64,
    pub stream: E::Stream,
    /// The bytes that a shared port has read from the socket, to learn which shard the client wants.
    pub read_ahead: Vec<u8>,
    pub address: IpAddr,
    pub listener_index: usize,
    /// The record of the user that logs in. The server shares it, to close the connection if that user is deleted.
    pub user_session: Rc<UserSession>,
}

/// Returns the session for a new connection. On a SASL listener the client has yet to log in. On any other, its
/// principal comes from its TLS certificate, or is anonymous if it has none.
pub async fn establish_session<E: Env>(
    shard: &Shard<E>,
    accepted: AcceptedConnection<E>,
    deadline: Instant,
) -> Result<ClientSession<E>, CloseReason> {
    let AcceptedConnection {
        id,
        stream,
        read_ahead,
        address,
        listener_index,
        user_session,
    } = accepted;
    let policy = &shard.config.security;
    let listener = &policy.listeners[listener_index];
    let channel = open_channel(shard, listener, stream, read_ahead, deadline).await?;
    let mut client = ClientSession::new(id, channel, address, listener_index);
    client.login.user_session = user_session;
    if listener.protocol.has_sasl() {
        client.login.require_authentication(E::now());
        return Ok(client);
    }
    let principal = match client.stream.peer_certificate() {
        Some(certificate) => subject_of(&certificate)
            .and_then(|subject| listener.name_rules.principal_of(&subject))
            .map_err(|error| CloseReason::Authentication(error.to_string()))?,
        None => ANONYMOUS.to_owned(),
    };
    let identity = policy.identify(principal, address);
    client.identity.get_or_init(|| Rc::new(identity));
    Ok(client)
}

/// Wraps the socket in a channel. If the listener uses TLS, this runs the handshake, which must finish by `deadline`.
async fn open_channel<E: Env>(
    shard: &Shard<E>,
    listener: &ListenerConfig,
    stream: E::Stream,
    read_ahead: Vec<u8>,
    deadline: Instant,
) -> Result<Channel<E>, CloseReason> {
    let Some(tls) = &listener.tls else {
        return Ok(Channel::plain(stream));
    };
    let config = tls
        .server_config(listener.client_auth)
        .ok_or(rustls::Error::NoCertificatesPresented);
    let server = config
        .and_then(UnbufferedServerConnection::new)
        .map_err(CloseReason::Tls)?;
    let handshake = Box::pin(Channel::secure_after(
        read_ahead,
        stream,
        Side::Server(server.into()),
        &shard.clients.handshakes,
    ));
    let result = race(
        race(handshake, E::sleep_until(deadline)),
        shard.lifecycle.reached(Phase::Stopping),
    )
    .await
    .ok_or(CloseReason::Stopping)?
    .ok_or(CloseReason::HandshakeTimeout)?;
    result.map_err(CloseReason::of_handshake)
}
