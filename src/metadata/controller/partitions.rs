//! Keeps each partition's leader, in-sync replicas and eligible leaders right after any change.
//!
//! The high watermark moves only while `min_in_sync` replicas are in sync. So a replica that drops out
//! below that size still has every committed record, and stays *eligible* to lead (KIP-966), unless
//! it restarts without a clean stop and may have lost its tail.

use std::sync::Arc;

use super::Proposal;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, PartitionChange, ProtocolVersion, Topic};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, Uuid};
use crate::protocol::wire::{ApiError, ErrorCode};

/// What a topic's settings say about its replicas.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    min_in_sync: usize,
    may_elect_unclean: bool,
}

impl Proposal<'_> {
    pub(super) fn rules(&self, topic: &Topic) -> Rules {
        let settings = TopicSettings::new(&self.layers().settings(), &topic.overrides);
        Rules { min_in_sync: settings.min_in_sync, may_elect_unclean: settings.may_elect_unclean }
    }

    /// Edits a partition, draws the consequences, and records it if it has changed. `edit` may raise
    /// either epoch by one, to force that.
    pub(super) fn change<T>(
        &mut self,
        topic_id: Uuid,
        index: usize,
        rules: Rules,
        edit: impl FnOnce(&mut Partition, &Image) -> T,
    ) -> T {
        let topic = self.draft.topic_by_id(topic_id).expect("the caller has found it");
        let before = &topic.partitions[index];
        let mut partition = before.clone();
        let outcome = edit(&mut partition, &self.draft);
        rules.settle(&mut partition, &self.draft);
        if let Some(election) = partition.unclean_election.as_mut().filter(|it| it.epoch == LeaderEpoch::NONE)
        {
            partition.leader_epoch = before.leader_epoch.next();
            election.epoch = partition.leader_epoch;
            tracing::warn!(
                "unclean election in {}-{index}: node {} leads, and may lack committed records",
                topic.name,
                partition.leader
            );
        }
        if partition != *before {
            // Followers and clients both learn from a new leader epoch that a replica has gone or moved.
            if partition.leader != before.leader
                || before.replicas.iter().any(|it| !partition.replicas.contains(it))
            {
                partition.leader_epoch = before.leader_epoch.next();
            }
            partition.epoch = before.epoch.wrapping_add(1);
            self.add(PartitionChange { topic_id, index: index as u32, partition });
        }
        outcome
    }

    /// Like [`Self::change`], for a partition that a client has named.
    pub(super) fn change_named(
        &mut self,
        name: &str,
        index: i32,
        edit: impl FnOnce(&mut Partition, &Image) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let known = self.draft.topics.get(name).filter(|topic| (index as usize) < topic.partitions.len());
        let topic = known.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let id = topic.id;
        let rules = self.rules(topic);
        self.change(id, index as usize, rules, edit)
    }

    pub(super) fn change_topic(&mut self, topic: &Topic, mut edit: impl FnMut(&mut Partition, &Image)) {
        let rules = self.rules(topic);
        (0..topic.partitions.len()).for_each(|index| self.change(topic.id, index, rules, &mut edit));
    }

    /// Does that for every partition of the topics that have one for which `is_touched` holds.
    pub(super) fn change_all(
        &mut self,
        is_touched: impl Fn(&Partition) -> bool,
        mut edit: impl FnMut(&mut Partition, &Image),
    ) {
        let touched = self.draft.topics.values().filter(|topic| topic.partitions.iter().any(&is_touched));
        for topic in touched.cloned().collect::<Vec<Arc<Topic>>>() {
            self.change_topic(&topic, &mut edit);
        }
    }
}

impl Rules {
    pub(super) fn settle(self, partition: &mut Partition, image: &Image) {
        let live = partition.in_sync.iter().copied().filter(|&node| image.is_live(node)).collect();
        partition.set_in_sync(live);
        self.finish_reassignment(partition, image);
        let established = partition.replicas.len() - partition.adding.len();
        partition.min_in_sync = self.min_in_sync.min(established).max(1) as u16;
        if !partition.in_sync.contains(&partition.leader) {
            partition.elect(image);
        }
        if self.may_elect_unclean {
            partition.elect_unclean(image);
        }
        partition.successors.retain(|node| partition.in_sync.contains(node));
        partition.replace_damaged_leader(image);
        if partition.has_leader() {
            partition.log_ends.clear();
            // A follower gets in sync only through an open log, and a leader of the first version never reports one.
            if partition.in_sync.len() > 1 || image.protocol_version == ProtocolVersion::FIRST {
                partition.lost.clear();
            }
        }
        if !partition.is_short() {
            (partition.eligible, partition.last_known) = Default::default();
        }
    }

    fn finish_reassignment(self, partition: &mut Partition, image: &Image) {
        let (in_sync, behind): (Vec<NodeId>, Vec<_>) =
            partition.target().map(|it| it.node).partition(|node| partition.in_sync.contains(node));
        if partition.is_moving()
            && !behind.iter().any(|node| partition.adding.contains(node))
            && in_sync.len() >= self.min_in_sync.min(in_sync.len() + behind.len())
        {
            if partition.removing.contains(&partition.leader) && partition.needs_handover(image) {
                partition.successors = in_sync;
            } else {
                let removed = std::mem::take(&mut partition.removing);
                partition.end_reassignment(&removed);
            }
        }
    }
}

impl Partition {
    pub(super) fn set_in_sync(&mut self, in_sync: Vec<NodeId>) {
        let before = std::mem::replace(&mut self.in_sync, in_sync);
        self.eligible.extend(before);
        self.eligible.retain(|node| !self.in_sync.contains(node));
        self.last_known.retain(|node| !self.in_sync.contains(node));
    }

    /// Takes a node out of everything that vouches for its log, and says whether anything did.
    pub(super) fn forget(&mut self, node: NodeId) -> bool {
        self.log_ends.retain(|end| end.node != node);
        let mut was_listed = false;
        for list in [&mut self.in_sync, &mut self.eligible, &mut self.last_known] {
            was_listed |= list.contains(&node);
            list.retain(|other| *other != node);
        }
        was_listed
    }

    /// The node's log may have lost its tail.
    pub(super) fn distrust(&mut self, node: NodeId) {
        if self.forget(node) {
            self.last_known.push(node);
        }
    }

    pub(super) fn end_reassignment(&mut self, removed: &[NodeId]) {
        for &node in removed {
            self.forget(node);
        }
        self.replicas.retain(|replica| !removed.contains(&replica.node));
        (self.adding, self.removing) = Default::default();
    }

    pub(super) fn live_nodes<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = NodeId> {
        self.replicas.iter().map(|replica| replica.node).filter(|&node| image.is_live(node))
    }

    /// Finds a leader that has every committed record that any replica still has.
    fn elect(&mut self, image: &Image) {
        let first_of = |list: &[NodeId]| {
            let listed = self.live_nodes(image).filter(|node| list.contains(node));
            listed.min_by_key(|node| self.damaged.contains(node))
        };
        let only = || self.live_nodes(image).find(|_| self.replicas.len() == 1 && self.lost.is_empty());
        let leader = first_of(&self.in_sync)
            .or_else(|| first_of(&self.eligible))
            .or_else(only)
            .or_else(|| self.recovered(image));
        self.set_leader(leader.unwrap_or(NodeId::NONE));
        if let Some(leader) = leader.filter(|_| self.in_sync.is_empty()) {
            #[cfg(test)]
            tracing::info!(
                "election {}",
                if self.eligible.contains(&leader) { "from the ELR" } else { "of the longest log" }
            );
            let syncs_always = |node| image.nodes.get(node).is_some_and(|node| node.syncs_always);
            if self.replicas.len() > 1
                && !self.is_trusted(leader)
                && !self.last_known.iter().all(syncs_always)
            {
                // A replica that is still down may have committed records that a power cut took from all of these.
                self.note_unclean_election(false, Offset(0));
            }
            self.set_in_sync(vec![leader]);
        }
    }

    /// Every replica that was complete may have lost its tail. Once all of those are back, the longest
    /// log holds whatever any of them kept.
    fn recovered(&self, image: &Image) -> Option<NodeId> {
        let is_back =
            |&node: &NodeId| image.is_live(node) && self.end_on(node).is_some_and(|end| end.1 >= Offset(0));
        let all_have_told = self.eligible.is_empty()
            && !self.last_known.is_empty()
            && self.last_known.iter().all(is_back)
            && self.live_nodes(image).all(|node| self.end_on(node).is_some());
        // Another replica may have kept more of the same epoch. A later one may be from a reign that
        // committed nothing, and would erase what was committed after it.
        let (epoch, _) = self.last_known.iter().filter_map(|&node| self.end_on(node)).max()?;
        let is_safe = |&node: &NodeId| {
            epoch == LeaderEpoch::NONE || self.end_on(node).is_some_and(|end| end.0 == epoch)
        };
        self.longest(self.live_nodes(image).filter(is_safe)).filter(|_| all_have_told)
    }

    fn end_on(&self, node: NodeId) -> Option<(LeaderEpoch, Offset)> {
        self.log_ends.iter().find(|end| end.node == node).map(|end| (end.epoch, end.offset))
    }

    /// The one of `nodes` that is known to have most, or else the first.
    fn longest(&self, nodes: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let working = nodes.filter(|&node| self.end_on(node).is_none_or(|end| end.1 >= Offset(0)));
        working.min_by_key(|&node| std::cmp::Reverse(self.end_on(node)))
    }

    /// Gives a partition that has no leader any live one, at the risk of losing committed records.
    pub(super) fn elect_unclean(&mut self, image: &Image) {
        let size_on =
            |node| self.log_ends.iter().find(|end| end.node == node).map_or(0, |end| end.size_bytes);
        let with_losses = self.live_nodes(image).filter(|&node| self.has_lost_log_on(node));
        // A log that has lost a little is worth more than a sound one that lags far behind.
        let candidates = self.longest(self.live_nodes(image)).into_iter().chain(with_losses);
        if let Some(leader) = candidates.min_by_key(|&node| std::cmp::Reverse(size_on(node)))
            && !self.has_leader()
        {
            self.lead_alone(leader);
            self.note_unclean_election(true, Offset(0));
        }
    }

    pub(super) fn lead_alone(&mut self, leader: NodeId) {
        (self.leader, self.in_sync) = (leader, vec![leader]);
        (self.eligible, self.last_known) = Default::default();
    }

    /// Says whether the first replica leads now, or will once the leader has handed over.
    pub(super) fn elect_preferred(&mut self, image: &Image) -> bool {
        let preferred = self.replicas[0].node;
        let is_fit = self.in_sync.contains(&preferred) && !self.damaged.contains(&preferred);
        if is_fit && self.leader != preferred {
            if self.needs_handover(image) {
                self.successors = vec![preferred];
            } else {
                self.set_leader(preferred);
            }
        }
        is_fit
    }

    /// Whether the leader is at work, so that only it can tell when another replica may take its place.
    pub(super) fn needs_handover(&self, image: &Image) -> bool {
        image.has_leases() && self.in_sync.contains(&self.leader)
    }

    pub(super) fn set_leader(&mut self, leader: NodeId) {
        self.leader = leader;
        self.successors.clear();
    }

    /// Makes the partition wait for its leader's return, since any other would erase acknowledged records.
    pub(super) fn trust_only_leader(&mut self) {
        let others = self.replicas.iter().map(|replica| replica.node).filter(|&node| node != self.leader);
        others.collect::<Vec<_>>().into_iter().for_each(|node| self.distrust(node));
    }
}
