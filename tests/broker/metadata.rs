//! Metadata, DescribeCluster and DescribeTopicPartitions, and topics that create themselves.

use raudal::protocol::ids::{BrokerId, Uuid};
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn every_shard_lists_all_shards_as_brokers_of_one_lasting_cluster() {
    let mut node = Node::start(2, &["--node-id", "7"]);
    assert_eq!(
        [node.brokers[0].0, node.brokers[1].0],
        [BrokerId(7), BrokerId(1007)]
    );
    let cluster_id = node.connect().call(&DescribeClusterRequest::default()).cluster_id;
    let endpoint = |&(node_id, port): &(BrokerId, u16)| Endpoint {
        node_id,
        host: "127.0.0.1".into(),
        port: port.into(),
        rack: Some("node-7".into()),
    };
    for &(broker, _) in &node.brokers {
        let response = node.connect_to(broker).call(&MetadataRequest::default());
        assert_eq!(
            response.brokers,
            node.brokers.iter().map(endpoint).collect::<Vec<_>>()
        );
        assert!(node.brokers.iter().any(|(id, _)| *id == response.controller_id));
        assert_eq!(response.cluster_id.as_ref(), Some(&cluster_id));
    }
    node.stop(Stop::Kill);
    node.start_again(1, &["--node-id", "7"]);
    let response = node.connect().call(&DescribeClusterRequest::default());
    assert_eq!((response.cluster_id, response.brokers.len()), (cluster_id, 1));
}

#[test]
fn shards_are_advertised_at_the_given_address_a_step_apart() {
    let node = Node::start(
        2,
        &[
            "--advertise",
            "localhost:7000",
            "--shard-port-step",
            "5",
            "--rack",
            "left",
        ],
    );
    let brokers = node.connect().call(&DescribeClusterRequest::default()).brokers;
    let found: Vec<_> = brokers
        .iter()
        .map(|found| (&*found.host, found.port, found.rack.as_deref()))
        .collect();
    assert_eq!(
        found,
        [
            ("localhost", 7000, Some("left")),
            ("localhost", 7005, Some("left"))
        ]
    );
}

#[test]
fn describe_cluster_answers_only_for_brokers() {
    let node = Node::start(1, &[]);
    let codes = [2, 9].map(|endpoint_type| {
        node.connect()
            .call(&DescribeClusterRequest {
                endpoint_type,
                ..Default::default()
            })
            .error_code
    });
    assert_eq!(
        codes,
        [
            ErrorCode::MISMATCHED_ENDPOINT_TYPE,
            ErrorCode::UNSUPPORTED_ENDPOINT_TYPE
        ]
    );
}

#[test]
fn a_null_list_asks_for_all_topics_and_an_empty_one_for_none_except_in_version_0() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let lists = |version, topics| {
        let found = node
            .connect()
            .call_in(
                version,
                &MetadataRequest {
                    topics,
                    ..Default::default()
                },
            )
            .topics;
        found.iter().any(|found| found.name.as_ref() == Some(&topic.name))
    };
    assert_eq!(
        [lists(1, None), lists(1, Some(vec![])), lists(0, Some(vec![]))],
        [true, false, true]
    );
}

#[test]
fn metadata_finds_a_topic_by_its_id() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let found = [topic.id, Uuid([7; 16])].map(|topic_id| {
        let topics = Some(vec![MetadataRequestTopic { topic_id, name: None }]);
        let found = node
            .connect()
            .call(&MetadataRequest {
                topics,
                ..Default::default()
            })
            .topics
            .remove(0);
        assert_eq!(found.topic_id, topic_id);
        (found.error_code, found.name)
    });
    assert_eq!(
        found,
        [
            (ErrorCode::NONE, Some(topic.name)),
            (ErrorCode::UNKNOWN_TOPIC_ID, None)
        ]
    );
}

#[test]
fn metadata_creates_a_topic_when_the_client_allows_it() {
    let node = Node::start(2, &["--set", "num.partitions=3"]);
    let mut connection = node.connect_to(node.brokers[1].0);
    let name = fresh_name();
    assert_eq!(
        connection.describe(&name).error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
    let created = connection.call(&metadata_request(&name, true)).topics.remove(0);
    assert_eq!(
        (created.error_code, created.partitions.len()),
        (ErrorCode::NONE, 3)
    );
    let topic = Topic {
        name,
        id: created.topic_id,
    };
    for index in 0..3 {
        assert_eq!(node.partition(&topic, index).produce(&batch(&["at once"])), Ok(0));
    }
}

#[test]
fn clients_that_race_to_create_a_topic_get_the_same_one() {
    let node = Node::start(2, &[]);
    let request = metadata_request(&fresh_name(), true);
    let mut connections = [0, 1, 0, 1].map(|shard| node.connect_to(node.brokers[shard].0));
    connections
        .iter_mut()
        .for_each(|connection| connection.send(12, &request, &[]));
    let found = connections.map(|mut connection| connection.receive::<MetadataRequest>().topics.remove(0));
    assert!(
        found
            .iter()
            .all(|topic| !topic.error_code.is_error() && *topic == found[0]),
        "{found:?}"
    );
}

#[test]
fn metadata_creates_nothing_with_a_bad_name() {
    let node = Node::start(1, &[]);
    let response = node.connect().call(&metadata_request("../outside", true));
    assert_eq!(response.topics[0].error_code, ErrorCode::INVALID_TOPIC_EXCEPTION);
}

#[test]
fn metadata_creates_nothing_when_the_broker_forbids_it() {
    let node = Node::start(1, &["--set", "auto.create.topics.enable=false"]);
    let response = node.connect().call(&metadata_request(&fresh_name(), true));
    assert_eq!(
        response.topics[0].error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
    assert_eq!(node.connect().call(&MetadataRequest::default()).topics, []);
}

fn describe_request(names: &[&String]) -> DescribeTopicPartitionsRequest {
    let topics = names
        .iter()
        .map(|&name| TopicToDescribe { name: name.clone() })
        .collect();
    DescribeTopicPartitionsRequest {
        topics,
        ..Default::default()
    }
}

#[test]
fn the_cursor_pages_through_partitions_in_order_of_name() {
    let node = Node::start(1, &[]);
    let names = [3, 1, 2].map(|partitions| node.topic(partitions, &[]).name);
    for (named, limit) in [(true, 1), (true, 2), (true, 4), (true, 6), (false, 2)] {
        let mut request = describe_request(&[&names[2], &names[0], &names[1]][..if named { 3 } else { 0 }]);
        request.response_partition_limit = limit;
        let mut seen = Vec::new();
        for page in 1..=(6 + limit - 1) / limit {
            let response = node.connect().call(&request);
            for topic in response.topics {
                let position = names
                    .iter()
                    .position(|name| Some(name) == topic.name.as_ref())
                    .unwrap();
                seen.extend(
                    topic
                        .partitions
                        .iter()
                        .map(|partition| (position, partition.partition_index)),
                );
            }
            assert_eq!(seen.len() as i32, (page * limit).min(6));
            request.cursor = response.next_cursor;
        }
        assert_eq!(
            (seen, request.cursor),
            (vec![(0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (2, 1)], None)
        );
    }
}

#[test]
fn describing_partitions_reports_an_unknown_topic_and_a_bad_cursor() {
    let node = Node::start(1, &[]);
    let known = node.topic(1, &[]).name;
    let unknown = fresh_name();
    let response = node.connect().call(&describe_request(&[&unknown]));
    assert_eq!(
        response.topics[0].error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
    for (topic_name, partition_index) in [(unknown, 0), (known.clone(), -1)] {
        let cursor = Some(Cursor {
            topic_name,
            partition_index,
        });
        let response = node.connect().call(&DescribeTopicPartitionsRequest {
            cursor,
            ..describe_request(&[&known])
        });
        assert_eq!(response.topics[0].error_code, ErrorCode::INVALID_REQUEST);
    }
}
