//! Raudal, a Kafka-compatible log broker.
//!
//! The library exists so that the binary, its tests and its benchmarks can share code. It is not a stable API.
//! `docs/architecture.md` describes the modules, and `tests/layers.rs` says which may import which.

pub mod broker;
pub mod cli;
pub mod client;
pub mod config;
pub(crate) mod coordinator;
pub mod daemon;
pub mod metadata;
pub mod net;
pub mod protocol;
pub mod runtime;
pub mod security;
pub mod storage;
pub(crate) mod tools;
pub(crate) mod util;

#[cfg(any(test, fuzzing))]
pub mod testing;
