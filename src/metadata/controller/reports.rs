//! Decides what shards report about their replicas: who is in sync, what has failed, and where logs end.

use super::losses::MAX_RESUME_AT;
use super::{Operation, Proposal};
use crate::metadata::{Image, LogEnd, NodeInEpoch, Partition};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, Uuid};
use crate::protocol::wire::structs;

structs! {
    ReportReplicas { sender: NodeInEpoch, reports: Vec<Report> }
    Report {
        topic_id: Uuid,
        index: u32,
        /// The state of the partition that the report is about.
        leader_epoch: LeaderEpoch,
        partition_epoch: i32,
        /// From the leader: who should be in sync.
        in_sync: Option<Vec<NodeInEpoch>>,
        /// The sender's log is offline until it restarts.
        has_failed: bool,
        /// For a partition without a leader.
        log_end: Option<LogEnd>,
    } + {
        // The sender's log has lost records. It is known to have reached this offset.
        10 => lost_end: Option<Offset> [0..],
        11 => is_damaged: Option<bool> [0..],
        // From the leader: its log has opened with all that it held, so the lost logs are no longer needed.
        12 => is_log_open: bool [0..],
        // From the leader: it has stopped serving, and this follower has all its records.
        20 => hands_over_to: NodeId [0..] = NodeId::NONE,
        // From the leader: DeleteRecords has removed the records below this offset.
        21 => deleted_below: Offset [0..],
    }
}

impl Operation for ReportReplicas {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        if proposal.draft.nodes.get(&self.sender.id).is_none_or(|node| node.epoch != self.sender.epoch) {
            return;
        }
        for of_topic in self.reports.chunk_by(|a, b| a.topic_id == b.topic_id) {
            let Some(topic) = proposal.draft.topic_by_id(of_topic[0].topic_id).cloned() else { continue };
            let rules = proposal.rules(&topic);
            for report in of_topic.iter().filter(|report| (report.index as usize) < topic.partitions.len()) {
                proposal.change(topic.id, report.index as usize, rules, |partition, image| {
                    report.apply(self.sender.id, partition, image)
                });
            }
        }
    }
}

impl Report {
    fn apply(&self, sender: NodeId, partition: &mut Partition, image: &Image) {
        if self.leader_epoch != partition.leader_epoch || !partition.has_replica_on(sender) {
            return;
        }
        let directory_id = image.nodes[&sender].directory_id;
        if let Some(end) = self.lost_end {
            partition.lose(sender, directory_id, end);
            // The sender waits for a new state of the partition, in which it can see that nothing rests on its log.
            partition.epoch = partition.epoch.wrapping_add(1);
        }
        if let Some(is_damaged) = self.is_damaged {
            partition.set_damaged(sender, is_damaged);
        }
        if self.has_failed && partition.replicas.len() > 1 && partition.is_trusted(sender) {
            partition.distrust(sender);
        }
        if let Some(end) = self.log_end.as_ref().filter(|_| !partition.has_leader()) {
            partition.log_ends.retain(|known| known.node != sender);
            partition.log_ends.push(LogEnd { node: sender, ..*end });
            if end.offset >= Offset(0) {
                partition.find_again(sender, directory_id);
            }
        }
        if sender != partition.leader {
            return;
        }
        if self.is_log_open {
            partition.lost.clear();
        }
        partition.deleted_below = partition.deleted_below.max(self.deleted_below.min(MAX_RESUME_AT));
        if self.partition_epoch != partition.epoch {
            return;
        }
        if let Some(wanted) = &self.in_sync {
            let may_be = |node: &NodeId| {
                let named = wanted.iter().find(|named| named.id == *node);
                *node == sender
                    || named.is_some_and(|named| partition.in_sync.contains(node) || named.is_live(image))
            };
            partition
                .set_in_sync(partition.replicas.iter().map(|replica| replica.node).filter(may_be).collect());
        }
        if partition.in_sync.contains(&self.hands_over_to) {
            partition.set_leader(self.hands_over_to);
        }
        if self.in_sync.is_some() || self.hands_over_to != NodeId::NONE {
            // Even a refusal raises the epoch, so that no delayed copy of the report can be granted later.
            partition.epoch = partition.epoch.wrapping_add(1);
        }
    }
}
