//! Decides AlterPartitionReassignments. New replicas are added first, and the old ones go once those
//! are in sync. A replica that only changes shard moves at once.

use super::{Operation, Proposal, placement};
use crate::metadata::{Image, Partition, Replica};
use crate::protocol::wire::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ApiError, ErrorCode,
    PartitionToReassign, ReassignedPartition, ReassignedTopic,
};

impl Operation for AlterPartitionReassignmentsRequest {
    type Reply = AlterPartitionReassignmentsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterPartitionReassignmentsResponse {
        let allow_replication_factor_change = self.allow_replication_factor_change;
        let responses = self.topics.into_iter().map(|wanted| {
            let partitions = wanted.partitions.iter().map(|partition| {
                let altered =
                    proposal.change_named(&wanted.name, partition.partition_index, |state, image| {
                        alter(partition, allow_replication_factor_change, state, image)
                    });
                let (error_code, error_message) = ApiError::parts(altered.err());
                ReassignedPartition { partition_index: partition.partition_index, error_code, error_message }
            });
            ReassignedTopic { partitions: partitions.collect(), name: wanted.name }
        });
        AlterPartitionReassignmentsResponse {
            allow_replication_factor_change,
            responses: responses.collect(),
            ..Default::default()
        }
    }
}

fn alter(
    wanted: &PartitionToReassign,
    may_change_factor: bool,
    partition: &mut Partition,
    image: &Image,
) -> Result<(), ApiError> {
    let Some(brokers) = &wanted.replicas else { return partition.cancel_reassignment(image) };
    let target = placement::chosen(image, brokers)?;
    let factor = partition.target().count();
    if !may_change_factor && target.len() != factor {
        let reason = format!("the replication factor would change from {factor} to {}", target.len());
        return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(reason));
    }
    partition.reassign(target);
    Ok(())
}

impl Partition {
    pub(super) fn reassign(&mut self, target: Vec<Replica>) {
        let new: Vec<_> =
            target.iter().map(|it| it.node).filter(|&node| !self.has_replica_on(node)).collect();
        self.adding.extend(new);
        self.replicas.retain(|replica| target.iter().all(|kept| kept.node != replica.node));
        self.removing = self.replicas.iter().map(|replica| replica.node).collect();
        self.replicas.splice(..0, target);
        self.successors.clear();
    }

    fn cancel_reassignment(&mut self, image: &Image) -> Result<(), ApiError> {
        if !self.is_moving() {
            return Err(
                ErrorCode::NO_REASSIGNMENT_IN_PROGRESS.because("the partition is not being reassigned")
            );
        }
        let added = self.adding.clone();
        let trusted = [&self.in_sync[..], &self.eligible].concat();
        let complete = if trusted.is_empty() { &self.last_known } else { &trusted };
        if !complete.is_empty() && complete.iter().all(|node| added.contains(node)) {
            let reason = "only the new replicas have all the records, so they cannot be dropped";
            return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason));
        }
        if added.contains(&self.leader) && self.needs_handover(image) {
            // A move back to the old replicas ends only after the leader has handed over.
            self.reassign(self.replicas.iter().copied().filter(|it| !added.contains(&it.node)).collect());
        } else {
            self.end_reassignment(&added);
            self.successors.clear();
        }
        Ok(())
    }
}
