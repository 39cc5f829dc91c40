//! Version negotiation, and a proper answer in every version that is advertised.

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::{Offset, Uuid};
use raudal::protocol::wire::*;

use crate::support::*;

/// Each API's key with the versions that Kafka 4.4 serves to clients.
const SERVED: &[(i16, i16, i16)] = &[
    (ProduceRequest::KEY, 0, 13),
    (FetchRequest::KEY, 4, 18),
    (ListOffsetsRequest::KEY, 1, 11),
    (MetadataRequest::KEY, 0, 13),
    (OffsetCommitRequest::KEY, 2, 10),
    (OffsetFetchRequest::KEY, 1, 10),
    (FindCoordinatorRequest::KEY, 0, 6),
    (JoinGroupRequest::KEY, 0, 9),
    (HeartbeatRequest::KEY, 0, 4),
    (LeaveGroupRequest::KEY, 0, 5),
    (SyncGroupRequest::KEY, 0, 5),
    (DescribeGroupsRequest::KEY, 0, 6),
    (ListGroupsRequest::KEY, 0, 5),
    (SaslHandshakeRequest::KEY, 0, 1),
    (ApiVersionsRequest::KEY, 0, 5),
    (CreateTopicsRequest::KEY, 2, 7),
    (DeleteTopicsRequest::KEY, 1, 6),
    (DeleteRecordsRequest::KEY, 0, 2),
    (InitProducerIdRequest::KEY, 0, 5),
    (OffsetForLeaderEpochRequest::KEY, 2, 4),
    (AddPartitionsToTxnRequest::KEY, 0, 3),
    (AddOffsetsToTxnRequest::KEY, 0, 4),
    (EndTxnRequest::KEY, 0, 5),
    (TxnOffsetCommitRequest::KEY, 0, 6),
    (DescribeAclsRequest::KEY, 1, 3),
    (CreateAclsRequest::KEY, 1, 3),
    (DeleteAclsRequest::KEY, 1, 3),
    (DescribeConfigsRequest::KEY, 1, 4),
    (AlterConfigsRequest::KEY, 0, 2),
    (AlterReplicaLogDirsRequest::KEY, 1, 2),
    (DescribeLogDirsRequest::KEY, 1, 5),
    (SaslAuthenticateRequest::KEY, 0, 2),
    (CreatePartitionsRequest::KEY, 0, 3),
    (DeleteGroupsRequest::KEY, 0, 3),
    (ElectLeadersRequest::KEY, 0, 2),
    (IncrementalAlterConfigsRequest::KEY, 0, 1),
    (AlterPartitionReassignmentsRequest::KEY, 0, 1),
    (ListPartitionReassignmentsRequest::KEY, 0, 0),
    (OffsetDeleteRequest::KEY, 0, 0),
    (DescribeClientQuotasRequest::KEY, 0, 1),
    (AlterClientQuotasRequest::KEY, 0, 1),
    (DescribeUserScramCredentialsRequest::KEY, 0, 0),
    (AlterUserScramCredentialsRequest::KEY, 0, 0),
    (DescribeQuorumRequest::KEY, 0, 2),
    (DescribeClusterRequest::KEY, 0, 2),
    (DescribeProducersRequest::KEY, 0, 0),
    (UnregisterBrokerRequest::KEY, 0, 0),
    (DescribeTransactionsRequest::KEY, 0, 0),
    (ListTransactionsRequest::KEY, 0, 2),
    (ConsumerGroupHeartbeatRequest::KEY, 0, 1),
    (ConsumerGroupDescribeRequest::KEY, 0, 1),
    (ListConfigResourcesRequest::KEY, 0, 1),
    (DescribeTopicPartitionsRequest::KEY, 0, 0),
    (ShareGroupHeartbeatRequest::KEY, 1, 1),
    (ShareGroupDescribeRequest::KEY, 1, 1),
    (ShareFetchRequest::KEY, 1, 2),
    (ShareAcknowledgeRequest::KEY, 1, 2),
    (DescribeShareGroupOffsetsRequest::KEY, 0, 1),
    (AlterShareGroupOffsetsRequest::KEY, 0, 0),
    (DeleteShareGroupOffsetsRequest::KEY, 0, 0),
];

fn hello() -> ApiVersionsRequest {
    ApiVersionsRequest {
        client_software_name: "test".into(),
        client_software_version: "1.0".into(),
        ..Default::default()
    }
}

fn ranges(response: &ApiVersionsResponse) -> Vec<(i16, i16, i16)> {
    let mut ranges: Vec<_> = response
        .api_keys
        .iter()
        .map(|api| (api.api_key, api.min_version, api.max_version))
        .collect();
    ranges.sort();
    ranges
}

#[test]
fn every_version_that_kafka_serves_is_advertised() {
    let node = Node::start(1, &[]);
    for version in ApiVersionsRequest::VERSIONS {
        let response = node.connect().call_in(version, &hello());
        assert_eq!(
            (response.error_code, ranges(&response)),
            (ErrorCode::NONE, SERVED.into())
        );
    }
}

#[test]
fn the_features_that_newer_clients_look_for_are_finalized() {
    let features = Node::start(1, &[]).connect().call(&hello()).finalized_features;
    let levels = sorted(
        features
            .iter()
            .map(|feature| (&*feature.name, feature.max_version_level)),
    );
    assert_eq!(
        levels,
        [
            ("group.version", 1),
            ("share.version", 2),
            ("transaction.version", 2)
        ]
    );
}

#[test]
fn a_newer_api_versions_is_answered_in_version_0_and_the_connection_stays() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    connection.send(99, &hello(), &[]);
    connection.unanswered[0].version = 0;
    let response = connection.receive::<ApiVersionsRequest>();
    assert_eq!(response.error_code, ErrorCode::UNSUPPORTED_VERSION);
    assert!(ranges(&response).contains(&(ApiVersionsRequest::KEY, 0, 5)));
    connection.assert_serves();
}

#[test]
fn api_versions_refuses_a_bad_software_name() {
    let node = Node::start(1, &[]);
    let request = ApiVersionsRequest {
        client_software_name: "no spaces".into(),
        ..hello()
    };
    assert_eq!(
        node.connect().call(&request).error_code,
        ErrorCode::INVALID_REQUEST
    );
}

#[test]
fn api_versions_sends_a_client_that_expects_another_broker_back_to_bootstrap() {
    let node = Node::start(1, &[]);
    let cluster = node.connect().call(&DescribeClusterRequest::default()).cluster_id;
    let us = node.brokers[0].0;
    for (cluster_id, node_id, expected) in [
        (Some(cluster.as_str()), us.0, ErrorCode::NONE),
        (Some(cluster.as_str()), us.0 + 1, ErrorCode::REBOOTSTRAP_REQUIRED),
        (Some("another"), us.0, ErrorCode::REBOOTSTRAP_REQUIRED),
        (Some(cluster.as_str()), -1, ErrorCode::INVALID_REQUEST),
        (None, us.0, ErrorCode::INVALID_REQUEST),
    ] {
        let node_id = raudal::protocol::ids::BrokerId(node_id);
        let request = ApiVersionsRequest {
            cluster_id: cluster_id.map(Into::into),
            node_id,
            ..hello()
        };
        assert_eq!(node.connect().call(&request).error_code, expected, "{request:?}");
    }
}

#[test]
fn produce_before_version_3_is_refused_in_its_own_version() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for version in 0..3 {
        assert_eq!(
            partition.produce_in(version, 1, &batch(&["old"])),
            Err(ErrorCode::UNSUPPORTED_VERSION)
        );
    }
    assert_eq!(partition.end_offset(), 0);
}

#[test]
fn records_are_written_and_read_in_every_version() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for version in 3..=newest::<ProduceRequest>() {
        assert_eq!(
            partition.produce_in(version, 1, &batch(&["v"])),
            Ok(i64::from(version - 3))
        );
    }
    let end = Offset(partition.end_offset());
    for version in FetchRequest::VERSIONS {
        let (found, bytes) = partition.fetch_in(version, &partition.fetch_request(0));
        assert_eq!(
            (found.high_watermark, found.last_stable_offset),
            (end, end),
            "v{version}"
        );
        assert_eq!(found.log_start_offset.0, if version >= 5 { 0 } else { -1 });
        assert_eq!(values(&bytes), vec!["v"; end.0 as usize], "v{version}");
    }
    for version in ListOffsetsRequest::VERSIONS {
        let request = partition.list_request(special_timestamp::LATEST);
        assert_eq!(
            partition.connection.call_in(version, &request).topics[0].partitions[0].offset,
            end
        );
    }
    for version in OffsetForLeaderEpochRequest::VERSIONS {
        let request = partition.epoch_request(0);
        assert_eq!(
            partition.connection.call_in(version, &request).topics[0].partitions[0].end_offset,
            end
        );
    }
}

#[test]
fn an_unknown_topic_is_reported_in_every_version_by_name_or_by_id() {
    let node = Node::start(1, &[]);
    let mut partition = node.connect().for_partition(&Topic::unknown(), 0);
    let expected = |version| {
        if version >= 13 {
            ErrorCode::UNKNOWN_TOPIC_ID
        } else {
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
        }
    };
    for version in 3..=newest::<ProduceRequest>() {
        assert_eq!(
            partition.produce_in(version, 1, &batch(&["lost"])),
            Err(expected(version)),
            "v{version}"
        );
    }
    for version in FetchRequest::VERSIONS {
        let (found, _) = partition.fetch_in(version, &partition.fetch_request(0));
        assert_eq!(
            (found.error_code, found.high_watermark),
            (expected(version), Offset::NONE),
            "v{version}"
        );
    }
}

#[test]
fn a_record_set_in_a_fetch_reply_is_empty_and_never_null() {
    let node = Node::start(1, &[]);
    let topic = node.topic(2, &[]);
    let mut connection = node.connect();
    // The three partitions have nothing to read, get an offset that is out of range, and do not exist.
    let request = topic.fetch_request([(0, 0), (1, 5), (2, 0)]);
    for version in FetchRequest::VERSIONS {
        connection.send(version, &request, &[]);
        let header = connection.unanswered[0];
        let response = connection.receive::<FetchRequest>();
        // Our encoder writes an empty record set with length zero, so a null one in the response would show as a
        // difference.
        let mut again = Vec::new();
        let mut marks = Vec::new();
        encode_response::<FetchRequest>(&response, header, &mut again, &mut marks);
        assert_eq!(
            (marks.len(), &again[4..]),
            (3, &connection.reply[..]),
            "v{version}"
        );
    }
}

#[test]
fn zstd_is_refused_in_produce_versions_that_predate_it() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let zstd = timed_batch(Compression::Zstd, &[now_ms()]);
    assert_eq!(
        partition.produce_in(6, 1, &zstd),
        Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE)
    );
    assert_eq!(partition.produce_in(7, 1, &zstd), Ok(0));
}

#[test]
fn the_cluster_is_described_in_every_version() {
    let node = Node::start(1, &[]);
    let topic = node.topic(2, &[]);
    let mut connection = node.connect();
    let (id, port) = node.brokers[0];
    for version in MetadataRequest::VERSIONS {
        let response = connection.call_in(version, &metadata_request(&topic.name, true));
        assert_eq!(
            (response.brokers[0].node_id, response.brokers[0].port),
            (id, port.into()),
            "v{version}"
        );
        let found = &response.topics[0];
        assert_eq!(
            (found.name.as_ref(), found.partitions.len()),
            (Some(&topic.name), 2),
            "v{version}"
        );
        assert_eq!(found.topic_id, if version >= 10 { topic.id } else { Uuid::NONE });
        let first = &found.partitions[0];
        assert_eq!(
            (first.leader_id, &first.replica_nodes, &first.isr_nodes),
            (id, &vec![id], &vec![id])
        );
    }
    for version in DescribeClusterRequest::VERSIONS {
        let response = connection.call_in(version, &DescribeClusterRequest::default());
        assert_eq!(
            (response.controller_id, response.brokers[0].port),
            (id, port.into()),
            "v{version}"
        );
    }
    for version in InitProducerIdRequest::VERSIONS {
        let response = connection.call_in(version, &InitProducerIdRequest::default());
        assert!(
            !response.error_code.is_error() && response.producer_id.0 >= 0,
            "v{version}: {response:?}"
        );
    }
    for version in DescribeConfigsRequest::VERSIONS {
        let request = crate::configs::request(resource_type::TOPIC, &topic.name, Some(&["cleanup.policy"]));
        let response = connection.call_in(version, &request);
        assert_eq!(
            response.results[0].configs[0].value.as_deref(),
            Some("delete"),
            "v{version}"
        );
    }
}

#[test]
fn the_quorum_and_the_replicas_are_managed_in_every_version() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    let id = node.brokers[0].0;
    for version in DescribeQuorumRequest::VERSIONS {
        let quorum = connection.call_in(version, &quorum_request()).topics[0]
            .partitions
            .remove(0);
        assert_eq!(
            (quorum.leader_id, quorum.current_voters[0].replica_id),
            (id, id),
            "v{version}"
        );
    }
    for version in ElectLeadersRequest::VERSIONS {
        let response = connection.call_in(version, &topic.election_request(election_type::PREFERRED));
        let code = response.replica_election_results[0].partition_result[0].error_code;
        assert_eq!(code, ErrorCode::ELECTION_NOT_NEEDED, "v{version}");
    }
    for version in AlterPartitionReassignmentsRequest::VERSIONS {
        let response = connection.call_in(version, &topic.reassign_request(None));
        let code = response.responses[0].partitions[0].error_code;
        assert_eq!(code, ErrorCode::NO_REASSIGNMENT_IN_PROGRESS, "v{version}");
    }
    assert_eq!(
        (connection.reassignments(), connection.unregister(id.0)),
        (vec![], ErrorCode::INVALID_REQUEST)
    );
}

#[test]
fn topics_are_managed_in_every_version() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    let mut names = Vec::new();
    for version in CreateTopicsRequest::VERSIONS {
        let request = CreateTopicsRequest {
            topics: vec![new_topic(1, &[])],
            ..Default::default()
        };
        let created = connection.call_in(version, &request).topics.remove(0);
        assert_eq!(created.error_code, ErrorCode::NONE, "v{version}");
        assert_eq!(created.num_partitions, if version >= 5 { 1 } else { -1 });
        names.push(created.name);
    }
    for (version, name) in CreatePartitionsRequest::VERSIONS.zip(&names) {
        let topics = vec![TopicToGrow {
            name: name.clone(),
            count: 2,
            assignments: None,
        }];
        let request = CreatePartitionsRequest {
            topics,
            timeout_ms: 30_000,
            validate_only: false,
        };
        assert_eq!(
            connection.call_in(version, &request).results[0].error_code,
            ErrorCode::NONE
        );
        assert_eq!(connection.describe(name).partitions.len(), 2, "v{version}");
    }
    for (version, name) in DeleteTopicsRequest::VERSIONS.zip(&names) {
        let topics = vec![TopicToDelete {
            name: Some(name.clone()),
            ..Default::default()
        }];
        let request = DeleteTopicsRequest {
            topics,
            topic_names: vec![name.clone()],
            timeout_ms: 30_000,
        };
        let deleted = connection.call_in(version, &request).responses.remove(0);
        assert_eq!(
            (deleted.error_code, deleted.name.as_ref()),
            (ErrorCode::NONE, Some(name))
        );
        assert_eq!(
            connection.describe(name).error_code,
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
            "v{version}"
        );
    }
}
