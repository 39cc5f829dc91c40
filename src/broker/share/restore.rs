//! Puts a share group's progress from a backup into a partition that is being restored.

use super::partition::{put_state, until_committed};
use super::partitions::SharePartitions;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;
use crate::storage::delivery_state::StoredState;

impl<E: Env> SharePartitions<E> {
    /// Replaces the state that the group's coordinator has created, and waits until that is committed.
    pub async fn restore(
        &self,
        group: &str,
        key: TopicIdPartition,
        mut state: StoredState,
    ) -> Result<(), ApiError> {
        if !self
            .replicas
            .topics()
            .with_id(key.topic_id)?
            .topic
            .is_being_restored()
        {
            return Err(ErrorCode::INVALID_REQUEST.because("the topic is not being restored"));
        }
        let leader = self.leader(key)?;
        // The command retries after this code.
        let old = self.get_or_load(key, group).ok_or_else(|| {
            ErrorCode::REQUEST_TIMED_OUT.because("the group's coordinator has not created its state yet")
        })?;
        state.state_epoch = old.state_epoch;
        state.forget_from(leader.log.end_offset());
        let version = put_state(&leader, group, &state)?;
        old.mark_replaced();
        self.reload(key);
        Ok(until_committed(&leader, version).await?)
    }
}
