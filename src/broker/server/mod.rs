//! Accepts a shard's client connections, and runs each in a task of its own.

mod connection;
mod connection_quotas;
mod handshake;
mod user_changes;
mod watchdog;

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

pub use connection_quotas::ConnectionQuotas;
use futures_util::future::join_all;

use self::connection::SharedProduceState;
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
    produce_state: SharedProduceState<E>,
    connections: TaskGroup,
    user_changes: UserChanges,
}

/// Serves clients until the shard stops and all its connections have closed. `listeners` has one socket for each
/// configured listener, in the order of the configuration.
pub async fn serve<E: Env>(
    shard: Rc<Shard<E>>,
    listeners: Vec<E::Listener>,
    connection_quotas: ConnectionQuotas,
) {
    let server = Rc::new(Server {
        shard,
        connection_quotas,
        produce_state: Default::default(),
        connections: TaskGroup::default(),
        user_changes: UserChanges::default(),
    });
    let serving = async {
        let listeners = listeners.into_iter().enumerate();
        join_all(listeners.map(|(index, listener)| server.run_acceptor(index, listener))).await;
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
                Some(Ok((stream, from))) => self.spawn_connection(stream, from, listener_index),
                Some(Err(error)) => {
                    self.warn(format_args!("cannot accept a connection: {error}"));
                    E::sleep(ACCEPT_RETRY_DELAY).await;
                }
                None => {}
            }
            E::yield_if_needed().await;
        }
    }

    /// Starts the task that serves an accepted socket, or closes the socket if a connection limit has been reached.
    fn spawn_connection(self: &Rc<Self>, stream: E::Stream, from: SocketAddr, listener_index: usize) {
        let address = from.ip().to_canonical();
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
        let task_slot = self.connections.take_slot();
        let server = self.clone();
        let id = self.shard.clients.next_connection_id();
        E::spawn(async move {
            let user_session = Rc::<UserSession>::default();
            let accepted = AcceptedConnection {
                id,
                stream,
                address,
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
