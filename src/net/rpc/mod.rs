//! Requests and replies between shards, on one node or on two.
//!
//! [`RpcClient`] picks the transport by the broker's id: a direct call for its own shard, a channel for another shard
//! of the node (`local.rs`), or a connection to another node (`remote.rs`). A request may be lost or arrive late, so
//! every request must be safe to repeat.

// A shard's futures never leave its thread, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

mod client;
mod local;
mod remote;

use std::time::Duration;

pub use client::RpcClient;
pub use local::{LocalClient, LocalServer, ReplyTo, local_channel, reply_channel};
#[cfg(any(test, fuzzing))]
pub use remote::RpcFrame;
pub use remote::{Connector, serve_connection};

use crate::protocol::wire::Wire;

/// How long a request to another shard may take before it counts as lost. A shard's call to itself has no timeout.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// How many requests a shard handles at once from the node's other shards, and from each connection.
pub const MAX_CONCURRENT_REQUESTS: usize = 1024;

/// The union of all the requests of one service, in the form in which they travel.
pub trait Request: Wire + 'static {
    type Response: Wire + 'static;

    /// Returns whether the request may be large or slow. Bulk requests use a connection of their own, so that they
    /// do not delay the others.
    fn is_bulk(&self) -> bool;
}

/// One kind of request, paired with the type of its reply.
pub trait Call: Into<Self::Request> {
    type Request: Request;
    type Reply: From<<Self::Request as Request>::Response>;
}

/// The server side, which answers requests whichever transport they came by.
pub trait Service: 'static {
    type Request: Request;

    async fn handle(&self, request: Self::Request) -> <Self::Request as Request>::Response;
}
