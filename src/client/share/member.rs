//! One member of a share group: its heartbeats and its assignment.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::client::{Cluster, Result, Topic, check};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::special_epoch::{JOIN, LEAVE};
use crate::protocol::wire::{
    ErrorCode, ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse, TopicPartitions,
};

/// The time between the heartbeats of a member that has no partitions yet. A coordinator assigns a topic only once its
/// leaders are ready, and the usual interval would delay the start by seconds.
const UNASSIGNED_INTERVAL: Duration = Duration::from_millis(50);

/// A member of a share group that subscribes to one topic.
pub struct ShareMember {
    pub group: String,
    pub id: String,
    topic: String,
    /// The member epoch, which is [`JOIN`] until the coordinator has admitted the member.
    epoch: i32,
    assignment: Vec<TopicPartitions>,
    next_heartbeat: Instant,
}

impl ShareMember {
    /// Creates a member, which joins with its first heartbeat.
    pub fn new(group: &str, topic: &str) -> Self {
        Self {
            group: group.to_owned(),
            id: Uuid::generate(|| fastrand::u64(..)).to_string(),
            topic: topic.to_owned(),
            epoch: JOIN,
            assignment: Vec::new(),
            next_heartbeat: Instant::now(),
        }
    }

    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    pub fn next_heartbeat(&self) -> Instant {
        self.next_heartbeat
    }

    /// Returns the member's partitions of `topic`.
    pub fn partitions(&self, topic: &Topic) -> BTreeSet<i32> {
        let assigned = self.assignment.iter().filter(|it| it.topic_id == topic.id);
        assigned.flat_map(|it| it.partitions.iter().copied()).collect()
    }

    /// Sends a heartbeat and applies the response. A member that the coordinator has removed joins again.
    pub fn heartbeat(&mut self, cluster: &mut Cluster) -> Result<()> {
        let response = match self.send(cluster, self.epoch) {
            Err(error) if self.epoch != JOIN && error.code().is_some_and(is_removal) => {
                self.send(cluster, JOIN)?
            }
            result => result?,
        };
        self.epoch = response.member_epoch;
        if let Some(assignment) = response.assignment {
            self.assignment = assignment.topic_partitions;
        }
        let interval = if self.assignment.iter().all(|topic| topic.partitions.is_empty()) {
            UNASSIGNED_INTERVAL
        } else {
            Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64)
        };
        self.next_heartbeat = Instant::now() + interval;
        Ok(())
    }

    /// Leaves the group, unless the member is not in it.
    pub fn leave(&mut self, cluster: &mut Cluster) -> Result<()> {
        if self.epoch != JOIN
            && let Err(error) = self.send(cluster, LEAVE)
            && !error.code().is_some_and(is_removal)
        {
            return Err(error);
        }
        self.epoch = JOIN;
        Ok(())
    }

    /// Every heartbeat names the topic, which makes the coordinator repeat the assignment. So a lost response needs no
    /// special handling.
    fn send(&self, cluster: &mut Cluster, member_epoch: i32) -> Result<ShareGroupHeartbeatResponse> {
        let request = ShareGroupHeartbeatRequest {
            group_id: self.group.clone(),
            member_id: self.id.clone(),
            member_epoch,
            rack_id: None,
            subscribed_topic_names: Some(vec![self.topic.clone()]),
        };
        cluster.with_coordinator(&self.group, |coordinator| {
            let response = coordinator.call(&request)?;
            check(response.error_code, response.error_message.as_deref(), || {
                format!("take part in share group {}", self.group)
            })?;
            Ok(response)
        })
    }
}

/// Returns whether `code` means that the member is no longer in its group.
fn is_removal(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::FENCED_MEMBER_EPOCH | ErrorCode::GROUP_ID_NOT_FOUND
    )
}
