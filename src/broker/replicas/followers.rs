//! What a leader knows of its followers in one epoch: how far each has got, and who should be in sync.

use std::time::{Duration, Instant};

use crate::metadata::{NodeInEpoch, Partition};
use crate::protocol::ids::{NodeId, Offset};

/// What a follower says about its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub start: Offset,
    pub clean_below: Offset,
    pub end: Offset,
}

/// The leader's own log.
#[derive(Clone, Copy)]
pub struct Marks {
    pub start: Offset,
    pub epoch_start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
}

struct Follower {
    node: NodeInEpoch,
    progress: Progress,
    /// The leader's end when the follower last reported more.
    end_when_heard: Offset,
    /// It is out of sync but only a round trip behind. The high watermark waits for it, or under steady
    /// load it could never get there.
    is_joining: bool,
    /// Since when it has been trying to reach an offset that was then the leader's end.
    chasing: Option<(Instant, Offset)>,
}

#[derive(Default)]
pub struct Followers {
    all: Vec<Follower>,
    /// What the controller has been asked for. Its members count as in sync already, since the controller
    /// may elect them before the leader hears of its answer.
    proposed: Option<Vec<NodeInEpoch>>,
}

impl Followers {
    /// Follows a change of the partition within the leader's epoch.
    pub fn reassign(&mut self, before: &Partition, after: &Partition) {
        self.proposed.take_if(|_| before.partition_epoch != after.partition_epoch);
        for replica in after.replicas.iter().filter(|replica| replica.node != after.leader) {
            if self.get(replica.node).is_none() {
                let progress = Progress { start: Offset::NONE, clean_below: Offset(0), end: Offset::NONE };
                let node = NodeInEpoch { id: replica.node, epoch: 0 };
                self.all.push(Follower {
                    node,
                    progress,
                    end_when_heard: Offset(i64::MAX),
                    is_joining: false,
                    chasing: None,
                });
            }
        }
        for follower in self
            .all
            .iter_mut()
            .filter(|it| before.isr.contains(&it.node.id) != after.isr.contains(&it.node.id))
        {
            (follower.is_joining, follower.chasing) = (false, None);
        }
    }

    fn get(&self, node: NodeId) -> Option<&Follower> {
        self.all.iter().find(|follower| follower.node.id == node)
    }

    fn in_sync<'a>(&'a self, partition: &'a Partition) -> impl Iterator<Item = &'a Follower> {
        self.all.iter().filter(|follower| partition.isr.contains(&follower.node.id))
    }

    /// Takes a follower's report, and says whether that has led to a proposal.
    pub fn hear(
        &mut self,
        node: NodeInEpoch,
        is_live: bool,
        progress: Progress,
        partition: &Partition,
        own: Marks,
    ) -> bool {
        let Some(follower) = self.all.iter_mut().find(|follower| follower.node.id == node.id) else {
            return false;
        };
        let may_join = is_live && !partition.isr.contains(&node.id);
        if (follower.node, follower.progress.end) != (node, progress.end) {
            follower.is_joining = may_join && progress.end >= follower.end_when_heard;
            follower.end_when_heard = own.end;
        }
        (follower.node, follower.progress) = (node, progress);
        // An earlier leader may have committed anything below the start of this epoch.
        let joins = may_join && self.proposed.is_none() && progress.end >= own.high_watermark.max(own.epoch_start)
            // As the leader, it would bring back the records that were deleted while it was away.
            && progress.start >= own.start.min(own.high_watermark);
        if joins {
            self.proposed =
                Some(self.in_sync(partition).map(|follower| follower.node).chain([node]).collect());
        }
        joins
    }

    /// Where the log of `node` was last heard to end.
    pub fn end_of(&self, node: NodeId) -> Offset {
        self.get(node).map_or(Offset::NONE, |follower| follower.progress.end)
    }

    /// Whether the high watermark waits for `node`.
    pub fn is_awaited(&self, node: NodeId, partition: &Partition) -> bool {
        partition.isr.contains(&node)
            || self.proposed.iter().flatten().any(|proposed| proposed.id == node)
            || self.get(node).is_some_and(|follower| follower.is_joining)
    }

    /// How far the followers let the high watermark go.
    #[inline]
    pub fn committable(&self, partition: &Partition) -> Offset {
        let awaited = self.all.iter().filter(|follower| self.is_awaited(follower.node.id, partition));
        let reached = awaited.map(|follower| follower.progress.end).min().unwrap_or(Offset(i64::MAX));
        if partition.is_under_min_isr() { Offset::NONE } else { reached }
    }

    /// The followers that should be in sync, if that is news to the controller. Called now and then, it
    /// also notices who has lagged for too long.
    pub fn review(
        &mut self,
        partition: &Partition,
        end: Offset,
        now: Instant,
        max_lag: Duration,
    ) -> Option<Vec<NodeInEpoch>> {
        for follower in &mut self.all {
            let reached = follower.progress.end;
            follower.chasing.take_if(|(_, goal)| reached >= *goal);
            follower.is_joining &= follower.chasing.is_none();
            if reached < end {
                follower.chasing.get_or_insert((now, end));
            }
        }
        let lags = |follower: &Follower| follower.chasing.is_some_and(|(since, _)| now - since >= max_lag);
        if self.proposed.is_none() && self.in_sync(partition).any(lags) {
            self.proposed = Some(self.in_sync(partition).filter(|it| !lags(it)).map(|it| it.node).collect());
        }
        self.proposed.clone()
    }

    /// Whether `offset` is in the log that `node` last reported, or at its end.
    pub fn holds(&self, node: NodeId, offset: Offset) -> bool {
        self.get(node).is_some_and(|it| (it.progress.start..=it.progress.end).contains(&offset))
    }

    /// The lowest start offset among the followers that are in sync.
    pub fn lowest_start(&self, partition: &Partition) -> Option<Offset> {
        self.in_sync(partition).map(|follower| follower.progress.start).min()
    }

    /// How far every follower has compacted, those that are away included.
    pub fn all_clean_below(&self) -> Option<Offset> {
        self.all.iter().map(|follower| follower.progress.clean_below).min()
    }
}
