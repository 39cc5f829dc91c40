//! Connections: with or without TLS, to clients and between nodes.

pub mod channel;
pub mod internode;
pub mod record_sender;
pub mod rpc;
