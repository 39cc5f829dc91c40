//! Kafka's ids, messages and record batches, with no I/O.

pub mod batch;
pub mod ids;
pub mod wire;
