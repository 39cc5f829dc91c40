//! Accepts a shard's connections and gives each a task.

mod census;
mod connection;
mod entry;
mod watchdog;

use std::cell::Cell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

pub use census::Census;
use futures_util::future::join_all;

use self::entry::Arrival;
use crate::api::Close;
use crate::env::{Env, Listener, Signal, race};
use crate::shard::{Phase, Shard};

struct Server<E: Env> {
    shard: Rc<Shard<E>>,
    census: Census,
    producing: connection::Producing<E>,
    open: Cell<usize>,
    closed: Signal,
}

/// Serves until the shard stops and its connections have drained. There is a listener for each door.
pub async fn serve<E: Env>(shard: Rc<Shard<E>>, listeners: Vec<E::Listener>, census: Census) {
    let (producing, open, closed) = Default::default();
    let server = Rc::new(Server { shard, census, producing, open, closed });
    join_all(listeners.into_iter().enumerate().map(|(door, listener)| server.keep_accepting(door, listener)))
        .await;
    server.closed.until(|| server.open.get() == 0).await;
}

impl<E: Env> Server<E> {
    fn warn(&self, connection: Option<u64>, is_refusal: bool, message: std::fmt::Arguments<'_>) {
        let clients = &self.shard.clients;
        let allowance = if is_refusal { &clients.refusals } else { &clients.warnings };
        if allowance.may_warn(E::now()) {
            tracing::warn!(shard = self.shard.id.0, connection, "{message}");
        }
    }

    async fn keep_accepting(self: &Rc<Self>, door: usize, listener: E::Listener) {
        while !self.shard.is_stopping() {
            match race(poll_fn(|cx| listener.poll_accept(cx)), self.shard.reached(Phase::Stopping)).await {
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
        self.open.update(|open| open + 1);
        let (server, id) = (self.clone(), self.shard.clients.next_connection_id());
        E::spawn(async move {
            match connection::run(&server.shard, &server.producing, Arrival { id, stream, address, door })
                .await
            {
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
            server.open.update(|open| open - 1);
            server.closed.notify();
        });
    }
}
