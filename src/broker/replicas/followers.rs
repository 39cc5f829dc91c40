//! A leader's view of its followers in one leader epoch: how far each has replicated, and which belong in the ISR.

use std::time::{Duration, Instant};

use crate::metadata::{NodeInEpoch, Partition};
use crate::protocol::ids::{NodeEpoch, NodeId, Offset};
use crate::storage::share_state::ShareVersion;

/// The offsets of its log that a follower reports in a replica fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerOffsets {
    pub start: Offset,
    /// The offset below which the follower has compacted its log.
    pub compacted_below: Offset,
    pub end: Offset,
    /// The version of the share state that the follower has stored locally.
    pub share_version: ShareVersion,
}

impl FollowerOffsets {
    fn replica_end(self) -> ReplicaEnd {
        ReplicaEnd {
            offset: self.end,
            share_version: self.share_version,
        }
    }
}

/// How far a replica's records and its share state go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReplicaEnd {
    pub offset: Offset,
    pub share_version: ShareVersion,
}

impl ReplicaEnd {
    fn has_reached(self, other: Self) -> bool {
        self.offset >= other.offset && self.share_version >= other.share_version
    }
}

/// The offsets of the leader's own log, against which a follower's are compared.
#[derive(Clone, Copy)]
pub struct LeaderLogOffsets {
    pub start: Offset,
    /// The first offset of the current leader epoch.
    pub epoch_start: Offset,
    pub high_watermark: Offset,
    /// A version of the share state that has every committed change.
    pub share_version_needed_in_isr: ShareVersion,
    pub end: ReplicaEnd,
}

/// The leader's end at the time `since`, which a follower has yet to reach.
#[derive(Clone, Copy)]
struct CatchUpTarget {
    since: Instant,
    end: ReplicaEnd,
}

struct Follower {
    node: NodeInEpoch,
    progress: FollowerOffsets,
    /// The leader's end when the follower last reported a new end.
    leader_end_at_last_fetch: ReplicaEnd,
    /// Whether the follower is outside the ISR but only one round trip behind. The high watermark waits for such a
    /// follower. Under steady load, the high watermark would otherwise always be ahead again by the next fetch, and the
    /// follower could never join the ISR.
    is_joining: bool,
    /// What the follower must reach within `replica.lag.time.max.ms` to stay in the ISR.
    catch_up_target: Option<CatchUpTarget>,
}

impl Follower {
    /// Creates the entry of a follower that has not fetched yet.
    fn new(id: NodeId) -> Self {
        Self {
            node: NodeInEpoch {
                id,
                epoch: NodeEpoch::NONE,
            },
            progress: FollowerOffsets {
                start: Offset::NONE,
                compacted_below: Offset(0),
                end: Offset::NONE,
                share_version: ShareVersion::NONE,
            },
            leader_end_at_last_fetch: ReplicaEnd {
                offset: Offset(i64::MAX),
                share_version: ShareVersion::MAX,
            },
            is_joining: false,
            catch_up_target: None,
        }
    }
}

/// The followers of one partition, and the change to the ISR that the leader has proposed.
#[derive(Default)]
pub struct Followers {
    all: Vec<Follower>,
    /// The followers that will be in the ISR if the controller accepts the leader's pending proposal. The high
    /// watermark waits for them already, because the controller may elect one before the leader learns of the change.
    proposed: Option<Vec<NodeInEpoch>>,
}

impl Followers {
    /// Applies a change to the partition's metadata. This adds new followers, and drops a proposal that was made in an
    /// earlier partition epoch.
    pub fn reassign(&mut self, before: &Partition, after: &Partition) {
        self.proposed
            .take_if(|_| before.partition_epoch != after.partition_epoch);
        for replica in after
            .replicas
            .iter()
            .filter(|replica| replica.node != after.leader)
        {
            if self.get(replica.node).is_none() {
                self.all.push(Follower::new(replica.node));
            }
        }
        for follower in &mut self.all {
            let id = follower.node.id;
            let has_joined_or_left_isr = before.isr.contains(&id) != after.isr.contains(&id);
            if has_joined_or_left_isr {
                follower.is_joining = false;
                follower.catch_up_target = None;
            }
        }
    }

    fn get(&self, node: NodeId) -> Option<&Follower> {
        self.all.iter().find(|follower| follower.node.id == node)
    }

    fn in_isr<'a>(&'a self, partition: &'a Partition) -> impl Iterator<Item = &'a Follower> {
        self.all
            .iter()
            .filter(|follower| partition.isr.contains(&follower.node.id))
    }

    /// Records the offsets from a follower's replica fetch. If a live follower outside the ISR has caught up, and no
    /// other proposal is pending, this proposes adding the follower to the ISR and returns true.
    pub fn record_offsets(
        &mut self,
        node: NodeInEpoch,
        is_live: bool,
        progress: FollowerOffsets,
        partition: &Partition,
        leader: LeaderLogOffsets,
    ) -> bool {
        let Some(follower) = self.all.iter_mut().find(|follower| follower.node.id == node.id) else {
            return false;
        };
        let may_join = is_live && !partition.isr.contains(&node.id);
        let reached = progress.replica_end();
        if follower.node != node || follower.progress.replica_end() != reached {
            follower.is_joining = may_join && reached.has_reached(follower.leader_end_at_last_fetch);
            follower.leader_end_at_last_fetch = leader.end;
        }
        follower.node = node;
        follower.progress = progress;
        // An earlier leader may have committed anything below the start of this epoch.
        let has_all_committed = reached.has_reached(ReplicaEnd {
            offset: leader.high_watermark.max(leader.epoch_start),
            share_version: leader.share_version_needed_in_isr,
        });
        // A follower that missed a deletion would bring the deleted records back if it became the leader.
        let has_applied_deletions = progress.start >= leader.start.min(leader.high_watermark);
        let joins = may_join && self.proposed.is_none() && has_all_committed && has_applied_deletions;
        if joins {
            self.proposed = Some(
                self.in_isr(partition)
                    .map(|follower| follower.node)
                    .chain([node])
                    .collect(),
            );
        }
        joins
    }

    /// Returns the log end offset that `node` last reported, or `Offset::NONE` if it has not fetched yet.
    pub fn end_of(&self, node: NodeId) -> Offset {
        self.get(node)
            .map_or(Offset::NONE, |follower| follower.progress.end)
    }

    /// Returns whether the high watermark waits for `node`. It waits for the ISR, for proposed members, and for
    /// followers that are about to join.
    pub fn is_awaited(&self, node: NodeId, partition: &Partition) -> bool {
        partition.isr.contains(&node)
            || self.proposed.iter().flatten().any(|proposed| proposed.id == node)
            || self.get(node).is_some_and(|follower| follower.is_joining)
    }

    /// Returns the highest high watermark that the followers allow. Below `min.insync.replicas` that is `Offset::NONE`,
    /// so the high watermark stands still.
    #[inline]
    pub fn high_watermark_limit(&self, partition: &Partition) -> Offset {
        let reached = self.awaited(partition).map(|progress| progress.end).min();
        match partition.is_under_min_isr() {
            true => Offset::NONE,
            false => reached.unwrap_or(Offset(i64::MAX)),
        }
    }

    /// Returns the latest version of the share state that may be committed, by the same rule as the high watermark.
    pub fn share_commit_limit(&self, partition: &Partition) -> ShareVersion {
        let reached = self
            .awaited(partition)
            .map(|progress| progress.share_version)
            .min();
        match partition.is_under_min_isr() {
            true => ShareVersion::NONE,
            false => reached.unwrap_or(ShareVersion::MAX),
        }
    }

    /// Returns the progress of each follower that the high watermark waits for.
    #[inline]
    fn awaited<'a>(&'a self, partition: &'a Partition) -> impl Iterator<Item = &'a FollowerOffsets> {
        self.all
            .iter()
            .filter(|follower| self.is_awaited(follower.node.id, partition))
            .map(|follower| &follower.progress)
    }

    /// Proposes removing from the ISR the followers that have lagged for `max_lag`, unless another proposal is pending.
    /// Returns the followers of the pending proposal, if there is one. Lag is measured only here, so the leader must
    /// call this periodically. `end` is its own end.
    pub fn propose_isr(
        &mut self,
        partition: &Partition,
        end: ReplicaEnd,
        now: Instant,
        max_lag: Duration,
    ) -> Option<Vec<NodeInEpoch>> {
        for follower in &mut self.all {
            let reached = follower.progress.replica_end();
            follower
                .catch_up_target
                .take_if(|target| reached.has_reached(target.end));
            // A joining follower that has not reached the target from an earlier call is too slow, so the high
            // watermark stops waiting for it.
            follower.is_joining &= follower.catch_up_target.is_none();
            if !reached.has_reached(end) {
                follower
                    .catch_up_target
                    .get_or_insert(CatchUpTarget { since: now, end });
            }
        }
        let lags = |follower: &Follower| {
            follower
                .catch_up_target
                .is_some_and(|target| now - target.since >= max_lag)
        };
        if self.proposed.is_none() && self.in_isr(partition).any(lags) {
            let remaining = self.in_isr(partition).filter(|follower| !lags(follower));
            self.proposed = Some(remaining.map(|follower| follower.node).collect());
        }
        self.proposed.clone()
    }

    /// Returns whether `offset` is in the log that `node` last reported, or at its end.
    pub fn holds(&self, node: NodeId, offset: Offset) -> bool {
        self.get(node)
            .is_some_and(|follower| (follower.progress.start..=follower.progress.end).contains(&offset))
    }

    /// Returns the lowest log start offset among the followers in the ISR.
    pub fn lowest_start(&self, partition: &Partition) -> Option<Offset> {
        self.in_isr(partition)
            .map(|follower| follower.progress.start)
            .min()
    }

    /// Returns the offset below which every follower has compacted its log, including those that are down or outside
    /// the ISR.
    pub fn all_compacted_below(&self) -> Option<Offset> {
        self.all
            .iter()
            .map(|follower| follower.progress.compacted_below)
            .min()
    }
}
