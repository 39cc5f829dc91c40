//! Changes partitions. Every change ends with [`ReplicationSettings::reconcile`], which brings the leader, the ISR and
//! the ELR in line with the live nodes and the topic's settings.

use std::sync::Arc;

use super::Proposal;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, PartitionChange, ProtocolVersion, Topic};
use crate::protocol::ids::{LeaderEpoch, NodeId, PartitionIndex, Uuid};
use crate::protocol::wire::{ApiError, ErrorCode};

/// The settings of a topic that affect its ISR and its elections.
#[derive(Clone, Copy)]
pub(super) struct ReplicationSettings {
    /// `min.insync.replicas`
    min_isr: usize,
    /// `unclean.leader.election.enable`
    may_elect_unclean: bool,
}

impl Proposal<'_> {
    pub(super) fn replication_settings(&self, topic: &Topic) -> ReplicationSettings {
        let settings = TopicSettings::new(&self.layers().settings(), &topic.overrides);
        ReplicationSettings {
            min_isr: settings.min_isr,
            may_elect_unclean: settings.may_elect_unclean,
        }
    }

    /// Runs `edit` on a partition and reconciles the result. If the partition has changed, raises its partition epoch
    /// and adds a record. The leader epoch rises too after a change of leader or an unclean election, or if a replica
    /// has left its shard. `edit` can force a record by raising the leader epoch or the partition epoch by one.
    pub(super) fn change_partition<T>(
        &mut self,
        topic_id: Uuid,
        index: PartitionIndex,
        settings: ReplicationSettings,
        edit: impl FnOnce(&mut Partition, &Image) -> T,
    ) -> T {
        let topic = self.draft.topic_by_id(topic_id).expect("the caller has found it");
        let before = &topic.partitions[index.position()];
        let mut partition = before.clone();
        let outcome = edit(&mut partition, &self.draft);
        settings.reconcile(&mut partition, &self.draft);
        // An unclean election that was made by this change has no leader epoch yet.
        if let Some(election) = &mut partition.unclean_election
            && election.epoch == LeaderEpoch::NONE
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
            // A new leader epoch is also how followers and clients learn that a replica has gone or changed its shard.
            let has_replica_left = before
                .replicas
                .iter()
                .any(|replica| !partition.replicas.contains(replica));
            if partition.leader != before.leader || has_replica_left {
                partition.leader_epoch = before.leader_epoch.next();
            }
            partition.partition_epoch = before.partition_epoch.wrapping_add(1);
            self.add(PartitionChange {
                topic_id,
                index,
                partition,
            });
        }
        outcome
    }

    /// Calls [`Self::change_partition`] for a partition that a client has named, and that may therefore not exist.
    pub(super) fn change_named_partition(
        &mut self,
        name: &str,
        index: PartitionIndex,
        edit: impl FnOnce(&mut Partition, &Image) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let topic = self
            .draft
            .topics
            .get(name)
            .filter(|topic| topic.partition(index).is_some());
        let topic = topic.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        let topic_id = topic.id;
        let settings = self.replication_settings(topic);
        self.change_partition(topic_id, index, settings, edit)
    }

    /// Calls [`Self::change_partition`] for every partition of `topic`.
    pub(super) fn change_topic(&mut self, topic: &Topic, mut edit: impl FnMut(&mut Partition, &Image)) {
        let settings = self.replication_settings(topic);
        for index in topic.indexes() {
            self.change_partition(topic.id, index, settings, &mut edit);
        }
    }

    /// Calls [`Self::change_topic`] for every topic that has an affected partition. So `edit` also runs on the other
    /// partitions of those topics.
    pub(super) fn change_affected_topics(
        &mut self,
        is_affected: impl Fn(&Partition) -> bool,
        mut edit: impl FnMut(&mut Partition, &Image),
    ) {
        let affected = self
            .draft
            .topics
            .values()
            .filter(|topic| topic.partitions.iter().any(&is_affected));
        for topic in affected.cloned().collect::<Vec<Arc<Topic>>>() {
            self.change_topic(&topic, &mut edit);
        }
    }

    /// Reconciles every topic that has an affected partition, after a change to a node or a setting.
    pub(super) fn reconcile_affected_topics(&mut self, is_affected: impl Fn(&Partition) -> bool) {
        self.change_affected_topics(is_affected, |_, _| {});
    }
}

impl ReplicationSettings {
    /// Makes a partition consistent after a change. Fenced nodes leave the ISR, a reassignment that is ready finishes,
    /// a leader is elected if one is needed, and state that is no longer needed is dropped.
    pub(super) fn reconcile(self, partition: &mut Partition, image: &Image) {
        let live_isr = partition
            .isr
            .iter()
            .copied()
            .filter(|&node| image.is_live(node))
            .collect();
        partition.set_isr(live_isr);
        self.finish_reassignment_if_ready(partition, image);
        let established_replicas = partition.replicas.len() - partition.adding_replicas.len();
        partition.min_isr = self.min_isr.min(established_replicas).max(1) as u16;
        if !partition.isr.contains(&partition.leader) {
            partition.elect(image);
        }
        if self.may_elect_unclean {
            partition.elect_unclean(image);
        }
        partition.successors.retain(|node| partition.isr.contains(node));
        partition.replace_damaged_leader(image);
        if !partition.shard_move_awaits_leader(image) {
            partition.finish_shard_move();
        }
        if partition.has_leader() {
            partition.log_ends.clear();
            // The lost logs are remembered until the leader's own log is open. The leader reports that with
            // `is_log_open`, and a follower in the ISR proves it too. Under the first protocol version a leader never
            // reports an open log, so there is nothing to wait for.
            if partition.isr.len() > 1 || image.protocol_version == ProtocolVersion::FIRST {
                partition.lost_logs.clear();
            }
        }
        // Once the ISR is large enough, the high watermark can advance, and the replicas in the ELR may come to lack
        // committed records.
        if !partition.is_under_min_isr() {
            partition.clear_elr();
        }
    }

    /// Finishes a reassignment once all the new replicas are in the ISR, and the ISR stays large enough without the old
    /// ones. If the leader is to be removed and [`Partition::needs_handover`] holds, it is first asked to hand the
    /// partition over.
    fn finish_reassignment_if_ready(self, partition: &mut Partition, image: &Image) {
        if !partition.is_reassigning() {
            return;
        }
        let target_nodes = partition.target_replicas().map(|replica| replica.node);
        let (target_isr, lagging): (Vec<NodeId>, Vec<NodeId>) =
            target_nodes.partition(|node| partition.isr.contains(node));
        let is_new_replica_lagging = lagging
            .iter()
            .any(|node| partition.adding_replicas.contains(node));
        let target_min_isr = self.min_isr.min(target_isr.len() + lagging.len());
        if is_new_replica_lagging || target_isr.len() < target_min_isr {
            return;
        }
        if partition.removing_replicas.contains(&partition.leader) && partition.needs_handover(image) {
            partition.successors = target_isr;
        } else {
            let removed = std::mem::take(&mut partition.removing_replicas);
            partition.end_reassignment(&removed);
        }
    }
}
