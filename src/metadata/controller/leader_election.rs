//! Chooses a partition's leader. `docs/guarantees.md` states the order of the candidates under "Who may lead".

use std::cmp::Reverse;

use crate::metadata::{Image, Partition};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset};
use crate::storage::share_state::ShareVersion;
use crate::util::fault_point::fault_point;

/// The end of a replica's log. Logs are compared by the leader epoch first, then by the offset, and then by the version
/// of their share state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EpochAndOffset {
    epoch: LeaderEpoch,
    offset: Offset,
    share_version: ShareVersion,
}

impl EpochAndOffset {
    /// Returns whether the log is usable. A log that has failed or has lost records is reported with a negative offset.
    fn is_usable(self) -> bool {
        self.offset >= Offset(0)
    }
}

impl Partition {
    /// Returns the nodes of the replicas that are registered and not fenced, in the order of the assignment.
    pub(super) fn live_nodes<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = NodeId> {
        self.replicas
            .iter()
            .map(|replica| replica.node)
            .filter(|&node| image.is_live(node))
    }

    /// Elects a live replica from the ISR, or else from the ELR, or else the partition's only replica, or else the one
    /// that [`Self::leader_from_log_ends`] chooses. If none qualifies, the partition is left without a leader.
    pub(super) fn elect(&mut self, image: &Image) {
        let leader = self
            .best_live_candidate(&self.isr, image)
            .or_else(|| self.best_live_candidate(&self.elr, image))
            .or_else(|| self.sole_live_replica(image))
            .or_else(|| self.leader_from_log_ends(image));
        self.set_leader(leader.unwrap_or(NodeId::NONE));
        if let Some(leader) = leader
            && self.isr.is_empty()
        {
            self.restart_isr_from(leader, image);
        }
    }

    /// Returns the first live replica among `candidates`, preferring one that is not damaged.
    fn best_live_candidate(&self, candidates: &[NodeId], image: &Image) -> Option<NodeId> {
        let live_candidates = self.live_nodes(image).filter(|node| candidates.contains(node));
        live_candidates.min_by_key(|node| self.damaged_replicas.contains(node))
    }

    /// Returns the partition's only replica, if that is live and no log is known to have lost records.
    fn sole_live_replica(&self, image: &Image) -> Option<NodeId> {
        if self.replicas.len() == 1 && self.lost_logs.is_empty() {
            self.live_nodes(image).next()
        } else {
            None
        }
    }

    /// Chooses a leader when every replica that had all the committed records may have lost its tail, as after a power
    /// cut on all nodes. Once all of those replicas are back, the longest log holds whatever any of them kept.
    fn leader_from_log_ends(&self, image: &Image) -> Option<NodeId> {
        if !self.has_all_log_ends(image) {
            return None;
        }
        // A replica outside the last known ELR may have kept more of the same leader epoch, and is then the better
        // choice. But a replica whose log ends in a later epoch is not safe. Suppose that it led in epoch 5 and
        // committed nothing, and the others then committed records of epoch 4 that it never got. Electing it would
        // erase those records.
        let known_ends = (self.last_known_elr.iter()).filter_map(|&node| self.log_end_of(node));
        let last_epoch = known_ends.max()?.epoch;
        let is_safe = |&node: &NodeId| {
            (self.log_end_of(node))
                .is_some_and(|end| last_epoch == LeaderEpoch::NONE || end.epoch == last_epoch)
        };
        let longest = self.node_with_longest_log(self.live_nodes(image).filter(is_safe))?;
        // That replica may have missed or lost changes of the share state. It then copies them from the replica that has
        // them, and reports again (`broker/replication/share_state_copy.rs`).
        let has_newest_share_state =
            self.log_end_of(longest)?.share_version >= self.newest_share_state()?.share_version;
        (has_newest_share_state || fault_point!(ElectsOldShareState)).then_some(longest)
    }

    /// Returns whether an election by log ends has nothing more to wait for. The ELR must be empty, the whole last
    /// known ELR must be back with usable logs, and every live replica must have reported its log end.
    fn has_all_log_ends(&self, image: &Image) -> bool {
        let is_back = |&node: &NodeId| {
            image.is_live(node) && self.log_end_of(node).is_some_and(EpochAndOffset::is_usable)
        };
        self.elr.is_empty()
            && !self.last_known_elr.is_empty()
            && self.last_known_elr.iter().all(is_back)
            && self.live_nodes(image).all(|node| self.log_end_of(node).is_some())
    }

    /// Makes a leader that was elected from outside the ISR its only member, and records whether that election was
    /// unclean.
    fn restart_isr_from(&mut self, leader: NodeId, image: &Image) {
        // The simulator looks for this log message to check that its runs reach both kinds of election
        // (`testing/sim/cluster/milestones.rs`), and it normally reads nothing below the level INFO. In production the
        // message would appear for every partition of a restarted node, so it exists only in tests.
        #[cfg(test)]
        tracing::info!(
            "election {}",
            if self.elr.contains(&leader) {
                "from the ELR"
            } else {
                "of the longest log"
            }
        );
        let is_by_log_ends = self.replicas.len() > 1 && !self.is_electable(leader);
        let syncs_always = |node| image.nodes.get(node).is_some_and(|node| node.syncs_always);
        if is_by_log_ends && !self.last_known_elr.iter().all(syncs_always) {
            // A power cut may have taken committed records from all the replicas that are back, while a replica that is
            // still down has them. That replica must be allowed to truncate them when it returns.
            self.record_unclean_election(false, Offset(0));
        }
        self.set_isr(vec![leader]);
    }

    /// Returns the log end that `node` has reported since the partition lost its leader.
    fn log_end_of(&self, node: NodeId) -> Option<EpochAndOffset> {
        let end = self.log_ends.iter().find(|end| end.node == node)?;
        Some(EpochAndOffset {
            epoch: end.epoch,
            offset: end.offset,
            share_version: end.share_version,
        })
    }

    /// Returns the node that has reported the longest log, or the first node if none has reported. Nodes that have
    /// reported an unusable log are skipped.
    fn node_with_longest_log(&self, nodes: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let usable = nodes.filter(|&node| self.log_end_of(node).is_none_or(EpochAndOffset::is_usable));
        usable.min_by_key(|&node| Reverse(self.log_end_of(node)))
    }

    /// Elects the live replica that has most of the log left, at the risk of losing committed records. Does nothing if
    /// the partition has a leader, or if no live replica is a candidate.
    pub(super) fn elect_unclean(&mut self, image: &Image) {
        if self.has_leader() {
            return;
        }
        let log_bytes = |node| {
            self.log_ends
                .iter()
                .find(|end| end.node == node)
                .map_or(0, |end| end.size_bytes)
        };
        // Logs that have lost records are candidates too, because one that has lost a little is worth more than an
        // intact one that lags far behind. They have no reliable end offset, so the candidates are compared by size.
        let with_losses = self.live_nodes(image).filter(|&node| self.has_lost_log_on(node));
        let candidates = self
            .node_with_longest_log(self.live_nodes(image))
            .into_iter()
            .chain(with_losses);
        if let Some(leader) = candidates.min_by_key(|&node| Reverse(log_bytes(node))) {
            self.force_leader(leader);
            self.record_unclean_election(true, Offset(0));
        }
    }

    /// Makes `leader` the leader and the only member of the ISR, and empties the ELR. This is part of an unclean
    /// election.
    pub(super) fn force_leader(&mut self, leader: NodeId) {
        self.leader = leader;
        self.isr = vec![leader];
        self.clear_elr();
    }

    /// Moves the leadership to the preferred replica, if that is in the ISR and not damaged. Returns whether the
    /// preferred replica leads now, or will once the current leader has handed over.
    pub(super) fn elect_preferred(&mut self, image: &Image) -> bool {
        let preferred = self.replicas[0].node;
        let can_lead = self.isr.contains(&preferred) && !self.damaged_replicas.contains(&preferred);
        if can_lead && self.leader != preferred {
            if self.needs_handover(image) {
                self.successors = vec![preferred];
            } else {
                self.set_leader(preferred);
            }
        }
        can_lead
    }

    /// Returns whether a change of leader must wait for a handover. A leader that is still serving may have
    /// acknowledged `acks=1` records that no follower has yet, and only that leader can tell when a successor has
    /// caught up. There are no handovers before the protocol version that has leases.
    pub(super) fn needs_handover(&self, image: &Image) -> bool {
        image.has_leases() && self.isr.contains(&self.leader)
    }

    /// Sets the leader, which ends any planned handover.
    pub(super) fn set_leader(&mut self, leader: NodeId) {
        self.leader = leader;
        self.successors.clear();
    }
}
