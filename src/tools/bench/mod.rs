//! A load generator that speaks plain Kafka protocol, so that it drives any broker.
//!
//! `run` sets a topic up and watches the clock. Each `worker` thread drives its share of the
//! `producer` and `consumer` connections from one epoll loop.

mod checks;
mod consumer;
mod link;
mod pace;
mod plan;
mod producer;
mod report;
mod run;
mod settings;
mod system;
mod tally;
mod template;
mod window;
mod worker;

pub use report::Report;
pub use run::run;
pub use settings::{Common, Consume, EndToEnd, Fetching, Produce, Workload};

use crate::client::ClientError;
use crate::protocol::batch::BatchError;

type Result<T> = std::result::Result<T, BenchError>;

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error("{0}")]
    Settings(String),
    #[error("check failed: {0}")]
    Check(String),
    #[error("check failed: {0}")]
    Batch(#[from] BatchError),
    #[error("{0}")]
    Stalled(String),
    #[error("cannot {0}: {1}")]
    System(&'static str, std::io::Error),
    #[error("interrupted")]
    Interrupted,
}

/// For `map_err`. `action` completes "cannot …".
fn cannot<E: Into<std::io::Error>>(action: &'static str) -> impl FnOnce(E) -> BenchError {
    move |cause| BenchError::System(action, cause.into())
}
