//! A load generator that uses only the Kafka protocol, so that it can drive any broker.
//!
//! `run` sets up the topic and the connections, and `window` times the measurement. Each `worker` thread drives its
//! share of the `producer` and `consumer` connections from one epoll loop.

mod checks;
mod connection;
mod consumer;
mod pacer;
mod plan;
mod producer;
mod report;
mod run;
mod settings;
mod stats;
mod system;
mod template;
mod text;
mod window;
mod worker;

pub use report::Report;
pub use run::run;
pub use settings::{CommonSettings, Consume, EndToEnd, FetchSettings, Produce, Workload};

use crate::client::ClientError;
use crate::protocol::batch::BatchError;

type Result<T> = std::result::Result<T, BenchError>;

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error(transparent)]
    Client(#[from] ClientError),
    /// The flags contradict each other, or do not fit the topic or this host.
    #[error("{0}")]
    Settings(String),
    /// The broker lost, repeated or reordered records, or broke the protocol.
    #[error("check failed: {0}")]
    Check(String),
    #[error("check failed: {0}")]
    Batch(#[from] BatchError),
    /// The broker did not respond within `--timeout`.
    #[error("{0}")]
    Stalled(String),
    #[error("cannot {0}: {1}")]
    System(&'static str, std::io::Error),
    #[error("interrupted")]
    Interrupted,
}

/// Returns a function for `map_err` that reports a failed system call as "cannot ACTION".
fn cannot<E: Into<std::io::Error>>(action: &'static str) -> impl FnOnce(E) -> BenchError {
    move |cause| BenchError::System(action, cause.into())
}
