//! Leases, which keep a node from acting as a partition's leader after another node has replaced it.
//!
//! With each heartbeat a node asks the voters for a lease, and it holds one while a majority of their grants last.
//! Before the controller fences a node, it records that the node's lease is revoked, so that the voters stop granting.
//! It then waits until a majority of the voters report that their last grant has expired. Any majority that the node
//! could rely on includes one of those voters. So renewing a lease needs no controller, and no two clocks need to show
//! the same time.
//!
//! A node that lacks grants from enough voters also asks the other nodes for *replica grants*. A node that gives one
//! promises not to apply metadata in which the holder is fenced until the grant expires. The holder goes on serving a
//! partition while it has such a grant from every replica that could become the leader.

mod expiry_reports;
mod grantor;
mod holder;

use std::time::Duration;

pub use expiry_reports::ExpiryReports;
pub use grantor::LeaseGrantor;
pub use holder::LeaseHolder;

use crate::config::NodeConfig;

/// The longest that a replica grant lasts. A node cannot stop until its replica grants have expired, so they must be
/// short even if `broker.session.timeout.ms` is long.
const MAX_REPLICA_GRANT: Duration = Duration::from_secs(2);

/// How long a grant outlasts its connection.
///
/// A grantor ends its grants early if the holder's port refuses connections, since the holder seems to have exited. A
/// firewall can look the same, so a holder that loses the connection must stop relying on those grants too. This short
/// time lets the holder connect again without a gap in its lease.
const GRANT_AFTER_DISCONNECTION: Duration = Duration::from_millis(25);

/// Returns how long a voter's grant lasts, which is `broker.session.timeout.ms`.
fn grant_duration(config: &NodeConfig) -> Duration {
    Duration::from_millis(config.settings.node_timeout_ms)
}

/// Returns the 90% of a grant that its holder relies on. The rest allows for clocks that run at different speeds.
fn usable_micros(granted: Duration) -> u64 {
    granted.as_micros() as u64 / 10 * 9
}
