//! One member of a KIP-848 consumer group: its heartbeats, its assignment and its offset commits.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::cli::retry::{is_retriable, with_retries};
use crate::client::{self, ClientError, Cluster, Committer, Offsets, Topic};
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::special_epoch::{JOIN, LEAVE};
use crate::protocol::wire::{ConsumerGroupHeartbeatRequest, ErrorCode, TopicPartitions};
use crate::util::text::printable;

/// How long the coordinator waits for this member to revoke a partition. Revoking is delayed while the output
/// is blocked.
const REBALANCE_TIMEOUT_MS: i32 = 300_000;
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// A partition that the member has just been assigned.
pub struct AssignedPartition {
    pub partition: i32,
    /// The group's committed offset, if it has one.
    pub committed: Option<Offset>,
}

/// A member of a consumer group that subscribes to one topic.
pub struct Member {
    cluster: Cluster,
    group: String,
    topic: Topic,
    id: String,
    /// The member epoch, which is [`JOIN`] until the coordinator has admitted the member.
    epoch: i32,
    /// The partitions that the coordinator last assigned to this member.
    assigned: BTreeSet<i32>,
    /// The partitions that this member reads, which every heartbeat lists. While this member is in the group, the
    /// coordinator gives a partition to another member only after a heartbeat no longer lists that partition.
    owned: BTreeSet<i32>,
    /// The positions that have been printed and are not committed yet.
    uncommitted: Offsets,
    /// The group's committed offsets, as far as this member knows.
    committed: Offsets,
    next_heartbeat: Instant,
    next_commit: Instant,
    /// When the current series of failed heartbeats or commits began.
    failing_since: Option<Instant>,
}

impl Member {
    /// Creates a member and sends its first heartbeat.
    pub fn join(cluster: Cluster, group: String, topic: Topic) -> client::Result<Self> {
        let mut member = Self {
            cluster,
            group,
            topic,
            id: Uuid::generate(|| fastrand::u64(..)).to_string(),
            epoch: JOIN,
            assigned: BTreeSet::new(),
            owned: BTreeSet::new(),
            uncommitted: Offsets::new(),
            committed: Offsets::new(),
            next_heartbeat: Instant::now(),
            next_commit: Instant::now(),
            failing_since: None,
        };
        member.heartbeat_and_commit().map(|()| member)
    }

    pub fn owned(&self) -> &BTreeSet<i32> {
        &self.owned
    }

    /// Sends a heartbeat and a commit if they are due. If the member has been fenced, it prepares to join again. A
    /// retriable error is left for the next call to retry, until the failures have lasted for the retry timeout.
    pub fn heartbeat_and_commit(&mut self) -> client::Result<()> {
        let now = Instant::now();
        let mut result = if now < self.next_heartbeat {
            Ok(())
        } else {
            self.heartbeat()
        };
        if result.is_ok() && now >= self.next_commit {
            result = self.commit();
        }
        let Err(error) = result else {
            self.failing_since = None;
            return Ok(());
        };
        if self.is_fenced_by(&error) {
            self.rejoin(&error);
            return Ok(());
        }
        let failing_for = self.failing_since.get_or_insert(now).elapsed();
        let can_retry = is_retriable(&error) || error.code() == Some(ErrorCode::STALE_MEMBER_EPOCH);
        if can_retry && failing_for < self.cluster.options().retry_timeout {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Records that everything before these offsets has been printed and flushed, so that the next commit
    /// includes them.
    pub fn advance(&mut self, positions: impl Iterator<Item = (i32, Offset)>) {
        let needs_commit = |(partition, offset): &(i32, Offset)| {
            self.owned.contains(partition) && self.committed.get(partition) != Some(offset)
        };
        self.uncommitted.extend(positions.filter(needs_commit));
    }

    /// Revokes and takes partitions to match the coordinator's assignment, and returns the newly assigned
    /// ones. Returns `None` if the assignment is unchanged, or if a commit must come first.
    pub fn reconcile(&mut self) -> client::Result<Option<Vec<AssignedPartition>>> {
        if self.owned == self.assigned {
            return Ok(None);
        }
        // Commit before revoking anything. Otherwise a partition's next owner would print some records again.
        if !self.uncommitted.is_empty() {
            self.next_commit = Instant::now();
            return Ok(None);
        }
        let mut committed = with_retries(&mut self.cluster, |cluster| {
            cluster.committed_offsets(&self.group)
        })?;
        self.committed = committed.remove(&self.topic.name).unwrap_or_default();
        let newly_assigned = self
            .assigned
            .difference(&self.owned)
            .map(|&partition| AssignedPartition {
                partition,
                committed: self.committed.get(&partition).copied(),
            })
            .collect();
        self.owned.clone_from(&self.assigned);
        self.next_heartbeat = Instant::now();
        Ok(Some(newly_assigned))
    }

    pub fn is_reconciled(&self) -> bool {
        self.owned == self.assigned
    }

    /// Returns whether the member owns its whole target assignment. This needs a description of the group,
    /// because a heartbeat response leaves out the partitions that other members have yet to revoke.
    pub fn owns_target_assignment(&mut self) -> client::Result<bool> {
        let group = with_retries(&mut self.cluster, |cluster| cluster.describe_group(&self.group))?;
        let this = group
            .into_iter()
            .flat_map(|group| group.members)
            .find(|member| member.id == self.id);
        let target_by_topic = this.and_then(|member| member.target);
        let target = target_by_topic.map(|mut topics| topics.remove(&self.topic.name).unwrap_or_default());
        self.next_heartbeat = Instant::now();
        Ok(target.as_ref() == Some(&self.owned))
    }

    /// Commits and then leaves the group, without retrying. If the commit fails, the member does not leave. An error
    /// from the leaving heartbeat is ignored if the member never joined or was already fenced.
    pub fn leave(&mut self) -> client::Result<()> {
        self.commit()?;
        let request = self.request(LEAVE);
        match self.cluster.heartbeat(&request) {
            Err(error) if self.epoch != JOIN && !self.is_fenced_by(&error) => Err(error),
            _ => Ok(()),
        }
    }

    fn request(&self, member_epoch: i32) -> ConsumerGroupHeartbeatRequest {
        let group_id = self.group.clone();
        let member_id = self.id.clone();
        ConsumerGroupHeartbeatRequest {
            group_id,
            member_id,
            member_epoch,
            ..Default::default()
        }
    }

    /// Sends a heartbeat and applies the response. Every heartbeat carries the member's full state, so that a
    /// lost heartbeat or a new coordinator needs no special handling.
    fn heartbeat(&mut self) -> client::Result<()> {
        let held = TopicPartitions {
            topic_id: self.topic.id,
            partitions: self.owned.iter().copied().collect(),
        };
        let request = ConsumerGroupHeartbeatRequest {
            rebalance_timeout_ms: REBALANCE_TIMEOUT_MS,
            subscribed_topic_names: Some(vec![self.topic.name.clone()]),
            topic_partitions: Some(if self.owned.is_empty() {
                Vec::new()
            } else {
                vec![held]
            }),
            ..self.request(self.epoch)
        };
        let sent = Instant::now();
        let response = self.cluster.heartbeat(&request)?;
        self.next_heartbeat = sent + Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64);
        self.epoch = response.member_epoch;
        if let Some(id) = response.member_id {
            self.id = id;
        }
        if let Some(assignment) = response.assignment {
            self.assigned = assignment
                .topic_partitions
                .into_iter()
                .flat_map(|topic| topic.partitions)
                .collect();
        }
        Ok(())
    }

    /// Commits the positions that have been printed since the last commit.
    fn commit(&mut self) -> client::Result<()> {
        if self.uncommitted.is_empty() {
            return Ok(());
        }
        let send = |member: &mut Self| {
            let offsets = [(&member.topic, &member.uncommitted)];
            let committer = Committer {
                member_id: &member.id,
                member_epoch: member.epoch,
            };
            member.cluster.commit_offsets(&member.group, committer, offsets)
        };
        match send(self) {
            // The heartbeat response that raised the member epoch was lost. Another heartbeat fetches the new
            // epoch.
            Err(error) if error.code() == Some(ErrorCode::STALE_MEMBER_EPOCH) => {
                self.heartbeat().and_then(|()| send(self))?
            }
            result => result?,
        }
        self.committed.append(&mut self.uncommitted);
        self.next_commit = Instant::now() + COMMIT_INTERVAL;
        Ok(())
    }

    /// Returns whether `error` means that the coordinator has removed this member from the group.
    fn is_fenced_by(&self, error: &ClientError) -> bool {
        use ErrorCode as Code;
        let fences = [
            Code::UNKNOWN_MEMBER_ID,
            Code::FENCED_MEMBER_EPOCH,
            Code::GROUP_ID_NOT_FOUND,
        ];
        self.epoch != JOIN && error.code().is_some_and(|code| fences.contains(&code))
    }

    /// Resets the member so that its next heartbeat joins again. The uncommitted positions are dropped,
    /// because other members may own those partitions by now.
    fn rejoin(&mut self, cause: &ClientError) {
        eprintln!(
            "warning: {}; joining again, so some records may be printed twice",
            printable(cause)
        );
        self.epoch = JOIN;
        self.assigned.clear();
        self.owned.clear();
        self.uncommitted.clear();
        self.next_heartbeat = Instant::now();
    }
}
