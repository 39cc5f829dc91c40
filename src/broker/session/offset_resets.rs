//! Tells an offset reset, which is an administrative change, from the commit of a consumer that assigns its own
//! partitions. Both come from outside the group's membership, and the request does not say which it is.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::request_context::RequestContext;
use crate::broker::state::WarningLimiter;
use crate::coordinator::group::OutsideCommit;
use crate::metadata::audit::Change;
use crate::runtime::env::Env;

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
    /// The hash of the group's id and epoch at the latest such commit.
    last_group: Cell<Option<u64>>,
    rewinds: WarningLimiter,
}

impl<E: Env> RequestContext<'_, E> {
    /// Returns the change to record if a commit of a client that is no known tool looks like a reset. It does if it moves
    /// an offset back, or if the group has had members. A connection that keeps committing for such a group is a consumer
    /// that has taken over its id, so only its first commit since the last members counts.
    ///
    /// Each entry is a synced write on every voter, so the resets beyond a limit are only logged.
    pub fn suspected_reset(&self, group_id: &str, commit: &OutsideCommit) -> Option<Change> {
        let detector = &self.client.offset_resets;
        let group = Some(FxBuildHasher.hash_one((group_id, commit.group_epoch)));
        let follows_members = detector.last_group.replace(group) != group && commit.group_epoch.is_some();
        if !follows_members && !commit.rewinds() {
            return None;
        }
        let (clients, now) = (&self.shard.clients, E::iteration_start());
        if (follows_members || detector.rewinds.allows(now, REWIND_PERIOD))
            && clients.suspected_resets.may_warn(now)
        {
            return Some(commit.as_reset(group_id));
        }
        if clients.warnings.may_warn(now) {
            self.log(&[commit.as_reset(group_id)]);
        }
        None
    }
}
