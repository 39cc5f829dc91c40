//! Raudal, a Kafka-compatible log broker.
//!
//! The library exists so that the binary, its tests and its benchmarks share code. It is no stable
//! API. `docs/architecture.md` maps the modules and says which may import which.

pub mod batch;
pub mod bench;
pub mod cli;
pub mod client;
pub mod ids;
pub mod wire;
