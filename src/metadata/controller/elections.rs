//! Decides ElectLeaders. [`super::leader_election`] has the rules by which a leader is chosen.

use super::{Operation, Proposal};
use crate::metadata::{Image, Partition};
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::election_type::{PREFERRED, UNCLEAN};
use crate::protocol::wire::{
    ApiError, ElectLeadersRequest, ElectLeadersResponse, ElectedPartition, ElectedTopic, ErrorCode,
    TopicToElect,
};

impl Operation for ElectLeadersRequest {
    type Reply = ElectLeadersResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> ElectLeadersResponse {
        let election_type = self.election_type;
        if ![PREFERRED, UNCLEAN].contains(&election_type) {
            return ElectLeadersResponse {
                error_code: ErrorCode::INVALID_REQUEST,
                ..Default::default()
            };
        }
        let topics = self
            .topic_partitions
            .unwrap_or_else(|| all_needing_election(election_type, &proposal.draft));
        let results = topics
            .into_iter()
            .map(|topic| elect_in_topic(election_type, topic, proposal));
        ElectLeadersResponse {
            replica_election_results: results.collect(),
            ..Default::default()
        }
    }
}

/// Returns the partitions that a request means when it names none.
fn all_needing_election(election_type: i8, image: &Image) -> Vec<TopicToElect> {
    let topics = image.topics.values().map(|topic| {
        let partitions = (0..)
            .zip(&topic.partitions)
            .filter(|(_, partition)| needs_election(election_type, partition));
        TopicToElect {
            topic: topic.name.to_string(),
            partitions: partitions.map(|(index, _)| index).collect(),
            resume_at: Vec::new(),
        }
    });
    topics.filter(|topic| !topic.partitions.is_empty()).collect()
}

/// Runs the elections that the request names in one topic. `raudal cluster accept-loss` adds an offset to resume at for
/// each partition, which makes an unclean election accept a loss even if the partition has a leader.
fn elect_in_topic(election_type: i8, requested: TopicToElect, proposal: &mut Proposal<'_>) -> ElectedTopic {
    let TopicToElect {
        topic,
        partitions,
        resume_at,
    } = requested;
    let results = partitions
        .into_iter()
        .enumerate()
        .map(|(position, partition_id)| {
            let resume_at = resume_at.get(position).filter(|_| election_type == UNCLEAN);
            let elected =
                proposal.change_named_partition(&topic, PartitionIndex(partition_id), |partition, image| {
                    match resume_at {
                        Some(&offset) => partition
                            .accept_loss(image, offset)
                            .then_some(())
                            .ok_or_else(no_live_replica),
                        None => elect(election_type, partition, image),
                    }
                });
            let (error_code, error_message) = ApiError::parts(elected.err());
            ElectedPartition {
                partition_id,
                error_code,
                error_message,
            }
        });
    ElectedTopic {
        partition_result: results.collect(),
        topic,
    }
}

fn needs_election(election_type: i8, partition: &Partition) -> bool {
    if election_type == PREFERRED {
        partition.leader != partition.replicas[0].node
    } else {
        !partition.has_leader()
    }
}

fn elect(election_type: i8, partition: &mut Partition, image: &Image) -> Result<(), ApiError> {
    if !needs_election(election_type, partition) {
        return Err(ErrorCode::ELECTION_NOT_NEEDED.into());
    }
    if election_type == PREFERRED {
        if !partition.elect_preferred(image) {
            let reason = "the preferred replica is not in sync, or is damaged";
            return Err(ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE.because(reason));
        }
        return Ok(());
    }
    partition.elect_unclean(image);
    if partition.has_leader() {
        Ok(())
    } else {
        Err(no_live_replica())
    }
}

fn no_live_replica() -> ApiError {
    ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE.because("no replica of the partition is up")
}
