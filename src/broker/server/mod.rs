//! Accepts a shard's client connections, and runs each in a task of its own.

mod connection;
mod connection_quotas;
mod connection_rates;
mod handshake;
mod shared_port;
mod user_changes;
mod watchdog;

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

pub use connection_quotas::ConnectionQuotas;
use futures_util::future::{join, join_all};
pub use shared_port::SocketRouter;

use self::connection::SharedProduceState;
use self::connection_quotas::ConnectionPermit;
use self::connection_rates::AcceptRate;
use self::handshake::AcceptedConnection;
use self::user_changes::UserChanges;
use crate::broker::session::CloseReason;
use crate::broker::state::{Phase, Shard};
use crate::runtime::env::{Env, Listener, TaskGroup, race};
use crate::security::session::{USER_DELETED, UserSession};

/// The pause after a failed accept. A cause such as a lack of file descriptors lasts, so retrying at once would spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The state that a shard's accept loops and connections share.
struct Server<E: Env> {
    shard: Rc<Shard<E>>,
    connection_quotas: ConnectionQuotas,
    router: SocketRouter<E>,
    accept_rate: AcceptRate,
    produce_state: SharedProduceState<E>,
    connections: TaskGroup,
    user_changes: UserChanges,
}

/// What is known of a client whose socket has been accepted within the connection limits.
struct NewClient {
    from: SocketAddr,
    listener_index: usize,
    permit: ConnectionPermit,
    /// The bytes that a shared port has read from the socket.
    read_ahead: Vec<u8>,
}

/// Serves clients until the shard stops and all its connections have closed. `listeners` has one socket for each of
/// [`crate::config::NodeConfig::listeners_accepting_on`].
pub async fn serve<E: Env>(
    shard: Rc<Shard<E>>,
    listeners: Vec<E::Listener>,
    connection_quotas: ConnectionQuotas,
    router: SocketRouter<E>,
) {
    let server = Rc::new(Server {
        shard,
        connection_quotas,
        router,
        accept_rate: AcceptRate::default(),
        produce_state: Default::default(),
        connections: TaskGroup::default(),
        user_changes: UserChanges::default(),
    });
    let serving = async {
        let listeners = server
            .shard
            .config
            .listeners_accepting_on(server.shard.id)
            .zip(listeners);
        let acceptors = join_all(listeners.map(|(index, listener)| server.run_acceptor(index, listener)));
        join(acceptors, server.receive_routed_sockets()).await;
        // A node that is only a controller has no listener to wait on.
        server.shard.lifecycle.reached(Phase::Stopping).await;
        server.connections.until_all_ended().await;
    };
    race(serving, server.user_changes.run_watcher(&server.shard)).await;
}

impl<E: Env> Server<E> {
    /// Accepts connections on one listener until the shard stops.
    async fn run_acceptor(self: &Rc<Self>, listener_index: usize, listener: E::Listener) {
        while !self.shard.lifecycle.is_stopping() {
            let accept = poll_fn(|cx| listener.poll_accept(cx));
            match race(accept, self.shard.lifecycle.reached(Phase::Stopping)).await {
                Some(Ok((stream, from))) => {
                    self.accept_rate.pace(&self.shard).await;
                    self.admit(stream, from, listener_index);
                }
                Some(Err(error)) => {
                    self.warn(format_args!("cannot accept a connection: {error}"));
                    E::sleep(ACCEPT_RETRY_DELAY).await;
                }
                None => {}
            }
            E::yield_if_needed().await;
        }
    }

    /// Serves the sockets that shard 0 hands over from the shared ports, until the shard stops.
    async fn receive_routed_sockets(self: &Rc<Self>) {
        if self.shard.config.shared_ports.is_empty() {
            return;
        }
        while let Some((stream, client)) = self.router.receive(&self.shard).await {
            self.spawn_connection(stream, client);
            E::yield_if_needed().await;
        }
    }

    /// Starts to serve or route an accepted socket, or closes it if a connection limit has been reached.
    fn admit(self: &Rc<Self>, stream: E::Stream, from: SocketAddr, listener_index: usize) {
        // A socket that listens on both IPv4 and IPv6 reports an IPv4 client as `::ffff:a.b.c.d`.
        let address = from.ip().to_canonical();
        let from = SocketAddr::new(address, from.port());
        let permit = match self
            .connection_quotas
            .acquire(address, &self.shard.config.settings)
        {
            Ok(permit) => permit,
            Err(limit) => {
                self.shard.counters.refused_connections.add(1);
                return self.warn(format_args!("refused {from}: {limit}"));
            }
        };
        let client = NewClient {
            from,
            listener_index,
            permit,
            read_ahead: Vec::new(),
        };
        let config = &self.shard.config;
        if config
            .shared_ports
            .contains(&config.security.listeners[listener_index].name)
        {
            self.spawn_routing(stream, client);
        } else {
            self.spawn_connection(stream, client);
        }
    }

    /// Starts the task that takes a socket of a shared port to its shard.
    fn spawn_routing(self: &Rc<Self>, stream: E::Stream, client: NewClient) {
        let server = self.clone();
        let from = client.from;
        self.connections.spawn::<E>(async move || {
            match server.router.route(&server.shard, stream, client).await {
                Ok(Some((stream, client))) => server.spawn_connection(stream, client),
                Ok(None) => {}
                Err(reason) => server.report_close(server.shard.clients.next_connection_id(), from, &reason),
            }
        });
    }

    /// Starts the task that serves a socket on this shard.
    fn spawn_connection(self: &Rc<Self>, stream: E::Stream, client: NewClient) {
        let NewClient {
            from,
            listener_index,
            permit,
            read_ahead,
        } = client;
        let task_slot = self.connections.take_slot();
        let server = self.clone();
        let id = self.shard.clients.next_connection_id();
        tracing::debug!(shard = self.shard.id.0, connection = id, %from, "connection opened");
        E::spawn(async move {
            let user_session = Rc::<UserSession>::default();
            let accepted = AcceptedConnection {
                id,
                stream,
                read_ahead,
                address: from.ip(),
                listener_index,
                user_session: user_session.clone(),
            };
            // The connection's future is large. If it were not pinned here, `race` would store it a second time.
            let running = pin!(connection::run(&server.shard, &server.produce_state, accepted));
            let result = race(
                running,
                server
                    .user_changes
                    .wait_until_deleted(&server.shard, &user_session),
            )
            .await;
            if let Err(reason) =
                result.unwrap_or_else(|| Err(CloseReason::Authentication(USER_DELETED.to_owned())))
            {
                server.report_close(id, from, &reason);
            }
            tracing::debug!(shard = server.shard.id.0, connection = id, "connection ended");
            drop(permit);
            drop(task_slot);
        });
    }

    /// Logs why a connection was closed, and counts a failed login or TLS handshake. Network errors and a stopping
    /// shard are routine, and are left out.
    fn report_close(&self, connection_id: u64, from: SocketAddr, reason: &CloseReason) {
        let clients = &self.shard.clients;
        let limiter = match reason {
            CloseReason::Network(_) | CloseReason::Stopping => return,
            CloseReason::Authentication(_) => &clients.security_warnings,
            _ => &clients.warnings,
        };
        if matches!(reason, CloseReason::Authentication(_) | CloseReason::Tls(_)) {
            self.shard.counters.failed_authentications.add(1);
        }
        if limiter.may_warn(E::now()) {
            tracing::warn!(
                shard = self.shard.id.0,
                connection = connection_id,
                "closed the connection from {from}: {reason}"
            );
        }
    }

    /// Logs a warning, unless the shard has logged too many in this second.
    fn warn(&self, message: fmt::Arguments<'_>) {
        if self.shard.clients.warnings.may_warn(E::now()) {
            tracing::warn!(shard = self.shard.id.0, "{message}");
        }
    }
}
