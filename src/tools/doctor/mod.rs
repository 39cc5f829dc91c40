//! Examines a cluster or a host for problems, for `raudal doctor`. The module `gather` only reads from the cluster, and
//! fills a [`snapshot::ClusterSnapshot`]. The `checks` are pure functions of that snapshot.

mod checks;
mod gather;
pub mod host;
mod report;
mod snapshot;

use std::time::Duration;

pub use gather::{BatchQuery, BatchSource};
pub use report::{Finding, Report, Severity};

use crate::client::{self, Cluster};
use crate::util::words::count;

#[derive(Clone, Debug)]
pub struct Options {
    /// The pause between the two samples of each broker, from whose difference rates are worked out.
    pub interval: Duration,
    /// The limit for each response, and for each connection attempt, which is also capped at 2.5 seconds. Each of the
    /// four steps in `gather` ends after at most four times this limit.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(5),
            timeout: Duration::from_secs(5),
        }
    }
}

/// Examines the cluster, which blocks for at least the interval. Fails only if the cluster returns no metadata.
/// Anything else that cannot be read is listed in [`Report::unchecked`]. Without a `source`, stored batches are fetched.
pub fn examine(
    cluster: &mut Cluster,
    options: &Options,
    source: Option<BatchSource>,
) -> client::Result<Report> {
    let (snapshot, unchecked) = gather::observe(cluster, options, source)?;
    let examined = format!(
        "cluster {}: {}, {}, {} and {}",
        snapshot.cluster_id,
        count(snapshot.brokers.len(), "broker"),
        count(snapshot.topics.len(), "topic"),
        count(snapshot.partitions().count(), "partition"),
        count(snapshot.groups.len(), "group"),
    );
    Ok(Report::new(examined, checks::all(&snapshot), unchecked))
}
