//! Takes each new socket of a shared port to the shard that its client wants.
//!
//! On a shared port, every shard advertises a host name of its own, which a TLS client sends in its ClientHello (SNI).
//! Shard 0 accepts the socket and reads only that message. The named shard computes the handshake and serves the
//! connection, so no record passes through shard 0.

use std::cell::Cell;
use std::time::Duration;

use super::NewClient;
use crate::broker::session::CloseReason;
use crate::broker::state::{Phase, Shard};
use crate::config::{Address, is_same_host};
use crate::net::client_hello::ClientHello;
use crate::protocol::ids::{BrokerId, ShardId};
use crate::runtime::env::{Env, race};

/// How many sockets may be queued for a shard. Further ones wait on shard 0 until there is space.
const MAX_QUEUED_SOCKETS: usize = 256;

/// A client's socket on its way to another shard.
struct RoutedSocket<E: Env> {
    stream: E::Detached,
    client: NewClient,
}

/// One shard's part in the routing of sockets. All the shared ports of a node use the same channels.
pub struct SocketRouter<E: Env> {
    /// The channel to each shard, by shard id. Only shard 0 has them.
    shards: Vec<flume::Sender<RoutedSocket<E>>>,
    incoming: flume::Receiver<RoutedSocket<E>>,
    /// The shard that gets the next client that names no shard.
    next_for_bootstrap: Cell<usize>,
}

impl<E: Env> SocketRouter<E> {
    /// Returns the routers of a node's shards, in order of shard id.
    pub fn for_shards(shard_count: usize) -> Vec<Self> {
        let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..shard_count)
            .map(|_| flume::bounded(MAX_QUEUED_SOCKETS))
            .unzip();
        let routers = receivers.into_iter().map(|incoming| Self {
            shards: std::mem::take(&mut senders),
            incoming,
            next_for_bootstrap: Cell::new(0),
        });
        routers.collect()
    }

    /// Hands a socket to the shard that its client wants, or returns it if that is this shard. The socket already
    /// counts towards the connection limits, which therefore bound how many wait here.
    pub(super) async fn route(
        &self,
        shard: &Shard<E>,
        stream: E::Stream,
        mut client: NewClient,
    ) -> Result<Option<(E::Stream, NewClient)>, CloseReason> {
        let routing = async {
            let hello = ClientHello::read(&stream)
                .await
                .map_err(CloseReason::of_handshake)?;
            let target = self.choose_shard(shard, client.listener_index, hello.server_name.as_deref())?;
            client.read_ahead = hello.bytes;
            if target == usize::from(shard.id.0) {
                return Ok(Some((stream, client)));
            }
            let stream = E::detach(stream)?;
            let sent = E::await_other_thread(self.shards[target].send_async(RoutedSocket { stream, client }));
            sent.await.map(|()| None).map_err(|_| CloseReason::Stopping)
        };
        let timeout = E::sleep(Duration::from_millis(shard.config.settings.handshake_timeout_ms));
        race(race(routing, timeout), shard.lifecycle.reached(Phase::Stopping))
            .await
            .ok_or(CloseReason::Stopping)?
            .ok_or(CloseReason::HandshakeTimeout)?
    }

    /// Returns the next socket that shard 0 has handed to this shard, or `None` once the node stops.
    pub(super) async fn receive(&self, shard: &Shard<E>) -> Option<(E::Stream, NewClient)> {
        loop {
            let next = E::await_other_thread(self.incoming.recv_async());
            let RoutedSocket { stream, client } =
                race(next, shard.lifecycle.reached(Phase::Stopping)).await?.ok()?;
            shard.counters.cross_shard_messages.add(1);
            if let Ok(stream) = E::attach(stream) {
                return Some((stream, client));
            }
        }
    }

    /// Returns the number of the shard that advertises `name`. A client with another name or none is bootstrapping, and
    /// the shards take such clients in turn.
    fn choose_shard(
        &self,
        shard: &Shard<E>,
        listener_index: usize,
        name: Option<&str>,
    ) -> Result<usize, CloseReason> {
        let listener = &shard.config.security.listeners[listener_index];
        let own = &shard.config.advertised[&listener.name];
        if let Some(name) = name {
            if let Some(named) = own.iter().position(|address| is_same_host(&address.host, name)) {
                return Ok(named);
            }
            // A wildcard certificate would let a client take this node for the broker that it wants. It would then get
            // wrong answers, such as this shard's groups in place of that broker's. The name of a node that is down may
            // be served, because it may be a bootstrap address that now leads to the node's replacement.
            let is_wanted =
                |address: &Address| address.port == own[0].port && is_same_host(&address.host, name);
            let image = shard.metadata.published_image();
            let wanted_elsewhere = image
                .nodes
                .values()
                .filter(|node| !node.is_fenced)
                .find_map(|node| {
                    let number = node.addresses_for(listener)?.iter().position(is_wanted)?;
                    Some(BrokerId::of(node.id, ShardId(number as u16)))
                });
            if let Some(broker) = wanted_elsewhere {
                let name = name.to_owned();
                return Err(CloseReason::Misrouted { name, broker });
            }
        }
        let next = self.next_for_bootstrap.get();
        self.next_for_bootstrap.set((next + 1) % self.shards.len());
        Ok(next)
    }
}
