//! Decides what happens to a partition when one of its replicas is damaged or has lost records.
//!
//! A replica that has lost records is never elected cleanly. If no other replica is in the ISR, the ELR or the last
//! known ELR, the partition has no leader until the files are put back or an unclean election accepts the loss.

use crate::metadata::{Image, LostLog, Partition, UncleanElection};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, Uuid};

/// The cap on a partition's `resume_at` and `deleted_below`, which come from clients and other nodes. No real log gets
/// this far, and arithmetic below it cannot overflow.
pub(super) const MAX_RESUME_AT: Offset = Offset(1 << 62);

impl Partition {
    /// Records that the log which `node` had in a data directory has lost records or is gone. The log had reached at
    /// least `end`. The loss is remembered only if the replica was believed to have every committed record.
    pub(super) fn record_lost_log(&mut self, node: NodeId, directory_id: Uuid, end: Offset) {
        self.damaged_replicas.retain(|other| *other != node);
        if self.is_electable(node) || self.last_known_elr.contains(&node) {
            self.remove_from_isr_and_elr(node);
            let is_same = |lost: &&mut LostLog| (lost.node, lost.directory_id) == (node, directory_id);
            match self.lost_logs.iter_mut().find(is_same) {
                Some(known) => known.end = known.end.max(end),
                None => self.lost_logs.push(LostLog {
                    node,
                    directory_id,
                    end,
                }),
            }
        }
    }

    /// Records that `node` has opened its log in this data directory and found it complete, as when the files were put
    /// back. If that log was listed as lost, the replica enters the last known ELR.
    pub(super) fn record_found_log(&mut self, node: NodeId, directory_id: Uuid) {
        let lost_before = self.lost_logs.len();
        self.lost_logs
            .retain(|lost| (lost.node, lost.directory_id) != (node, directory_id));
        if self.lost_logs.len() < lost_before {
            self.last_known_elr.push(node);
        }
    }

    pub(super) fn set_damaged(&mut self, node: NodeId, is_damaged: bool) {
        self.damaged_replicas.retain(|other| *other != node);
        self.damaged_replicas.extend(is_damaged.then_some(node));
    }

    /// Moves the leadership from a damaged leader to an undamaged member of the ISR, from which the old leader can then
    /// repair its log. Also forgets the damage of nodes that are no longer replicas.
    pub(super) fn replace_damaged_leader(&mut self, image: &Image) {
        let replicas = &self.replicas;
        self.damaged_replicas
            .retain(|node| replicas.iter().any(|replica| replica.node == *node));
        if !self.damaged_replicas.contains(&self.leader) {
            return;
        }
        let undamaged: Vec<_> = self
            .isr
            .iter()
            .copied()
            .filter(|node| !self.damaged_replicas.contains(node))
            .collect();
        match undamaged.first() {
            Some(_) if self.needs_handover(image) => self.successors = undamaged,
            Some(&successor) => self.set_leader(successor),
            None => {}
        }
    }

    /// Records an unclean election, which allows the followers to truncate committed records that the new leader lacks.
    /// [`super::Proposal::change_partition`] fills in the election's leader epoch afterwards.
    pub(super) fn record_unclean_election(&mut self, is_loss_accepted: bool, resume_at: Offset) {
        let mut resume_at = resume_at.max(self.resume_at());
        if is_loss_accepted {
            // Clients may have seen the offsets that the lost logs had reached.
            resume_at = self
                .lost_logs
                .iter()
                .map(|lost| lost.end)
                .fold(resume_at, Offset::max);
            // A salvage puts fillers in the place of lost batches, whose uploaded copies may well be intact.
            if let Some(tiered) = &mut self.tiered {
                tiered.supersedes_below = tiered.extent.end;
            }
        }
        let resume_at = resume_at.min(MAX_RESUME_AT);
        self.unclean_election = Some(UncleanElection {
            epoch: LeaderEpoch::NONE,
            is_loss_accepted,
            resume_at,
        });
    }

    /// Makes the partition continue with the records that are left, at an offset no lower than `resume_at`. The
    /// partition may already have a leader, such as a damaged one. Returns false if no replica is up to lead.
    pub(super) fn accept_loss(&mut self, image: &Image, resume_at: Offset) -> bool {
        self.elect_unclean(image);
        if !self.has_leader() {
            let Some(first_live) = self.live_nodes(image).next() else {
                return false;
            };
            self.force_leader(first_live);
        }
        self.record_unclean_election(true, resume_at);
        true
    }
}
