//! A load generator that uses only the Kafka protocol, so that it can drive any broker.
//!
//! `run` sets up the topic and the connections, and `window` times the measurement. Each `worker` thread drives its
//! share of the `producer` and `consumer` connections from one epoll loop. The result is a `report`, in which `limit`
//! names the bottleneck from `node_metrics`. `search` and `compare` work with several runs. `queue` is the
//! workload for share groups.

mod chart;
mod checks;
mod cluster_info;
mod compare;
mod connection;
mod consumer;
mod fetch_connection;
mod groups;
mod hdr_log;
mod html;
mod leader_changes;
mod limit;
mod node_metrics;
mod pacer;
mod plan;
mod producer;
mod queue;
mod rate;
mod report;
mod report_text;
mod run;
mod search;
mod settings;
mod share_consumer;
mod share_group;
mod stats;
mod system;
mod template;
mod text;
mod timeline;
mod window;
mod worker;

pub use compare::{Comparison, Runs};
pub use hdr_log::write_hdr_log;
pub use html::{runs_page, search_page};
pub use report::Report;
pub use run::run;
pub use search::search;
pub use settings::{CommonSettings, Consume, EndToEnd, FetchSettings, Produce, Queue, Search, Workload};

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
