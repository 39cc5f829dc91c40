//! Raudal, a Kafka-compatible log broker.
//!
//! The library exists so that the binary, its tests and its benchmarks share code. It is no stable
//! API. `docs/architecture.md` maps the modules and says which may import which.

pub mod broker;
pub mod cli;
pub mod client;
pub mod config;
pub mod coordinator;
pub mod daemon;
pub mod metadata;
pub mod net;
pub mod protocol;
pub mod runtime;
pub mod security;
pub mod storage;
pub mod tools;
pub mod util;

#[cfg(any(test, fuzzing))]
pub mod testing;
