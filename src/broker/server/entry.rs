//! Lets a new connection in: runs its TLS handshake, and finds out who it is unless SASL will.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Instant;

use rustls::server::UnbufferedServerConnection;

use crate::broker::session::Close;
use crate::broker::session::Peer;
use crate::broker::state::{Phase, Shard};
use crate::net::channel::{Channel, Side, tls_error};
use crate::runtime::env::{Env, race};
use crate::security::principal::ANONYMOUS;
use crate::security::principal::subject_of;
use crate::security::session::UserSession;

pub struct Arrival<E: Env> {
    pub id: u64,
    pub stream: E::Stream,
    pub address: IpAddr,
    pub door: usize,
    pub session: Rc<UserSession>,
}

pub async fn enter<E: Env>(
    shard: &Shard<E>,
    arrival: Arrival<E>,
    deadline: Instant,
) -> Result<Peer<E>, Close> {
    let Arrival { id, stream, address, door: place, session } = arrival;
    let policy = &shard.config.security;
    let door = &policy.listeners[place];
    let stream = match &door.tls {
        None => Channel::plain(stream),
        Some(tls) => {
            let config = tls.server_config(door.client_auth).ok_or(rustls::Error::NoCertificatesPresented);
            let side = config.and_then(UnbufferedServerConnection::new).map_err(Close::Tls)?;
            let secured =
                Box::pin(Channel::secure(stream, Side::Server(side.into()), &shard.clients.handshakes));
            let in_time =
                race(race(secured, E::sleep_until(deadline)), shard.lifecycle.reached(Phase::Stopping)).await;
            let secured = in_time.ok_or(Close::Stopping)?.ok_or(Close::HandshakeTimeout)?;
            secured.map_err(|error| tls_error(&error).cloned().map_or(error.into(), Close::Tls))?
        }
    };
    let mut peer = Peer::new(id, stream, address, place);
    peer.login.session = session;
    if door.protocol.has_sasl() {
        peer.login.bar(E::now());
        return Ok(peer);
    }
    let named = |certificate: Vec<u8>| door.name_rules.principal_of(&subject_of(&certificate)?);
    let principal = peer.stream.peer_certificate().map_or(Ok(ANONYMOUS.to_owned()), named);
    let identity = policy.identify(principal.map_err(Close::Authentication)?, address);
    peer.identity.get_or_init(|| Rc::new(identity));
    Ok(peer)
}
