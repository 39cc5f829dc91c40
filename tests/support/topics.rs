//! Creates, describes and deletes topics.

use std::sync::atomic::{AtomicU32, Ordering};

use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;

use super::{Connection, Node};

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
}

impl Topic {
    /// Returns a topic that does not exist on any broker.
    pub fn unknown() -> Self {
        Self {
            name: fresh_name(),
            id: Uuid([7; 16]),
        }
    }
}

/// Returns a new topic name, which sorts after all the earlier ones.
pub fn fresh_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("topic-{:04}", COUNT.fetch_add(1, Ordering::Relaxed))
}

pub fn new_topic(num_partitions: i32, configs: &[(&str, &str)]) -> NewTopic {
    let config = |&(name, value): &(&str, &str)| NewTopicConfig {
        name: name.into(),
        value: Some(value.into()),
    };
    let configs = configs.iter().map(config).collect();
    NewTopic {
        name: fresh_name(),
        num_partitions,
        replication_factor: 1,
        configs,
        ..Default::default()
    }
}

pub fn metadata_request(name: &str, allow_auto_topic_creation: bool) -> MetadataRequest {
    let topics = Some(vec![MetadataRequestTopic {
        name: Some(name.into()),
        ..Default::default()
    }]);
    MetadataRequest {
        topics,
        allow_auto_topic_creation,
        ..Default::default()
    }
}

impl Connection {
    pub fn create(&mut self, topic: NewTopic) -> CreatedTopic {
        self.call(&CreateTopicsRequest {
            topics: vec![topic],
            ..Default::default()
        })
        .topics
        .remove(0)
    }

    /// Sends a CreatePartitions request, and returns its error code.
    pub fn grow(&mut self, topic: TopicToGrow, validate_only: bool) -> ErrorCode {
        let request = CreatePartitionsRequest {
            topics: vec![topic],
            timeout_ms: 30_000,
            validate_only,
        };
        self.call(&request).results[0].error_code
    }

    /// Deletes a topic by its name or by its id.
    pub fn delete(&mut self, name: Option<&str>, topic_id: Uuid) -> DeletedTopic {
        let topics = vec![TopicToDelete {
            name: name.map(Into::into),
            topic_id,
        }];
        self.call(&DeleteTopicsRequest {
            topics,
            timeout_ms: 30_000,
            ..Default::default()
        })
        .responses
        .remove(0)
    }

    /// Returns a topic's metadata, with its partitions sorted by index.
    pub fn describe(&mut self, name: &str) -> MetadataTopic {
        let mut topic = self.call(&metadata_request(name, false)).topics.remove(0);
        topic
            .partitions
            .sort_by_key(|partition| partition.partition_index);
        topic
    }
}

impl Node {
    #[track_caller]
    pub fn topic(&self, partitions: i32, configs: &[(&str, &str)]) -> Topic {
        let created = self.connect().create(new_topic(partitions, configs));
        assert_eq!(created.error_code, ErrorCode::NONE, "{:?}", created.error_message);
        Topic {
            name: created.name,
            id: created.topic_id,
        }
    }
}
