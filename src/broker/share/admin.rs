//! Creates, deletes and describes a share group's state in a partition, for the group's coordinator and for the metrics.
//!
//! The coordinator's requests may be repeated or arrive late, so each has a *state epoch*, and none undoes a later one.

use std::rc::Rc;

use super::partition::{SharePartition, put_state, until_committed};
use super::partitions::SharePartitions;
use crate::broker::replicas::{OnlineReplica, Role};
use crate::config::OffsetReset;
use crate::coordinator::share::DeliveryCounts;
use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use crate::storage::delivery_state::StoredState;

/// A group's progress in a partition, as DescribeShareGroupOffsets reports it.
#[derive(Clone, Copy, Debug)]
pub struct ShareOffsets {
    /// This is `Offset::NONE`, and `lag` is -1, until the group has fetched from the partition or been given an offset.
    pub start_offset: Offset,
    pub lag: i64,
    pub leader_epoch: LeaderEpoch,
    /// This is -1 if the group has no state in the partition.
    pub state_epoch: i64,
    pub in_flight: u64,
    pub awaiting_dead_letter: u64,
    pub counts: DeliveryCounts,
}

/// A group's progress in a partition, for the metrics.
#[derive(Clone, Debug)]
pub struct SharePartitionStats {
    pub group: Rc<str>,
    pub key: TopicIdPartition,
    pub start_offset: Offset,
    /// The offsets below the high watermark that the group is not done with, including those in flight.
    pub backlog: u64,
    /// The records that members hold.
    pub in_flight: u64,
    pub awaiting_dead_letter: u64,
    /// The events since this shard became the leader, or the group's offset was reset.
    pub counts: DeliveryCounts,
}

impl<E: Env> SharePartitions<E> {
    /// Replaces the group's state by an empty one, unless it already has `state_epoch`, and waits until that is
    /// committed. Without a `start`, the group's first fetch applies `share.auto.offset.reset`.
    pub async fn initialize(
        &self,
        group: &str,
        key: TopicIdPartition,
        state_epoch: i64,
        start: Option<Offset>,
    ) -> Result<(), ErrorCode> {
        let leader = self.leader(key)?;
        let old = self.state_up_to(&leader, group, state_epoch)?;
        if old.as_ref().is_none_or(|old| old.state_epoch < state_epoch) {
            self.check_no_dead_letters(old.as_deref())?;
            let log = &leader.log;
            let state = StoredState {
                state_epoch,
                is_started: start.is_some(),
                start_offset: start.unwrap_or(log.high_watermark()).min(log.end_offset()),
                ..StoredState::default()
            };
            put_state(&leader, group, &state).map_err(|error| error.code)?;
            old.inspect(|old| old.mark_replaced());
            self.reload(key);
        }
        until_committed(&leader, leader.required_share_version()).await
    }

    /// Removes the group's state, and waits until that is committed.
    pub async fn delete(
        &self,
        group: &str,
        key: TopicIdPartition,
        state_epoch: i64,
    ) -> Result<(), ErrorCode> {
        let leader = self.leader(key)?;
        let old = self.state_up_to(&leader, group, state_epoch)?;
        self.check_no_dead_letters(old.as_deref())?;
        let version = leader.remove_share_state(group).map_err(|error| error.code)?;
        old.inspect(|old| old.mark_replaced());
        self.reload(key);
        until_committed(&leader, version).await
    }

    /// Returns the group's progress, once that is committed.
    pub async fn describe(&self, group: &str, key: TopicIdPartition) -> Result<ShareOffsets, ErrorCode> {
        let leader = self.leader(key)?;
        let partition = self.get_or_load(key, group);
        let stats = partition.as_ref().map(|partition| self.stats_of(partition));
        let started = (stats.as_ref()).filter(|_| partition.as_ref().is_some_and(|it| it.is_started()));
        let offsets = ShareOffsets {
            start_offset: started.map_or(Offset::NONE, |stats| stats.start_offset),
            lag: started.map_or(-1, |stats| stats.backlog as i64),
            leader_epoch: leader.replica.state().leader_epoch,
            state_epoch: partition.map_or(-1, |partition| partition.state_epoch),
            in_flight: started.map_or(0, |stats| stats.in_flight),
            awaiting_dead_letter: started.map_or(0, |stats| stats.awaiting_dead_letter),
            counts: started.map(|stats| stats.counts).unwrap_or_default(),
        };
        until_committed(&leader, leader.required_share_version()).await?;
        Ok(offsets)
    }

    /// Returns the progress of every group in every partition that the shard leads.
    pub fn stats(&self) -> Vec<SharePartitionStats> {
        self.all()
            .iter()
            .map(|partition| self.stats_of(partition))
            .collect()
    }

    fn stats_of(&self, partition: &SharePartition<E>) -> SharePartitionStats {
        let log = &partition.leader.log;
        let deliveries = partition.deliveries.borrow();
        let will_start_at_earliest = !partition.is_started()
            && matches!(
                self.settings_of(&partition.group).offset_reset,
                OffsetReset::Earliest
            );
        let kept = log.start_offset()..log.high_watermark();
        let (start_offset, backlog) = match will_start_at_earliest {
            true => (kept.start, (kept.end - kept.start).max(0) as u64),
            false => (
                deliveries.start_offset().max(kept.start),
                deliveries.unfinished_in(kept),
            ),
        };
        let dead_letters = deliveries.dead_letters().map(|letters| letters.offsets);
        SharePartitionStats {
            group: partition.group.clone(),
            key: partition.leader.replica.key,
            start_offset,
            backlog,
            in_flight: deliveries.acquired_count(),
            awaiting_dead_letter: dead_letters.map(|range| (range.end - range.start) as u64).sum(),
            counts: deliveries.counts,
        }
    }

    /// Fails if replacing the state would drop records that await their dead letters. The coordinator repeats its request
    /// until they are written. A restore that starts over is exempt, since it puts the same dead letters back.
    fn check_no_dead_letters(&self, state: Option<&SharePartition<E>>) -> Result<(), ErrorCode> {
        if let Some(state) = state.filter(|state| state.has_dead_letters()) {
            let local = self
                .replicas
                .topics()
                .with_id(state.leader.replica.key.topic_id)?;
            if !local.topic.is_being_restored() {
                return Err(ErrorCode::OPERATION_NOT_ATTEMPTED);
            }
        }
        Ok(())
    }

    /// Returns the group's state, and fails if that is newer than `state_epoch`.
    fn state_up_to(
        &self,
        leader: &OnlineReplica<E>,
        group: &str,
        state_epoch: i64,
    ) -> Result<Option<Rc<SharePartition<E>>>, ErrorCode> {
        match self.get_or_load(leader.replica.key, group) {
            Some(newer) if newer.state_epoch > state_epoch => Err(ErrorCode::FENCED_STATE_EPOCH),
            state => Ok(state),
        }
    }

    /// Unlike the lookup for a client, this also finds a topic that is being restored.
    pub(super) fn leader(&self, key: TopicIdPartition) -> Result<OnlineReplica<E>, ErrorCode> {
        let topics = self.replicas.topics();
        topics.with_id(key.topic_id)?;
        let replica = (topics.replica(key))
            .filter(|replica| replica.leads() && replica.has_lease())
            .ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)?;
        match replica.online() {
            // A log that has just been reopened has no role yet, so none of its groups counts as loaded.
            Some(leader) if leader.role() == Role::Follower => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            leader => leader.ok_or(ErrorCode::KAFKA_STORAGE_ERROR),
        }
    }
}
