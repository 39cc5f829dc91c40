//! The ACLs that the APIs for topics need. A topic that is given by name is authorized before it is looked up, so that
//! a denied client cannot tell whether the topic exists.

use super::{Authorize, DENIED, Filtered, authorize_each_item, pass_unfiltered, remove_denied};
use crate::broker::session::Authorizer;
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::Topic;

// The handlers of these APIs authorize each topic as they look it up, as Produce and Fetch do.
pass_unfiltered!(
    MetadataRequest,
    DescribeTopicPartitionsRequest,
    ShareAcknowledgeRequest
);

authorize_each_item!(
    ListOffsetsRequest: topics => topics,
    |authorizer, topic| authorizer.authorize(Describe, Topic, &topic.name),
    |error_code| {
        let deny = |partition_index| ListedPartition { partition_index, error_code, ..Default::default() };
        let partitions = topic.partitions.iter().map(|partition| deny(partition.partition_index)).collect();
        ListedTopic { name: topic.name, partitions }
    }
);
authorize_each_item!(
    OffsetForLeaderEpochRequest: topics => topics,
    |authorizer, topic| {
        if authorizer.is_allowed_on_cluster(ClusterAction) {
            Ok(())
        } else {
            authorizer.authorize(Describe, Topic, &topic.topic)
        }
    },
    |error_code| {
        let deny = |partition| EpochEnd { partition, error_code, ..Default::default() };
        let partitions = topic.partitions.iter().map(|partition| deny(partition.partition)).collect();
        EpochEndTopic { topic: topic.topic, partitions }
    }
);
authorize_each_item!(
    DeleteRecordsRequest: topics => topics,
    |authorizer, topic| authorizer.authorize(Delete, Topic, &topic.name),
    |error_code| {
        let deny = |partition_index| TrimmedPartition { partition_index, low_watermark: Offset::NONE, error_code };
        let partitions = topic.partitions.iter().map(|partition| deny(partition.partition_index)).collect();
        TrimmedTopic { name: topic.name, partitions }
    }
);
authorize_each_item!(
    DescribeProducersRequest: topics => topics,
    |authorizer, topic| authorizer.authorize(Read, Topic, &topic.name),
    |error_code| {
        let deny = |partition_index| ProducersOfPartition { partition_index, error_code, ..Default::default() };
        let partitions = topic.partition_indexes.into_iter().map(deny).collect();
        ProducersOfTopic { name: topic.name, partitions }
    }
);
authorize_each_item!(
    CreatePartitionsRequest: topics => results,
    |authorizer, topic| authorizer.authorize(Alter, Topic, &topic.name),
    |error_code| GrownTopic { name: topic.name, error_code, error_message: Some(DENIED.to_owned()) }
);

impl Authorize for CreateTopicsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let deny = |topic: NewTopic, error_code| CreatedTopic {
            name: topic.name,
            error_code,
            error_message: Some(DENIED.to_owned()),
            ..Default::default()
        };
        let topics = remove_denied(
            &mut self.topics,
            |topic| authorizer.authorize_topic_creation(&topic.name),
            deny,
        );
        Ok(CreateTopicsResponse {
            throttle_time_ms: 0,
            topics,
        })
    }

    /// Hides the settings of each created topic on which the client lacks `DescribeConfigs`, and adds the denied
    /// topics.
    fn filter_response(
        response: &mut CreateTopicsResponse,
        denied: CreateTopicsResponse,
        authorizer: &Authorizer<'_>,
    ) {
        let created = response
            .topics
            .iter_mut()
            .filter(|topic| !topic.error_code.is_error());
        for topic in created.filter(|topic| !authorizer.is_allowed(DescribeConfigs, Topic, &topic.name)) {
            *topic = CreatedTopic {
                name: std::mem::take(&mut topic.name),
                topic_id: topic.topic_id,
                topic_config_error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                ..Default::default()
            };
        }
        response.topics.extend(denied.topics);
    }
}

impl Authorize for DeleteTopicsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        self.merge_topic_names();
        let check = |topic: &TopicToDelete| match &topic.name {
            _ if authorizer.is_allowed_on_cluster(Delete) => Ok(()),
            Some(name) if topic.topic_id == Uuid::NONE => {
                authorizer.authorize(Describe, Topic, name)?;
                // A client that may describe the topic is allowed to learn that it does not exist.
                if !authorizer.topic_exists(name) && !authorizer.is_allowed(Delete, Topic, name) {
                    return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
                }
                authorizer.authorize(Delete, Topic, name)
            }
            None if topic.topic_id != Uuid::NONE => {
                authorizer.authorize_on_topic(Delete, "", Some(topic.topic_id))
            }
            _ => Err(ErrorCode::INVALID_REQUEST),
        };
        let deny = |TopicToDelete { name, topic_id }, error_code| {
            // The response names a topic that was given by id only if the client may describe it.
            let visible = || {
                authorizer
                    .topic_name(topic_id)
                    .filter(|name| authorizer.may_describe_topic(name))
            };
            let name = name.or_else(|| Some(visible()?.to_string()));
            DeletedTopic {
                name,
                topic_id,
                error_code,
                error_message: None,
            }
        };
        Ok(DeleteTopicsResponse {
            throttle_time_ms: 0,
            responses: remove_denied(&mut self.topics, check, deny),
        })
    }

    fn filter_response(
        response: &mut DeleteTopicsResponse,
        denied: DeleteTopicsResponse,
        _: &Authorizer<'_>,
    ) {
        response.responses.extend(denied.responses);
    }
}
