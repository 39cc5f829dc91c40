//! Decides CreatePartitions.

use std::collections::BTreeSet;

use super::cordons::mention_cordoned;
use super::internal_topics::check_not_internal;
use super::placement::check_new_assignments;
use super::{Operation, Placement, Proposal};
use crate::protocol::wire::{
    ApiError, CreatePartitionsRequest, CreatePartitionsResponse, ErrorCode, GrownTopic, TopicToGrow,
};
use crate::util::lists::repeated;

impl Operation for CreatePartitionsRequest {
    type Reply = CreatePartitionsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> CreatePartitionsResponse {
        let mut placement = Placement::new(proposal);
        let duplicates = repeated(self.topics.iter().map(|topic| &topic.name));
        let mut answered = BTreeSet::new();
        let results = self
            .topics
            .iter()
            .filter(|topic| answered.insert(&topic.name))
            .map(|topic| {
                let error = if duplicates.contains(&topic.name) {
                    Some(ErrorCode::INVALID_REQUEST.because("the request names this topic more than once"))
                } else {
                    grow(topic, proposal, &mut placement).err()
                };
                let (error_code, error_message) = ApiError::parts(error);
                GrownTopic {
                    name: topic.name.clone(),
                    error_code,
                    error_message,
                }
            });
        let results = results.collect();
        if self.validate_only {
            proposal.records.clear();
        }
        CreatePartitionsResponse {
            throttle_time_ms: 0,
            results,
        }
    }
}

/// Grows one topic to the requested number of partitions, with the replication factor of its first partition.
fn grow(
    request: &TopicToGrow,
    proposal: &mut Proposal<'_>,
    placement: &mut Placement,
) -> Result<(), ApiError> {
    let Some(topic) = proposal.draft.topics.get(request.name.as_str()).cloned() else {
        return Err(
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic '{}'", request.name))
        );
    };
    check_not_internal(&topic, "add partitions")?;
    let existing = topic.partitions.len();
    let factor = topic.partitions[0].target_replicas().count();
    let count = usize::try_from(request.count)
        .unwrap_or(0)
        .saturating_sub(existing);
    if count == 0 {
        let reason = format!(
            "the topic already has {existing} partition(s), so {} would add none",
            request.count
        );
        return Err(ErrorCode::INVALID_PARTITIONS.because(reason));
    }
    let requested_assignments = match &request.assignments {
        Some(assigned) if assigned.len() != count => {
            let reason = format!(
                "{count} new partition(s) need as many assignments, not {}",
                assigned.len()
            );
            return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason));
        }
        Some(assigned) => Some(check_new_assignments(
            &proposal.draft,
            assigned.iter().map(|new| &new.broker_ids),
            factor,
        )?),
        None if factor > placement.node_count() => {
            let reason = format!(
                "the topic's replication factor is {factor}, and only {} node(s) can take replicas{}",
                placement.node_count(),
                mention_cordoned(&proposal.draft)
            );
            return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(reason));
        }
        None => None,
    };
    placement.reserve_partitions(proposal, existing, count)?;
    let assignments =
        requested_assignments.unwrap_or_else(|| placement.place_partitions(&topic.partitions, count, factor));
    proposal.add_partitions(&topic, assignments);
    Ok(())
}
