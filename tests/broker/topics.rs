//! CreateTopics, CreatePartitions and DeleteTopics.

use raudal::protocol::ids::{BrokerId, Uuid};
use raudal::protocol::wire::*;

use crate::support::*;

/// Returns a new topic with each partition assigned to the given brokers.
fn assigned(partitions: &[(i32, &[i32])]) -> NewTopic {
    let assignment = |&(partition_index, brokers): &(i32, &[i32])| ReplicaAssignment {
        partition_index,
        broker_ids: brokers.iter().copied().map(BrokerId).collect(),
    };
    NewTopic {
        replication_factor: -1,
        assignments: partitions.iter().map(assignment).collect(),
        ..new_topic(-1, &[])
    }
}

fn growth(topic: &Topic, count: i32, brokers: Option<&[i32]>) -> TopicToGrow {
    let on = |&broker: &i32| NewPartition {
        broker_ids: vec![BrokerId(broker)],
    };
    TopicToGrow {
        name: topic.name.clone(),
        count,
        assignments: brokers.map(|ids| ids.iter().map(on).collect()),
    }
}

#[test]
fn each_fault_of_a_new_topic_gets_its_error() {
    let node = Node::start(1, &[]);
    let named = |name: &str| NewTopic {
        name: name.into(),
        ..new_topic(1, &[])
    };
    let replicated = |replication_factor| NewTopic {
        replication_factor,
        ..new_topic(1, &[])
    };
    let null_setting = NewTopicConfig {
        name: "segment.ms".into(),
        value: None,
    };
    let faults = [
        (named(&node.topic(1, &[]).name), ErrorCode::TOPIC_ALREADY_EXISTS),
        (named(""), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (named(".."), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (named("a/b"), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (named("año"), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (named(&"x".repeat(250)), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (new_topic(0, &[]), ErrorCode::INVALID_PARTITIONS),
        (new_topic(-2, &[]), ErrorCode::INVALID_PARTITIONS),
        (replicated(0), ErrorCode::INVALID_REPLICATION_FACTOR),
        (replicated(2), ErrorCode::INVALID_REPLICATION_FACTOR),
        (
            new_topic(1, &[("no.such.setting", "1")]),
            ErrorCode::INVALID_CONFIG,
        ),
        (
            new_topic(1, &[("segment.bytes", "1048575")]),
            ErrorCode::INVALID_CONFIG,
        ),
        (new_topic(1, &[("segment.ms", "soon")]), ErrorCode::INVALID_CONFIG),
        (
            NewTopic {
                configs: vec![null_setting],
                ..new_topic(1, &[])
            },
            ErrorCode::INVALID_CONFIG,
        ),
        (assigned(&[(0, &[55])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[1, 1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(1, &[1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (
            assigned(&[(0, &[1]), (0, &[1])]),
            ErrorCode::INVALID_REPLICA_ASSIGNMENT,
        ),
        (
            NewTopic {
                num_partitions: 1,
                ..assigned(&[(0, &[1])])
            },
            ErrorCode::INVALID_REQUEST,
        ),
    ];
    for (topic, expected) in faults {
        let refused = node.connect().create(topic.clone());
        assert_eq!(
            (refused.error_code, refused.error_message.is_some()),
            (expected, true),
            "{topic:?}"
        );
    }
}

#[test]
fn an_absurd_number_of_partitions_is_refused() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let mut connection = node.connect();
    assert_eq!(
        connection.create(new_topic(i32::MAX, &[])).error_code,
        ErrorCode::POLICY_VIOLATION
    );
    assert!(connection.grow(growth(&topic, i32::MAX, None), false).is_error());
}

#[test]
fn names_that_differ_only_in_dots_and_underscores_collide() {
    let node = Node::start(1, &[]);
    let stem = fresh_name();
    let codes = [".a", "_a"].map(|end| {
        node.connect()
            .create(NewTopic {
                name: format!("{stem}{end}"),
                ..new_topic(1, &[])
            })
            .error_code
    });
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::INVALID_TOPIC_EXCEPTION]);
}

#[test]
fn a_topic_with_the_longest_name_can_be_written_and_deleted() {
    let node = Node::start(1, &[]);
    let name = format!("{:x<249}", fresh_name());
    let id = node
        .connect()
        .create(NewTopic {
            name: name.clone(),
            ..new_topic(1, &[])
        })
        .topic_id;
    assert_eq!(
        node.partition(
            &Topic {
                name: name.clone(),
                id
            },
            0
        )
        .produce(&batch(&["x"])),
        Ok(0)
    );
    assert_eq!(node.connect().delete(None, id).error_code, ErrorCode::NONE);
    wait_for("the directory to go", || {
        (!node.dir().join(format!("{name}-0")).exists()).then_some(())
    });
}

#[test]
fn a_topic_that_is_named_twice_is_refused_and_the_others_are_created() {
    let node = Node::start(1, &[]);
    let twice = new_topic(1, &[]);
    let once = new_topic(1, &[]);
    let request = CreateTopicsRequest {
        topics: vec![twice.clone(), once.clone(), twice],
        ..Default::default()
    };
    let results = node.connect().call(&request).topics;
    assert!(results.len() >= 2);
    for result in results {
        let expected = if result.name == once.name {
            ErrorCode::NONE
        } else {
            ErrorCode::INVALID_REQUEST
        };
        assert_eq!(result.error_code, expected);
    }
}

#[test]
fn validate_only_answers_in_full_and_changes_nothing() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    let topic = node.topic(1, &[]);
    let topics = vec![new_topic(4, &[("segment.ms", "5000")])];
    let request = CreateTopicsRequest {
        topics,
        validate_only: true,
        ..Default::default()
    };
    let checked = connection.call(&request).topics.remove(0);
    assert_eq!((checked.error_code, checked.num_partitions), (ErrorCode::NONE, 4));
    let setting = checked
        .configs
        .unwrap()
        .into_iter()
        .find(|config| config.name == "segment.ms")
        .unwrap();
    assert_eq!(
        (setting.value.as_deref(), setting.config_source),
        (Some("5000"), config_source::TOPIC)
    );
    assert_eq!(
        connection.describe(&checked.name).error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );

    assert_eq!(connection.grow(growth(&topic, 3, None), true), ErrorCode::NONE);
    assert_eq!(connection.describe(&topic.name).partitions.len(), 1);
}

#[test]
fn defaults_apply_and_a_replication_factor_up_to_the_shard_count_keeps_one_copy() {
    let node = Node::start(2, &["--set", "num.partitions=5"]);
    let outcomes = [-1, 2, 3].map(|replication_factor| {
        let created = node.connect().create(NewTopic {
            replication_factor,
            ..new_topic(-1, &[])
        });
        (
            created.error_code,
            created.num_partitions,
            created.replication_factor,
        )
    });
    let one_copy = (ErrorCode::NONE, 5, 1);
    assert_eq!(
        outcomes,
        [
            one_copy,
            one_copy,
            (ErrorCode::INVALID_REPLICATION_FACTOR, -1, -1)
        ]
    );
}

#[test]
fn an_assignment_picks_the_shard_but_two_replicas_never_share_a_node() {
    let node = Node::start(2, &[]);
    let mut connection = node.connect_to(BrokerId(1001));
    let created = connection.create(assigned(&[(1, &[1]), (0, &[1001])]));
    let topic = Topic {
        name: created.name,
        id: created.topic_id,
    };
    assert_eq!(
        connection.grow(growth(&topic, 4, Some(&[1001, 1001])), false),
        ErrorCode::NONE
    );
    let leaders = node
        .connect()
        .describe(&topic.name)
        .partitions
        .into_iter()
        .map(|found| found.leader_id.0);
    assert_eq!(leaders.collect::<Vec<_>>(), [1001, 1, 1001, 1001]);
    assert_eq!(
        connection.create(assigned(&[(0, &[1, 1001])])).error_code,
        ErrorCode::INVALID_REPLICA_ASSIGNMENT
    );
}

#[test]
fn a_topic_grows_and_never_shrinks() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    let topic = node.topic(2, &[]);
    node.partition(&topic, 1).append(&batch(&["kept"]));
    for (request, expected) in [
        (growth(&topic, 1, None), ErrorCode::INVALID_PARTITIONS),
        (growth(&topic, 2, None), ErrorCode::INVALID_PARTITIONS),
        (
            growth(&topic, 4, Some(&[1])),
            ErrorCode::INVALID_REPLICA_ASSIGNMENT,
        ),
        (
            growth(&topic, 3, Some(&[55])),
            ErrorCode::INVALID_REPLICA_ASSIGNMENT,
        ),
        (
            growth(&Topic::unknown(), 3, None),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ),
        (growth(&topic, 3, None), ErrorCode::NONE),
    ] {
        assert_eq!(connection.grow(request.clone(), false), expected, "{request:?}");
    }
    assert_eq!(
        [1, 2].map(|index| node.partition(&topic, index).append(&batch(&["new"]))),
        [1, 0]
    );
}

#[test]
fn deletion_takes_a_name_or_an_id_of_a_topic_that_exists() {
    let node = Node::start(1, &[]);
    let mut connection = node.connect();
    let topic = node.topic(1, &[]);
    let unknown = Topic::unknown();
    for (name, id, expected) in [
        (
            Some(&*unknown.name),
            Uuid::NONE,
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ),
        (None, unknown.id, ErrorCode::UNKNOWN_TOPIC_ID),
        (None, Uuid::NONE, ErrorCode::INVALID_REQUEST),
        (Some(&*topic.name), topic.id, ErrorCode::INVALID_REQUEST),
    ] {
        assert_eq!(connection.delete(name, id).error_code, expected, "{name:?} {id}");
    }
    let deleted = connection.delete(None, topic.id);
    assert_eq!(
        (deleted.error_code, deleted.name),
        (ErrorCode::NONE, Some(topic.name))
    );
}

#[test]
fn a_topic_that_is_created_again_starts_empty_under_a_new_id() {
    let mut node = Node::start(2, &[]);
    let mut topic = node.topic(3, &[]);
    for round in 0..5 {
        let mut stale = node.partition(&topic, 0);
        assert_eq!(stale.append(&batch(&["doomed"])), 0, "round {round}");
        node.connect().delete(Some(&topic.name), Uuid::NONE);
        topic.id = node
            .connect()
            .create(NewTopic {
                name: topic.name.clone(),
                ..new_topic(3, &[])
            })
            .topic_id;
        assert_eq!(stale.produce(&batch(&["late"])), Err(ErrorCode::UNKNOWN_TOPIC_ID));
    }
    node.partition(&topic, 0).append(&batch(&["kept"]));
    node.restart(Stop::Kill);
    assert_eq!(values(&node.partition(&topic, 0).read_all()), ["kept"]);
}

#[test]
fn what_was_created_grown_and_deleted_stays_so_after_a_kill() {
    let mut node = Node::start(2, &[]);
    let kept = node.topic(1, &[("max.message.bytes", "500")]);
    let deleted = node.topic(1, &[]);
    node.partition(&deleted, 0).append(&batch(&["doomed"]));
    node.connect().grow(growth(&kept, 2, None), false);
    node.connect().delete(None, deleted.id);
    node.restart(Stop::Kill);
    let topics = node.connect().call(&MetadataRequest::default()).topics;
    assert_eq!(
        (topics.len(), topics[0].topic_id, topics[0].partitions.len()),
        (1, kept.id, 2)
    );
    assert_eq!(
        node.partition(&kept, 1).produce(&bulky_batch(500)),
        Err(ErrorCode::MESSAGE_TOO_LARGE)
    );
    wait_for("the directory to go", || {
        (!node.dir().join(format!("{}-0", deleted.name)).exists()).then_some(())
    });
}
