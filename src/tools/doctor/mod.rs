//! Examines a running cluster over Kafka's protocol, and says what needs attention.
//!
//! `gather` only reads, and fills an [`observed::Observed`]. The `checks` are pure functions of that.

mod checks;
mod gather;
pub mod host;
mod observed;
mod report;

use std::time::Duration;

pub(crate) use report::Gaps;
pub use report::{Cause, Finding, Report, Severity, Unchecked};

use crate::client::{self, Cluster};
use crate::util::words::count;

#[derive(Clone, Debug)]
pub struct Options {
    /// The pause between the two samples, from which rates are worked out.
    pub interval: Duration,
    /// Bounds each connection attempt and each answer. No step takes more than four times as long.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { interval: Duration::from_secs(5), timeout: Duration::from_secs(5) }
    }
}

/// Blocks for at least the interval. It fails only if the cluster gives no metadata: whatever else cannot be
/// read is in [`Report::unchecked`].
pub fn examine(cluster: &mut Cluster, options: &Options) -> client::Result<Report> {
    let (seen, gaps) = gather::observe(cluster, options)?;
    let examined = format!(
        "cluster {}: {}, {}, {} and {}",
        seen.cluster_id,
        count(seen.brokers.len(), "broker"),
        count(seen.topics.len(), "topic"),
        count(seen.partitions().count(), "partition"),
        count(seen.groups.len(), "group"),
    );
    Ok(Report::new(examined, checks::all(&seen), gaps))
}
