//! Moves replicas between a partition's ISR, its ELR and its last known ELR (KIP-966).
//!
//! The high watermark advances only while the ISR has at least `min.insync.replicas` members. So a replica whose
//! leaving takes the ISR below that size still has every committed record, and enters the ELR. A replica that restarts
//! without a clean shutdown may have lost the tail of its log, and moves on to the last known ELR.

use crate::metadata::Partition;
use crate::protocol::ids::NodeId;

impl Partition {
    /// Replaces the ISR, and moves the replicas that leave it to the ELR. Reconciling the partition empties the ELR
    /// again if the new ISR is large enough.
    pub(super) fn set_isr(&mut self, isr: Vec<NodeId>) {
        let old_isr = std::mem::replace(&mut self.isr, isr);
        self.elr.extend(old_isr);
        self.elr.retain(|node| !self.isr.contains(node));
        self.last_known_elr.retain(|node| !self.isr.contains(node));
    }

    /// Empties the ELR and the last known ELR.
    pub(super) fn clear_elr(&mut self) {
        self.elr.clear();
        self.last_known_elr.clear();
    }

    /// Removes `node` from the ISR, the ELR and the last known ELR, and discards the log end that it has reported.
    /// Returns whether the node was in any of the three lists.
    pub(super) fn remove_from_isr_and_elr(&mut self, node: NodeId) -> bool {
        self.log_ends.retain(|end| end.node != node);
        let mut was_listed = false;
        for list in [&mut self.isr, &mut self.elr, &mut self.last_known_elr] {
            was_listed |= list.contains(&node);
            list.retain(|other| *other != node);
        }
        was_listed
    }

    /// Moves `node` from the ISR or the ELR to the last known ELR, because its log may lack the tail. A node that was
    /// in none of these lists is not added.
    pub(super) fn move_to_last_known_elr(&mut self, node: NodeId) {
        if self.remove_from_isr_and_elr(node) {
            self.last_known_elr.push(node);
        }
    }

    /// Makes the partition wait for its leader to return. The leader is stopping with acknowledged records that no
    /// follower has, and electing any other replica would erase them.
    pub(super) fn make_only_leader_electable(&mut self) {
        let followers = self
            .replicas
            .iter()
            .map(|replica| replica.node)
            .filter(|&node| node != self.leader);
        for node in followers.collect::<Vec<_>>() {
            self.move_to_last_known_elr(node);
        }
    }
}
