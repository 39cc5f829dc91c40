//! The broker: the state of a shard, the Kafka APIs, and what wires shards into a node.

pub mod api;
pub mod coordinators;
pub mod metrics;
pub mod node;
pub mod replicas;
pub mod replication;
pub mod rpc;
pub mod server;
pub mod session;
pub mod state;
pub mod transactions;
