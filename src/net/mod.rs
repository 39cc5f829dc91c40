//! Connections to clients and between nodes, and the frames, requests and records that travel on them.

pub mod channel;
pub mod internode;
pub mod record_sender;
pub mod rpc;
