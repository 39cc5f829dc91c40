//! Decides what becomes of a partition when one of its replicas is damaged or has lost records.
//!
//! Such a replica is never believed. If no other has every committed record, the partition has no leader until the
//! files return or somebody accepts the loss.

use crate::metadata::{Image, LostLog, Partition, UncleanElection};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, Uuid};

/// No log gets this far, and arithmetic on an offset below it cannot overflow.
pub(super) const MAX_RESUME_AT: Offset = Offset(1 << 62);

impl Partition {
    /// The log that `node` had in a data directory, and that reached at least `end`, has lost records or is gone.
    pub(super) fn lose(&mut self, node: NodeId, directory_id: Uuid, end: Offset) {
        self.damaged.retain(|other| *other != node);
        if self.is_trusted(node) || self.last_known.contains(&node) {
            self.forget(node);
            let is_same = |lost: &&mut LostLog| (lost.node, lost.directory_id) == (node, directory_id);
            match self.lost.iter_mut().find(is_same) {
                Some(known) => known.end = known.end.max(end),
                None => self.lost.push(LostLog { node, directory_id, end }),
            }
        }
    }

    /// `node` has opened its log in this data directory, and found all that it held.
    pub(super) fn find_again(&mut self, node: NodeId, directory_id: Uuid) {
        let count = self.lost.len();
        self.lost.retain(|lost| (lost.node, lost.directory_id) != (node, directory_id));
        if self.lost.len() < count {
            self.last_known.push(node);
        }
    }

    pub(super) fn set_damaged(&mut self, node: NodeId, is_damaged: bool) {
        self.damaged.retain(|other| *other != node);
        self.damaged.extend(is_damaged.then_some(node));
    }

    /// A damaged leader makes way for a sound replica, from which it can then be repaired.
    pub(super) fn replace_damaged_leader(&mut self, image: &Image) {
        let replicas = &self.replicas;
        self.damaged.retain(|node| replicas.iter().any(|replica| replica.node == *node));
        if !self.damaged.contains(&self.leader) {
            return;
        }
        let sound: Vec<_> =
            self.in_sync.iter().copied().filter(|node| !self.damaged.contains(node)).collect();
        match sound.first() {
            Some(_) if self.needs_handover(image) => self.successors = sound,
            Some(&successor) => self.set_leader(successor),
            None => {}
        }
    }

    /// Lets the followers cut committed records that the new leader lacks. The election's epoch is filled in once the
    /// change is complete.
    pub(super) fn note_unclean_election(&mut self, is_loss_accepted: bool, resume_at: Offset) {
        let known_ends = self.lost.iter().map(|lost| lost.end).filter(|_| is_loss_accepted);
        let resume_at = known_ends.fold(resume_at.max(self.resume_at()), Offset::max).min(MAX_RESUME_AT);
        self.unclean_election =
            Some(UncleanElection { epoch: LeaderEpoch::NONE, is_loss_accepted, resume_at });
    }

    /// Goes on with what is left, whether or not there is a leader. It says whether there is one now.
    pub(super) fn accept_loss(&mut self, image: &Image, resume_at: Offset) -> bool {
        self.elect_unclean(image);
        if !self.has_leader() {
            let Some(any) = self.live_nodes(image).next() else { return false };
            self.lead_alone(any);
        }
        self.note_unclean_election(true, resume_at);
        true
    }
}
