//! Accepts a shard's connections and gives each a task.

mod connection;
mod inbox;

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub use inbox::Inbox;

use crate::api::Close;
use crate::env::{Env, Listener, Signal, race};
use crate::shard::{Phase, Shard};

/// Clients can cause warnings at will, so a shard logs at most this many each second.
const WARNINGS_PER_SECOND: u32 = 10;

struct Server<E: Env> {
    shard: Rc<Shard<E>>,
    producing: connection::Producing<E>,
    open: Cell<usize>,
    closed: Signal,
    /// When the current second began, and the warnings in it.
    warnings: Cell<(Instant, u32)>,
}

impl<E: Env> Server<E> {
    fn warn(&self, message: std::fmt::Arguments<'_>) {
        let (now, (since, count)) = (E::now(), self.warnings.get());
        let (since, count) = if now - since < Duration::from_secs(1) { (since, count) } else { (now, 0) };
        if count < WARNINGS_PER_SECOND {
            self.warnings.set((since, count + 1));
            tracing::warn!(shard = self.shard.id.0, "{message}");
        }
    }
}

/// Serves until the shard stops and its connections have drained. `connections` counts the node's.
pub async fn serve<E: Env>(shard: Rc<Shard<E>>, listener: E::Listener, connections: Arc<AtomicUsize>) {
    let limit = shard.config.settings.max_connections;
    let server = Rc::new(Server {
        shard,
        producing: Cell::new(None),
        open: Cell::new(0),
        closed: Signal::default(),
        warnings: Cell::new((E::now(), 0)),
    });
    while !server.shard.is_stopping() {
        let accepted =
            race(poll_fn(|cx| listener.poll_accept(cx)), server.shard.reached(Phase::Stopping)).await;
        match accepted {
            Some(Ok((_, peer))) if connections.fetch_add(1, Ordering::Relaxed) >= limit => {
                connections.fetch_sub(1, Ordering::Relaxed);
                server.warn(format_args!(
                    "refused {peer}: the node has the {limit} connections that max.connections allows"
                ));
            }
            Some(Ok((stream, peer))) => {
                server.open.update(|open| open + 1);
                let (server, connections) = (server.clone(), connections.clone());
                E::spawn(async move {
                    match connection::run(&server.shard, &server.producing, stream, peer.ip().to_canonical())
                        .await
                    {
                        Ok(()) | Err(Close::Network(_) | Close::Stopping) => {}
                        Err(reason) => {
                            server.warn(format_args!("closed the connection from {peer}: {reason}"))
                        }
                    }
                    connections.fetch_sub(1, Ordering::Relaxed);
                    server.open.update(|open| open - 1);
                    server.closed.notify();
                });
            }
            Some(Err(error)) => {
                server.warn(format_args!("cannot accept a connection: {error}"));
                E::sleep(Duration::from_millis(100)).await;
            }
            None => {}
        }
        E::yield_if_needed().await;
    }
    drop(listener);
    server.closed.until(|| server.open.get() == 0).await;
}
