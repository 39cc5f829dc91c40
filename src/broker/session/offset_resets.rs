//! Decides which commits from outside a group's membership get an audit entry.
//!
//! A tool that resets offsets sends the same request as a consumer that assigns its own partitions. What differs is that
//! the consumer goes on: it keeps moving the same group forward, over the same connection. So every other commit is
//! recorded, whatever the client calls itself.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::request_context::RequestContext;
use crate::broker::state::WarningLimiter;
use crate::coordinator::group::OutsideCommit;
use crate::metadata::audit::{Action, Change};
use crate::runtime::env::Env;

const MINUTE: Duration = Duration::from_secs(60);
/// A connection that commits for more groups than this starts over, as if it were new.
const MAX_REMEMBERED_GROUPS: usize = 256;

/// What one connection has done to groups without being a member.
#[derive(Default)]
pub struct ResetDetector {
    /// The hash of the id and the epoch of each group whose offsets it has moved since it last described a group.
    moved_groups: RefCell<FxHashSet<u64>>,
    has_described: Cell<bool>,
    /// Two consumers that share a group id and a partition rewind each other with every other commit.
    rewinds: WarningLimiter,
}

impl ResetDetector {
    /// Notes that the client has described a group. A tool does that before a reset, to see that the group has no
    /// members. A consumer has no need to.
    pub fn note_description(&self) {
        self.has_described.set(true);
        self.forget_commits();
    }

    pub fn is_tool(&self) -> bool {
        self.has_described.get()
    }

    /// Makes the next commit for each group count as the first. After a failure, a retry would otherwise go unrecorded.
    pub fn forget_commits(&self) {
        self.moved_groups.borrow_mut().clear();
    }

    /// Notes a commit, and returns whether it is the first for its group since the group last had members.
    fn note_commit(&self, group_id: &str, commit: &OutsideCommit) -> bool {
        let mut groups = self.moved_groups.borrow_mut();
        let is_first = groups.insert(FxBuildHasher.hash_one((group_id, commit.group_epoch)));
        if groups.len() > MAX_REMEMBERED_GROUPS {
            groups.clear();
        }
        is_first
    }
}

impl<E: Env> RequestContext<'_, E> {
    /// Returns the change to record for a commit, if any. Each entry is a synced write on every voter, so the commits that
    /// may be a consumer's are only logged once they exceed a limit.
    pub fn change_to_record(&self, group_id: &str, commit: &OutsideCommit) -> Option<Change> {
        let (detector, clients) = (&self.client.offset_resets, &self.shard.clients);
        let now = E::iteration_start();
        let (action, is_within_limit) = match detector.note_commit(group_id, commit) {
            false if !commit.rewinds() => return None,
            false => (
                Action::ResetOffsets,
                detector.rewinds.allows(now, MINUTE) && clients.suspected_resets.may_warn(now),
            ),
            true if detector.is_tool() => (Action::ResetOffsets, true),
            true if commit.rewinds() || commit.group_epoch.is_some() => {
                (Action::ResetOffsets, clients.suspected_resets.may_warn(now))
            }
            // This is also how each run of a consumer begins. Under an action of their own, such entries cannot push the
            // resets out of a full trail.
            true => (Action::CommitOffsets, clients.first_commits.allows(now, MINUTE)),
        };
        if is_within_limit {
            return Some(commit.as_change(group_id, action));
        }
        if clients.warnings.may_warn(now) {
            self.log(&[commit.as_change(group_id, action)]);
        }
        None
    }
}
