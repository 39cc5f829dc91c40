//! The broker: the state of a shard, the Kafka APIs, and what wires shards into a node.

pub mod api;
pub(crate) mod balancer;
pub(crate) mod browsing;
pub(crate) mod coordinators;
pub(crate) mod metrics;
pub mod node;
pub mod replicas;
pub(crate) mod replication;
pub(crate) mod rpc;
pub(crate) mod server;
pub(crate) mod session;
pub(crate) mod share;
mod share_groups;
pub(crate) mod state;
pub(crate) mod tiering;
pub(crate) mod transactions;
