//! Decides ElectLeaders.

use super::{Operation, Proposal};
use crate::metadata::{Image, Partition};
use crate::protocol::wire::election_type::{PREFERRED, UNCLEAN};
use crate::protocol::wire::{
    ApiError, ElectLeadersRequest, ElectLeadersResponse, ElectedPartition, ElectedTopic, ErrorCode,
    TopicToElect,
};

impl Operation for ElectLeadersRequest {
    type Reply = ElectLeadersResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> ElectLeadersResponse {
        let kind = self.election_type;
        if ![PREFERRED, UNCLEAN].contains(&kind) {
            return ElectLeadersResponse { error_code: ErrorCode::INVALID_REQUEST, ..Default::default() };
        }
        let wanted = self.topic_partitions.unwrap_or_else(|| {
            let topics = proposal.draft.topics.values().map(|topic| {
                let needy = (0..).zip(&topic.partitions).filter(|(_, partition)| is_needed(kind, partition));
                TopicToElect {
                    topic: topic.name.to_string(),
                    partitions: needy.map(|(index, _)| index).collect(),
                    resume_at: Vec::new(),
                }
            });
            topics.filter(|topic| !topic.partitions.is_empty()).collect()
        });
        let results = wanted.into_iter().map(|TopicToElect { topic, partitions, resume_at }| {
            let results = partitions.into_iter().enumerate().map(|(place, partition_id)| {
                let elected = proposal.change_named(&topic, partition_id, |partition, image| match resume_at
                    .get(place)
                    .filter(|_| kind == UNCLEAN)
                {
                    Some(&offset) => {
                        partition.accept_loss(image, offset).then_some(()).ok_or_else(none_is_up)
                    }
                    None => elect(kind, partition, image),
                });
                let (error_code, error_message) = ApiError::parts(elected.err());
                ElectedPartition { partition_id, error_code, error_message }
            });
            ElectedTopic { partition_result: results.collect(), topic }
        });
        ElectLeadersResponse { replica_election_results: results.collect(), ..Default::default() }
    }
}

fn is_needed(kind: i8, partition: &Partition) -> bool {
    if kind == PREFERRED { partition.leader != partition.replicas[0].node } else { !partition.has_leader() }
}

fn elect(kind: i8, partition: &mut Partition, image: &Image) -> Result<(), ApiError> {
    if !is_needed(kind, partition) {
        return Err(ErrorCode::ELECTION_NOT_NEEDED.into());
    }
    if kind == PREFERRED {
        let refusal = || {
            ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE
                .because("the preferred replica is not in sync, or is damaged")
        };
        return partition.elect_preferred(image).then_some(()).ok_or_else(refusal);
    }
    partition.elect_unclean(image);
    partition.has_leader().then_some(()).ok_or_else(none_is_up)
}

fn none_is_up() -> ApiError {
    ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE.because("no replica of the partition is up")
}
