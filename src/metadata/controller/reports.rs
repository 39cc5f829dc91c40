//! Acts on what shards report about their replicas: ISR changes as in Kafka's AlterPartition, failures, log ends,
//! handovers, and moves to another shard.

use super::losses::MAX_RESUME_AT;
use super::{Operation, Proposal};
use crate::metadata::{Image, LogEnd, NodeInEpoch, Partition, Replica};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, PartitionIndex, ShardId, Uuid};
use crate::protocol::wire::structs;

structs! {
    /// The reports of one shard. They are ignored if the sender's node has restarted since it sent them.
    ReportReplicas { sender: NodeInEpoch, reports: Vec<ReplicaReport> }
    /// A shard's report about its replica of one partition.
    ReplicaReport {
        topic_id: Uuid,
        index: PartitionIndex,
        /// The leader epoch that the sender knows. A report from another leader epoch is ignored.
        leader_epoch: LeaderEpoch,
        /// The partition epoch that the sender knows. A new ISR, a handover or a move from another partition epoch is
        /// ignored.
        partition_epoch: i32,
        /// The ISR that the leader proposes. The leader itself need not be listed.
        new_isr: Option<Vec<NodeInEpoch>>,
        /// Whether the sender's log has failed, and is offline until its node restarts.
        has_failed: bool,
        /// The end of the sender's log, which is reported while the partition has no leader.
        log_end: Option<LogEnd>,
    } + {
        /// If the sender's log has lost records, the offset that the log is known to have reached before.
        10 => lost_end: Option<Offset> [0..],
        /// Whether the sender's log has unreadable batches, or `None` to leave the recorded state as it is.
        11 => is_damaged: Option<bool> [0..],
        /// Whether the leader has opened its log and found it complete. The lost logs can then be forgotten.
        12 => is_log_open: bool [0..],
        /// The follower to which the leader offers the partition. The leader has stopped serving, and this follower has
        /// all of its records. A leader names itself when it is ready for the partition's `shard_move`.
        20 => hands_over_to: NodeId [0..] = NodeId::NONE,
        /// The offset below which the leader has removed the records for DeleteRecords.
        21 => deleted_below: Offset [0..],
        /// The shard of the sender's node to which its balancer wants to move the replica.
        30 => moves_to: Option<ShardId> [0..],
    }
}

impl Operation for ReportReplicas {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        if proposal
            .draft
            .nodes
            .get(&self.sender.id)
            .is_none_or(|node| node.epoch != self.sender.epoch)
        {
            return;
        }
        for topic_reports in self.reports.chunk_by(|a, b| a.topic_id == b.topic_id) {
            let Some(topic) = proposal.draft.topic_by_id(topic_reports[0].topic_id).cloned() else {
                continue;
            };
            let settings = proposal.replication_settings(&topic);
            for report in topic_reports
                .iter()
                .filter(|report| topic.partition(report.index).is_some())
            {
                proposal.change_partition(topic.id, report.index, settings, |partition, image| {
                    report.apply(self.sender.id, partition, image)
                });
            }
        }
    }
}

impl ReplicaReport {
    fn apply(&self, sender: NodeId, partition: &mut Partition, image: &Image) {
        if self.leader_epoch != partition.leader_epoch || !partition.has_replica_on(sender) {
            return;
        }
        self.apply_log_state(sender, partition, image);
        if sender == partition.leader {
            self.apply_from_leader(partition, image);
        }
        self.apply_move(sender, partition, image);
    }

    /// Moves the sender's replica to another shard. The partition must not have changed since the report, so that the
    /// move cannot undo an operator's, or disturb a reassignment or an election that has begun meanwhile.
    fn apply_move(&self, sender: NodeId, partition: &mut Partition, image: &Image) {
        let Some(shard) = self
            .moves_to
            .filter(|_| self.partition_epoch == partition.partition_epoch)
        else {
            return;
        };
        if usize::from(shard.0) < image.nodes[&sender].shards.len() && partition.is_settled() {
            let placed = partition.place(Replica { node: sender, shard });
            partition.set_replica(placed);
        }
    }

    /// Applies what any replica may report about its own log.
    fn apply_log_state(&self, sender: NodeId, partition: &mut Partition, image: &Image) {
        let directory_id = image.nodes[&sender].directory_id;
        if let Some(end) = self.lost_end {
            partition.record_lost_log(sender, directory_id, end);
            // The sender starts to copy a lost log again only when new metadata for the partition arrives
            // (`ReplicaManager::replica_for`). Raising the epoch produces that metadata even if nothing else changed.
            partition.partition_epoch = partition.partition_epoch.wrapping_add(1);
        }
        if let Some(is_damaged) = self.is_damaged {
            partition.set_damaged(sender, is_damaged);
        }
        if self.has_failed && partition.replicas.len() > 1 && partition.is_electable(sender) {
            partition.move_to_last_known_elr(sender);
        }
        if let Some(end) = self.log_end
            && !partition.has_leader()
        {
            partition.log_ends.retain(|known| known.node != sender);
            partition.log_ends.push(LogEnd { node: sender, ..end });
            if end.offset >= Offset(0) {
                partition.record_found_log(sender, directory_id);
            }
        }
    }

    /// Applies what only the leader may report.
    fn apply_from_leader(&self, partition: &mut Partition, image: &Image) {
        if self.is_log_open {
            partition.lost_logs.clear();
        }
        partition.deleted_below = partition.deleted_below.max(self.deleted_below.min(MAX_RESUME_AT));
        if self.partition_epoch != partition.partition_epoch {
            return;
        }
        if let Some(proposed) = &self.new_isr {
            partition.set_isr(accepted_isr(proposed, partition, image));
        }
        if self.hands_over_to == partition.leader {
            partition.finish_shard_move();
        } else if partition.isr.contains(&self.hands_over_to) {
            partition.set_leader(self.hands_over_to);
        }
        if self.new_isr.is_some() || self.hands_over_to != NodeId::NONE {
            // The epoch rises even if the proposal was refused. Otherwise a delayed copy of the report could still be
            // accepted, for example after the leader has stopped waiting for the follower that it proposed.
            partition.partition_epoch = partition.partition_epoch.wrapping_add(1);
        }
    }
}

/// Returns the leader and those of the `proposed` followers that may be in the ISR. A follower may join only if it is
/// unfenced and has not restarted since the leader saw it catch up, because a restart may have cost it its tail.
fn accepted_isr(proposed: &[NodeInEpoch], partition: &Partition, image: &Image) -> Vec<NodeId> {
    let is_accepted = |node: &NodeId| {
        let follower = proposed.iter().find(|follower| follower.id == *node);
        *node == partition.leader
            || follower.is_some_and(|follower| partition.isr.contains(node) || follower.is_live(image))
    };
    partition
        .replicas
        .iter()
        .map(|replica| replica.node)
        .filter(is_accepted)
        .collect()
}
