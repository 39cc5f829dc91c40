//! Changes a partition's share state on its leader, and decides when such a change may be acknowledged.

use super::leadership::Role;
use super::online_replica::OnlineReplica;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Disk;
use crate::storage::share_state::ShareVersion;
use crate::util::fault_point::fault_point;

/// The condition for acknowledging a change of the share state, as [`super::RequiredOffset`] is for an append.
#[derive(Clone, Copy, Debug)]
pub struct RequiredShareVersion {
    version: ShareVersion,
    /// The number of times that the replica had stopped leading before the change.
    step_down_count: u32,
}

impl<D: Disk> OnlineReplica<D> {
    /// Sets a share group's value, unless the replica has stopped leading.
    pub fn put_share_state(&self, group_id: &str, value: &[u8]) -> Result<RequiredShareVersion, ApiError> {
        self.set_share_state(group_id, Some(value))
    }

    /// Removes a share group's value, unless the replica has stopped leading.
    pub fn remove_share_state(&self, group_id: &str) -> Result<RequiredShareVersion, ApiError> {
        self.set_share_state(group_id, None)
    }

    fn set_share_state(
        &self,
        group_id: &str,
        value: Option<&[u8]>,
    ) -> Result<RequiredShareVersion, ApiError> {
        self.check_leads()?;
        let epoch = self.replica.state().leader_epoch;
        self.log.set_share_state(epoch, group_id, value)?;
        Ok(self.required_share_version())
    }

    /// Returns the condition for acknowledging all changes so far, including those of earlier leaders.
    pub fn required_share_version(&self) -> RequiredShareVersion {
        RequiredShareVersion {
            version: self.log.share_version(),
            step_down_count: self.replica.leadership.step_down_count(),
        }
    }

    /// Returns the error code with which to answer a change, or `None` if it must go on waiting. `Log::changed` is
    /// notified when the result may have changed. A change that is answered with an error may still take effect.
    pub fn share_commit_status(&self, required: RequiredShareVersion) -> Option<ErrorCode> {
        let committed = match fault_point!(CommitsShareStateEarly) {
            true => self.log.stored_share_version(),
            false => self.log.committed_share_version(),
        };
        let has_stepped_down = self.role() == Role::Follower
            || self.replica.leadership.step_down_count() != required.step_down_count;
        // A replica that leads again may have had its state replaced in between, by a leader without this change.
        let may_lack_change = has_stepped_down && committed.leader_epoch != required.version.leader_epoch;
        if committed >= required.version && !may_lack_change {
            Some(ErrorCode::NONE)
        } else if has_stepped_down || !self.replica.has_lease() {
            Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if !self.log.is_online() {
            Some(ErrorCode::KAFKA_STORAGE_ERROR)
        } else {
            (self.role() == Role::LeaderUnderMinIsr).then_some(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND)
        }
    }

    /// Waits until [`Self::share_commit_status`] has an answer.
    pub async fn until_share_committed(&self, required: RequiredShareVersion) -> Result<(), ErrorCode> {
        loop {
            match self.share_commit_status(required) {
                Some(ErrorCode::NONE) => return Ok(()),
                Some(error) => return Err(error),
                None => {
                    let has_answer = || self.share_commit_status(required).is_some();
                    self.log.changed().until(has_answer).await
                }
            }
        }
    }
}
