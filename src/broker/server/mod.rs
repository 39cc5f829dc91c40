//! Accepts a shard's connections and gives each a task.

mod connection;
mod connection_quotas;
mod entry;
mod session;
mod watchdog;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

pub use connection_quotas::Census;
use futures_util::future::join_all;

use self::entry::Arrival;
use self::session::UserChanges;
use crate::broker::session::Close;
use crate::broker::state::{Phase, Shard};
use crate::runtime::env::{Env, Listener, TaskGroup, race};
use crate::security::session::{USER_DELETED, UserSession};

struct Server<E: Env> {
    shard: Rc<Shard<E>>,
    census: Census,
    producing: connection::Producing<E>,
    connections: TaskGroup,
    user_changes: UserChanges,
}

/// Serves until the shard stops and its connections have drained. There is a listener for each door.
pub async fn serve<E: Env>(shard: Rc<Shard<E>>, listeners: Vec<E::Listener>, census: Census) {
    let server = Rc::new(Server {
        shard,
        census,
        producing: Default::default(),
        connections: TaskGroup::default(),
        user_changes: UserChanges::default(),
    });
    let serving = async {
        let listeners = listeners.into_iter().enumerate();
        join_all(listeners.map(|(door, listener)| server.keep_accepting(door, listener))).await;
        server.connections.until_all_ended().await;
    };
    race(serving, server.user_changes.keep_counting(&server.shard)).await;
}

impl<E: Env> Server<E> {
    fn warn(&self, connection: Option<u64>, is_refusal: bool, message: std::fmt::Arguments<'_>) {
        let clients = &self.shard.clients;
        let allowance = if is_refusal { &clients.security_warnings } else { &clients.warnings };
        if allowance.may_warn(E::now()) {
            tracing::warn!(shard = self.shard.id.0, connection, "{message}");
        }
    }

    async fn keep_accepting(self: &Rc<Self>, door: usize, listener: E::Listener) {
        while !self.shard.lifecycle.is_stopping() {
            match race(poll_fn(|cx| listener.poll_accept(cx)), self.shard.lifecycle.reached(Phase::Stopping))
                .await
            {
                Some(Ok((stream, from))) => self.take(stream, from, door),
                Some(Err(error)) => {
                    self.warn(None, false, format_args!("cannot accept a connection: {error}"));
                    E::sleep(Duration::from_millis(100)).await;
                }
                None => {}
            }
            E::yield_if_needed().await;
        }
    }

    fn take(self: &Rc<Self>, stream: E::Stream, from: SocketAddr, door: usize) {
        let address = from.ip().to_canonical();
        let counted = match self.census.count(address, &self.shard.config.settings) {
            Ok(counted) => counted,
            Err(limit) => {
                self.shard.counters.refused_connections.add(1);
                return self.warn(None, false, format_args!("refused {from}: {limit}"));
            }
        };
        let slot = self.connections.take_slot();
        let server = self.clone();
        let id = self.shard.clients.next_connection_id();
        E::spawn(async move {
            let session = Rc::<UserSession>::default();
            let arrival = Arrival { id, stream, address, door, session: session.clone() };
            // Pinned here, the connection's state is not stored a second time inside `race`.
            let running = pin!(connection::run(&server.shard, &server.producing, arrival));
            let outcome = race(running, server.user_changes.until_deleted(&server.shard, &session)).await;
            match outcome.unwrap_or_else(|| Err(Close::Authentication(USER_DELETED.to_owned()))) {
                Ok(()) | Err(Close::Network(_) | Close::Stopping) => {}
                Err(reason) => {
                    let has_failed_login = matches!(reason, Close::Authentication(_) | Close::Tls(_));
                    server.shard.counters.failed_authentications.add(has_failed_login.into());
                    let is_refusal = matches!(reason, Close::Authentication(_));
                    server.warn(
                        Some(id),
                        is_refusal,
                        format_args!("closed the connection from {from}: {reason}"),
                    );
                }
            }
            drop(counted);
            drop(slot);
        });
    }
}
