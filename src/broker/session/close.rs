//! The reasons for which the broker closes a client's connection.

use std::io;

use crate::net::channel::{FrameSizeError, tls_error};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{DecodeError, ErrorCode, RequestHeader};
use crate::storage::log::LogError;

/// Why a connection ends. Each message completes the log line "closed the connection from ADDRESS: ".
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    Network(#[from] io::Error),
    #[error("its request is malformed: {0}")]
    Malformed(#[from] DecodeError),
    #[error(transparent)]
    Size(#[from] FrameSizeError),
    #[error("its TLS handshake failed: {0}")]
    Tls(rustls::Error),
    #[error(
        "it asks for {name}, which is broker {broker} of another node; make that name lead to its own node"
    )]
    Misrouted { name: String, broker: BrokerId },
    #[error("it failed to authenticate: {0}")]
    Authentication(String),
    #[error("it did not finish its handshake and login within raudal.handshake.timeout.ms")]
    HandshakeTimeout,
    #[error("its address opens connections faster than its connection_creation_rate allows")]
    ConnectionRate,
    #[error("it is too slow with {0} bytes of a request or reply, and the shard is short of memory for them")]
    Stalled(usize),
    #[error(
        "it is not reading a reply of {0} bytes, and raudal.reply.memory.bytes leaves no memory for that"
    )]
    Backlog(usize),
    #[error("answering its request would take more memory than the {0} bytes of raudal.handling.max.bytes")]
    TooLarge(usize),
    #[error("it has hung up on a request that takes much work or memory")]
    Abandoned,
    #[error("API {} version {} is not supported", .0.api_key, .0.version)]
    Unsupported(RequestHeader),
    #[error("a produce with acks=0 failed with {0}, and closing is the only way to say so")]
    FailedWithoutAcks(ErrorCode),
    #[error("a reply that had begun could not be finished: {0}")]
    Storage(#[from] LogError),
    #[error("it keeps asking who leads, which this node cannot know while it has no lease")]
    StaleMetadata,
    #[error("the node is stopping")]
    Stopping,
}

impl CloseReason {
    /// Tells a TLS handshake that has failed from one whose socket has.
    pub fn of_handshake(error: io::Error) -> Self {
        tls_error(&error).cloned().map_or(error.into(), Self::Tls)
    }
}
