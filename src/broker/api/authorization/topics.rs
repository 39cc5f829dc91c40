//! The rules of the APIs about topics. A client that may not describe a topic cannot tell whether it exists.

use super::{DENIED, Rule, Screened, each, sift, unscreened};
use crate::broker::session::Rights;
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::Topic;

// These check as they look topics up, as Produce and Fetch do.
unscreened!(MetadataRequest, DescribeTopicPartitionsRequest);

each!(
    ListOffsetsRequest: topics => topics,
    |rights, it| rights.need(Describe, Topic, &it.name),
    |error_code| {
        let refuse = |partition_index| ListedPartition { partition_index, error_code, ..Default::default() };
        ListedTopic { partitions: it.partitions.iter().map(|it| refuse(it.partition_index)).collect(), name: it.name }
    }
);
each!(
    OffsetForLeaderEpochRequest: topics => topics,
    |rights, it| if rights.may_on_cluster(ClusterAction) { Ok(()) } else { rights.need(Describe, Topic, &it.topic) },
    |error_code| {
        let refuse = |partition| EpochEnd { partition, error_code, ..Default::default() };
        EpochEndTopic { partitions: it.partitions.iter().map(|it| refuse(it.partition)).collect(), topic: it.topic }
    }
);
each!(
    DeleteRecordsRequest: topics => topics,
    |rights, it| rights.need(Delete, Topic, &it.name),
    |error_code| {
        let refuse = |partition_index| TrimmedPartition { partition_index, low_watermark: Offset::NONE, error_code };
        TrimmedTopic { partitions: it.partitions.iter().map(|it| refuse(it.partition_index)).collect(), name: it.name }
    }
);
each!(
    DescribeProducersRequest: topics => topics,
    |rights, it| rights.need(Read, Topic, &it.name),
    |error_code| {
        let refuse = |partition_index| ProducersOfPartition { partition_index, error_code, ..Default::default() };
        ProducersOfTopic { partitions: it.partition_indexes.into_iter().map(refuse).collect(), name: it.name }
    }
);
each!(
    CreatePartitionsRequest: topics => results,
    |rights, it| rights.need(Alter, Topic, &it.name),
    |error_code| GrownTopic { name: it.name, error_code, error_message: Some(DENIED.to_owned()) }
);

impl Rights<'_> {
    pub fn need_to_create(&self, topic: &str) -> Result<(), ErrorCode> {
        if self.may_on_cluster(Create) { Ok(()) } else { self.need(Create, Topic, topic) }
    }
}

impl Rule for CreateTopicsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        let refuse = |it: NewTopic, error_code| CreatedTopic {
            name: it.name,
            error_code,
            error_message: Some(DENIED.to_owned()),
            ..Default::default()
        };
        let topics = sift(&mut self.topics, |it| rights.need_to_create(&it.name), refuse);
        Ok(CreateTopicsResponse { throttle_time_ms: 0, topics })
    }

    fn finish(response: &mut CreateTopicsResponse, refused: CreateTopicsResponse, rights: &Rights<'_>) {
        let created = response.topics.iter_mut().filter(|it| !it.error_code.is_error());
        for topic in created.filter(|it| !rights.may(DescribeConfigs, Topic, &it.name)) {
            *topic = CreatedTopic {
                name: std::mem::take(&mut topic.name),
                topic_id: topic.topic_id,
                topic_config_error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                ..Default::default()
            };
        }
        response.topics.extend(refused.topics);
    }
}

impl Rule for DeleteTopicsRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        self.name_topics_in_one_way();
        let check = |it: &TopicToDelete| match &it.name {
            _ if rights.may_on_cluster(Delete) => Ok(()),
            Some(name) if it.topic_id == Uuid::NONE => {
                rights.need(Describe, Topic, name)?;
                let exists = rights.has_topic(name) || rights.may(Delete, Topic, name);
                if exists {
                    rights.need(Delete, Topic, name)
                } else {
                    Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
                }
            }
            None if it.topic_id != Uuid::NONE => rights.need_on_topic(Delete, "", Some(it.topic_id)),
            _ => Err(ErrorCode::INVALID_REQUEST),
        };
        let refuse = |TopicToDelete { name, topic_id }, error_code| {
            let visible = || rights.name_of(topic_id).filter(|name| rights.may_see_topic(name));
            let name = name.or_else(|| Some(visible()?.to_string()));
            DeletedTopic { name, topic_id, error_code, error_message: None }
        };
        Ok(DeleteTopicsResponse { throttle_time_ms: 0, responses: sift(&mut self.topics, check, refuse) })
    }

    fn finish(response: &mut DeleteTopicsResponse, refused: DeleteTopicsResponse, _: &Rights<'_>) {
        response.responses.extend(refused.responses);
    }
}
