//! Decides AlterPartitionReassignments. The new replicas are added first, and the old ones are removed once the new
//! ones are in the ISR. A follower that only moves to another shard of its node moves at once, and a leader once it has
//! committed its log.

use super::{Operation, Proposal, cordons, placement};
use crate::metadata::{Image, Partition, Replica};
use crate::protocol::ids::{NodeId, PartitionIndex};
use crate::protocol::wire::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ApiError, ErrorCode,
    PartitionToReassign, ReassignedPartition, ReassignedTopic,
};

impl Operation for AlterPartitionReassignmentsRequest {
    type Reply = AlterPartitionReassignmentsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterPartitionReassignmentsResponse {
        if let Some(Err(error)) = self
            .cordon
            .as_ref()
            .map(|cordon| cordons::apply(cordon, proposal))
        {
            return AlterPartitionReassignmentsResponse {
                error_code: error.code,
                error_message: Some(error.reason),
                ..Default::default()
            };
        }
        let allow_replication_factor_change = self.allow_replication_factor_change;
        let responses = self.topics.into_iter().map(|requested| {
            let partitions = requested.partitions.iter().map(|partition| {
                let altered = proposal.change_named_partition(
                    &requested.name,
                    PartitionIndex(partition.partition_index),
                    |state, image| alter(partition, allow_replication_factor_change, state, image),
                );
                let (error_code, error_message) = ApiError::parts(altered.err());
                ReassignedPartition {
                    partition_index: partition.partition_index,
                    error_code,
                    error_message,
                }
            });
            ReassignedTopic {
                partitions: partitions.collect(),
                name: requested.name,
            }
        });
        AlterPartitionReassignmentsResponse {
            allow_replication_factor_change,
            responses: responses.collect(),
            has_applied_cordon: self.cordon.is_some(),
            ..Default::default()
        }
    }
}

/// Starts the reassignment of one partition, or cancels it if the request names no replicas.
fn alter(
    requested: &PartitionToReassign,
    may_change_factor: bool,
    partition: &mut Partition,
    image: &Image,
) -> Result<(), ApiError> {
    let Some(brokers) = &requested.replicas else {
        return partition.cancel_reassignment(image);
    };
    let target = placement::check_assignment(image, brokers)?;
    let new_replicas = target
        .iter()
        .filter(|replica| !partition.has_replica_on(replica.node));
    cordons::check_not_cordoned(image, new_replicas)?;
    let factor = partition.target_replicas().count();
    if !may_change_factor && target.len() != factor {
        let reason = format!(
            "the replication factor would change from {factor} to {}",
            target.len()
        );
        return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(reason));
    }
    partition.reassign(target);
    Ok(())
}

impl Partition {
    /// Starts a reassignment to `target`, in place of any that is in progress. The replicas to remove stay at the end
    /// of the list until the reassignment finishes.
    pub(super) fn reassign(&mut self, target: Vec<Replica>) {
        let new_nodes: Vec<_> = target
            .iter()
            .map(|replica| replica.node)
            .filter(|&node| !self.has_replica_on(node))
            .collect();
        self.adding_replicas.extend(new_nodes);
        self.shard_move = None;
        let target: Vec<_> = target.into_iter().map(|replica| self.place(replica)).collect();
        self.replicas
            .retain(|replica| target.iter().all(|kept| kept.node != replica.node));
        self.removing_replicas = self.replicas.iter().map(|replica| replica.node).collect();
        self.replicas.splice(..0, target);
        self.successors.clear();
    }

    /// Returns where the replica that should be at `wanted` goes for now. A leader stays on its shard until
    /// [`Self::finish_shard_move`], because closing its log would fail the appends that are not committed yet. Those
    /// stay in the log, so a producer without idempotence would store them again with its retry.
    pub(super) fn place(&mut self, wanted: Replica) -> Replica {
        match self.replicas.iter().find(|replica| replica.node == self.leader) {
            Some(&current) if current.node == wanted.node && current != wanted => {
                self.shard_move = Some(wanted);
                current
            }
            _ => wanted,
        }
    }

    /// Returns whether the planned move to another shard must wait for the leader's report that its log is committed.
    /// A sole replica acknowledges its appends even while its log closes.
    pub(super) fn shard_move_awaits_leader(&self, image: &Image) -> bool {
        self.shard_move.is_some_and(|to| to.node == self.leader)
            && self.replicas.len() > 1
            && self.needs_handover(image)
    }

    /// Makes the planned move to another shard, if there is one.
    pub(super) fn finish_shard_move(&mut self) {
        if let Some(to) = self.shard_move.take() {
            self.set_replica(to);
        }
    }

    /// Puts the replica of `to`'s node on `to`'s shard.
    pub(super) fn set_replica(&mut self, to: Replica) {
        let on_node = self.replicas.iter_mut().filter(|replica| replica.node == to.node);
        on_node.for_each(|replica| *replica = to);
    }

    /// Ends the reassignment in progress by dropping the replicas on the `removed` nodes.
    pub(super) fn end_reassignment(&mut self, removed: &[NodeId]) {
        for &node in removed {
            self.remove_from_isr_and_elr(node);
        }
        self.replicas.retain(|replica| !removed.contains(&replica.node));
        self.adding_replicas.clear();
        self.removing_replicas.clear();
    }

    /// Removes the replicas that the reassignment in progress has added, unless only they have all the committed
    /// records.
    fn cancel_reassignment(&mut self, image: &Image) -> Result<(), ApiError> {
        if !self.is_reassigning() {
            return Err(
                ErrorCode::NO_REASSIGNMENT_IN_PROGRESS.because("the partition is not being reassigned")
            );
        }
        let added = self.adding_replicas.clone();
        let electable = [&self.isr[..], &self.elr].concat();
        let most_complete = if electable.is_empty() {
            &self.last_known_elr
        } else {
            &electable
        };
        if !most_complete.is_empty() && most_complete.iter().all(|node| added.contains(node)) {
            let reason = "only the new replicas have all the records, so they cannot be dropped";
            return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason));
        }
        if added.contains(&self.leader) && self.needs_handover(image) {
            // The leader is one of the new replicas, and dropping it at once could lose `acks=1` records. So the
            // partition is reassigned back to the old replicas, which finishes only after the leader has handed over.
            self.reassign(
                self.replicas
                    .iter()
                    .copied()
                    .filter(|replica| !added.contains(&replica.node))
                    .collect(),
            );
        } else {
            self.end_reassignment(&added);
            self.shard_move = None;
            self.successors.clear();
        }
        Ok(())
    }
}
