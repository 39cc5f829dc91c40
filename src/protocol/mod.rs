//! Kafka's ids, messages and record batches, with no I/O.

pub mod batch;
pub mod ids;
pub mod wire;

/// The client id with which the dashboard examines its cluster. What it fetches does not count as consumers' traffic.
pub const DASHBOARD_CLIENT_ID: &str = "raudal-dashboard";
