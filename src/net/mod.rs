//! Connections to clients and between nodes, and the frames, requests and records that travel on them.

pub(crate) mod channel;
pub(crate) mod client_hello;
pub mod internode;
pub(crate) mod record_sender;
pub(crate) mod rpc;
