//! Which shard coordinates a group, the internal topic that decides it, and a shard's bound on memory.

use bytes::Bytes;
use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn the_coordinator_is_found_in_every_version() {
    let node = Node::for_groups(1, &[]);
    let (id, port) = node.brokers[0];
    let keys = vec!["a".to_owned(), "b".to_owned()];
    let request = FindCoordinatorRequest {
        key: "a".into(),
        key_type: 0,
        coordinator_keys: keys.clone(),
    };
    for version in FindCoordinatorRequest::VERSIONS {
        let reply = node.connect().call_in(version, &request);
        let expected = (OK, id, "127.0.0.1", port.into());
        if version < 4 {
            assert_eq!(
                (reply.error_code, reply.node_id, &*reply.host, reply.port),
                expected,
                "v{version}"
            );
        } else {
            assert!(
                reply.coordinators.iter().map(|found| &found.key).eq(&keys),
                "v{version}"
            );
            for found in &reply.coordinators {
                assert_eq!(
                    (found.error_code, found.node_id, &*found.host, found.port),
                    expected
                );
            }
        }
    }
}

#[test]
fn a_group_lives_in_the_partition_that_kafka_picks_and_on_its_leader() {
    let node = Node::start(2, &[]);
    let topic = node.topic(1, &[]);
    // These ids have a positive Java hash code, a negative one, the lowest possible one, and one that covers a
    // surrogate pair.
    for (id, index) in [
        ("a", 47),
        ("orders", 31),
        ("polygenelubricants", 0),
        ("río-🌊", 25),
    ] {
        let mut group = node.group_named(id);
        group.commit(&topic, &[(0, 1)]);
        let mut log = group.connect().for_partition(
            &Topic {
                name: OFFSETS_TOPIC.into(),
                id: Uuid::NONE,
            },
            index,
        );
        assert!(log.end_offset() > 0, "{id}");
    }
}

#[test]
fn another_shard_says_that_it_is_not_the_coordinator() {
    let node = Node::for_groups(2, &[]);
    let mut home = node.group();
    let topic = node.topic(1, &[]);
    home.commit(&topic, &[(0, 1)]);
    let (other, _) = node.brokers.iter().find(|(id, _)| *id != home.broker).unwrap();
    let mut group = node.group_at(&home.id, *other);
    let mut worker = ClassicMember {
        protocol: Some("eager".into()),
        ..group.worker()
    };
    worker.request.member_id = "member".into();
    let errors = [
        worker.try_join().error_code,
        worker.sync(&[]).unwrap_err(),
        worker.heartbeat(),
        worker.leave(),
        group.consumer(&[]).error_at(special_epoch::JOIN),
        group.commit_as(("", -1), &topic, 2),
        group.fetch(None).error_code,
        group.fetch_in(2, &group.fetch_request(None)).error_code,
        group
            .fetch_in(1, &group.fetch_request(Some((&topic, &[0]))))
            .topics[0]
            .partitions[0]
            .error_code,
        group.delete_offsets(&topic, &[0]).unwrap_err(),
        group.describe().error_code,
        group.describe_consumers().error_code,
        group.delete(),
    ];
    assert_eq!(errors, [ErrorCode::NOT_COORDINATOR; 13]);
    assert_eq!([home.status(), group.status()], ["classic Empty", "absent"]);
}

#[test]
fn the_offsets_topic_is_internal_compacted_and_has_50_partitions() {
    let node = Node::start(1, &[]);
    let mut connection = node.group().connection;
    let described = connection.describe(OFFSETS_TOPIC);
    assert_eq!((described.is_internal, described.partitions.len()), (true, 50));
    let topics = vec![TopicToDescribe {
        name: OFFSETS_TOPIC.into(),
    }];
    assert!(
        connection
            .call(&DescribeTopicPartitionsRequest {
                topics,
                ..Default::default()
            })
            .topics[0]
            .is_internal
    );
    let resource = (resource_type::TOPIC, OFFSETS_TOPIC);
    connection.assert_setting(resource, "cleanup.policy", "compact", config_source::TOPIC);
}

#[test]
fn clients_cannot_write_to_the_offsets_topic_or_reshape_it() {
    let node = Node::for_groups(1, &[]);
    let mut connection = node.group().connection;
    let topic = Topic {
        name: OFFSETS_TOPIC.into(),
        id: connection.describe(OFFSETS_TOPIC).topic_id,
    };
    let mut partition = node.partition(&topic, 0);
    assert_eq!(
        partition.produce(&batch(&["forged"])),
        Err(ErrorCode::INVALID_TOPIC_EXCEPTION)
    );
    let resource = (resource_type::TOPIC, OFFSETS_TOPIC);
    let errors = [
        connection.grow(
            TopicToGrow {
                name: topic.name,
                count: 60,
                assignments: None,
            },
            false,
        ),
        connection.change(resource, &[(config_operation::SET, "cleanup.policy", "delete")]),
        connection.change(resource, &[(config_operation::DELETE, "cleanup.policy", "")]),
        connection.delete(Some(OFFSETS_TOPIC), Uuid::NONE).error_code,
        connection.delete(None, topic.id).error_code,
    ];
    assert!(errors.iter().all(|error| error.is_error()), "{errors:?}");
    assert_eq!(connection.describe(OFFSETS_TOPIC).partitions.len(), 4);
}

#[test]
fn a_shard_out_of_group_memory_takes_nothing_new_until_a_group_is_deleted() {
    let node = Node::for_groups(1, &["raudal.group.memory.bytes=1048576"]);
    let mut first = node.group();
    let topic = node.topic(2, &[]);
    first.commit(&topic, &[(0, 1)]);
    let mut fillers = Vec::new();
    let refusal = wait_for("the memory to run out", || {
        let mut group = node.group();
        let mut request = group.commit_request(&topic, &[(0, 1), (1, 1)]);
        request.topics[0]
            .partitions
            .iter_mut()
            .for_each(|of| of.committed_metadata = Some("m".repeat(4096)));
        fillers.push(group.id.clone());
        group
            .commit_in(9, &request)
            .into_iter()
            .find(|code| code.is_error())
    });
    assert_eq!(refusal, ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    let mut large = node.group().static_worker("a");
    large.request.protocols[0].metadata = Bytes::from(vec![0; 20_000]);
    assert_eq!(large.try_join().error_code, ErrorCode::GROUP_MAX_SIZE_REACHED);
    first.commit(&topic, &[(0, 2)]);

    first.connection.call(&DeleteGroupsRequest {
        groups_names: fillers,
    });
    assert_eq!(large.try_join().error_code, OK);
}
