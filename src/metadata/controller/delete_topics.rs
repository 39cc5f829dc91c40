//! Decides DeleteTopics.

use std::collections::BTreeSet;

use super::internal_topics::check_not_internal;
use super::{Operation, Proposal};
use crate::config::is_tiered;
use crate::metadata::{RemoteDeletion, TopicDeletion};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{ApiError, DeleteTopicsRequest, DeleteTopicsResponse, DeletedTopic, ErrorCode};
use crate::util::lists::repeated;

impl Operation for DeleteTopicsRequest {
    type Reply = DeleteTopicsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> DeleteTopicsResponse {
        let requested = self
            .topics
            .iter()
            .map(|topic| (topic.name.as_deref(), topic.topic_id));
        let duplicates = repeated(requested.clone());
        let mut answered = BTreeSet::new();
        let responses = requested
            .filter(|requested| answered.insert(*requested))
            .map(|(name, id)| {
                let deleted = if duplicates.contains(&(name, id)) {
                    Err(ErrorCode::INVALID_REQUEST.because("the request names this topic more than once"))
                } else {
                    delete(name, id, proposal)
                };
                deleted.unwrap_or_else(|error| DeletedTopic {
                    name: name.map(str::to_owned),
                    topic_id: id,
                    error_code: error.code,
                    error_message: Some(error.reason),
                })
            });
        DeleteTopicsResponse {
            throttle_time_ms: 0,
            responses: responses.collect(),
        }
    }
}

/// Deletes one topic, which the request must identify by either its name or its id.
fn delete(name: Option<&str>, id: Uuid, proposal: &mut Proposal<'_>) -> Result<DeletedTopic, ApiError> {
    if !proposal.settings.delete_topics {
        return Err(ErrorCode::TOPIC_DELETION_DISABLED.because("delete.topic.enable is false"));
    }
    let topic = match (name, id != Uuid::NONE) {
        (Some(name), false) => (proposal.draft.topics.get(name)).ok_or_else(|| {
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic '{name}'"))
        }),
        (None, true) => (proposal.draft.topic_by_id(id))
            .ok_or_else(|| ErrorCode::UNKNOWN_TOPIC_ID.because(format!("no topic has the id {id}"))),
        _ => Err(ErrorCode::INVALID_REQUEST.because("give either a topic's name or its id")),
    }?;
    check_not_internal(topic, "delete it")?;
    let deleted = DeletedTopic {
        name: Some(topic.name.to_string()),
        topic_id: topic.id,
        ..Default::default()
    };
    let may_have_objects = is_tiered(&topic.overrides)
        || topic
            .partitions
            .iter()
            .any(|partition| partition.tiered.is_some());
    proposal.add(TopicDeletion { id: deleted.topic_id });
    if may_have_objects {
        proposal.add(RemoteDeletion {
            topic_id: deleted.topic_id,
            is_finished: false,
        });
    }
    Ok(deleted)
}
