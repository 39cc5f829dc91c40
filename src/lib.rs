//! Raudal, a Kafka-compatible log broker.
//!
//! The library exists so that the binary, its tests and its benchmarks share code. It is no stable
//! API. `docs/architecture.md` maps the modules and says which may import which.

pub mod api;
pub mod batch;
pub mod bench;
pub mod channel;
pub mod cli;
pub mod client;
pub mod config;
pub mod controller;
pub mod doctor;
pub mod env;
pub mod errand;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod group;
pub mod histogram;
pub mod host;
pub mod http;
pub mod ids;
pub mod import;
pub mod inspect;
pub mod log;
pub mod metadata;
pub mod monitor;
pub mod node;
pub mod partition;
pub mod pattern;
pub mod peer;
pub mod quorum;
pub mod replication;
pub mod security;
pub mod server;
pub mod shard;
pub mod stored;
pub mod text;
pub mod txn;
pub mod uring;
pub mod wire;

#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, unused_imports))]
mod sim;
