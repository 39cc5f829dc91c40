//! Tells an offset reset, which is an administrative change, from the commit of a consumer that assigns its own
//! partitions. Both come from outside the group's membership, and the request does not say which it is.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use rustc_hash::FxBuildHasher;

use crate::broker::state::WarningLimiter;
use crate::coordinator::group::OutsideCommit;

/// A connection gets only a few entries for rewinds in this time. Two consumers that share a group id and a partition
/// rewind each other with every other commit.
const REWIND_PERIOD: Duration = Duration::from_secs(60);

/// Returns whether a client id is the default of the `raudal` command or of Kafka's admin client, which its tools use.
pub fn is_admin_tool(client_id: &str) -> bool {
    client_id == "raudal" || client_id.starts_with("adminclient-")
}

/// What one connection has committed from outside a group's membership.
#[derive(Default)]
pub struct ResetDetector {
    /// The hash of the group id in the latest such commit.
    last_group: Cell<Option<u64>>,
    rewinds: WarningLimiter,
}

impl ResetDetector {
    /// Returns whether a commit of a client that is no known tool looks like a reset. It does if it moves an offset
    /// back, or if the group has had members. A connection that keeps committing for such a group is a consumer that has
    /// taken over its id, so only its first commit counts.
    pub fn is_reset(&self, group_id: &str, commit: &OutsideCommit, now: Instant) -> bool {
        let group = Some(FxBuildHasher.hash_one(group_id));
        let is_first = self.last_group.replace(group) != group;
        (is_first && commit.has_group_had_members)
            || (commit.rewinds() && self.rewinds.allows(now, REWIND_PERIOD))
    }
}
