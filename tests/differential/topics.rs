//! Requests about the cluster, its topics and their settings.

use raudal::protocol::ids::{BrokerId, Uuid};
use raudal::protocol::wire::*;

use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("ApiVersions", api_versions),
    ("Metadata", metadata),
    ("Metadata", metadata),
    ("DescribeCluster", describe_cluster),
    ("DescribeQuorum", describe_quorum),
    ("DescribeTopicPartitions", describe_topic_partitions),
    ("CreateTopics", create_topics),
    ("CreateTopics", create_topics),
    ("CreateTopics", create_topics),
    ("DeleteTopics", delete_topics),
    ("CreatePartitions", create_partitions),
    ("DescribeConfigs", describe_configs),
    ("DescribeConfigs", describe_configs),
    ("AlterConfigs", alter_configs),
    ("IncrementalAlterConfigs", change_configs),
    ("IncrementalAlterConfigs", change_configs),
    ("ElectLeaders", elect_leaders),
    ("UnregisterBroker", unregister_broker),
    ("AlterPartitionReassignments", reassign),
    ("ListPartitionReassignments", list_reassignments),
];

const TIMEOUT_MS: i32 = 30_000;
const SETTINGS: [(&str, &str); 6] = [
    ("retention.ms", "900000000"),
    ("cleanup.policy", "compact"),
    ("cleanup.policy", "delete"),
    ("compression.type", "lz4"),
    ("min.cleanable.dirty.ratio", "0.25"),
    ("segment.bytes", "2000000"),
];
const BAD_SETTINGS: [(&str, &str); 6] = [
    ("retention.ms", "soon"),
    ("retention.ms", "-2"),
    ("cleanup.policy", "shred"),
    ("min.cleanable.dirty.ratio", "1.5"),
    ("segment.bytes", "1000"),
    ("no.such.setting", "1"),
];

impl World {
    fn topic(&mut self) -> String {
        let short = self.pick(&["a", "b", "c", "c"]);
        self.mostly(
            self.name(short),
            &[
                self.name("not valid"),
                self.name(&"x".repeat(250)),
                String::new(),
                "..".into(),
            ],
        )
    }

    /// Returns one topic name, or two that may be the same.
    fn topics(&mut self) -> Vec<String> {
        (0..self.pick(&[1, 1, 2])).map(|_| self.topic()).collect()
    }

    fn setting(&mut self) -> NewTopicConfig {
        let valid = self.pick(&SETTINGS);
        let (name, value) = self.mostly(valid, &BAD_SETTINGS);
        NewTopicConfig {
            name: name.into(),
            value: self.mostly(Some(value.into()), &[None]),
        }
    }

    fn replicas(&mut self) -> Vec<BrokerId> {
        self.mostly(&[1][..], &[&[], &[7], &[1, 1], &[-1]])
            .iter()
            .map(|&id| BrokerId(id))
            .collect()
    }

    fn only_validates(&mut self) -> bool {
        self.random.u8(..5) == 0
    }
}

fn api_versions(w: &mut World) {
    let client_software_name = w.mostly("test", &["", "not valid"]).into();
    w.call(&ApiVersionsRequest {
        client_software_name,
        client_software_version: "1".into(),
        ..Default::default()
    });
}

fn metadata(w: &mut World) {
    let version = w.version::<MetadataRequest>();
    let by_id = version >= 12 && w.random.bool();
    let wanted = w.topics().into_iter().map(|name| match by_id {
        true => MetadataRequestTopic {
            topic_id: w.topic_ids.get(&name).copied().unwrap_or(Uuid([7; 16])),
            name: None,
        },
        false => MetadataRequestTopic {
            topic_id: Uuid::NONE,
            name: Some(name),
        },
    });
    let request = MetadataRequest {
        topics: Some(wanted.collect()).filter(|_| version == 0 || w.random.u8(..4) > 0),
        allow_auto_topic_creation: w.random.bool(),
        include_cluster_authorized_operations: w.random.bool(),
        include_topic_authorized_operations: w.random.bool(),
    };
    w.call_in(version, &request, &[]);
}

fn describe_cluster(w: &mut World) {
    let request = DescribeClusterRequest {
        include_cluster_authorized_operations: w.random.bool(),
        endpoint_type: w.pick(&[1, 1, 2, 9]),
        include_fenced_brokers: w.random.bool(),
    };
    w.call(&request);
}

fn describe_quorum(w: &mut World) {
    let partitions = vec![QuorumPartition {
        partition_index: w.pick(&[0, 0, 1]),
    }];
    let topic_name = w.mostly(METADATA_TOPIC, &["other"]).into();
    w.call(&DescribeQuorumRequest {
        topics: vec![QuorumTopic {
            topic_name,
            partitions,
        }],
    });
}

fn describe_topic_partitions(w: &mut World) {
    let names = w.topics();
    let cursor = Cursor {
        topic_name: w.mostly(names[0].clone(), &[w.name("other")]),
        partition_index: w.pick(&[0, 1, 9, -1]),
    };
    let request = DescribeTopicPartitionsRequest {
        topics: names.into_iter().map(|name| TopicToDescribe { name }).collect(),
        response_partition_limit: w.pick(&[2000, 2000, 1, 2, 0]),
        cursor: w.pick(&[None, None, Some(cursor)]),
    };
    w.call(&request);
}

fn create_topics(w: &mut World) {
    let topics = w.topics().into_iter().map(|name| {
        let configs = (0..w.random.usize(..2)).map(|_| w.setting()).collect();
        if w.random.u8(..4) == 0 {
            let assignments = vec![ReplicaAssignment {
                partition_index: w.mostly(0, &[1, -1]),
                broker_ids: w.replicas(),
            }];
            let (num_partitions, replication_factor) = w.mostly((-1, -1), &[(1, -1), (-1, 1)]);
            return NewTopic {
                name,
                num_partitions,
                replication_factor,
                assignments,
                configs,
            };
        }
        let valid = w.pick(&[(-1, -1), (1, 1), (2, -1)]);
        let (num_partitions, replication_factor) =
            w.mostly(valid, &[(0, 1), (-2, 1), (1, 0), (1, 2), (1, -2)]);
        NewTopic {
            name,
            num_partitions,
            replication_factor,
            assignments: Vec::new(),
            configs,
        }
    });
    let request = CreateTopicsRequest {
        topics: topics.collect(),
        timeout_ms: TIMEOUT_MS,
        validate_only: w.only_validates(),
    };
    w.change(&request);
}

fn delete_topics(w: &mut World) {
    let topic_names = w.topics();
    let by_id = w.random.bool();
    let topics = topic_names.iter().map(|name| {
        let id = w.topic_ids.get(name).copied().unwrap_or(Uuid([7; 16]));
        let valid = if by_id {
            (None, id)
        } else {
            (Some(name.clone()), Uuid::NONE)
        };
        let (name, topic_id) = w.mostly(valid, &[(None, Uuid::NONE), (Some(name.clone()), id)]);
        TopicToDelete { name, topic_id }
    });
    let request = DeleteTopicsRequest {
        topics: topics.collect(),
        topic_names,
        timeout_ms: TIMEOUT_MS,
    };
    w.change(&request);
}

fn create_partitions(w: &mut World) {
    let topics = w.topics().into_iter().map(|name| {
        let assignments = Some(vec![NewPartition {
            broker_ids: w.replicas(),
        }])
        .filter(|_| w.random.bool());
        TopicToGrow {
            name,
            count: w.random.i32(0..5),
            assignments,
        }
    });
    let request = CreatePartitionsRequest {
        topics: topics.collect(),
        timeout_ms: TIMEOUT_MS,
        validate_only: w.only_validates(),
    };
    w.change(&request);
}

fn describe_configs(w: &mut World) {
    let faulty = [
        (resource_type::BROKER, "7".into()),
        (resource_type::BROKER, "one".into()),
    ];
    let valid = [
        (resource_type::TOPIC, w.topic()),
        (resource_type::TOPIC, w.topic()),
        (resource_type::BROKER, "1".into()),
    ];
    let valid = w.pick(&valid);
    let (resource_type, resource_name) = w.mostly(valid, &faulty);
    let keys = SETTINGS
        .iter()
        .chain(&BAD_SETTINGS)
        .map(|(name, _)| *name)
        .chain(["message.max.bytes", "num.partitions"]);
    let configuration_keys = Some(keys.map(String::from).collect());
    let resources = vec![ConfigResource {
        resource_type,
        resource_name,
        configuration_keys,
    }];
    let include_synonyms = w.random.bool();
    w.call(&DescribeConfigsRequest {
        resources,
        include_synonyms,
        include_documentation: false,
    });
}

fn alter_configs(w: &mut World) {
    let resources = w.topics().into_iter().map(|resource_name| ResourceToReplace {
        resource_type: w.mostly(resource_type::TOPIC, &[0, 99]),
        resource_name,
        configs: (0..w.random.usize(..3)).map(|_| w.setting()).collect(),
    });
    let request = AlterConfigsRequest {
        resources: resources.collect(),
        validate_only: w.only_validates(),
    };
    w.change(&request);
}

/// Sends IncrementalAlterConfigs. It never uses an unknown operation, which would make Kafka's controller resign and
/// disturb the other episodes.
fn change_configs(w: &mut World) {
    let change = |w: &mut World| {
        let NewTopicConfig { name, value } = w.setting();
        let config_operation = w.pick(&[0, 0, 0, 1, 2, 3]);
        ConfigChange {
            name,
            config_operation,
            value,
        }
    };
    let resources = w.topics().into_iter().map(|resource_name| ResourceToChange {
        resource_type: w.mostly(resource_type::TOPIC, &[0, 99]),
        resource_name,
        configs: (0..w.random.usize(1..3)).map(|_| change(w)).collect(),
    });
    let request = IncrementalAlterConfigsRequest {
        resources: resources.collect(),
        validate_only: w.only_validates(),
    };
    w.change(&request);
}

fn elect_leaders(w: &mut World) {
    let (topic, _, index) = w.partition();
    let topic_partitions = Some(vec![TopicToElect {
        topic,
        partitions: vec![index],
        ..Default::default()
    }]);
    let election_type = w.pick(&[0, 1]);
    let request = ElectLeadersRequest {
        election_type: w.mostly(election_type, &[9]),
        topic_partitions,
        timeout_ms: TIMEOUT_MS,
    };
    w.call(&request);
}

/// Sends UnregisterBroker. It never names the one live broker, which Kafka would really remove.
fn unregister_broker(w: &mut World) {
    let broker_id = BrokerId(w.pick(&[7, -1, 1007]));
    w.call(&UnregisterBrokerRequest {
        broker_id,
        is_forced: false,
    });
}

fn reassign(w: &mut World) {
    let (name, _, partition_index) = w.partition();
    let replicas = Some(w.replicas()).filter(|_| w.random.u8(..4) > 0);
    let topics = vec![TopicToReassign {
        name,
        partitions: vec![PartitionToReassign {
            partition_index,
            replicas,
        }],
    }];
    let allow_replication_factor_change = w.random.bool();
    w.change(&AlterPartitionReassignmentsRequest {
        timeout_ms: TIMEOUT_MS,
        allow_replication_factor_change,
        topics,
        cordon: None,
    });
}

fn list_reassignments(w: &mut World) {
    let (name, _, index) = w.partition();
    let topics = w.pick(&[
        None,
        Some(vec![TopicToList {
            name,
            partition_indexes: vec![index],
        }]),
    ]);
    w.call(&ListPartitionReassignmentsRequest {
        timeout_ms: TIMEOUT_MS,
        topics,
    });
}
