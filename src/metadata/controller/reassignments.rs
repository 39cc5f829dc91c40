//! Decides AlterPartitionReassignments. The new replicas are added first, and the old ones are removed once the new
//! ones are in the ISR. A replica that only moves to another shard of its node moves at once.

use super::{Operation, Proposal, placement};
use crate::metadata::{Image, Partition, Replica};
use crate::protocol::ids::{NodeId, PartitionIndex};
use crate::protocol::wire::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ApiError, ErrorCode,
    PartitionToReassign, ReassignedPartition, ReassignedTopic,
};

impl Operation for AlterPartitionReassignmentsRequest {
    type Reply = AlterPartitionReassignmentsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterPartitionReassignmentsResponse {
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
        self.replicas
            .retain(|replica| target.iter().all(|kept| kept.node != replica.node));
        self.removing_replicas = self.replicas.iter().map(|replica| replica.node).collect();
        self.replicas.splice(..0, target);
        self.successors.clear();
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
            self.successors.clear();
        }
        Ok(())
    }
}
